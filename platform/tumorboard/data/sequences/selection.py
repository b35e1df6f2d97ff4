"""Selects the series of one study that a `SequenceLayout` asks for, in training and in prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tumorboard.data.formats.geometry import SliceLayout, get_spacing
from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.formats.sequence_names import KNOWN_SEQUENCES, to_words
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sequences.series import Series
from tumorboard.data.sequences.stack import SequenceStack, SequenceVolume, StoredSlice
from tumorboard.data.studies import SliceReference
from tumorboard.errors import TumorboardError

# A volume gives slices in another plane only if its own are this thin, and together this deep, in mm.
MAX_RESLICED_THICKNESS = 2.5
MIN_RESLICED_DEPTH = 100
MAX_NAMED_SERIES = 12  # in a message


class NoSequenceError(TumorboardError):
    """A study has none of the layout's sequences."""


@dataclass(frozen=True)
class StudySelection:
    """The part of a study that a model reads."""

    slices: Sequence[SliceReference]  # all with one `stack`, or some of the study's own slices
    series: Sequence[tuple[str, Series]]  # each series that is used, with its sequence or ""
    plane: str  # of the first slice
    is_other_plane: bool  # whether the layout lacks that plane

    @property
    def stack(self) -> SequenceStack | None:
        return self.slices[0].stack

    @property
    def sequences(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in self.series if name))

    def describe_series(self, all_series: Sequence[Series]) -> list[str]:
        """Return a note that names the used and the other series, if there was a choice."""
        if len(all_series) == 1:
            return []
        used = [item for _, item in self.series]
        unused = [item for item in all_series if not any(item is other for other in used)]
        names = dict.fromkeys(
            f"{item.description} as {name}" if name else item.description for name, item in self.series
        )
        left_out = f" Left out {_format_series_names(unused)}." if unused else ""
        return [f"Reading {', '.join(names)}.{left_out}"] if unused or self.stack else []


def select_sequences(
    study_name: str, series: Sequence[Series], layout: SequenceLayout, format_path: Callable[[Path], str]
) -> StudySelection:
    """Return the slices of `series` for `layout`, or raise `TumorboardError` if a sequence is missing."""
    matches = match_series(series, layout)
    if not layout.is_stacked:
        return _select_single_sequence(study_name, series, matches, layout, format_path)
    missing = tuple(name for name in layout.names if name not in matches)
    if not matches:
        raise NoSequenceError(_describe_missing(study_name, missing, series))
    if missing and layout.accepted_missing is not None and missing not in layout.accepted_missing:
        raise TumorboardError(_describe_missing(study_name, missing, series))
    chosen = {
        name: max(candidates, key=lambda item: _rank_series(item, layout))
        for name, candidates in matches.items()
    }
    return _build_stack(study_name, chosen, layout, format_path)


def match_series(series: Sequence[Series], layout: SequenceLayout) -> dict[str, list[Series]]:
    """Return the candidates for each sequence of `layout` that has any. A series has at most one sequence."""
    scored_by_name: dict[str, list[tuple[tuple[int, int], Series]]] = {name: [] for name in layout.names}
    for item in series if layout.names else ():
        score, name = max((_score_match(item, name, layout), name) for name in layout.names)
        if any(score) and not item.is_blank:
            scored_by_name[name].append((score, item))
    return {
        name: [item for score, item in scored if score[0] == max(score for score, _ in scored)[0]]
        for name, scored in scored_by_name.items()
        if scored
    }


def _format_series_names(series: Sequence[Series]) -> str:
    """Return a list such as `Ax FLAIR (FLAIR), SWI`."""
    names = list(dict.fromkeys(map(_format_series_name, series)))
    return ", ".join(names[:MAX_NAMED_SERIES] + ["..."] * (len(names) > MAX_NAMED_SERIES))


def _format_series_name(series: Series) -> str:
    name = series.description or "an unnamed series"
    if series.is_blank:
        return f"{name} (blank)"
    return name if series.sequence in ("", series.description) else f"{name} ({series.sequence})"


def _score_match(series: Series, name: str, layout: SequenceLayout) -> tuple[int, int]:
    """Return how well `series` fits the sequence `name`, as (rank, selector length), or else (0, 0)."""
    words = f" {to_words(series.description)} "
    scores = [(int(series.sequence.casefold() == name.casefold()), 0)]
    if name not in KNOWN_SEQUENCES and f" {to_words(name)} " in words:
        scores.append((1, len(name)))
    for text in layout.selectors.get(name, ()):
        if text.isdecimal():
            scores.append((4 * (series.number.isdecimal() and int(series.number) == int(text)), 0))
        elif text.casefold() in (series.description.casefold(), series.sequence.casefold()):
            scores.append((4, len(text)))
        elif text.casefold() in series.description.casefold():
            scores.append((3 if f" {to_words(text)} " in words else 2, len(text)))
    return max(scores)


