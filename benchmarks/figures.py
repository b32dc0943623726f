"""Prints a figure beside its target, and remembers the misses."""

missed: list[str] = []


def note(text: str) -> None:
    print(f"  {text}", flush=True)


def at_most(what: str, value: float, target: float, unit: str) -> None:
    if value > target:
        missed.append(what)
    note(f"{what}: {value:.3g}{unit} (at most {target:g}{unit}) {'MISSED' if value > target else 'ok'}")


def at_least(what: str, value: float, target: float, unit: str) -> None:
    if value < target:
        missed.append(what)
    note(f"{what}: {value:.3g}{unit} (at least {target:g}{unit}) {'MISSED' if value < target else 'ok'}")
