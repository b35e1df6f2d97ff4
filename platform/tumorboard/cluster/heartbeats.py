"""Runs a search's heartbeats in a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

HEARTBEAT_INTERVAL_SECONDS = 2


@contextmanager
def repeat_heartbeat(send_heartbeat: Callable[[], None]) -> Iterator[None]:
    """Call `send_heartbeat` every `HEARTBEAT_INTERVAL_SECONDS` until the block ends."""
    stopped = threading.Event()

    def send_until_stopped() -> None:
        while not stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
            send_heartbeat()

    thread = threading.Thread(target=send_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(HEARTBEAT_INTERVAL_SECONDS)  # a call may be retrying an unreachable storage
