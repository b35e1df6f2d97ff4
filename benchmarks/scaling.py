"""Measures how a fixed search without a time budget scales with the node count and the image count.

    python benchmarks/scaling.py nodes ../shared/data/figshare/labels.csv
    python benchmarks/scaling.py nodes ../shared/data/figshare/labels.csv \\
        --space benchmarks/spaces/scaling-short.yaml
    python benchmarks/scaling.py images ../shared/data/figshare/labels.csv

Each node is pinned to one core, and the driver to the head node's core. The nodes share a temporary
directory, unless --storage names another one or an S3 URL. Any other flag is passed on to the search.
"""

import argparse
import os
import tempfile
import uuid
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from process_monitor import TUMORBOARD_EXECUTABLE, measure_command

from tumorboard.cluster.loopback import LOOPBACK_ENVIRONMENT, disable_metadata_queries
from tumorboard.runs.run import USAGE_FILE
from tumorboard.storage.path import StoragePath

SPACE_PATH = Path(__file__).parent / "spaces/scaling.yaml"
SEARCH_COMMAND = [TUMORBOARD_EXECUTABLE, "search", "--test-fold=1", "--name=run", f"--space={SPACE_PATH}"]
WITHOUT_DINO_FLAGS = [f"--set=members.dino-{head}=null" for head in ("attention", "linear", "knn")]
WARPS_PER_IMAGE = 10
RAY_ENVIRONMENT = LOOPBACK_ENVIRONMENT | {"RAY_worker_niceness": "0"}


def measure_node_scaling(table_path: Path, work_directory: Path, storage_root: str, flags: list[str]) -> None:
    os.environ.update(RAY_ENVIRONMENT, RAY_AUTH_TOKEN=uuid.uuid4().hex, RAY_TMPDIR=str(work_directory))
    driver_environment = dict(os.environ)
    disable_metadata_queries(work_directory)
    os.environ["HOME"] = str(work_directory)
    from ray.cluster_utils import Cluster

    cores, durations = sorted(os.sched_getaffinity(0)), []
    for node_count in (1, 2):
        cluster, storage = Cluster(), f"{storage_root}/{uuid.uuid4().hex}"
        for index in range(node_count):  # a node's processes inherit the affinity and the scratch directory
            os.sched_setaffinity(0, [cores[index]])
            os.environ["TUMORBOARD_SCRATCH"] = str(work_directory / f"node{index}")
            cluster.add_node(num_cpus=1, include_dashboard=False)
        os.sched_setaffinity(0, cores[:1])
        env = driver_environment | {
            "RAY_ADDRESS": cluster.address,
            "TUMORBOARD_SCRATCH": str(work_directory / "node0"),
        }
        try:
            command = [*SEARCH_COMMAND, f"--data={table_path}", f"--storage={storage}", *flags]
            seconds, _ = measure_command(command, env)
        finally:
            cluster.shutdown()
        durations.append(seconds)
        busy_seconds = read_busy_seconds(storage)
        speedup, idle_fraction = durations[0] / seconds, 1 - busy_seconds.total() / (node_count * seconds)
        print(f"{node_count} nodes: {seconds:.0f} s, speedup {speedup:.2f}, {idle_fraction:.0%} idle")
        print_busy_seconds(busy_seconds)


def write_warped_dataset(table: pd.DataFrame, output_directory: Path) -> Path:
    """Write elastic warps of each slice under its patient's ID, and return the path of their table."""
    rng = np.random.default_rng(0)
    for row_index, path in enumerate(table["path"]):
        image = np.asarray(cv2.imread(path, cv2.IMREAD_GRAYSCALE))
        size = image.shape[::-1]
        grid = np.stack(np.meshgrid(*map(np.arange, size)), -1).astype(np.float32)
        for warp_index in range(WARPS_PER_IMAGE):
            displacements = cv2.resize(rng.normal(0, warp_index, (6, 6, 2)).astype(np.float32), size)
            warped = cv2.remap(image, grid + displacements, None, cv2.INTER_LINEAR)
            cv2.imwrite(str(output_directory / f"{row_index * WARPS_PER_IMAGE + warp_index}.jpg"), warped)
    warped_table = table.loc[table.index.repeat(WARPS_PER_IMAGE)]
    warped_table["path"] = [f"{index}.jpg" for index in range(len(warped_table))]
    warped_table.to_csv(output_directory / "warped.csv", index=False)
    return output_directory / "warped.csv"


def measure_image_scaling(
    table_path: Path, work_directory: Path, storage_root: str, flags: list[str]
) -> None:
    table = pd.read_csv(table_path, dtype=str)
    warped_table_path = write_warped_dataset(table, work_directory)
    for path, image_count in ((table_path, len(table)), (warped_table_path, WARPS_PER_IMAGE * len(table))):
        storage = f"{storage_root}/{uuid.uuid4().hex}"
        seconds, peak_gb = measure_command(
            [*SEARCH_COMMAND, *WITHOUT_DINO_FLAGS, f"--data={path}", f"--storage={storage}", *flags]
        )
        feature_files = StoragePath.from_location(f"{storage}/cache/features").list_files()
        features_gb = sum(file.size for file in feature_files) / 1e9
        print(f"{image_count} images: {seconds:.0f} s, peak {peak_gb:.1f} GB, features {features_gb:.1f} GB")
        print_busy_seconds(read_busy_seconds(storage))


def read_busy_seconds(storage: str) -> Counter[str]:
    """Return the workers' busy seconds by task type, summed over the nodes."""
    usage_by_node = StoragePath.from_location(storage).read_json(f"run/{USAGE_FILE}")
    return sum(map(Counter, usage_by_node.values()), Counter[str]())


def print_busy_seconds(busy_seconds: Counter[str]) -> None:
    entries = [f"{task_type} {seconds:.0f}" for task_type, seconds in busy_seconds.items()]
    print("  worker seconds:", ", ".join(entries), flush=True)


def main() -> None:
    benchmarks = {"nodes": measure_node_scaling, "images": measure_image_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("table_path", type=Path)
    parser.add_argument("--storage")
    arguments, flags = parser.parse_known_args()
    table = pd.read_csv(arguments.table_path, dtype=str).drop(columns="mask", errors="ignore")
    table["path"] = [str(arguments.table_path.resolve().parent / path) for path in table["path"]]
    with tempfile.TemporaryDirectory() as work_directory:
        table_path = Path(work_directory, "labels.csv")
        table.to_csv(table_path, index=False)
        storage_root = arguments.storage or f"{work_directory}/runs"
        benchmarks[arguments.benchmark](table_path, Path(work_directory), storage_root, flags)


if __name__ == "__main__":
    main()
