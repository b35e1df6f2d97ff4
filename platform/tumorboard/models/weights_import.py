"""Copies the weights of `checkpoint`, `hf-hub:` and `local-dir:` networks into the cache.

Only the driver reads the original files, once. Workers and stored models use the resulting `ImportedWeights`.
"""

import hashlib
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from tumorboard.config.imported_weights import (
    DIRECTORY_PREFIX,
    HUB_PREFIX,
    ImportedWeights,
    NetworkSource,
    has_source_prefix,
    needs_import,
)
from tumorboard.config.search_space import SearchSpace
from tumorboard.errors import TumorboardError
from tumorboard.models.checkpoint_validation import read_validated_state
from tumorboard.models.pretrained import get_pretrained_config, get_weights_key
from tumorboard.models.serialization import write_state_dict
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath

CONFIG_FILE = "config.json"
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # as timm saves them, in order of preference
INPUT_FIELDS = ("mean", "std", "input_size", "fixed_input_size")
# These select what timm loads or returns, instead of describing the architecture.
RESERVED_ARGUMENTS = {*inspect.signature(timm.create_model).parameters, "features_only", "device", "dtype"}


class SourceUnavailableError(TumorboardError):
    """Raised when a file does not exist or the hub cannot be reached."""


def import_weights(
    space: SearchSpace, cache: StoragePath, source_cache: StoragePath | None = None
) -> SearchSpace:
    """Put the weights that the members of `space` import into `cache`, and record them in each member.

    A source is always read again, because its content may have changed. If it is unavailable, a member that
    was inherited from a run keeps the weights that it has recorded. `source_cache` replaces the hub.
    """
    members, imported = dict(space.members), dict[NetworkSource, ImportedWeights]()
    for name, config in space.members.items():
        sources = [source for variant in config.list_variants() for source in variant.list_network_sources()]
        member_weights = []
        for source in filter(needs_import, dict.fromkeys(sources)):
            try:
                weights = imported.get(source) or _import_network(source, cache, source_cache)
                member_weights.append(imported.setdefault(source, weights))
            except TumorboardError as error:
                recorded = config.find_imported_weights(source)
                if not (recorded and isinstance(error, SourceUnavailableError)):
                    raise TumorboardError(f"members.{name}: {error}") from error
                member_weights.append(recorded)
        members[name] = config.model_copy(update={"imported_weights": tuple(member_weights)})
    return space.model_copy(update={"members": members})


def _import_network(
    source: NetworkSource, cache: StoragePath, source_cache: StoragePath | None
) -> ImportedWeights:
    backbone, checkpoint = source
    if checkpoint or not backbone.startswith(HUB_PREFIX):
        return _import_files(backbone, checkpoint, cache)
    # The cache lists the latest import of each repository, for a site without access to the hub.
    index_key = f"weights/hub-{compute_digest(backbone)}.json"
    if source_cache:
        if not source_cache.exists(index_key):
            raise TumorboardError(
                f"{source_cache} lacks {backbone}. Run `tumorboard weights` for the same space there first."
            )
        weights = ImportedWeights.model_validate(source_cache.read_json(index_key))
        source_cache.copy_to(cache, get_weights_key(weights))
    else:
        try:
            weights = _import_files(backbone, None, cache)
        except SourceUnavailableError:
            if not cache.exists(index_key):
                raise
            return ImportedWeights.model_validate(cache.read_json(index_key))
    cache.write_json(index_key, weights.model_dump(mode="json"))
    return weights


def _import_files(backbone: str, checkpoint: str | None, cache: StoragePath) -> ImportedWeights:
    """Hash and convert the same bytes, so that a file that changes meanwhile cannot get a wrong key."""
    description = _describe_architecture(backbone)
    content = _read_checkpoint(checkpoint) if checkpoint else _read_model_file(backbone, WEIGHTS_FILES)
    if checkpoint:
        description["license"] = None  # the backbone's license covers other weights
    weights = ImportedWeights(
        backbone=backbone, checkpoint=checkpoint, sha256=hashlib.sha256(content).hexdigest(), **description
    )
    if not cache.exists(get_weights_key(weights)):
        write_state_dict(cache, get_weights_key(weights), read_validated_state(weights, content))
    return weights


def _describe_architecture(backbone: str) -> dict[str, Any]:
    """Return the fields of `ImportedWeights` that timm's registry or the backbone's config.json provides."""
    if has_source_prefix(backbone):
        try:
            content = json.loads(_read_model_file(backbone, [CONFIG_FILE]))
            architecture, arguments = str(content["architecture"]), dict(content.get("model_args") or {})
            config = dict(content.get("pretrained_cfg", content))
        except ValueError, KeyError, TypeError:
            raise TumorboardError(
                f"{backbone} is not in timm's format: its {CONFIG_FILE} must be a JSON object with an "
                "`architecture`. Models of the transformers library are not supported."
            ) from None
    else:
        architecture, arguments, config = backbone, {}, {}
    if not timm.is_model(architecture):
        raise TumorboardError(
            f"{backbone}: weights can only be imported for timm models, not {architecture}."
        )
    if reserved := RESERVED_ARGUMENTS.intersection(arguments):
        raise TumorboardError(f"{backbone}: remove {min(reserved)} from the model_args in {CONFIG_FILE}.")
    config = get_pretrained_config(architecture).to_dict() | {"license": None} | config
    return {
        "architecture": timm.models.get_arch_name(architecture),
        "arguments": arguments,
        # The conversion turns tuples into lists, as storing does.
        "pretrained_config": json.loads(json.dumps({field: config[field] for field in INPUT_FIELDS})),
        "license": config["license"],
    }


def _read_checkpoint(location: str) -> bytes:
    directory, _, file_name = location.rpartition("/")
    try:
        return StoragePath.from_location(directory or "/").read_bytes(file_name)
    except FileNotFoundError:
        raise SourceUnavailableError(
            f"The checkpoint {location} does not exist. A relative path starts from the space's file, or "
            "from the working directory in --set."
        ) from None
    except OSError as error:
        raise TumorboardError(
            f"The checkpoint {location} cannot be read: {error.strerror or error}. It must be one file."
        ) from error


def _read_model_file(backbone: str, file_names: Sequence[str]) -> bytes:
    """Return the first of `file_names` that the repository or directory `backbone` has."""
    if backbone.startswith(HUB_PREFIX):
        return _download_hub_file(backbone, file_names).read_bytes()
    directory = Path(backbone.removeprefix(DIRECTORY_PREFIX))
    for file_name in file_names:
        if (directory / file_name).is_file():
            return _read_checkpoint(str(directory / file_name))
    raise SourceUnavailableError(
        f"{backbone} has no {' or '.join(file_names)}. Write the directory with "
        "`timm.models.save_for_hf`, or name a timm backbone and set `checkpoint`."
    )


def _download_hub_file(backbone: str, file_names: Sequence[str]) -> Path:
    repository, _, revision = backbone.removeprefix(HUB_PREFIX).partition("@")
    try:
        for file_name in file_names:
            try:
                return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision or None))
            except RemoteEntryNotFoundError:
                continue
    except Exception as error:  # the hub client and its HTTP library raise unrelated exception types
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        error_class = (
            SourceUnavailableError if isinstance(error, LocalEntryNotFoundError) else TumorboardError
        )
        raise error_class(
            f"{backbone} could not be downloaded: {cause}. Check the name, set HF_TOKEN for a private "
            "repository, or import it with `tumorboard weights --from`."
        ) from error
    raise TumorboardError(f"{backbone} has no {' or '.join(file_names)}.")
