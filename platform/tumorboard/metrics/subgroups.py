"""The subgroups of the cases that are scored, and the merging of those that are too small to be anonymous."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

MERGED_SUBGROUP = "(merged)"


@dataclass(frozen=True)
class Subgroups:
    """The subgroup of each case, for each attribute such as `site`."""

    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # [case] subgroup names, by attribute
    min_size: int = 1  # the number of people that a subgroup needs to be reported under its own name

    def select_cases(self, selection: np.ndarray) -> Subgroups:
        """Return the cases chosen by `selection`, a boolean mask or an array of indices."""
        return replace(self, values={name: values[selection] for name, values in self.values.items()})

    def build_masks(self, attribute: str, person_ids: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return a boolean [case] for each subgroup of `attribute` that can be reported, by name.

        The smallest subgroups become MERGED_SUBGROUP, until it and all others have `min_size` people.
        Omitting them would not suffice, because their scores follow from the total and the other subgroups.

        `person_ids` holds arrays [case] that identify people. The one with the fewest IDs counts.
        """
        values = self.values[attribute]

        def count_people(mask: np.ndarray) -> int:
            return min(len(np.unique(ids[mask])) for ids in person_ids)

        masks = {name: values == name for name in sorted(set(values), key=_get_sort_key)}
        merged_mask = masks.pop(MERGED_SUBGROUP, np.zeros(len(values), bool))
        for name in sorted(masks, key=lambda name: count_people(masks[name])):
            if count_people(masks[name]) < self.min_size or 0 < count_people(merged_mask) < self.min_size:
                merged_mask |= masks.pop(name)
        return masks | ({MERGED_SUBGROUP: merged_mask} if merged_mask.any() else {})


def _get_sort_key(name: str) -> tuple[bool, float, str]:
    """Sort names by their leading number and then alphabetically. Those in parentheses come last."""
    number = re.match(r"-?\d+(\.\d+)?", name)
    return name.startswith("("), float(number[0]) if number else np.inf, name.casefold()
