import os
import signal
import threading

import pytest

from runner.signals import STOP_SIGNALS, deferring_stop_signals, handling_stop_signals


def handlers():
    return [signal.getsignal(signum) for signum in STOP_SIGNALS]


def test_the_handlers_are_restored_after_an_error():
    before = handlers()
    with pytest.raises(KeyError), handling_stop_signals(signal.SIG_IGN):
        raise KeyError(handlers())
    assert handlers() == before


@pytest.mark.parametrize("first", STOP_SIGNALS)
def test_the_first_signal_is_deferred_and_a_further_ctrl_c_is_not(first, request):
    inherited = signal.signal(first, signal.SIG_DFL)  # Under nohup, SIGHUP is ignored, and runner leaves it so.
    request.addfinalizer(lambda: signal.signal(first, inherited))
    outer, deferred = [], []
    with handling_stop_signals(lambda signum, _: outer.append(signum)), deferring_stop_signals(deferred.append):
        os.kill(os.getpid(), first)
        os.kill(os.getpid(), signal.SIGINT)
    assert (deferred, outer) == ([first], [signal.SIGINT])


def test_another_thread_changes_no_handler():
    seen = []

    def work():
        with deferring_stop_signals(print):
            seen.append(handlers())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [handlers()]
