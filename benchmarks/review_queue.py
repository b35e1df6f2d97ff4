"""Times the review routes of a real server whose queue has 50,000 cases, a tenth of them settled.

    python benchmarks/review_queue.py RUN_DIRECTORY [--cases COUNT] [--storage URL]

The queue is written to a temporary directory, or to the empty storage at URL.
"""

import argparse
import os
import secrets
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

from process_monitor import TUMORBOARD_EXECUTABLE
from serving import start_server

from tumorboard.inference.predictions import Prediction
from tumorboard.serving.review_case import Decision, ReviewCase
from tumorboard.serving.review_queue import ReviewQueue
from tumorboard.serving.served_record import SERVED_DIRECTORY
from tumorboard.storage.path import StoragePath

PAGE_SIZE = 25
REPEAT_COUNT = 9
SETTLED_INTERVAL = 10
PREDICTION = Prediction(
    path=None,
    model="benchmark@0",
    label="glioma",
    probabilities={"glioma": 0.5, "meningioma": 0.3, "pituitary": 0.2},
    entropy=1.03,
    disagreement=0.1,
    unfamiliarity=0.5,
    prediction_set=["glioma", "meningioma"],
    needs_review=True,
    review_reasons=["several_classes_plausible"],
)


def write_queue(storage: StoragePath, case_count: int) -> None:
    """Write the queue's files directly, because flushing each one to the disk would take minutes."""
    directory, now = storage / SERVED_DIRECTORY, datetime.now(UTC)
    decision = Decision(action="settle", time=now, label="glioma").model_dump_json().encode()
    if storage.is_local:
        for name in ("cases", "decisions"):
            directory.filesystem.makedirs((directory / name).url)

    def write_case(index: int) -> None:
        case = ReviewCase(
            id=secrets.token_hex(12),
            time=now - timedelta(minutes=index),
            route="predict",
            case_id=f"case {index}",
            input_sha256=secrets.token_hex(32),
            prediction=PREDICTION,
            slices=[],
        )
        directory.filesystem.pipe_file(f"{directory}/cases/{case.id}.json", case.model_dump_json().encode())
        if index % SETTLED_INTERVAL == 0:
            directory.filesystem.pipe_file(f"{directory}/decisions/{case.id}-1.json", decision)

    with ThreadPoolExecutor(1 if storage.is_local else 10) as executor:
        list(executor.map(write_case, range(case_count)))


def time_first_page(label: str, storage: StoragePath) -> None:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    ReviewQueue(storage).read_page("open", 0, PAGE_SIZE)
    duration, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    print(f"{label}: {duration:.3f} s ({cpu_seconds:.3f} CPU s)")


def time_routes(run_directory: str, storage: StoragePath, case_count: int) -> None:
    review_key = os.environ["TUMORBOARD_REVIEW_KEY"] = secrets.token_hex(16)
    with start_server(TUMORBOARD_EXECUTABLE, "serve", run_directory, "--storage", storage.url) as (client, _):

        def time_requests(label: str, method: str, routes: list[str], body: Any = None) -> Any:
            durations = []
            for route in routes:
                start_time = time.perf_counter()
                response = client.request(method, route, headers={"X-API-Key": review_key}, json=body)
                durations.append(time.perf_counter() - start_time)
                response.raise_for_status()
            print(f"{label}: median {statistics.median(durations):.3f} s, maximum {max(durations):.3f} s")
            return response.json()

        offsets = [case_count * index // (2 * REPEAT_COUNT) for index in range(REPEAT_COUNT)]
        pages = [f"/review?limit={PAGE_SIZE}&offset={offset}" for offset in offsets]
        cases = time_requests(f"A page of {PAGE_SIZE} cases", "GET", pages)
        time_requests("The summary", "GET", ["/review/summary"] * REPEAT_COUNT)
        time_requests("Settling", "POST", [f"/review/{case['id']}/settle" for case in cases], {"label": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory")
    parser.add_argument("--cases", dest="case_count", type=int, default=50_000)
    parser.add_argument("--storage")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        storage = StoragePath.from_location(arguments.storage or temporary_directory)
        write_queue(storage, arguments.case_count)
        time_first_page("Building the index, once", storage)
        time_first_page("The first page of a new process", storage)
        time_routes(arguments.run_directory, storage, arguments.case_count)


if __name__ == "__main__":
    main()
