"""Runs a command as a subprocess and measures its wall time and peak memory."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

TUMORBOARD_EXECUTABLE = str(Path(sys.executable).with_name("tumorboard"))
SAMPLING_INTERVAL_SECONDS = 0.5


def measure_command(command: Sequence[object], env: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Return the wall time in seconds, and the peak resident memory in GB summed over the process tree."""
    arguments = list(map(str, command))
    start_time, peak_bytes = time.monotonic(), 0
    process = psutil.Popen(arguments, stdout=sys.stderr, env=env)
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        with suppress(psutil.TimeoutExpired):
            process.wait(SAMPLING_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return time.monotonic() - start_time, peak_bytes / 1e9
