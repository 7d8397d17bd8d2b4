"""The names of checkpoints' directories. Anything else under checkpoints/ may be the user's, and is left alone."""


def checkpoint_name(step: int) -> str:
    """The zeros make the names sort by step."""
    return f"step-{step:09d}"


def checkpoint_step(name: str) -> int | None:
    """None unless `checkpoint_name` gives this very name, which step-40 and step-000000040.tar are not."""
    digits = name.removeprefix("step-")
    return int(digits) if digits.isdecimal() and checkpoint_name(int(digits)) == name else None
