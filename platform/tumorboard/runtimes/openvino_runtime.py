"""Runs a backbone on the CPU with OpenVINO, and caches its converted graph."""

import os
import threading
import warnings
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import FEATURES_VERSION, FeatureMaps, create_input_tensor
from tumorboard.models.quantization import quantize_tensor
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.cache import compute_digest, record_usage
from tumorboard.storage.path import StoragePath

QUANTIZATION_GROUP_SIZE = 64  # activations per scale, which OpenVINO computes at run time for each patch

_EXPORT_LOCK = threading.Lock()  # `torch.export` temporarily patches torch for the whole process


class OpenVinoRuntime:
    """Runs one image per core at a time, so an image's features never depend on the rest of its batch."""

    def __init__(
        self, state: BackboneState, device_config: DeviceConfig, channels: int, cache: StoragePath | None
    ) -> None:
        openvino = _import_openvino()
        self.name = f"openvino-{device_config.precision}" + "-int8" * device_config.int8
        self._size = state.size
        thread_count = torch.get_num_threads()
        graph = _load_or_convert_graph(state, channels, device_config.int8, cache)
        compiled_model = openvino.Core().compile_model(
            graph,
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": "bf16" if device_config.precision == "bfloat16" else "f32",
                "INFERENCE_NUM_THREADS": thread_count,
                "NUM_STREAMS": thread_count,
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": QUANTIZATION_GROUP_SIZE,
                "ENABLE_CPU_PINNING": False,  # other workers share the machine
            },
        )
        self._shapes = [list(output.shape)[1:] for output in compiled_model.outputs]
        self._queue = openvino.AsyncInferQueue(compiled_model, thread_count)
        self._queue.set_callback(_copy_outputs)

    def __call__(self, images: np.ndarray) -> FeatureMaps:
        pixels = create_input_tensor(self._size, images).numpy()
        outputs = [np.empty((len(pixels), *shape), np.float32) for shape in self._shapes]
        for index in range(len(pixels)):
            self._queue.start_async({0: pixels[index : index + 1]}, (outputs, index))
        self._queue.wait_all()
        return tuple(torch.from_numpy(output) for output in outputs)


def _import_openvino() -> ModuleType:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # otherwise it reports its import and each conversion
    import openvino

    return openvino


def _copy_outputs(request: Any, destination: tuple[list[np.ndarray], int]) -> None:
    """Copy the outputs of a finished single-image `request` into one row of the batch's arrays."""
    outputs, index = destination
    for output, tensor in zip(outputs, request.output_tensors, strict=True):
        output[index] = tensor.data[0]


def _load_or_convert_graph(state: BackboneState, channels: int, int8: bool, cache: StoragePath | None) -> Any:
    """Return the backbone's graph, which is cached: conversion takes seconds and is valid for any CPU.

    A deserialized graph rounds slightly differently from a newly converted one, so the caller that fills the
    cache also reads the graph back from it.
    """
    if not cache:
        return _convert_graph(state, channels, int8)
    openvino = _import_openvino()
    key = compute_digest(FEATURES_VERSION, state.content_hash, channels, int8, openvino.__version__)
    graph_key, weights_key = f"compiled/{key}.xml", f"compiled/{key}.bin"
    if cache.exists(graph_key) and cache.exists(weights_key):
        record_usage(cache / "compiled", key)
    else:
        graph = _convert_graph(state, channels, int8)
        try:
            with (
                cache.write_atomically(graph_key) as graph_path,
                cache.write_atomically(weights_key) as weights_path,
            ):
                openvino.serialize(graph, graph_path, weights_path)
        except OSError, RuntimeError:  # a read-only cache, or OpenVINO's error for a full disk
            return graph
    return openvino.Core().read_model(cache.get_local_path(graph_key), cache.get_local_path(weights_key))


def _convert_graph(state: BackboneState, channels: int, int8: bool) -> Any:
    backbone = state.backbone
    if len([*backbone.named_modules(remove_duplicate=False)]) > len([*backbone.modules()]):
        raise ValueError(
            f"{state.architecture} shares submodules, so exporting it would break other threads' inference."
        )
    example_input = create_input_tensor(state.size, generate_sample_pixels(1, state.size, channels))
    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported_program = torch.export.export(backbone, (example_input,))
        graph = _import_openvino().convert_model(exported_program, input=[list(example_input.shape)])
    if int8:
        _quantize_linear_layers(graph)
    return graph


def _quantize_linear_layers(graph: Any) -> None:
    """Replace the weights of linear layers in `graph` with int8. Convolutions are no faster in int8."""
    from openvino import opset13 as ops

    for node in graph.get_ops():
        if node.get_type_name() != "MatMul" or not node.get_attributes()["transpose_b"]:
            continue
        weight = node.input_value(1).get_node()
        if weight.get_type_name() == "Constant" and weight.data.shape[-1] % QUANTIZATION_GROUP_SIZE == 0:
            values, scale = quantize_tensor(torch.tensor(weight.data).flatten(0, -2))
            matrix = ops.multiply(
                ops.convert(ops.constant(values.numpy()), "f32"), ops.constant(scale.numpy())
            )
            node.input(1).replace_source_output(matrix.output(0))
