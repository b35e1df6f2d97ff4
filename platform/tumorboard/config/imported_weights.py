"""Weights from a `checkpoint`, a hub repository or a local directory, identified by their content."""

from pathlib import Path
from typing import Any

from tumorboard.settings import Settings
from tumorboard.storage.cache import compute_digest

HUB_PREFIX = "hf-hub:"
DIRECTORY_PREFIX = "local-dir:"

NetworkSource = tuple[str, str | None]  # a network's `backbone` and `checkpoint` settings


class ImportedWeights(Settings):
    """Everything that is needed to build a network without its original files. The fields are stored."""

    backbone: str
    checkpoint: str | None = None
    sha256: str  # of the original weights file
    architecture: str  # timm's name, without a tag
    arguments: dict[str, Any]  # for the architecture's constructor
    pretrained_config: dict[str, Any]  # the fields of timm's `PretrainedCfg` that describe the input
    license: str | None = None

    def __str__(self) -> str:
        """Return the name in cache keys and stored files, which depends on the content but not on a path."""
        digest = compute_digest(self.sha256, self.arguments, self.pretrained_config)
        return f"{self.architecture}.{digest}"

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    def source(self) -> str:
        """The checkpoint's path, or else the backbone with its prefix."""
        return self.checkpoint or self.backbone


Network = str | ImportedWeights  # a string is the name of a timm model with its tag


def has_source_prefix(backbone: str) -> bool:
    """Return whether `backbone` names a hub repository or a local directory instead of a timm model."""
    return backbone.startswith((HUB_PREFIX, DIRECTORY_PREFIX))


def needs_import(source: NetworkSource) -> bool:
    """Return whether the weights of `source` come from outside timm's registry."""
    backbone, checkpoint = source
    return checkpoint is not None or has_source_prefix(backbone)


def make_paths_absolute(value: Any, key: str, base_directory: Path) -> Any:
    """Return the member settings `value` of the dotted `key`, with absolute paths of weights."""
    if isinstance(value, dict):
        return {name: make_paths_absolute(item, str(name), base_directory) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [make_paths_absolute(item, key, base_directory) for item in value]
    setting = key.rpartition(".")[2]
    if setting == "checkpoint" and isinstance(value, str | Path) and value and "://" not in str(value):
        return _join_path(base_directory, value)
    if setting == "backbone" and isinstance(value, str) and value.startswith(DIRECTORY_PREFIX):
        return DIRECTORY_PREFIX + _join_path(base_directory, value.removeprefix(DIRECTORY_PREFIX))
    return value


def _join_path(base_directory: Path, path: str | Path) -> str:
    return str((base_directory / Path(path).expanduser()).absolute())
