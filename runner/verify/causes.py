"""The likely causes of a difference, as sentences that also say what to do."""

import itertools
import re
from collections.abc import Iterator, Sequence

from runner.config import Job
from runner.verify.trace import Difference, Leaf, Trace

HASH_ORDER = (
    "The order of a set, or hash() of a string, changes from one process to the next: with the same PYTHONHASHSEED, "
    "two runs agree. Use sorted() on the set, and zlib.crc32 in place of hash()."
)
CANNOT_SAVE = "A checkpoint may be taken after any step, so each state_dict() must work from the first step on."

_MAX_CAUSES = 6
_STATE_DICT = "Save it in state_dict(), and restore it in load_state_dict()."
_ADVICE = {
    "model": "Make it a buffer, or save it with get_extra_state() and set_extra_state().",
    "optimizer": "The optimizer's state_dict() and load_state_dict() must cover it, with any optimizer that it wraps.",
    "dataset": "A map-style dataset is not saved, so make a row depend only on its number and the global generators.",
    "collate": "A collate function is not saved, so make a batch depend only on its rows and the global generators.",
    "schedule": "Compute the value from n alone, or give the curve state_dict() and load_state_dict().",
    "global": "No checkpoint holds a module's globals or a class's attributes. Move it into an object's state_dict().",
}
_ADVICE_BY_KIND = {
    "generator": "Draw from the global generators, or save its state in a state_dict().",
    "buffer": "It is a buffer with persistent=False, so make it persistent.",
    "flag": "No checkpoint holds this flag, so set it from run.step in on_before_step.",
    "link": "Loading replaces an optimizer's param_groups. Share them again at the end of load_state_dict().",
    "iterator": "No checkpoint holds an iterator's position. Choose its item from a count of steps that you save.",
    "clock": "It looks like a reading of the clock. Count steps instead.",
}
_ENTROPY = {
    "reads the clock": r"\b(time|monotonic|perf_counter|process_time)(_ns)?\(\)|\.(now|utcnow|today)\(",
    "makes a generator without a seed": r"\b(default_rng|Random|RandomState|SeedSequence|seed)\((None)?\)",
    "reads a value that no seed fixes": r"\b(urandom|SystemRandom|uuid[14]|getpid|secrets\.\w+)\(",
}


def lost_state(attempts: Sequence[Trace]) -> list[tuple[str, Leaf, str]]:
    """Each value that a resume did not bring back, the latest pause's first: its path, itself, and what happened."""
    lost: dict[str, tuple[str, Leaf, str]] = {}
    for paused, resumed in reversed(list(itertools.pairwise(attempts))):
        still_there = {holder for path in resumed.at_start for holder in _holders(path)}
        for path, leaf in paused.at_pause.items() if resumed.at_start else ():
            after = leaf if resumed.flags_in_first_step.get(path) == leaf else resumed.at_start.get(path)
            # An object that is wholly gone, such as a teacher that was copied in the first step, counts once.
            if after is None and (gone := next((name for name in _holders(path) if name not in still_there), None)):
                lost.setdefault(gone, (gone, Leaf("", "value", leaf.part, ""), "is not restored"))
            elif after is None or after.text != leaf.text:
                change = "is not restored"
                if after and leaf.kind in ("value", "flag", "iterator") and after.kind == leaf.kind:
                    change = f"was {leaf.text} at the pause after step {paused.last_step}, and {after.text} on resuming"
                lost.setdefault(path, (path, leaf, change))
    # A container stands for its items, and a tensor tells more than the length of what holds it.
    by_container: dict[str, tuple[str, Leaf, str]] = {}
    for path, leaf, change in sorted(lost.values(), key=lambda item: item[0].endswith(" (its length)")):
        by_container.setdefault(_container(path), (path, leaf, change))
    return sorted(by_container.values(), key=lambda item: item[1].kind == "clock")


def _holders(path: str) -> list[str]:
    """The attributes on the way to a value, outermost first: task.teacher.head.bias is in task.teacher and its head."""
    names = _container(path).split(".")
    return [".".join(names[:count]) for count in range(2, len(names))]


