"""The checkpoint interface of the training loop, and its implementation as one file."""

import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor

from tumorboard.models.serialization import write_state_dict
from tumorboard.storage.path import StoragePath
from tumorboard.training.distributed import get_rank

METADATA_TENSOR_KEY = "notes"  # part of the stored format

StateDicts = dict[str, dict[str, Tensor]]  # by a name that contains no "/"


class CheckpointStore(Protocol):
    """Keeps the latest checkpoint of one training run. The training loop calls both methods on every rank."""

    def load(self) -> tuple[StateDicts, Any] | None:
        """Return the states and the metadata of the latest `save`, or None. Empty states may be omitted."""

    def save(self, states: StateDicts, metadata: Any) -> None:
        """Store `states` and the JSON-serializable `metadata`, replacing the previous checkpoint.

        The training loop calls this from a background thread, so it must not use `torch.distributed`.
        """


class BackgroundSaver(ThreadPoolExecutor):
    """Saves checkpoints while training continues. Leaving its context waits for the last one."""

    def __init__(self, store: CheckpointStore) -> None:
        super().__init__(1, thread_name_prefix="checkpoint")
        self._store = store
        self._future: Future[None] | None = None

    def save(self, states: StateDicts, metadata: Any) -> None:
        """Copy `states`, which training goes on modifying, and start saving the copy."""
        self.wait_until_saved()
        copies = {
            name: {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
            for name, state in (states.items() if get_rank() == 0 else ())
        }
        self._future = self.submit(self._store.save, copies, metadata)

    def wait_until_saved(self) -> None:
        """Wait for the last `save`, and raise its error if it failed."""
        if self._future:
            self._future.result()


@dataclass(frozen=True)
class CheckpointFile:
    """Several state dicts and JSON metadata in one safetensors file, which is replaced atomically."""

    directory: StoragePath
    name: str

    @property
    def file_name(self) -> str:
        return f"{self.name}.safetensors"

    def exists(self) -> bool:
        return self.directory.exists(self.file_name)

    def save(self, states: Mapping[str, Mapping[str, Tensor]], metadata: Any) -> None:
        """Write the file. In a DDP group only rank 0 writes, and the call does nothing on other ranks."""
        if get_rank() != 0:
            return
        tensors = {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}
        encoded_metadata = bytearray(json.dumps(metadata).encode())
        tensors[METADATA_TENSOR_KEY] = torch.frombuffer(encoded_metadata, dtype=torch.uint8)
        write_state_dict(self.directory, self.file_name, tensors)

    def load(self) -> tuple[StateDicts, Any] | None:
        """Return the non-empty states on the CPU and the metadata, or None if the file does not exist."""
        if not self.exists():
            return None
        tensors = safetensors.torch.load(self.directory.read_bytes(self.file_name))
        metadata = json.loads(tensors.pop(METADATA_TENSOR_KEY).numpy().tobytes())
        states: StateDicts = {}
        for path, tensor in tensors.items():
            name, _, key = path.partition("/")
            states.setdefault(name, {})[key] = tensor
        return states, metadata
