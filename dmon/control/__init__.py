"""The job behind a run: what Slurm says of it, waiting for it, and ending it."""