def _select_single_sequence(
    study_name: str,
    series: Sequence[Series],
    matches: dict[str, list[Series]],
    layout: SequenceLayout,
    format_path: Callable[[Path], str],
) -> StudySelection:
    """Keep every series of the sequence in one of the layout's planes, if possible as it is stored."""
    name, candidates = next(iter(matches.items()), ("", list(series)))
    if not matches and any(item.volume_index is not None for item in series):
        raise NoSequenceError(_describe_missing(study_name, layout.names or ("its sequence",), series))
    # A single series that names no sequence is taken to be what the model expects.
    if layout.names and not matches and (len(series) > 1 or series[0].is_identified):
        raise NoSequenceError(_describe_missing(study_name, layout.names, series))
    in_plane = [item for item in candidates if not _is_other_plane(item.metadata.plane, layout)]
    best = max(in_plane or candidates, key=lambda item: _rank_series(item, layout))
    if best.volume_index is not None or (not in_plane and _reslice_grid(best, layout)):
        return _build_stack(study_name, {name: best}, layout, format_path)
    used = in_plane or candidates
    slices = [reference for item in used for reference in item.slices]
    return StudySelection(slices, [(name, item) for item in used], best.metadata.plane, not in_plane)


def _rank_series(series: Series, layout: SequenceLayout) -> tuple[bool, bool, bool, int]:
    """Return a key that is greatest for the series in the best plane, and then for the most slices."""
    plane = series.metadata.plane
    is_resliceable = bool(_reslice_grid(series, layout))
    return (plane,) == layout.planes[:1], is_resliceable, plane in layout.planes, len(series.slices)


def _is_other_plane(plane: str, layout: SequenceLayout) -> bool:
    return bool(plane and layout.planes and plane not in layout.planes)


def _reslice_grid(series: Series, layout: SequenceLayout) -> ScanMetadata | None:
    """Return the grid of `series` in the layout's first plane, or None if it is in it or is too coarse."""
    metadata = series.metadata
    if not layout.planes or metadata.plane == layout.planes[0] or not metadata.width:
        return None
    slices, affine = series.grid
    if affine is None:
        return None
    thickness = get_spacing(affine)[2]
    if thickness > MAX_RESLICED_THICKNESS or thickness * len(slices) < MIN_RESLICED_DEPTH:
        return None
    shape = (metadata.width, metadata.pixel_count // metadata.width, len(slices))
    for slice_layout in (SliceLayout.from_affine(affine, axis) for axis in (0, 1)):
        if slice_layout.plane == layout.planes[0]:
            width, height, frame_count = (shape[axis] for axis in slice_layout.axes)
            return replace(
                metadata,
                frame_count=frame_count,
                pixel_count=width * height,
                width=width,
                plane=slice_layout.plane,
                affine=slice_layout.orient_affine(affine, shape),
            )
    return None


def _build_stack(
    study_name: str, chosen: dict[str, Series], layout: SequenceLayout, format_path: Callable[[Path], str]
) -> StudySelection:
    reference = max(chosen, key=lambda name: _rank_series(chosen[name], layout))
    reference_slices, affine = chosen[reference].grid
    volumes: dict[str, SequenceVolume | None] = dict.fromkeys(layout.names if layout.is_stacked else ())
    for name, series in chosen.items():
        slices, series_affine = series.grid
        if (affine is None or series_affine is None) and len(slices) != len(reference_slices):
            raise TumorboardError(
                f"{study_name}: {name} has {len(slices)} slices and {reference} has "
                f"{len(reference_slices)}, and their files state no positions. Convert them to NIfTI, "
                "or select one with data.sequences."
            )
        names = {path: format_path(path) for path in {item.path for item in slices}}
        stored_slices = tuple(StoredSlice(item.path, names[item.path], item.frame or 0) for item in slices)
        volumes[name] = SequenceVolume(stored_slices, series_affine, series.volume_index or 0)
    has_geometry = all(series.grid[1] is not None for series in chosen.values())
    resliced = _reslice_grid(chosen[reference], layout) if has_geometry else None
    metadata = resliced or replace(
        chosen[reference].metadata, frame_count=len(reference_slices), affine=affine
    )
    description = ", ".join(layout.channel_names) or metadata.description
    # The audit's shortcut baseline reads the format, so it notices if a missing sequence predicts the label.
    encoding = "".join(f" without {name}" for name, volume in volumes.items() if not volume)
    metadata = replace(metadata, format=metadata.format + encoding, description=description, volume_count=1)
    stack = SequenceStack(study_name, volumes, reference, metadata, is_resliced=bool(resliced))
    stack_slices = [
        replace(
            reference_slices[0 if resliced else frame],
            frame=frame if metadata.frame_count > 1 else None,
            stack=stack,
        )
        for frame in range(metadata.frame_count)
    ]
    return StudySelection(
        stack_slices, list(chosen.items()), metadata.plane, _is_other_plane(metadata.plane, layout)
    )


def _describe_missing(study_name: str, missing: Sequence[str], series: Sequence[Series]) -> str:
    return (
        f"{study_name} has no {' and no '.join(missing)}, which the model needs. It has "
        f"{_format_series_names(series)}. If one of these is {missing[0]}, select it by its number or a part "
        f"of its name: --series '{missing[0]}=TEXT' (over HTTP, the field series) to predict, or "
        f"--set 'data.sequences={{{missing[0]}: TEXT}}' with all sequences for labeled data."
    )
