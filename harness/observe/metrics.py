"""`harness.log`: a script's own readings."""

from typing import Any

from harness.observe import recorder as recorders

# All that the script has logged here, and that are therefore not taken from its other tools.
names: set[str] = set()


def log(*, step: int | None = None, **metrics: Any) -> None:
    """Add numbers to this rank's log, as in `harness.log(eval_loss=2.31)`. Unobserved, do nothing.

    A value may be a one-element tensor on any device, and is read without waiting for that device.
    `step` is the number of optimizer steps done, for a script that resumes by itself.
    """
    recorder = recorders.current
    if recorder is None:
        return
    recorder.ensure_started()
    if step is not None:
        recorder.set_step(int(step))
    step = recorder.progress.step if step is None else int(step)
    for name, value in metrics.items():
        if type(value) not in (float, int):
            from harness.observe import given_values

            metrics[name] = given_values.snapshot(name, value)
    if metrics:
        names.update(metrics)
        recorder.log.write("metrics", step=step, metrics=metrics)
