"""The launcher: starts ranks, keeps their output and sees them end. It knows nothing of training.

Every `python -m harness` is one. With `--nproc` it starts a node's ranks. Under srun, mpirun or torchrun
with a task for each GPU it starts one, and the launchers of the job agree through a store.
"""
