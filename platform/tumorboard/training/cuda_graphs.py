"""Replays a training step as a CUDA graph, so that launching kernels from Python never limits the GPU."""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEP_COUNT = 2  # eager steps, which allocate the optimizer's state and the libraries' workspaces
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"

logger = logging.getLogger(__name__)

TensorBatch = tuple[Tensor, ...]


class CapturedStep:
    """Calls `run_step` eagerly at first, then captures and replays it. Each call performs exactly one step.

    All batches must have the same shapes. A step that synchronizes with the host cannot be captured, and
    stays eager.
    """

    def __init__(self, run_step: Callable[[TensorBatch], Tensor]) -> None:
        self._run_step = run_step
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        self._call_count = 0
        self._is_capturable = True
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: TensorBatch = ()
        self._output = torch.empty(0)

    def __call__(self, batch: TensorBatch) -> Tensor:
        self._call_count += 1
        if self._call_count <= WARM_UP_STEP_COUNT:
            return self._warm_up(batch)
        if not self._is_capturable:
            return self._run_step(batch)
        self._graph = self._graph or self._capture_graph(batch)
        for static_input, tensor in zip(self._inputs, batch, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return self._output.clone()

    def _warm_up(self, batch: TensorBatch) -> Tensor:
        """Run one step on the capture stream. The last such step is checked for synchronization."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._run_step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        blocking = [warning for warning in caught if SYNCHRONIZATION_WARNING in str(warning.message)]
        self._is_capturable = not blocking
        if blocking and self._call_count == WARM_UP_STEP_COUNT:
            logger.info("No CUDA graph: %s:%d synchronizes", blocking[0].filename, blocking[0].lineno)
        return loss

    def _capture_graph(self, batch: TensorBatch) -> torch.cuda.CUDAGraph:
        self._inputs = tuple(tensor.clone() for tensor in batch)
        graph = torch.cuda.CUDAGraph()
        # `thread_local` lets the prefetching threads keep allocating during the capture.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = self._run_step(self._inputs)
        return graph
