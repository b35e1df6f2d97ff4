"""Temporary changes to this process's environment variables, signal handlers and garbage collector."""

import gc
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` until the block ends."""
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Skip garbage collection in a block that imports large libraries, where it takes 13% of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # with `unfreeze`, this moves the new objects to the oldest generation without a scan
            gc.unfreeze()
            gc.enable()


@contextmanager
def preserve_signal_handlers(ignore_signals: bool = False) -> Iterator[None]:
    """Restore the SIGINT and SIGTERM handlers after the block, and optionally ignore both signals in it.

    `ray.init` installs a SIGTERM handler that would end the process without any clean-up.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
                if ignore_signals:
                    signal.signal(signal_number, signal.SIG_IGN)
        yield
