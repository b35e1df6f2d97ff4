"""Measures the audit's duplicate detection, and its time and memory.

python benchmarks/audit.py copies ../shared/data
python benchmarks/audit.py scale ../shared/data
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from process_monitor import TUMORBOARD_EXECUTABLE, measure_command

WARPS_PER_IMAGE = 10


def run_audit(source: Path, work_directory: Path) -> tuple[pd.DataFrame, float, float]:
    """Audit `source` with an empty cache. Return its image table, the seconds and the peak memory in GB."""
    output_directory = Path(tempfile.mkdtemp(dir=work_directory))
    flags = [f"--out={output_directory}", f"--storage={output_directory}"]
    seconds, peak_gb = measure_command([TUMORBOARD_EXECUTABLE, "audit", source, *flags])
    return pd.read_parquet(output_directory / "images.parquet"), seconds, peak_gb


def write_figshare_table(data_directory: Path, columns: list[str], work_directory: Path) -> Path:
    table = pd.read_csv(data_directory / "figshare/labels.csv", dtype=str)
    table["path"] = f"{data_directory}/figshare/" + table["path"]
    table_path = work_directory / "table.csv"
    table[columns].to_csv(table_path, index=False)
    return table_path


def measure_duplicate_recall(data_directory: Path, work_directory: Path) -> None:
    """In crystal-sample, a file's stem is that of its original plus a 4-character suffix that ends in `_`."""
    paths = sorted((data_directory / "crystal-sample").glob("*/*.jpg"))
    anonymized_directory = work_directory / "crystal"
    anonymized_directory.mkdir()
    anonymized_paths = {
        path.stem: str(shutil.copyfile(path, anonymized_directory / f"{index}.jpg"))
        for index, path in zip(np.random.default_rng(0).permutation(len(paths)), paths, strict=True)
    }
    duplicate_groups = run_audit(anonymized_directory, work_directory)[0].set_index("path")["copy_group"]
    is_detected = [
        duplicate_groups[path] == duplicate_groups[anonymized_paths[stem[:-4]]]
        for stem, path in anonymized_paths.items()
        if stem.endswith("_")
    ]
    print(
        f"crystal-sample: {sum(is_detected)} of {len(is_detected)} duplicates match their original; "
        f"{duplicate_groups.nunique()} groups"
    )


def measure_false_duplicates(data_directory: Path, work_directory: Path) -> None:
    table_path = write_figshare_table(data_directory, ["path", "label"], work_directory)
    table = run_audit(table_path, work_directory)[0]
    table["patient"] = pd.read_csv(data_directory / "figshare/labels-families.csv", dtype=str)["patient"]
    is_mixed = table.groupby("copy_group")["patient"].transform("nunique") > 1
    print(f"figshare: {is_mixed.sum()} of {len(table)} slices share a copy_group with another patient")
    print(f"figshare: the largest inferred group has {table['group'].value_counts(normalize=True).max():.1%}")


def write_warped_dataset(source_directory: Path, output_directory: Path) -> None:
    """Write elastic warps of each image, from the identity to one too strong to count as a duplicate."""
    rng = np.random.default_rng(0)
    for path in sorted(source_directory.glob("*/*/*.jpg")):
        image = np.asarray(cv2.imread(str(path)))
        size = image.shape[1::-1]
        grid = np.stack(np.meshgrid(*map(np.arange, size)), -1).astype(np.float32)
        class_directory = output_directory / path.parent.relative_to(source_directory)
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(WARPS_PER_IMAGE):
            coarse_displacements = rng.normal(0, index / 2, (6, 6, 2)).astype(np.float32)
            displacements = cv2.resize(coarse_displacements, size, interpolation=cv2.INTER_CUBIC)
            warped = cv2.remap(image, grid + displacements, None, cv2.INTER_LINEAR)
            cv2.imwrite(str(class_directory / f"{path.stem}-{index}.jpg"), warped)


def measure_scaling(data_directory: Path, work_directory: Path) -> None:
    source_directory, warped_directory = data_directory / "nickparvar", work_directory / "large"
    write_warped_dataset(source_directory, warped_directory)
    for directory in (source_directory, warped_directory):
        table, seconds, peak_gb = run_audit(directory, work_directory)
        distinct_count = table["copy_group"].nunique()
        print(
            f"{len(table)} images, {distinct_count} distinct: {seconds:.0f} s, {peak_gb:.1f} GB", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["copies", "scale"])
    parser.add_argument("data_directory", type=Path)
    arguments = parser.parse_args()
    data_directory = arguments.data_directory.resolve()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        match arguments.benchmark:
            case "copies":
                measure_duplicate_recall(data_directory, work_directory)
                measure_false_duplicates(data_directory, work_directory)
            case "scale":
                measure_scaling(data_directory, work_directory)


if __name__ == "__main__":
    main()
