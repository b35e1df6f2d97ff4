"""Checks that a checkpoint provides every tensor of a network, which timm does not always do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tumorboard.config.imported_weights import ImportedWeights
from tumorboard.errors import TumorboardError, format_list
from tumorboard.models.checkpoint_files import read_network_state
from tumorboard.models.pretrained import create_timm_network, get_pretrained_config

MAX_LISTED_KEYS = 12
# The submodules that follow the last feature map. A member has a head of its own.
CLASSIFIER_PREFIXES = ("fc.", "head.", "heads.", "head_dist.", "classifier.", "last_linear.", "AuxLogits.")
UNUSED_NORM_PREFIX = "head.norm."  # absent if the training code replaced the whole head, as of a ConvNeXt


def read_validated_state(weights: ImportedWeights, content: bytes) -> dict[str, Tensor]:
    """Return the tensors of the file `content`, without its classifier.

    Raises:
        TumorboardError: The tensors do not fit the architecture of `weights`. The message lists their keys.
    """
    size = get_pretrained_config(weights).input_size[-1]
    try:
        expected_keys = create_timm_network(weights, size, 3, None).state_dict().keys()
    except (AssertionError, TypeError, ValueError) as error:
        raise TumorboardError(
            f"{weights.backbone}: {weights.architecture} rejects the model_args in config.json: {error}"
        ) from error
    state = read_network_state(content, weights.source, expected_keys)

    errors: list[str] = []
    with _record_incompatible_keys() as incompatible_keys:
        try:  # timm renames the keys of some original releases, and resizes position embeddings
            create_timm_network(weights, size, 3, dict(state))
        except Exception as error:  # its converters raise unrelated exception types for another architecture
            lines = [line.strip().split(": copying")[0] for line in str(error).splitlines()]
            errors = [line for line in lines if line.startswith("size mismatch")] or [repr(error)]
    missing_keys, unexpected_keys = incompatible_keys
    classifier_keys = {key for key in unexpected_keys if key.startswith(CLASSIFIER_PREFIXES)}
    problems = {
        "Missing keys": [key for key in missing_keys if not key.startswith(UNUSED_NORM_PREFIX)],
        "Unexpected keys": [key for key in unexpected_keys if key not in classifier_keys],
        "Keys with NaN or infinite values": [
            key for key, tensor in state.items() if not tensor.isfinite().all()
        ],
        "Errors": errors,
    }
    if any(problems.values()):
        sections = [
            f"{title}:{format_list(keys, MAX_LISTED_KEYS)}" for title, keys in problems.items() if keys
        ]
        raise TumorboardError(
            f"{weights.source} does not fit {weights.architecture}. The backbone must be the architecture "
            "that the weights were trained in.\n" + "\n".join(sections)
        )
    return {key: tensor for key, tensor in state.items() if key not in classifier_keys}


@contextmanager
def _record_incompatible_keys() -> Iterator[tuple[list[str], list[str]]]:
    """Yield the missing and the unexpected keys of the last `load_state_dict` on a module built in the block.

    timm calls that method with `strict=False` while it builds a network, and only logs the result.
    """
    missing_keys: list[str] = []
    unexpected_keys: list[str] = []

    def record_keys(module: nn.Module, result: Any) -> None:
        missing_keys[:], unexpected_keys[:] = result

    def add_hook(module: nn.Module, name: str, submodule: nn.Module) -> None:
        module.register_load_state_dict_post_hook(record_keys)

    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with register_module_module_registration_hook(add_hook):
            yield missing_keys, unexpected_keys
    finally:
        logger.setLevel(level)
