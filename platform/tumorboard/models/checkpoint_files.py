"""Reads a network's tensors from a checkpoint that other training code has saved."""

import argparse
import io
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tumorboard.errors import TumorboardError, format_list

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
WRAPPER_PREFIX_PATTERN = re.compile(r"^(module\.|_orig_mod\.)+")  # added by DDP and by `torch.compile`
_NUMPY_SCALAR = np.float64().__reduce__()[0]
# Training scripts store their arguments and best score beside the weights. These types only hold data.
SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
    np.dtypes.Int64DType,
]


def read_network_state(content: bytes, source: str, expected_keys: Collection[str]) -> dict[str, Tensor]:
    """Return the tensors in the file `content` that belong to the network with `expected_keys`.

    Wrappers and prefixes are removed from their keys. `source` names the file in error messages.
    """
    checkpoint = _deserialize_checkpoint(content, source)
    while isinstance(checkpoint, Mapping) and (
        wrapper_keys := [key for key in WRAPPER_KEYS if isinstance(checkpoint.get(key), Mapping)]
    ):
        checkpoint = checkpoint[wrapper_keys[0]]
    state = {WRAPPER_PREFIX_PATTERN.sub("", key): tensor for key, tensor in _iter_tensors(checkpoint)}
    if not state:
        raise TumorboardError(f"{source} contains no state dict. Save the result of `model.state_dict()`.")
    prefix = _find_network_prefix(state, expected_keys, source)
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _deserialize_checkpoint(content: bytes, source: str) -> Any:
    try:
        if content[8:9] == b"{":  # a safetensors file starts with the length of its JSON header
            return safetensors.torch.load(content)
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # both libraries raise many exception types for a damaged file
        if isinstance(error, pickle.UnpicklingError) and (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise TumorboardError(
                f"{source} contains a pickled {match[1]}, and loading that could run code. Save only the "
                "weights, with `torch.save(model.state_dict(), PATH)`."
            ) from None
        raise TumorboardError(
            f"{source} is neither a safetensors file nor a PyTorch state dict, or it is incomplete."
        ) from error


def _iter_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested mappings, with its dotted key."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_tensors(item, (*path, str(key)))
    elif isinstance(value, Tensor) and path:
        yield ".".join(path), value


def _find_network_prefix(keys: Collection[str], expected_keys: Collection[str], source: str) -> str:
    """Return the prefix, such as `encoder.`, under which `keys` has most of `expected_keys`, or else ""."""
    match_counts = Counter(
        key[: start.end()]
        for key in keys
        for start in re.finditer(r"^|\.", key)
        if key[start.end() :] in expected_keys
    )
    prefixes = [prefix for prefix, count in match_counts.items() if count > len(expected_keys) / 2]
    if len(prefixes) > 1:
        raise TumorboardError(
            f"{source} contains several networks that fit. Save one of them as a file of its own. "
            f"Their keys start with:{format_list([repr(prefix) for prefix in prefixes])}"
        )
    return prefixes[0] if prefixes else ""
