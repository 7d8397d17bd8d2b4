"""How the benchmarks print their figures."""

import statistics

TARGET = "Target: "
"""check_gpu.py repeats the lines that begin with this in its summary."""


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(ones: list[float], others: list[float]) -> list[float]:
    """One for each round, so that a drift in the machine's speed cancels."""
    return [one / other for one, other in zip(ones, others, strict=True)]


def print_speeds(title: str, speeds: dict[str, list[float]]) -> None:
    print(f"\n{title}\n  {'':30}{'steps/s':>9}  runner's speed over this one's")
    for name, values in speeds.items():
        relative = spread(ratios(speeds["runner"], values)) if name != "runner" and "runner" in speeds else ""
        print(f"  {name:30}{statistics.median(values):9.1f}  {relative}".rstrip())


def print_target(what: str, values: list[float], bound: float, *, at_most: bool = False, judged: bool) -> None:
    """The targets are set for the full workloads on a GPU, so other figures are not `judged`."""
    median = statistics.median(values)
    verdict = "met" if (median <= bound if at_most else median >= bound) else "MISSED"
    wanted = f"at {'most' if at_most else 'least'} {bound}"
    print(f"{TARGET}{what} is {spread(values, 3)}, and should be {wanted}: {verdict if judged else 'not judged'}")
