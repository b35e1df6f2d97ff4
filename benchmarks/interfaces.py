"""Times each command, Python function and HTTP route that has no time budget, on a small and a large input.

    python benchmarks/interfaces.py RUN LABELS.csv DICOM_DIRECTORY --storage DIRECTORY

RUN must have been searched on LABELS.csv. The benchmark promotes it and scores its explanations, so pass a
copy of its storage.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from PIL import Image
from process_monitor import TUMORBOARD_EXECUTABLE
from serving import start_server

import tumorboard

SMALL_COUNT = 60
LARGE_COUNT = 500
BATCH_SIZE = 64
LARGE_IMAGE_SIZE = 4096
SECTIONS = ("commands", "series", "python", "routes")

type Operation = Callable[[], object]


def measure_seconds(operation: Operation) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def print_timings(label: str, *operations: Operation, repeat_count: int = 1) -> None:
    """Print a Markdown table row with the median seconds of each operation."""
    medians = [
        statistics.median(measure_seconds(operation) for _ in range(repeat_count)) for operation in operations
    ]
    cells = [f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}" for seconds in medians]
    print("|", " | ".join([label, *cells]), "|", flush=True)


def bind_command(*arguments: object) -> Operation:
    command = [TUMORBOARD_EXECUTABLE, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def time_commands(
    run: str, table_path: Path, images: Sequence[Path], large_image: Path, storage: str, work_directory: Path
) -> None:
    def bind(*arguments: object) -> Operation:
        return bind_command(*arguments, "--storage", storage)

    table = pd.read_csv(table_path, usecols=["path", "label", "patient"])
    table["path"] = [table_path.parent / path for path in table["path"]]
    sample_paths = [work_directory / "small.csv", work_directory / "large.csv"]
    for path, row_count in zip(sample_paths, (SMALL_COUNT, LARGE_COUNT), strict=True):
        table.sample(row_count, random_state=0).to_csv(path, index=False)
    sizes = f"{SMALL_COUNT}; {LARGE_COUNT} images"
    print_timings(
        f"audit: {sizes}",
        *(bind("audit", path, "--out", work_directory / path.stem) for path in sample_paths),
    )
    print_timings(f"evaluate: {sizes}", *(bind("evaluate", run, path) for path in sample_paths))
    print_timings(
        f"predict: 1; {LARGE_COUNT} images", bind("predict", run, images[0]), bind("predict", run, *images)
    )
    print_timings(
        f"explain: 1; {BATCH_SIZE} images",
        *(bind("explain", run, *images[:count], "--out", work_directory) for count in (1, BATCH_SIZE)),
    )
    print_timings(
        "report: small; large",
        *(
            bind("report", run, path, "--out", work_directory / "report.pdf")
            for path in (images[0], large_image)
        ),
    )
    scoring_arguments = ("score-explanations", run, "--data", table_path, "--method=gradcam")
    print_timings(
        "score-explanations, the cheap methods: 1; 4 images",
        *(bind(*scoring_arguments, "--images", count) for count in (1, 4)),
    )
    print_timings(
        "leaderboard; with --html",
        bind("leaderboard"),
        bind("leaderboard", "--html", work_directory / "leaderboard.html"),
    )
    for arguments in (["promote", run], ["card", run], ["review"], ["weights", "--space=student"], ["cache"]):
        print_timings(arguments[0], bind(*arguments))


def time_series_command(dicom_directory: Path, work_directory: Path) -> None:
    copies_directory = work_directory / "dicom"
    for index in range(LARGE_COUNT):
        shutil.copytree(dicom_directory, copies_directory / str(index))
    print_timings(
        f"series: the directory; {LARGE_COUNT} copies of it",
        bind_command("series", dicom_directory),
        bind_command("series", copies_directory),
    )


def time_python_api(run: str, small_image: Path, large_image: Path, storage: str) -> None:
    print_timings("load", partial(tumorboard.load, run, storage), repeat_count=3)
    model = tumorboard.load(run, storage)
    functions: dict[str, Callable[[Path], object]] = {
        "predict": model.predict,
        "explain": model.explain,
        "report": partial(tumorboard.report, model),
    }
    for name, function in functions.items():
        operations = partial(function, small_image), partial(function, large_image)
        print_timings(f"{name}(): small; large", *operations, repeat_count=3)


def time_routes(run: str, images: Sequence[Path], large_image: Path, storage: str) -> None:
    def bind_post(route: str, *paths: Path) -> Operation:
        files = [("file", path.read_bytes()) for path in paths]
        return lambda: client.post(route, files=files).raise_for_status()

    def bind_get(route: str) -> Operation:
        return lambda: client.get(route).raise_for_status()

    with start_server(TUMORBOARD_EXECUTABLE, "serve", run, "--storage", storage) as (client, _):
        for route in ("/predict", "/explain", "/report"):
            operations = bind_post(route, images[0]), bind_post(route, large_image)
            print_timings(f"{route}: small; large", *operations, repeat_count=3)
        print_timings(
            f"/predict/batch: 1; {BATCH_SIZE} images",
            *(bind_post("/predict/batch", *images[:count]) for count in (1, BATCH_SIZE)),
            repeat_count=3,
        )
        for route in ("/", "/health", "/ready", "/model", "/card", "/metrics", "/openapi.json"):
            print_timings(route, bind_get(route), repeat_count=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("table_path", type=Path)
    parser.add_argument("dicom_directory", type=Path)
    parser.add_argument("--storage", required=True)
    parser.add_argument("--only", dest="sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    run, storage, table_path = arguments.run, arguments.storage, arguments.table_path.resolve()
    sampled_paths = pd.read_csv(table_path)["path"].sample(LARGE_COUNT, random_state=0)
    images = [table_path.parent / path for path in sampled_paths]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        large_image = work_directory / "large.png"
        Image.open(images[0]).resize((LARGE_IMAGE_SIZE, LARGE_IMAGE_SIZE)).save(large_image)
        print("| seconds | small | large |\n|---|---|---|")
        if "commands" in arguments.sections:
            time_commands(run, table_path, images, large_image, storage, work_directory)
        if "series" in arguments.sections:
            time_series_command(arguments.dicom_directory, work_directory)
        if "python" in arguments.sections:
            time_python_api(run, images[0], large_image, storage)
        if "routes" in arguments.sections:
            time_routes(run, images, large_image, storage)


if __name__ == "__main__":
    main()
