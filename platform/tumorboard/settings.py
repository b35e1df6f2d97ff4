"""The base class of all settings, and the formatting of their validation errors."""

import re
from typing import Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from tumorboard.errors import TumorboardError, suggest_closest_name

# Lets a sequence field accept a single value in place of a list of one.
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Settings(BaseModel):
    """An immutable model that rejects unknown keys, so that a typo never falls back to a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def get_primary_error(validation_error: ValidationError) -> Any:
    """Return the error to report. An unknown key takes precedence, because it causes other errors."""
    return min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")


def get_error_path(error: Any) -> list[str]:
    """Return the keys that lead to `error`, without pydantic's labels for the branches of a union."""
    return [
        str(part) for part in error["loc"] if "[" not in str(part) and part not in ("bool", "int", "float")
    ]


def format_validation_error(error: Any, settings_class: Any, path: list[str]) -> str:
    """Return the text that follows the invalid key in an error message.

    `path` lists the keys that lead from `settings_class` to the invalid key.
    """
    if error["type"] == "extra_forbidden":
        for parent_key in path[:-1]:
            if field := settings_class.model_fields.get(parent_key):  # otherwise it is a key of a mapping
                settings_class = _find_settings_class(field.annotation) or settings_class
        return f" is not a setting. {suggest_closest_name(path[-1], settings_class.model_fields)}"
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        choices = re.findall("'(.*?)'", error["ctx"]["expected"])
        suggestion = suggest_closest_name(error["input"], choices)
        return f": {error['input']} is not one of {', '.join(choices)}. {suggestion}".split(" Choose")[0]
    if error["type"] == "missing":
        return " is missing."
    message = error["msg"].removeprefix("Value error, ")
    return f"{': ' if error['loc'] else ''}{message}{'' if message.endswith(('.', '?')) else '.'}"


def set_dotted_key(content: dict[str, Any], key: str, value: Any) -> None:
    """Set `key`, such as `members.a.rate`, in the nested dictionary `content`, creating missing parents.

    A class name or a searched key is always the last component, and may itself contain dots.
    """
    match = re.fullmatch(r"((?:.*\.)?(?:data\.classes|limits\.recall|search\.over))\.(.+)", key)
    *parent_keys, last_key = [*match[1].split("."), match[2]] if match else key.split(".")
    for parent_key in parent_keys:
        if content.get(parent_key) is None:
            content[parent_key] = {}
        content = content[parent_key]
        if not isinstance(content, dict):
            raise TumorboardError(f"{key}: {parent_key} has no settings inside it.")
    content[last_key] = value


def _find_settings_class(annotation: Any) -> Any:
    """Return the model class in a field's `annotation`, which may be optional or a mapping, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_settings_class, get_args(annotation))), None)
