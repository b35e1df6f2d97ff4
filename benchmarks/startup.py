"""Times a search in an empty storage from its command to each stage, until the first member starts.

python benchmarks/startup.py --data DATA [OTHER FLAGS OF SEARCH]
"""

import signal
import subprocess
import sys
import tempfile
import time


def main() -> None:
    with tempfile.TemporaryDirectory() as storage:
        start_time, has_plan = time.monotonic(), False
        command = ["tumorboard", "search", "--storage", storage, *sys.argv[1:]]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            for line in process.stderr:
                print(f"{time.monotonic() - start_time:5.1f} s  {line.rstrip()[:150]}", flush=True)
                if has_plan and line.startswith("["):
                    process.send_signal(signal.SIGINT)
                    process.communicate()
                    break
                has_plan |= line.startswith("Plan for")


if __name__ == "__main__":
    main()
