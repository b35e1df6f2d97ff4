"""Resolves backbone names, creates their networks, and keeps their pretrained weights in the cache."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tumorboard.config.imported_weights import ImportedWeights, Network
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.models.serialization import write_state_dict
from tumorboard.models.small_cnn import SMALL_CNN_USES_ATTENTION, SmallCnn
from tumorboard.storage.path import StoragePath

UNTRAINED_SUFFIX = ".untrained"  # replaces a timm tag to select seeded random weights
# The in-place operations with which torch and timm initialize parameters.
INITIALIZER_OPERATIONS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_")


def resolve_backbone_name(name: str) -> str:
    """Return `name` with its pretrained tag, so that a stored model never depends on timm's default tag.

    Raises:
        ValueError: The architecture or the tag is unknown. The message suggests the closest valid name.
    """
    name = name.removeprefix("timm/")
    if "/" in name or ":" in name:
        raise ValueError(
            f"{name} is not a timm backbone. Write hf-hub:OWNER/REPOSITORY or local-dir:DIRECTORY, or name "
            "the architecture and set checkpoint"
        )
    tag = get_pretrained_config(name).tag
    if is_untrained(name):
        return name
    architecture_name = timm.models.get_arch_name(name)
    return f"{architecture_name}.{tag}" if tag else architecture_name


def is_untrained(name: Network) -> bool:
    """Return whether the backbone `name` starts from random weights."""
    return isinstance(name, str) and (name.endswith(UNTRAINED_SUFFIX) or name in SMALL_CNN_USES_ATTENTION)


def get_license(name: Network) -> str:
    """Return the license of the pretrained weights of `name`, as text for the model card."""
    if is_untrained(name):
        return "none, as it started from random weights"
    return get_pretrained_config(name).license or "not stated"


def get_pretrained_config(name: Network) -> Any:
    """Return timm's `PretrainedCfg` for `name`, or raise ValueError if the name is unknown."""
    if isinstance(name, ImportedWeights):
        return replace(
            get_pretrained_config(name.architecture), license=name.license, **name.pretrained_config
        )
    name = name.removesuffix(UNTRAINED_SUFFIX)
    if name in SMALL_CNN_USES_ATTENTION:
        return PretrainedCfg(mean=(0.5,) * 3, std=(0.5,) * 3)
    architecture_name = timm.models.get_arch_name(name)
    if not timm.is_model(name):
        suggestion = suggest_closest_name(architecture_name, [*timm.list_models(), *SMALL_CNN_USES_ATTENTION])
        raise ValueError(f"{name} is not a timm backbone. {suggestion}".strip())
    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        tagged_names = [*timm.list_pretrained(f"{architecture_name}.*"), architecture_name + UNTRAINED_SUFFIX]
        suggestion = suggest_closest_name(name, tagged_names)
        raise ValueError(f"timm has no weights named {name}. {suggestion}".strip()) from None


def get_normalization(network: Network, is_grey: bool) -> tuple[Sequence[float], Sequence[float]]:
    """Return the mean and the standard deviation of each input channel: one if `is_grey`, and else three."""
    config = get_pretrained_config(network)
    if len(config.mean) == 1:
        channel_count = 1 if is_grey else 3
        return config.mean * channel_count, config.std * channel_count
    return ([0.5], [0.5]) if is_grey else (config.mean, config.std)


def create_network(network: Network, size: int, channel_count: int, cache: StoragePath | None) -> Any:
    """Create `network` without a classifier, with its pretrained weights from `cache`.

    Without `cache`, the parameters of a pretrained network are left uninitialized.
    """
    if is_untrained(network):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # cached features require the same weights every time
            if (name := str(network).removesuffix(UNTRAINED_SUFFIX)) in SMALL_CNN_USES_ATTENTION:
                return SmallCnn(SMALL_CNN_USES_ATTENTION[name], channel_count)
            return timm.create_model(name, **_get_timm_options(network, size, channel_count))
    state = safetensors.torch.load_file(cache.get_local_path(get_weights_key(network))) if cache else None
    return create_timm_network(network, size, channel_count, state)


def create_timm_network(
    network: Network, size: int, channel_count: int, state: dict[str, Tensor] | None
) -> Any:
    """Create `network` without a classifier, and have timm adapt `state` to its input and load it."""
    options = _get_timm_options(network, size, channel_count)
    if state is not None:
        overlay: dict[str, Any] = {"state_dict": state}
        if isinstance(network, ImportedWeights):
            config = get_pretrained_config(network)
            first_layer = state.get(f"{config.first_conv}.weight")
            is_grey = first_layer is not None and first_layer.shape[1:2] == (1,)  # as trained on MRI
            overlay["input_size"] = (1 if is_grey else 3, *config.input_size[1:])
            overlay["num_classes"] = 1  # differs from the network's 0, so that timm discards the classifier
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    # timm keeps the random first layer if it cannot adapt the pretrained one to another channel count.
    overwrites_all_weights = state is None or channel_count == 3
    with _SkipInitialization() if overwrites_all_weights else nullcontext():
        return timm.create_model(network if isinstance(network, str) else network.architecture, **options)


def _get_timm_options(network: Network, size: int, channel_count: int) -> dict[str, Any]:
    options = {} if isinstance(network, str) else dict(network.arguments)
    options |= {"num_classes": 0, "in_chans": channel_count}
    if get_pretrained_config(network).fixed_input_size:
        options["img_size"] = size
    return options


class _SkipInitialization(TorchFunctionMode):
    """Skips the random initialization of parameters, which takes most of the time to build a network."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in INITIALIZER_OPERATIONS:
            target = (args or [*kwargs.values()])[0]
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **(kwargs or {}))


def fetch_weights(name: Network, cache: StoragePath) -> float:
    """Download the pretrained weights of `name` into `cache` if needed, and return the download's seconds."""
    if is_untrained(name) or cache.exists(get_weights_key(name)):
        return 0
    if isinstance(name, ImportedWeights):  # it was inherited from a run, and its source is gone
        raise TumorboardError(
            f"{name.source} is unavailable, and {cache} has no copy of it. Restore it, or change the setting."
        )
    start_time = time.monotonic()
    try:
        with _SkipInitialization():
            state = timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # the hub client, timm and torch raise unrelated exception types
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise TumorboardError(
            f"The weights of {name} could not be downloaded: {cause}. Run once with access to "
            "huggingface.co, import them with `tumorboard weights`, choose another backbone, or use random "
            f"weights with {timm.models.get_arch_name(name)}{UNTRAINED_SUFFIX}."
        ) from error
    download_seconds = time.monotonic() - start_time
    write_state_dict(cache, get_weights_key(name), state)
    return download_seconds


def gather_weights(
    names: Iterable[Network], cache: StoragePath, source: StoragePath | None
) -> Iterator[tuple[Network, int]]:
    """Put each backbone's weights in `cache`, and yield its name and its size in bytes.

    The weights are copied from the cache `source` if it is given, and downloaded otherwise.
    """
    for name in names:
        if is_untrained(name):
            continue
        key = get_weights_key(name)
        if source and not cache.exists(key):
            if not source.exists(key):
                raise TumorboardError(
                    f"{source} lacks {name}. Run `tumorboard weights` for the same space there first."
                )
            cache.write_bytes(key, source.read_bytes(key))
        fetch_weights(name, cache)
        yield name, cache.get_size(key)


def get_weights_key(name: Network) -> str:
    """Return the key of the pretrained weights of `name` in the cache."""
    return f"weights/{name}.safetensors"
