"""Reads the names of the volumes in a 4D file from a JSON file beside it."""

import json
from pathlib import Path

from tumorboard.data.decoder import remove_scan_suffix
from tumorboard.errors import TumorboardError

DATASET_FILE = "dataset.json"  # of the Medical Segmentation Decathlon and of nnU-Net
NO_PATH = Path()  # stands for a file of which only the content is known
_NAME_KEYS = ("channel_names", "modality")
_MAX_DIRECTORY_LEVELS = 3  # the file's directory, and those above it
_MAX_JSON_BYTES = 2**24


def read_volume_names(path: Path, volume_count: int) -> tuple[str, ...]:
    """Return the names that `path`'s own JSON file or the nearest DATASET_FILE lists, or () if none does."""
    if path == NO_PATH:
        return ()
    own_file = path.with_name(f"{remove_scan_suffix(path.name)}.json")
    directories = path.absolute().parents[:_MAX_DIRECTORY_LEVELS]
    for file in (own_file, *(directory / DATASET_FILE for directory in directories)):
        if not file.is_file() or file.stat().st_size > _MAX_JSON_BYTES:
            continue
        try:
            content = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise TumorboardError(
                f"{file.name}, which may name the volumes of {path.name}, is invalid: {error}."
            ) from None
        for key in _NAME_KEYS if isinstance(content, dict) else ():
            if not isinstance(names := content.get(key), dict | list):
                continue
            names = dict(enumerate(names)) if isinstance(names, list) else names
            names_by_index = {str(index): str(name) for index, name in names.items()}
            if set(names_by_index) == set(map(str, range(volume_count))):
                return tuple(names_by_index[str(index)] for index in range(volume_count))
            raise TumorboardError(
                f"{path.name} has {volume_count} volumes, but {key} in {file.name} does not name the "
                f"volumes 0 to {volume_count - 1}."
            )
    return ()
