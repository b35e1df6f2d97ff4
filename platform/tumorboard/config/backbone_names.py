"""Field types for backbone names, which a resolver in the validation context checks and completes.

Only timm knows the valid names, and it imports torch, so the caller injects the resolver. Without one, names
are kept as written.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from tumorboard.config.imported_weights import has_source_prefix

# Returns the name with its pretrained tag, and raises ValueError for an unknown name.
BackboneResolver = Callable[[str], str]


@dataclass(frozen=True)
class ValidationContext:
    """The pydantic validation context of a search space or a member config."""

    # A member config retains its context, which must not affect whether two configs are equal.
    resolve_backbone: BackboneResolver | None = field(default=None, compare=False)


def _resolve_name(name: str, info: ValidationInfo) -> str:
    resolve_backbone = info.context and info.context.resolve_backbone
    return resolve_backbone(name) if resolve_backbone and not has_source_prefix(name) else name


def _resolve_names(value: Any, info: ValidationInfo) -> str | tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("give a timm model's name, or a list of them")
    resolved_names = tuple(_resolve_name(name, info) for name in names)
    return resolved_names if len(resolved_names) > 1 else resolved_names[0]


BackboneName = Annotated[str, AfterValidator(_resolve_name)]
BackboneNames = Annotated[str | tuple[str, ...], BeforeValidator(_resolve_names)]
