"""Finds the sequences and planes of a data set, and those that a trained model can do without."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from tumorboard.data.formats.sequence_names import KNOWN_SEQUENCES
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout, sort_sequence_names
from tumorboard.data.sequences.selection import match_series
from tumorboard.data.sequences.series import Series
from tumorboard.errors import TumorboardError

MIN_STUDIES_WITHOUT_SEQUENCE = 3  # in the training set, for the model to accept such a study


def infer_stacked_layout(studies: Sequence[Sequence[Series]], requested: SequenceLayout) -> SequenceLayout:
    """Complete the layout that `data.sequences` has `requested`, or find the one that most `studies` share.

    Without a request, a sequence is used if at least half of the studies have it. The result is
    `ANY_SEQUENCES`, which leaves every series as it is, unless most studies have several sequences.
    """
    names = requested.names
    if not names:
        sequence_sets = [{item.sequence for item in series if not item.is_blank} - {""} for series in studies]
        counts = Counter(name for sequences in sequence_sets for name in sequences)
        has_4d_file = any(item.volume_index is not None for series in studies for item in series)
        if not has_4d_file and sum(len(sequences) > 1 for sequences in sequence_sets) <= len(studies) / 2:
            return ANY_SEQUENCES
        names = sort_sequence_names(name for name, count in counts.items() if count >= len(studies) / 2)
    layout = requested.model_copy(update={"names": names, "volume_names": _find_volume_names(studies)})
    if not layout.is_stacked:
        return layout
    planes = rank_planes(
        plane
        for series in studies
        for candidates in match_series(series, layout).values()
        for plane in {item.metadata.plane for item in candidates} - {""}
    )
    return layout.model_copy(update={"planes": planes[:1]})


def find_common_sequence(studies: Sequence[Sequence[Series]]) -> tuple[str, ...]:
    """Return the only sequence that `studies` have, or () if they are mixed or mostly unknown."""
    named_studies = [series for series in studies if len(series) > 1 or series[0].is_identified]
    names = {item.sequence for series in named_studies for item in series}
    is_common = len(names) == 1 and names <= set(KNOWN_SEQUENCES) and len(named_studies) >= len(studies) / 2
    return tuple(names) if is_common else ()


def rank_planes(planes: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `planes`, the most frequent first, or () if one is unknown. Axial wins a tie."""
    counts = Counter(planes)
    return () if "" in counts else tuple(sorted(counts, key=lambda plane: (-counts[plane], plane)))


def merge_layouts(
    layouts: Sequence[tuple[str, SequenceLayout]], entries: Iterable[ManifestEntry]
) -> SequenceLayout:
    """Return the layout of the `entries` of several sources. `layouts` has each source's name and layout."""
    (first_source, first), *others = layouts
    for source, layout in others:
        if layout.is_stacked and not first.is_stacked:
            raise TumorboardError(
                f"{source} has the sequences {', '.join(layout.names)}, but {first_source} does not. Name "
                f"those to use from both, as in --set data.sequences={layout.names[0]}."
            )
    stacks = {entry.stack for entry in entries if entry.stack}
    for name in first.names if first.is_stacked and stacks else ():
        if all(name in stack.missing_sequences for stack in stacks):
            raise TumorboardError(
                f"data.sequences: no study has {name}. Select it by its number or a part of its name, with "
                f"--set 'data.sequences={{{name}: TEXT, ...}}'. `tumorboard series` lists the series."
            )
    planes = [layout.planes for _, layout in layouts]
    return first.model_copy(
        update={
            "names": first.names if all(layout.names == first.names for _, layout in others) else (),
            "planes": tuple(dict.fromkeys(chain(*planes))) if all(planes) else (),
        }
    )


def fit_model_layout(manifest: Manifest, training_rows: Iterable[int], max_slices: int) -> SequenceLayout:
    """Return the layout to store in a model that was trained on `training_rows` of `manifest`."""
    stacks = {stack for row in training_rows if (stack := manifest.entries[row].stack)}
    counts = Counter(stack.missing_sequences for stack in stacks if stack.missing_sequences)
    accepted = sorted(missing for missing, count in counts.items() if count >= MIN_STUDIES_WITHOUT_SEQUENCE)
    return manifest.sequences.model_copy(
        update={
            "accepted_missing": tuple(accepted),
            "max_slices": max_slices if manifest.by_study and manifest.sequences.is_stacked else None,
        }
    )


def _find_volume_names(studies: Sequence[Sequence[Series]]) -> tuple[str, ...]:
    """Return the names of the volumes if all 4D files have the same ones."""
    orders = {
        tuple(item.sequence for item in series if item.volume_index is not None) for series in studies
    } - {()}
    return orders.pop() if len(orders) == 1 and all(*orders) else ()
