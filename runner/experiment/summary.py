"""A run's data, model and schedules, described in plain text."""

from collections.abc import Sequence

from runner.data.schema import FittedData
from runner.experiment.build import Components
from runner.model.model import Model

_BARS = "▁▂▃▄▅▆▇█"
_POINTS = 40


def data_lines(data: FittedData, max_columns: int | None = None) -> list[str]:
    counts = {part: "a stream for" if rows is None else f"{rows:,}" for part, rows in data.counts.items()}
    header, *columns = data.schema.describe()
    if max_columns and len(columns) > max_columns:
        hidden = len(columns) - max_columns
        columns = [*columns[: max_columns - 1], [f"({hidden} more)", "", "`inspect` shows them all"], columns[-1]]
    return [f"Rows: {', '.join(f'{rows} {part}' for part, rows in counts.items())}", *_table([header, *columns])]


def model_lines(model: Model) -> list[str]:
    params = list(model.module.parameters())
    total = sum(param.numel() for param in params)
    frozen = sum(param.numel() for param in params if not param.requires_grad)
    return [f"Model: {total:,} parameters" + (f", {frozen:,} frozen" if frozen else ""), *_table(model.summary())]


def schedule_lines(components: Components) -> list[str]:
    steps, per_epoch = components.progress.steps, components.progress.steps_per_epoch
    rows = [["schedule", "target", "curve", "first", "highest", "last", ""]]
    for name, curve in components.scheduler.preview(steps, per_epoch, _POINTS).items():
        options, values = components.config.scheduler[name], list(curve.values())
        low, high = min(0, *values), max(values)
        bars = "".join(_BARS[round((value - low) / (high - low or 1) * (len(_BARS) - 1))] for value in values)
        target = options.target if isinstance(options.target, str) else options.target["_target_"]
        numbers = [f"{value:.4g}" for value in (values[0], high, values[-1])]
        rows.append([name, target, f"{options.type} by {options.unit}", *numbers, bars])
    return [f"Budget: {steps:,} steps of {components.loader.batch_size} rows, {per_epoch:,} in an epoch", *_table(rows)]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines, or none for a header alone. Control characters are escaped, lest they steer the terminal."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return lines if len(lines) > 1 else []