def resume_causes(job: Job, unbroken: Trace, attempts: Sequence[Trace], difference: Difference | None) -> list[str]:
    lost, resumed = lost_state(attempts), attempts[-1]
    step = difference.step if difference else resumed.last_step
    causes = [f"{_subject(path, leaf)} {change}.\n  {_advice(leaf)}" for path, leaf, change in lost]
    is_in_the_data = any(leaf.part in ("dataset", "collate", "stream") for _, leaf, _ in lost)
    if _batch_differs(unbroken, resumed, step) and not is_in_the_data:
        causes[:0] = _sampler_causes(job)
        causes.append(
            "The batches differ, so the dataset or its collate function has state. A stream's state_dict() must hold "
            "its position, updated before each yield. A map-style dataset must keep no counter or generator."
        )
    if not causes and difference and difference.only_logged and difference.step == resumed.first_step + 1:
        causes.append("A callback logs in on_start, which fires again at each resume. Log there only if run.step is 0.")
    if not causes and step in resumed.generators and resumed.generators[step] != unbroken.generators.get(step):
        causes.append(
            "The global generators have been drawn from a different number of times. Look for code that draws or "
            "seeds once in each process, such as a lazy set-up or an import within a step."
        )
    if not causes and not difference and resumed.failure and resumed.failure.kind != "machine":
        causes.append(
            "The error above. Look for a load_state_dict() that does not restore what state_dict() gave, and for work "
            "that on_start does again at each resume."
        )
    return _limited(causes) or [
        "No lost value was found in your objects. Look for state in a library, an iterator or a file, and for work "
        "that on_start does again at each resume."
    ]


def rerun_causes(job: Job, one: Trace, other: Trace, difference: Difference) -> list[str]:
    causes = []
    for path, leaf in one.at_start.items():
        if leaf.kind == "generator" and other.at_start.get(path, leaf).text != leaf.text:
            causes.append(f"{_subject(path, leaf)} has no fixed seed.\n  Draw from the global generators instead.")
    causes = causes or list(_entropy_in_sources(job))
    if _batch_differs(one, other, difference.step):
        causes += [*_sampler_causes(job), "The batches differ, so look in the dataset and its collate function."]
    if difference.only_logged:
        causes.append("The weights are the same. If the value is a timing, log it under a name that starts with time/.")
    if not one.device.startswith("cpu"):
        fix = "Look for one in your own code." if job.config.run.deterministic else "Set run.deterministic=true."
        causes.append(f"A kernel on {one.device} may not be deterministic. {fix}")
    return _limited(causes) or [
        "Look for a generator without a seed, the clock, a set of objects (ordered by their addresses), threads, "
        "or a file that the first run changed."
    ]


def _sampler_causes(job: Job) -> list[str]:
    """Call this if the batches differ."""
    cause = (
        "Your sampler may give another order. It is made anew for each epoch and never saved.\n"
        "  Draw from the global generators, or take its `seed` argument for a generator of your own."
    )
    return [cause] if job.config.sampler.kind == "custom" else []


def _entropy_in_sources(job: Job) -> Iterator[str]:
    for name, file in job.code.files.items() if job.code else ():
        for number, line in enumerate((file.source or b"").decode(errors="replace").split("\n"), start=1):
            for what, pattern in _ENTROPY.items():
                if re.search(pattern, line.partition("#")[0]):
                    yield f"{name}:{number} {what}: {line.strip()[:100]!r}"


def _batch_differs(one: Trace, other: Trace, until: int) -> bool:
    return any(one.batches.get(step, batch) != batch for step, batch in other.batches.items() if step <= until)


def _container(path: str) -> str:
    return re.sub(r"(?<!callbacks)\[.*| \(its length\)", "", path)


def _subject(path: str, leaf: Leaf) -> str:
    noun = {"generator": "The private generator", "tensor": "The tensor"}.get(leaf.kind, "The attribute")
    if leaf.part == "global":
        return f"The global {'generator ' if leaf.kind == 'generator' else ''}{path}"
    return f"{noun} {path}" + (f" (in {leaf.owner})" if leaf.owner else "")


def _advice(leaf: Leaf) -> str:
    has_own_advice = leaf.part in ("dataset", "collate") or (leaf.part, leaf.kind) == ("stream", "iterator")
    by_kind = None if has_own_advice else _ADVICE_BY_KIND.get(leaf.kind)
    return by_kind or _ADVICE.get(leaf.part, _STATE_DICT)


def _limited(causes: list[str]) -> list[str]:
    more = len(causes) - _MAX_CAUSES
    return [*causes[:_MAX_CAUSES], f"And {more} more."] if more > 1 else causes
