"""Chooses the input for the commands that a finished search suggests."""

from collections.abc import Iterable
from pathlib import Path

from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.inference import MODEL_FILE
from tumorboard.runs.run import EXAMPLE_FILE, SOURCES_FILE, SPLIT_FILE, Run
from tumorboard.storage.path import S3_PREFIX

IMAGE_PLACEHOLDER = "IMAGE"
STUDY_PLACEHOLDER = "STUDY"


def find_example_input(run: Run) -> str:
    """Return the path of a test image or study, or a placeholder if no readable path names exactly one."""
    if run.directory.exists(EXAMPLE_FILE):
        return (run.directory / EXAMPLE_FILE).url if run.storage.is_local else IMAGE_PLACEHOLDER
    source = Path(run.directory.read_json(SOURCES_FILE)[0] if run.directory.exists(SOURCES_FILE) else ".")
    data_directory = source if source.is_dir() else source.parent
    split = run.directory.read_table(SPLIT_FILE)
    row = split[split["side"] == "test"].iloc[0]
    path, is_in_case = row["path"], split["case"] == row["case"]
    layout = SequenceLayout.model_validate(run.model_directory.read_json(MODEL_FILE).get("sequences", {}))
    has_sequence_files = layout.is_stacked and not layout.volume_names
    if has_sequence_files or split["path"][is_in_case].nunique() > 1:
        directory = find_study_directory(split["path"][is_in_case], split["path"][~is_in_case])
        is_readable = directory and (data_directory / directory).is_dir()
        return str(data_directory / directory) if directory and is_readable else STUDY_PLACEHOLDER
    if (data_directory / path).exists():
        return str(data_directory / path)
    return path if path.startswith(S3_PREFIX) else IMAGE_PLACEHOLDER


def find_study_directory(paths: Iterable[str], other_paths: Iterable[str]) -> Path | None:
    """Return the highest directory that contains all `paths` and none of `other_paths`, or None."""
    common_directories = set.intersection(*(set(Path(path).parents) for path in paths))
    other_directories = {directory for path in set(other_paths) for directory in Path(path).parents}
    return min(common_directories - other_directories, key=lambda path: len(path.parts), default=None)
