"""Parses the YAML of search space files and of `--set` values."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from tumorboard.data.sources.text_decoding import decode_text
from tumorboard.errors import TumorboardError

_NO_VALUE = "has no value. Write a value or null, or remove the setting"


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys and empty values.

    PyYAML would keep the last duplicate, and so drop a member. It would read an empty value as null, which
    removes a limit, a member or a class.
    """

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for index, (key, value) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            if value.tag == "tag:yaml.org,2002:null" and not value.value:
                raise yaml.MarkedYAMLError(problem=f"{key.value} {_NO_VALUE}", problem_mark=key.start_mark)
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep `0300` and `1:30` as strings, which YAML 1.1 reads in base 8 and base 60.

        pydantic reads `0300` as 300 for a numeric field, and a class name keeps its zeros.
        """
        return (
            node.value if re.fullmatch(r"[-+]?0[\d_]+|\d+:\d+", node.value) else self.construct_yaml_int(node)
        )


# YAML 1.1 parses `yes` and `no` as booleans, but they are common class names. They are kept as strings,
# which pydantic still accepts for a boolean field.
_StrictLoader.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)
_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings, where each value is YAML, into values by dotted key."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise TumorboardError(f"--set {assignment}: write it as KEY=VALUE.")
        if not value.strip():
            raise TumorboardError(f"--set {key} {_NO_VALUE}.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse `text` into built-in types. `origin` names the file or the flag in error messages."""
    try:
        return _copy_mappings(
            yaml.load(decode_text(text) if isinstance(text, bytes) else text, _StrictLoader)
        )
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise TumorboardError(f"{origin}{location}: {error.problem}.") from None
    except yaml.YAMLError:
        raise TumorboardError(f"{origin} contains control characters. Save it as UTF-8 text.") from None
    except ValueError as error:
        raise TumorboardError(f"{origin} can't be read: {error}.") from None


def _copy_mappings(value: Any) -> Any:
    """Copy nested mappings, so that aliases of one YAML anchor can be modified independently."""
    return {key: _copy_mappings(item) for key, item in value.items()} if isinstance(value, dict) else value
