"""`verify` without new processes, whose start takes far longer than a few steps."""

import pickle
import sys

from runner.verify import worker
from runner.verify.processes import Processes


def attempt_in_this_process(monkeypatch, module):
    """Each attempt imports the user's module anew. Only the order of sets is the same in all of them."""

    def record(self, job, plan, hash_seed):
        sys.modules.pop(module, None)
        return worker.record(*pickle.loads(pickle.dumps((job, plan))))

    monkeypatch.setattr(Processes, "prestart", lambda self, hash_seeds: None)
    monkeypatch.setattr(Processes, "record", record)
