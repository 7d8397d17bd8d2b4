"""A verdict in words: what was found, what was checked, and what a few steps cannot show."""

import textwrap
from collections.abc import Sequence

from runner.verify.verdict import Verdict

_MAX_LISTED = 8


def describe(verdict: Verdict) -> str:
    if verdict.outcome == "exact":
        blocks = [
            _block("This config resumes exactly.", []),
            _block("Checked:", _checked(verdict)),
            _block("Not checked:", _not_checked(verdict)),
        ]
        if verdict.unrestored:
            head = "Warning: a resume does not restore these values. That changed nothing here, but might later:"
            blocks.append(_block(head, [_listed(verdict.unrestored)]))
        return "\n\n".join(blocks)
    if verdict.outcome == "does not resume":
        head = (
            f"This config does not resume exactly. Unbroken runs agree, but one paused after {_steps(verdict.pauses)}"
        )
        head += " differs."
    else:
        head = "This config differs from itself. Two unbroken runs disagree, so no pause is to blame."
    causes = _block("Likely cause:" if len(verdict.causes) == 1 else "Likely causes:", verdict.causes)
    blocks = [_block(head, verdict.evidence), causes]
    if shortened := verdict.unbroken.plan.describe_cuts(verdict.unbroken.has_val_rows):
        blocks.append(_block("The run was shortened:", shortened))
    return "\n\n".join(blocks)


def _checked(verdict: Verdict) -> list[str]:
    trace = verdict.unbroken
    lines = [f"Steps {trace.first_step + 1:,} to {trace.last_step:,} of {trace.budget:,}, on {trace.device}, twice."]
    if verdict.pauses:
        lines.append(f"The second run paused after {_steps(verdict.pauses)}, and went on in a new process each time.")
    else:
        lines.append("A single step leaves no place for a pause, so both runs were unbroken, each in a new process.")
    lines.append(
        f"Validation ran after {_steps(trace.validations)}." if trace.has_val_rows else "There are no validation rows."
    )
    same = "The weights and logged values of every step, the best weights and the result were the same, to the bit."
    return [*lines, *trace.plan.describe_cuts(trace.has_val_rows), same]


def _not_checked(verdict: Verdict) -> list[str]:
    trace, lines = verdict.unbroken, []
    if trace.last_step < trace.budget:
        paused, last = max(verdict.pauses, default=trace.first_step), trace.last_step
        lines.append(f"State that first changes after step {paused:,}, or first matters after step {last:,}.")
    if trace.data_epoch and max(verdict.pauses, default=0) < trace.data_epoch < trace.budget:
        lines.append(f"A resume after the first pass over the training rows, which takes {trace.data_epoch:,} steps.")
    return [*lines, "Pauses at other steps, other hardware, and several ranks."]


def _steps(steps: Sequence[int]) -> str:
    return f"{'step' if len(steps) == 1 else 'steps'} {_listed([str(step) for step in steps])}"


def _listed(items: Sequence[str]) -> str:
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 1], f"{len(items) - _MAX_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _block(head: str, lines: Sequence[str]) -> str:
    return "\n".join([head, *(textwrap.indent(line, "  ") for line in lines)])
