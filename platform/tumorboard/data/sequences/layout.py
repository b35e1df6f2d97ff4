"""The sequences and planes that a data set has, and that its model expects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import Field

from tumorboard.data.formats.sequence_names import KNOWN_SEQUENCES, normalize_sequence_name
from tumorboard.settings import Settings

# The channel of each sequence, repeated as necessary. The fourth known sequence, T2, joins FLAIR.
_CHANNEL_CYCLE = (0, 1, 2, 1, 0, 2)

Selectors = Mapping[str, Sequence[str]]  # by sequence name, as in `data.sequences`


class SequenceLayout(Settings):
    """The field names are keys of `sequences` in model.json. The default value accepts every series."""

    names: tuple[str, ...] = ()  # in the order of `sort_sequence_names`; empty if they are mixed or unknown
    selectors: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # from `data.sequences`
    planes: tuple[str, ...] = ()  # the most frequent first; empty if a file states none
    volume_names: tuple[str, ...] = ()  # of the volumes in the 4D files, for a file that names none
    # The combinations of sequences that a study may lack. None, while a search reads its data, allows all.
    accepted_missing: tuple[tuple[str, ...], ...] | None = None
    max_slices: int | None = None  # the number of slices of a stack that are predicted; None for all

    @property
    def is_stacked(self) -> bool:
        """Whether a slice has several sequences."""
        return len(self.names) > 1

    @property
    def is_selective(self) -> bool:
        """Whether any series can be left out."""
        return bool(self.names or self.planes)

    @property
    def channel_names(self) -> tuple[str, ...]:
        """A label such as `FLAIR+T2` for each of the three channels. It is empty unless `is_stacked`."""
        channels = assign_channels(len(self.names)) if self.is_stacked else []
        return tuple("+".join(self.names[index] for index in indices) for indices in channels)

    def add_selectors(self, selectors: Selectors) -> Self:
        """Return a copy in which the non-empty `selectors` replace those of the same sequences."""
        updates = {name: tuple(texts) for name, texts in selectors.items() if texts}
        return self.model_copy(update={"selectors": self.selectors | updates})

    def apply_series_option(self, series: Sequence[str]) -> tuple[Self, list[str]]:
        """Return a copy with the items `NAME=TEXT` of `series` as selectors, and the other items.

        The other items select DICOM series, which then replace the sequence of a single-sequence model.
        """
        selectors: dict[str, list[str]] = {}
        other_items = []
        for item in series:
            name, _, text = item.partition("=")
            if text and (name := normalize_sequence_name(name)) in self.names:
                selectors.setdefault(name, []).append(text)
            else:
                other_items.append(item)
        if other_items and not selectors and not self.is_stacked:
            return self.model_copy(update={"names": (), "selectors": {}}), other_items
        return self.add_selectors(selectors), other_items

    def list_search_texts(self) -> list[str]:
        """Return the selectors, and the names that only a search in descriptions can find."""
        custom_names = [name for name in self.names if name not in KNOWN_SEQUENCES]
        return [*(text for texts in self.selectors.values() for text in texts), *custom_names]


ANY_SEQUENCES = SequenceLayout()


def sort_sequence_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the known sequences among `names` in their fixed order, and then the others alphabetically."""
    names = set(names)
    return (*(name for name in KNOWN_SEQUENCES if name in names), *sorted(names - set(KNOWN_SEQUENCES)))


def assign_channels(sequence_count: int) -> list[list[int]]:
    """Return, for each of the three channels, the indices of the two or more sequences that it averages."""
    if sequence_count == 2:
        return [[0], [1], [0, 1]]
    return [
        [index for index in range(sequence_count) if _CHANNEL_CYCLE[index % len(_CHANNEL_CYCLE)] == channel]
        for channel in range(3)
    ]
