"""Reads and writes a model directory.

It holds JSON, safetensors and LightGBM's text format: no pickle, and no patient ID, source path or scan.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

from tumorboard import migrations
from tumorboard.data.options import DataOptions, SplitBy
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.errors import TumorboardError
from tumorboard.fusion.protocol import Fusion
from tumorboard.fusion.serialization import deserialize_fusion, serialize_fusion
from tumorboard.inference import MODEL_FILE
from tumorboard.inference.review_rule import ReviewRule
from tumorboard.inference.shap_reference import ShapReference
from tumorboard.models.member import Member, copy_members, load_members
from tumorboard.storage.checksums import CHECKSUMS_FILE, VerifiedDirectory, compute_checksum
from tumorboard.storage.path import StoragePath

FINGERPRINTS_FILE = "fingerprints.safetensors"
REFERENCE_FILE = "reference.safetensors"
SHARED_FILES = (FINGERPRINTS_FILE, REFERENCE_FILE)  # the same for all rows of a run


class ModelInfo(ReviewRule):
    """The content of model.json without `fusion` and `has_checksums`. The field names are stored."""

    format: int = migrations.MODEL_FORMAT
    name: str  # RUN@DIGEST
    row: str  # the name of its row in the run's leaderboard
    classes: tuple[str, ...]
    size: int  # the side length of a preprocessed image, in pixels
    channels: int
    heads: bool = True  # whether preprocessing crops an image to the head and normalizes its brightness
    series: tuple[str, ...] = ()  # the DICOM series that it was trained on
    sequences: SequenceLayout = ANY_SEQUENCES  # the MRI sequences and planes that it was trained on
    max_slices: int | None = None  # the maximum number of slices that its study rule reads
    split_by: SplitBy = "group"
    synthetic: bool  # whether it was trained on phantoms
    data_fingerprint: str
    settings: dict[str, Any]  # the run's resolved settings
    versions: dict[str, str]  # library versions by package name

    @property
    def data_options(self) -> DataOptions:
        """The `data` settings of the model's run."""
        return DataOptions.model_validate(self.settings.get("data", {}))

    @property
    def preprocessor(self) -> Preprocessor:
        """The preprocessing that the members were trained with."""
        return Preprocessor(self.size, self.channels, crop_to_head=self.heads)


def save_model(
    directory: StoragePath, info: ModelInfo, fusion: Fusion, source_directory: StoragePath
) -> None:
    """Write a complete model to `directory`, with its members copied from a run's or a model's directory.

    Raise TumorboardError if a copied file does not match its checksum in `source_directory`.
    """
    source = VerifiedDirectory.from_directory(source_directory)
    copy_members(source, directory, fusion.members)
    for key in filter(source.exists, SHARED_FILES):
        source.copy_to(directory, key)
    checksums = {key: source.get_checksum(key) for key in _list_copied_files(directory)}
    write_model(directory, info, fusion, checksums)


def write_model(
    directory: StoragePath, info: ModelInfo, fusion: Fusion, checksums: Mapping[str, str] | None = None
) -> None:
    """Write a model without its members. MODEL_FILE is written last, and marks the directory as complete.

    `checksums` covers the files that are already in `directory`.
    """
    fusion_content, fusion_files = serialize_fusion(fusion)
    content = {**info.model_dump(mode="json"), "fusion": fusion_content, "has_checksums": True}
    files = {**fusion_files, MODEL_FILE: json.dumps(content, indent=1).encode()}
    new_checksums = {key: compute_checksum(file_content) for key, file_content in files.items()}
    directory.write_json(CHECKSUMS_FILE, {**(checksums or {}), **new_checksums})
    for key, file_content in files.items():
        directory.write_bytes(key, file_content)


def write_run_checksums(run_directory: StoragePath) -> None:
    """Record the checksums of the files that `save_model` copies from `run_directory`, for every row."""
    keys = _list_copied_files(run_directory)
    run_directory.write_json(
        CHECKSUMS_FILE, {key: compute_checksum(run_directory.read_bytes(key)) for key in keys}
    )


def read_model(directory: StoragePath) -> tuple[ModelInfo, Fusion]:
    """Read what `write_model` wrote. Raise TumorboardError if it is damaged or has a newer format."""
    with translate_read_errors(directory):
        content = migrations.upgrade_model_info(directory.read_json(MODEL_FILE), directory)
        source = VerifiedDirectory.from_directory(directory, require_checksums=content.pop("has_checksums"))
        source.verify_files([MODEL_FILE])
        fusion = deserialize_fusion(content.pop("fusion"), source.read_bytes)
        return ModelInfo.model_validate(content), fusion


def load_verified_members(directory: StoragePath, names: Sequence[str]) -> list[Member]:
    """Load the named members. Raise TumorboardError if one of their files or of SHARED_FILES is damaged."""
    with translate_read_errors(directory):
        source = VerifiedDirectory.from_directory(directory)
        source.verify_files(SHARED_FILES)
        return load_members(source, names)


def read_reference(directory: StoragePath, members: Sequence[str], class_count: int) -> ShapReference:
    """Read the model's SHAP reference, or return a placeholder for `members` if it has none."""
    with translate_read_errors(directory):
        content = migrations.read_format2_file(directory, REFERENCE_FILE)
        if content is None:
            return ShapReference.create_placeholder(members, class_count)
        return ShapReference.from_bytes(content)


@contextmanager
def translate_read_errors(directory: StoragePath) -> Iterator[None]:
    """Turn the errors of missing or malformed files into a TumorboardError that names `directory`."""
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise TumorboardError(f"The model in {directory} is damaged or incomplete: {error}") from error


def _list_copied_files(directory: StoragePath) -> list[str]:
    """Return the keys of the members' files and of the SHARED_FILES in `directory`."""
    member_keys = [
        f"{subdirectory}/{name}"
        for subdirectory in ("members", "backbones")
        for name in (directory / subdirectory).list_names()
    ]
    return [*member_keys, *filter(directory.exists, SHARED_FILES)]
