"""Protects the deletion of temporary files, which may be scans, from Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver a SIGINT or SIGTERM that arrives during the block only after the block has ended.

    Outside the main thread it has no effect, because Python runs signal handlers only in the main thread.
    """
    received_signals: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
                    signal.signal(signal_number, lambda number, _frame: received_signals.append(number))
            yield
    finally:
        for received_signal in received_signals:
            signal.raise_signal(received_signal)
