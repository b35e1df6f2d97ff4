"""Validates `--set data.*` overrides for commands that need no search space."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tumorboard.data.options import DataOptions
from tumorboard.errors import TumorboardError
from tumorboard.settings import (
    Settings,
    format_validation_error,
    get_error_path,
    get_primary_error,
    set_dotted_key,
)


class _DataSection(Settings):
    data: DataOptions = DataOptions()


def load_data_options(overrides: Mapping[str, Any]) -> DataOptions:
    """Return the default data options with `overrides`, whose dotted keys start with `data.`, applied."""
    content: dict[str, Any] = {}
    for key, value in overrides.items():
        set_dotted_key(content, key, value)
    try:
        return _DataSection.model_validate(content).data
    except ValidationError as validation_error:
        error = get_primary_error(validation_error)
        path = get_error_path(error)
        message = format_validation_error(error, _DataSection, path)
        raise TumorboardError(f"--set: {'.'.join(path)}{message}") from None
