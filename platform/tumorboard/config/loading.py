"""Loads a search space from YAML files, applies `--set` overrides, and reports validation errors."""

from collections.abc import Mapping
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tumorboard.config.backbone_names import BackboneResolver, ValidationContext
from tumorboard.config.imported_weights import make_paths_absolute
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.config.search_space import SearchSpace
from tumorboard.config.yaml_parsing import parse_yaml
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.settings import format_validation_error, get_error_path, get_primary_error, set_dotted_key

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has this directory inside the package, and a checkout has it at the repository root.
SHIPPED_SPACES_DIRECTORY = (
    _PACKAGE_DIRECTORY / "search_spaces"
    if (_PACKAGE_DIRECTORY / "search_spaces").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "search_spaces"
)


def load_space(
    name: str | None,
    overrides: Mapping[str, Any],
    inherited: dict[str, Any] | None = None,
    resolve_backbone: BackboneResolver | None = None,
) -> SearchSpace:
    """Load and validate a search space.

    Args:
        name: A shipped space or the path of a YAML file. It takes precedence over `inherited`.
        overrides: Values by dotted key, which take precedence over both.
        inherited: The settings of an earlier run.
        resolve_backbone: Checks and completes backbone names. Pass `models.pretrained.resolve_backbone_name`
            for a space that will be trained or stored. Without it, names are kept as written.

    Raises:
        TumorboardError: A setting is invalid. The message names its key and the file that sets it.
    """
    files = _read_with_ancestors(_find_space_file(name, Path())) if name else {}
    content = deepcopy(inherited or {})
    file_content: dict[str, Any] = deepcopy(reduce(_merge_recursively, reversed(files.values()), {}))
    for key, value in file_content.items():  # only one level deep: a file's member replaces an inherited one
        content[key] = content[key] | value if isinstance(value, dict) and key in content else value
    member_names = set(content["members"]) if isinstance(content.get("members"), dict) else set()
    _apply_overrides(content, overrides, member_names)
    try:
        space = SearchSpace.model_validate(content, context=ValidationContext(resolve_backbone))
    except ValidationError as validation_error:
        key, message = _describe_error(get_primary_error(validation_error), member_names)
        raise TumorboardError(f"{_find_origin(key, overrides, files)}: {key}{message}".strip()) from None
    # A removed member may keep its weight, so that removing it takes one setting.
    known_names = {*member_names, *content["members"], *(inherited or {}).get("vote_weights", ())}
    if unknown_names := space.vote_weights.keys() - known_names:
        name = min(unknown_names)
        key, suggestion = f"vote_weights.{name}", suggest_closest_name(name, space.members)
        raise TumorboardError(f"{_find_origin(key, overrides, files)}: {key} names no member. {suggestion}")
    return space


def load_stored_space(
    settings: Mapping[str, Any], resolve_backbone: BackboneResolver | None = None
) -> SearchSpace:
    """Return the search space in a run's stored `settings`. Keys that the run predates take their defaults.

    Stored backbone names are complete except in `search.over`, so only a space that will be trained needs
    `resolve_backbone`.
    """
    content = {key: value for key, value in settings.items() if key in SearchSpace.model_fields}
    return SearchSpace.model_validate(content, context=ValidationContext(resolve_backbone))


def _find_space_file(name: str, base_directory: Path) -> Path:
    shipped_files = {file.stem: file for file in SHIPPED_SPACES_DIRECTORY.glob("*.yaml")}
    file = shipped_files.get(name, base_directory / name)
    if not file.is_file():
        suggestion = suggest_closest_name(name, shipped_files)
        raise TumorboardError(f"{name} is neither a shipped space nor a file. {suggestion}")
    return file.resolve()


def _read_with_ancestors(file: Path, descendants: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    """Return the content of `file`, then of the file that it `extends`, and so on."""
    if file in descendants:
        raise TumorboardError(f"{file.name} extends itself.")
    content = parse_yaml(file.read_bytes(), file.name)
    if not isinstance(content, dict):
        raise TumorboardError(f"{file.name} must be a mapping of settings, such as `extends: default`.")
    if "members" in content:
        content["members"] = make_paths_absolute(content["members"], "members", file.parent)
    if "extends" not in content:
        return {file: content}
    parent_file = _find_space_file(str(content.pop("extends")), file.parent)
    return {file: content} | _read_with_ancestors(parent_file, (*descendants, file))


def _merge_recursively(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merge_recursively(base.get(key), value) for key, value in changes.items()}
    return changes


def _apply_overrides(content: dict[str, Any], overrides: Mapping[str, Any], member_names: set[str]) -> None:
    for key, value in overrides.items():
        name = key.removeprefix("members.")
        removes_member = value is None and name != key and "." not in name
        if removes_member and name not in member_names:
            suggestion = suggest_closest_name(name, member_names)
            raise TumorboardError(f"--set: there is no member {name} to remove. {suggestion}")
        is_member_key = key.partition(".")[0] == "members"
        set_dotted_key(content, key, make_paths_absolute(value, key, Path()) if is_member_key else value)


def _describe_error(error: Any, member_names: set[str]) -> tuple[str, str]:
    """Return the dotted key of a pydantic `error`, and the text that follows the key in the message."""
    path = relative_path = get_error_path(error)
    settings_class: type[BaseModel] = SearchSpace
    if path[:1] == ["members"] and len(path) > 2:  # pydantic inserts the head after the member's name
        settings_class = MEMBER_CONFIG_CLASSES[path.pop(2)]
        relative_path = path[2:]
    key = ".".join(path)
    match error["type"]:
        case "union_tag_not_found" if path[1] not in member_names:
            suggestion = suggest_closest_name(path[1], member_names)
            return key, f" is not a member, and a new one needs a head. {suggestion}"
        case "union_tag_not_found":
            return key, f" needs a head: {', '.join(MEMBER_CONFIG_CLASSES)}."
        case "union_tag_invalid":
            head = error["ctx"]["tag"]
            return key, f": {head} is not a head. {suggest_closest_name(head, MEMBER_CONFIG_CLASSES)}"
        case "string_pattern_mismatch":
            return key, ": a member's name has only lower-case letters, digits, - and _."
    return key, format_validation_error(error, settings_class, relative_path)


def _find_origin(key: str, overrides: Mapping[str, Any], files: dict[Path, dict[str, Any]]) -> str:
    """Return `--set` or the name of the file that sets `key`. A missing key belongs to the first file."""
    is_overridden = any(
        f"{key}.".startswith(f"{override_key}.") or override_key.startswith(f"{key}.")
        for override_key in overrides
    )
    if is_overridden or not files:
        return "--set"
    defining_files = [file for file, content in files.items() if _contains_dotted_key(content, key)]
    return (defining_files or list(files))[0].name


def _contains_dotted_key(content: Any, key: str) -> bool:
    first_key, _, remainder = key.partition(".")
    if not isinstance(content, dict) or first_key not in content:
        return False
    return not remainder or _contains_dotted_key(content[first_key], remainder)
