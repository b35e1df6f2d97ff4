"""The manifest: a data set's slices, each with its label, patient and split."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.data.sequences.stack import SequenceStack

# A validation split counts as training data, because a search draws its own validation folds.
_SPLITS_BY_NAME = {
    **dict.fromkeys(["train", "training", "val", "valid", "validate", "validation", "dev"], "train"),
    **dict.fromkeys(["test", "testing", "tests", "holdout", "heldout"], "test"),
}
_SPLIT_NAME_SUFFIXES = ("", "set", "data", "dataset", "images", "imgs", "split", "dir")


def normalize_name(name: str) -> str:
    """Return the form in which labels and patient IDs are compared.

    It ignores letter case, Unicode form, unprintable characters, repeated or surrounding whitespace, `_`
    for a space, and trailing periods.
    """
    text = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    return "".join(filter(str.isprintable, " ".join(text.split()))).rstrip(".")


def encode_patient_ids(patients: Sequence[str]) -> np.ndarray | None:
    """Return an integer code for each patient ID, or None if any ID is empty."""
    if not all(patients):
        return None
    return np.unique(list(map(normalize_name, patients)), return_inverse=True)[1]


def parse_split_name(name: str) -> str:
    """Return "train" or "test" for a split name such as `Training`, `val` or `test_set`, else ""."""
    word = "".join(filter(str.isalnum, normalize_name(name)))
    for suffix in _SPLIT_NAME_SUFFIXES:
        if split := _SPLITS_BY_NAME.get(word.removesuffix(suffix)):
            return split
    return ""


@dataclass(frozen=True)
class ManifestEntry:
    """One labeled slice. Before `sources.slicing` has expanded it, `path` may be a volume or a directory.

    An empty string means that a value is unknown or does not apply.
    """

    path: Path
    label: str
    patient: str = ""
    split: str = ""  # "train" or "test", if the source defines a split
    fold: int | None = None
    mask: Path | None = None
    frame: int | None = None  # index in a multi-frame file
    subdirectory: str = ""  # the directory directly below the class directory that contains the file
    visit: str = (
        ""  # equal for slices that were acquired together, which are of one patient even without an ID
    )
    study: str = ""  # equal for slices that one label covers as a whole
    attributes: tuple[tuple[str, str], ...] = ()  # (name, value) for each known value, such as the site
    # Before `sources.slicing`: (sequence, path) for each sequence that the table's row names.
    sequence_paths: tuple[tuple[str, Path], ...] = ()
    stack: SequenceStack | None = None  # if it is set, `frame` is its slice, and `path` only one of its files

    @property
    def source(self) -> Path | SequenceStack:
        """What `open_scan` opens."""
        return self.stack or self.path

    @property
    def listed_paths(self) -> list[Path]:
        """The files and directories that a table's row names."""
        return list(
            dict.fromkeys([self.path, *(path for _, path in self.sequence_paths), *filter(None, [self.mask])])
        )

    @property
    def image_paths(self) -> list[Path]:
        """The files that the slice is computed from."""
        return [path for path in self.stack.files if isinstance(path, Path)] if self.stack else [self.path]


@dataclass
class SourceIndex:
    """The entries of one source, before all sources are merged into a `Manifest`."""

    entries: list[ManifestEntry]
    notes: list[str] = field(default_factory=list)
    read_errors: list[str] = field(default_factory=list)
    patient_column_error: str = ""  # is raised unless the files or their names provide the patient IDs
    column_names: list[str] = field(default_factory=list)  # the headers of its label tables
    segmentations: list[Path] = field(default_factory=list)  # the `_seg` files in its class directories
    sequences: SequenceLayout = ANY_SEQUENCES


@dataclass(frozen=True)
class Manifest:
    """All slices of a data set. A *row* is an index into `entries`, and into every array derived from it."""

    source: str  # the names of the sources, for messages
    entries: tuple[ManifestEntry, ...]
    classes: tuple[str, ...]
    labels: np.ndarray  # int64 [row], an index into `classes`
    notes: tuple[str, ...]  # tell the user what was ignored or assumed while reading
    read_errors: tuple[str, ...] = ()  # one message for each unreadable file; these files have no entry
    placeholder_ids: tuple[
        str, ...
    ] = ()  # patient IDs such as `Anonymous`, which were removed from `entries`
    sequences: SequenceLayout = ANY_SEQUENCES

    @classmethod
    def from_entries(
        cls, source: str, entries: Sequence[ManifestEntry], notes: Sequence[str] = ()
    ) -> Manifest:
        """Build a manifest with one class for each normalized label, named by its most common spelling."""
        label_counts = Counter(entry.label for entry in entries)
        class_names: dict[str, str] = {}
        for label, _ in label_counts.most_common():
            class_names.setdefault(normalize_name(label), label)
        indices_by_key = {key: index for index, key in enumerate(sorted(class_names))}
        indices_by_label = {label: indices_by_key[normalize_name(label)] for label in label_counts}
        return cls(
            source=source,
            entries=tuple(entries),
            classes=tuple(class_names[key] for key in indices_by_key),
            labels=np.array([indices_by_label[entry.label] for entry in entries], dtype=np.int64),
            notes=tuple(notes),
        )

    def drop_unreadable_rows(self, errors: dict[int, str]) -> Manifest:
        """Return a copy without the rows that are keys of `errors`, whose messages join `read_errors`."""
        rows = [row for row in range(len(self.entries)) if row not in errors]
        return replace(
            self,
            entries=tuple(self.entries[row] for row in rows),
            labels=self.labels[rows],
            read_errors=(*self.read_errors, *dict.fromkeys(errors.values())),
        )

    @cached_property
    def by_study(self) -> bool:
        """Whether any label covers a whole study, so that the run is scored by study and not by image."""
        return any(entry.study for entry in self.entries)

    @cached_property
    def case_ids(self) -> np.ndarray:
        """For each row, the ID of the case that is scored: the first row of its study, or else the row."""
        first_rows: dict[str | int, int] = {}
        return np.array(
            [first_rows.setdefault(entry.study or row, row) for row, entry in enumerate(self.entries)]
        )
