"""Runs `tumorboard distill` as a Ray job: ray job submit -- python jobs/distill.py RUN [FLAGS]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # This copy of the package is sent to the workers, so the cluster needs only its dependencies.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "platform"))
    from tumorboard.cli.main import main

    main(["distill", *sys.argv[1:]])
