"""Detects the device of this process and its fastest precision."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import psutil
import torch
from torch import Tensor

from tumorboard.config.members import MemberConfig
from tumorboard.errors import TumorboardError

MAX_RESIDENT_FRACTION = 0.25  # of the free GPU memory
MAX_TIMING_RUNS = 10
MIN_TIMING_SECONDS = 0.3

Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class DeviceConfig:
    """Where and in which precision models run. Its string form is part of feature cache keys."""

    device: str  # "cpu", or "cuda" for the current GPU
    precision: Precision
    use_openvino: bool  # for frozen backbones
    int8: bool = False  # whether OpenVINO multiplies large matrices in 8 bits

    @property
    def dtype(self) -> torch.dtype:
        """The type of features and weights. Some features overflow float16, so only autocast uses that."""
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def ddp_backend(self) -> str:
        """The `torch.distributed` backend for this device."""
        return "nccl" if self.device == "cuda" else "gloo"

    @property
    def loader_thread_count(self) -> int:
        """The number of threads that prefetch batches. On a CPU they would compete with training."""
        return torch.get_num_threads() if self.device == "cuda" else 0

    def adapt_to_member(self, config: MemberConfig) -> Self:
        """Disable OpenVINO for a fine-tuned member: converting each fold costs more than it saves."""
        return replace(self, use_openvino=False) if config.is_fine_tuned else self

    def autocast(self) -> torch.autocast:
        """Return a mixed-precision context for `precision`, which has no effect for float32."""
        dtype = torch.float16 if self.precision == "float16" else torch.bfloat16
        return torch.autocast(self.device, dtype, enabled=self.precision != "float32")

    def synchronize(self) -> None:
        """Wait for all queued work on the device. Call it before reading a timer."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    def get_free_memory(self) -> int:
        """Return the bytes that are available for a network and its activations."""
        return torch.cuda.mem_get_info()[0] if self.device == "cuda" else psutil.virtual_memory().available

    def can_keep_on_gpu(self, byte_count: int) -> bool:
        """Return whether training data of `byte_count` bytes may stay in the memory of a GPU."""
        return self.device == "cuda" and byte_count <= MAX_RESIDENT_FRACTION * self.get_free_memory()

    def measure_seconds(self, function: Callable[[], object], repeats: int = 2) -> float:
        """Return the shortest duration of at least `repeats` calls of `function`, after one warm-up call.

        A fast function is called up to `MAX_TIMING_RUNS` times, since the allocator needs several calls to
        reach a steady state.
        """
        durations: list[float] = []
        while len(durations) <= repeats or (
            len(durations) < MAX_TIMING_RUNS and sum(durations[1:]) < MIN_TIMING_SECONDS
        ):
            start_time = time.perf_counter()
            function()
            self.synchronize()
            durations.append(time.perf_counter() - start_time)
        return min(durations[1:])


def copy_to_device(values: np.ndarray | Tensor, device: str) -> Tensor:
    """Return `values` as a tensor on `device`. The host does not wait for a copy from pinned memory."""
    tensor = torch.as_tensor(values)
    if device == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def detect_device() -> DeviceConfig:
    """Return the fastest configuration for this process, or plain float32 if `TUMORBOARD_RUNTIME=float32`.

    bfloat16 is chosen only where the hardware supports it natively, since emulation is slower than float32.
    """
    runtime = os.environ.get("TUMORBOARD_RUNTIME", "auto")
    if runtime not in ("auto", "float32"):
        raise TumorboardError(f"TUMORBOARD_RUNTIME is {runtime}. Use auto or float32.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if runtime == "float32":
        torch.backends.cudnn.allow_tf32 = False  # by default, convolutions round to a 10-bit mantissa
        torch.backends.cuda.matmul.allow_tf32 = False
        return DeviceConfig(device, "float32", use_openvino=False)
    if device == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return DeviceConfig(device, "bfloat16" if has_bfloat16 else "float16", use_openvino=False)
    capabilities = torch.cpu.get_capabilities()
    has_amx = bool(capabilities.get("amx_bf16"))
    has_bfloat16 = has_amx or bool(capabilities.get("avx512_bf16"))
    use_int8 = bool(capabilities.get("avx512_vnni")) and not has_amx  # int8 has not been benchmarked on AMX
    return DeviceConfig(device, "bfloat16" if has_bfloat16 else "float32", use_openvino=True, int8=use_int8)
