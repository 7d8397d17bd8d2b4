"""Which of a sweep's trials other machines are training, according to the mirror."""

import time

from runner.mirror.remote import find_remote
from runner.mirror.store import StoreError, open_store
from runner.rundir.directory import RunDirectory
from runner.sweep.trials import Trial

_MAX_POLL_SECONDS = 15.0


class Leases:
    """The store is asked only about trials that were refused, and less often the longer they stay so."""

    def __init__(self) -> None:
        self._polls: dict[int, tuple[float, float]] = {}
        """By trial, when it was refused and when to ask next."""

    def __contains__(self, number: object) -> bool:
        return number in self._polls

    def note_refusal(self, trial: Trial) -> None:
        if trial.job.config.run.mirror:
            self._polls[trial.number] = (now := time.monotonic()), now + 0.5

    def is_held(self, trial: Trial) -> bool:
        if trial.number not in self._polls:
            return False
        (since, due), now, run = self._polls[trial.number], time.monotonic(), trial.job.config.run
        if now < due:
            return True
        self._polls[trial.number] = since, now + min(0.5 + (now - since) / 10, _MAX_POLL_SECONDS)
        try:
            found = find_remote(open_store(str(run.mirror)), RunDirectory(trial.directory).id)
        except StoreError:
            found = None  # The trial's own start waits for the store, or says what is wrong.
        if found and found[0].is_leased(found[1]):
            return True
        del self._polls[trial.number]
        return False
