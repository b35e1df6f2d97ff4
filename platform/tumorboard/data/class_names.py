"""Applies the `data.classes` mapping, and matches class names across sources and across splits.

Two names are compared at two levels:

- The *key* ignores spelling: `no_tumor`, `No Tumour` and `notumor` have one key, and are always one class.
- The *stem* also ignores a trailing "tumor": `glioma_tumor` matches `glioma`, but only in another source
  or split.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tumorboard.data.manifest import ManifestEntry, normalize_name
from tumorboard.errors import TumorboardError, suggest_closest_name

_HEALTHY_KEY_PATTERN = re.compile(r"no[nt]?(e|tumor\w*|finding\w*)?|.*healthy.*|normal\w*|negative|controls?")


def merge_classes(
    sources: Sequence[tuple[str, list[ManifestEntry]]], mapping: Mapping[str, str | None]
) -> tuple[list[ManifestEntry], list[str]]:
    """Return the entries of all sources under the first source's class names, and notes for the user.

    Args:
        sources: The name and the entries of each source.
        mapping: `data.classes`. It maps a label to a class name, or to None to drop its entries.

    Raises:
        TumorboardError: A key of `mapping` is not a label, or a later source has an unmatched label.
    """
    _validate_mapping(mapping, {entry.label for _, entries in sources for entry in entries})
    matcher = _ClassMatcher(mapping)
    merged_entries = []
    renamed_labels: dict[str, str] = {}
    dropped_count = 0
    for source_index, (source_name, entries) in enumerate(sources):
        class_names = matcher.match_labels(source_name, entries, allow_new_classes=source_index == 0)
        for entry in entries:
            class_name = class_names[entry.split, entry.label]
            if class_name is None:
                dropped_count += 1
            else:
                merged_entries.append(
                    entry if class_name == entry.label else replace(entry, label=class_name)
                )
        for (_, label), class_name in class_names.items():
            if class_name and normalize_name(class_name) != normalize_name(label):
                renamed_labels[label] = class_name

    notes = []
    if renamed_labels:
        pairs = ", ".join(f"{label} is {class_name}" for label, class_name in renamed_labels.items())
        notes.append(f"Matched classes: {pairs}.")
    if dropped_count:
        notes.append(f"Left out {dropped_count} images whose class is mapped to null.")
    if similar_classes := matcher.find_similar_classes():
        notes.append(
            f"These classes stay separate: {', '.join(similar_classes)}. data.classes can merge them."
        )
    return merged_entries, notes


def find_class_index(name: str, classes: Sequence[str]) -> int:
    """Return the index in `classes` of the only class that matches `name` exactly, by key or by stem."""
    for normalize in (str, _get_key, _get_stem):
        matches = [
            index for index, candidate in enumerate(classes) if normalize(candidate) == normalize(name)
        ]
        if len(matches) == 1:
            return matches[0]
    raise TumorboardError(f"the data has no class {name}. {suggest_closest_name(name, classes)}".strip())


def is_healthy_class(name: str) -> bool:
    """Return whether `name` means that there is no tumor, as `no_tumor`, `normal` and `control` do."""
    return bool(_HEALTHY_KEY_PATTERN.fullmatch(_get_key(name)))


class _ClassMatcher:
    """Resolves labels to class names, and accumulates the classes as the sources are read."""

    def __init__(self, mapping: Mapping[str, str | None]) -> None:
        self._targets_by_key = {_get_key(label): target for label, target in mapping.items()}
        self._classes_by_key = {_get_key(target): target for target in mapping.values() if target}
        self._target_keys = set(self._classes_by_key)

    def match_labels(
        self, source_name: str, entries: list[ManifestEntry], allow_new_classes: bool
    ) -> dict[tuple[str, str], str | None]:
        """Return the class name, or None if it is dropped, for each (split, label) of one source."""
        class_names: dict[tuple[str, str], str | None] = {}
        # "train" sorts before "test" in reverse order, so the training split names the classes.
        for split in sorted({entry.split for entry in entries}, reverse=True):
            label_counts = Counter(entry.label for entry in entries if entry.split == split)
            labels = [label for label, _ in label_counts.most_common()]
            for label in labels:
                key = _get_key(label)
                if key in self._targets_by_key:
                    class_names[split, label] = self._targets_by_key[key]
                    continue
                match = self._classes_by_key.get(key) or self._match_stem(label, labels)
                if match is None and not allow_new_classes:
                    raise TumorboardError(
                        f"{source_name}: the class {label} matches none of "
                        f"{', '.join(sorted(self._classes_by_key.values()))}. "
                        f"Map it with --set data.classes.{label}=CLASS. "
                        f"CLASS may also be {label}, to keep it separate, or null, to drop its images."
                    )
                class_names[split, label] = match or self._classes_by_key.setdefault(key, label)
        return class_names

    def find_similar_classes(self) -> list[str]:
        """Return the classes that share a stem, unless `data.classes` separated them explicitly."""
        stem_counts = Counter(
            _get_stem(name) for key, name in self._classes_by_key.items() if key not in self._target_keys
        )
        return sorted(name for name in self._classes_by_key.values() if stem_counts[_get_stem(name)] > 1)

    def _match_stem(self, label: str, split_labels: list[str]) -> str | None:
        """Return the only known class with the stem of `label`, or None.

        There is no match if another of `split_labels` has the same stem: `brain` and `brain_tumor` are two
        classes when they occur in one split.
        """
        stem = _get_stem(label)
        keys_with_stem = {_get_key(other) for other in split_labels if _get_stem(other) == stem}
        matches = [name for name in self._classes_by_key.values() if _get_stem(name) == stem]
        return matches[0] if len(matches) == len(keys_with_stem) == 1 else None


def _get_key(name: str) -> str:
    """Remove the spaces and hyphens that follow a letter inside `name`. `A+` and `A-` stay distinct.

    A number is reduced to its value, so `1`, `01` and `1.00` have one key.
    """
    if re.fullmatch(r"\d+([.,]\d+)?", name):
        integer, _, decimals = name.replace(",", ".").partition(".")
        return f"{integer.lstrip('0') or 0}.{decimals}".rstrip("0").rstrip(".")
    return re.sub(r"(?<=[^\W\d])[ -]+(?=\w)", "", normalize_name(name)).replace("tumour", "tumor")


def _get_stem(name: str) -> str:
    return re.sub(r"(?<=.)tumors?$", "", _get_key(name))


def _validate_mapping(mapping: Mapping[str, str | None], labels: set[str]) -> None:
    label_keys = set(map(_get_key, labels))
    for name in mapping:
        if _get_key(name) not in label_keys:
            raise TumorboardError(
                f"data.classes: the data has no class {name}. {suggest_closest_name(name, labels)}".strip()
            )
