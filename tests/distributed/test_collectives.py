import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from runner.distributed.collectives import ProcessGroups
from runner.distributed.world import World


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this policy")
def test_gloos_threads_preempt_no_other_and_the_callers_policy_stays(monkeypatch):
    try:
        for policy in os.SCHED_BATCH, os.SCHED_OTHER:
            os.sched_setscheduler(0, policy, os.sched_param(0))
    except OSError:
        pytest.skip("this process may not choose its policy")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it.
    before = set(Path("/proc/self/task").iterdir())
    groups = ProcessGroups(World(), dist.HashStore())
    try:
        started = set(Path("/proc/self/task").iterdir()) - before
        assert {os.sched_getscheduler(int(thread.name)) for thread in started} == {os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
    finally:
        groups.close()
