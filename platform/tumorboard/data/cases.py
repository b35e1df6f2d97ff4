"""A case is the unit that receives one prediction: a single image, or all slices of one study."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from tumorboard.data.decoder import (
    decode_image,
    open_scan,
)
from tumorboard.data.parallel import map_capturing_errors, map_in_threads
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.sequences.stack import SequenceStack, StoredSlice
from tumorboard.errors import TumorboardError


@dataclass(frozen=True)
class CaseSlice:
    """The location of one slice of a case."""

    source: Path | bytes | SequenceStack
    name: str | None  # the file as the user knows it; None for bytes without a name
    frame: int  # index in the file or the stack
    slice_number: int  # index in its volume or series

    @property
    def stored_slice(self) -> StoredSlice:
        """Its location in a file. For a stack, that is in the sequence that defines the grid."""
        if isinstance(self.source, SequenceStack):
            return self.source.get_reference_slice(self.frame)
        return StoredSlice(self.source, self.name or "", self.frame)

    def decode_image(self) -> np.ndarray:
        """Return the slice as `Scan.read_frame` does."""
        return decode_image(self.source, self.name or "", self.frame)


@dataclass(frozen=True)
class Case:
    """A single image, or the slices of one study."""

    name: str | None
    slices: Sequence[CaseSlice]
    is_complete: bool = True  # false if an unreadable file that may belong to it was left out
    covariates: Mapping[str, str | float | None] = field(default_factory=dict)  # its patient's, by name
    sequences: tuple[str, ...] = ()  # those of the model's sequences that were recognized in it
    missing_sequences: tuple[str, ...] = ()
    is_other_plane: bool = False  # whether the model was not trained on its plane

    @property
    def stack(self) -> SequenceStack | None:
        """The stack of a case whose slices are computed from sequences. `slices` may be only some of them."""
        source = self.slices[0].source
        return source if isinstance(source, SequenceStack) else None

    @property
    def files(self) -> dict[Path | bytes, str]:
        """The name of each file that the slices are computed from, by its source."""
        if self.stack:
            return self.stack.files
        return {stored.source: stored.name for stored in (item.stored_slice for item in self.slices)}

    def map_sources(self, convert: Callable[[Path | bytes, str], Path | bytes]) -> Case:
        """Return a copy that reads `convert(source, name)` in place of each file."""
        if self.stack:
            stack = self.stack.map_sources(convert)
            return replace(self, slices=[replace(item, source=stack) for item in self.slices])
        sources = {source: convert(source, name) for source, name in self.files.items()}
        return replace(
            self, slices=[replace(item, source=sources[item.stored_slice.source]) for item in self.slices]
        )

    def get_slice(self, index: int | None) -> CaseSlice:
        """Return the slice at `index`, counted from 0 across all series. None selects the only slice."""
        count = self.stack.metadata.frame_count if self.stack else len(self.slices)
        is_valid = count == 1 if index is None else 0 <= index < count
        if not is_valid:
            raise TumorboardError(f"{self.name or 'The image'}: choose a slice from 0 to {count - 1}.")
        if self.stack:
            return replace(self.slices[0], frame=index or 0, slice_number=index or 0)
        return self.slices[index or 0]


def preprocess_cases(cases: Sequence[Case], preprocessor: Preprocessor) -> list[np.ndarray]:
    """Return every slice of `cases`, in order, as uint8 [size, size, channels]."""
    slices_by_file = [slices for case in cases for slices in _group_by_file(case)]
    images_by_file = map_in_threads(partial(_preprocess_file, preprocessor), slices_by_file)
    return [image for images in images_by_file for image in images]


def preprocess_readable_cases(
    cases: Sequence[Case], preprocessor: Preprocessor, errors: list[str]
) -> tuple[list[Case], list[np.ndarray]]:
    """Return `cases` without their unreadable files, and the remaining slices as `preprocess_cases` does.

    `errors` receives a message for each unreadable file. A case without a readable file is left out.
    """
    slices_by_file = [slices for case in cases for slices in _group_by_file(case)]
    results = iter(map_capturing_errors(partial(_preprocess_file, preprocessor), slices_by_file))
    readable_cases: list[Case] = []
    images: list[np.ndarray] = []
    for case in cases:
        readable_slices: list[CaseSlice] = []
        for slices in _group_by_file(case):
            if isinstance(result := next(results), TumorboardError):
                errors.append(str(result))
            else:
                readable_slices += slices
                images += result
        if len(readable_slices) == len(case.slices):
            readable_cases.append(case)
        elif readable_slices:
            name = case.name if len(readable_slices) > 1 else readable_slices[0].name
            readable_cases.append(replace(case, name=name, slices=readable_slices, is_complete=False))
    return readable_cases, images


def _group_by_file(case: Case) -> list[list[CaseSlice]]:
    return [list(slices) for _, slices in groupby(case.slices, key=lambda case_slice: case_slice.source)]


def _preprocess_file(preprocessor: Preprocessor, slices: list[CaseSlice]) -> list[np.ndarray]:
    with open_scan(slices[0].source, slices[0].name or "") as scan:
        return [preprocessor(scan.read_frame(case_slice.frame))[0] for case_slice in slices]
