"""Runtime selection and OpenVINO, compared with float32 torch. These tests always run on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import weights
from tests.fitting import FLOAT32_CPU
from tumorboard.config.architecture import Architecture
from tumorboard.data.decoder import decode_image
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.data.preprocessing import preprocess_head
from tumorboard.models.backbones import build_backbone
from tumorboard.models.pretrained import fetch_weights
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes import openvino_runtime
from tumorboard.runtimes.backends import TorchRuntime, compute_min_similarity, select_fastest_runtime
from tumorboard.runtimes.device import detect_device
from tumorboard.storage.path import StoragePath

FLOAT32_OPENVINO = replace(FLOAT32_CPU, use_openvino=True)
SMALL_ARCHITECTURE = Architecture((weights.SMALL_BACKBONE,))


def build_state(architecture, size, cache=None):
    return BackboneState.from_backbone(build_backbone(architecture, size, cache))


def compute_similarity_to_float32(runtime, state, images):
    return compute_min_similarity(runtime(images), TorchRuntime(state.backbone, FLOAT32_CPU)(images))


@pytest.mark.parametrize("name", weights.DEFAULT_BACKBONES)
def test_fast_runtimes_match_float32_on_real_scans(name, cache, shared_data):
    paths = [shared_data / f"figshare/images/{number}.jpg" for number in range(1, 3064, 400)]
    images = np.stack([preprocess_head(decode_image(path), 224)[0] for path in paths])
    fetch_weights(name, cache)
    state = build_state(Architecture((name,), depths="early"), 224, cache)
    device_config = (
        FLOAT32_OPENVINO if torch.cuda.is_available() else replace(detect_device(), use_openvino=True)
    )

    converted = select_fastest_runtime(state, device_config, 1, cache)
    cached = select_fastest_runtime(state, device_config, 1, cache)

    assert converted.name.startswith("openvino")
    assert compute_similarity_to_float32(converted, state, images) > 0.995
    assert compute_similarity_to_float32(TorchRuntime(state.backbone, device_config), state, images) > 0.995
    torch.testing.assert_close(cached(images[:1])[0], converted(images)[0][:1], atol=0, rtol=0)


def test_transformer_linear_layers_are_quantized_to_int8(tmp_path):
    state = build_state(Architecture(("vit_tiny_patch16_224.untrained",), depths="early"), 64)
    device_config = replace(FLOAT32_OPENVINO, int8=True)

    runtime = select_fastest_runtime(state, device_config, 1, StoragePath.from_location(tmp_path))

    assert runtime.name.endswith("int8") or not detect_device().int8  # other CPUs may fall back
    smallest_graph_bytes = min(path.stat().st_size for path in tmp_path.glob("compiled/*.bin"))
    assert smallest_graph_bytes < 0.4 * sum(parameter.nbytes for parameter in state.backbone.parameters())
    assert compute_similarity_to_float32(runtime, state, generate_sample_pixels(3, 64, 1)) > 0.995


def test_cpu_without_bfloat16_uses_openvino_in_float32(cache):
    state = build_state(SMALL_ARCHITECTURE, 96, cache)
    runtime = select_fastest_runtime(state, FLOAT32_OPENVINO, 3)
    assert runtime.name == "openvino-float32"
    assert compute_similarity_to_float32(runtime, state, generate_sample_pixels(3, 96, 3)) > 0.9999


def test_cached_graph_is_reused_only_for_identical_weights(cache, tmp_path):
    tensors = build_backbone(SMALL_ARCHITECTURE, 64, cache).state_dict()
    modified_tensors = tensors | {"network.conv_stem.weight": tensors["network.conv_stem.weight"].flip(0)}
    original, identical, modified = (
        BackboneState(SMALL_ARCHITECTURE, 64, state) for state in (tensors, tensors, modified_tensors)
    )
    images, graph_cache = generate_sample_pixels(3, 64, 1), StoragePath.from_location(tmp_path)

    original_runtime, identical_runtime, modified_runtime = (
        select_fastest_runtime(state, FLOAT32_OPENVINO, 1, graph_cache)
        for state in (original, identical, modified)
    )

    assert "backbone" not in vars(identical)  # the torch module was never built
    torch.testing.assert_close(identical_runtime(images), original_runtime(images), atol=0, rtol=0)
    assert compute_similarity_to_float32(modified_runtime, modified, images) > 0.9999
    assert compute_min_similarity(modified_runtime(images), original_runtime(images)) < 0.9


@pytest.mark.parametrize(
    ("name", "expected_runtime"), [("resnet18", "openvino-float32"), ("coat_lite_tiny", "torch-cpu-float32")]
)
def test_inference_is_unaffected_by_conversions_in_other_threads(name, expected_runtime, cache):
    """A server does this when a model is promoted. CoaT shares modules between its blocks."""
    runtime = TorchRuntime(build_backbone(SMALL_ARCHITECTURE, 64, cache), FLOAT32_CPU)
    images = generate_sample_pixels(1, 64, 1)
    expected = runtime(images)
    states = [build_state(Architecture((f"{name}.untrained",)), size) for size in (64, 96)]
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(select_fastest_runtime, state, FLOAT32_OPENVINO, 1) for state in states]
        while not all(future.done() for future in futures):
            assert compute_min_similarity(runtime(images), expected) > 0.9999
    assert [future.result().name for future in futures] == [expected_runtime] * 2


def test_inaccurate_runtime_is_skipped(cache, monkeypatch):
    def write_constant_outputs(request, destination):
        for output in destination[0]:
            output[:] = 1

    monkeypatch.setattr(openvino_runtime, "_copy_outputs", write_constant_outputs)
    runtime = select_fastest_runtime(build_state(SMALL_ARCHITECTURE, 96, cache), FLOAT32_OPENVINO, 1)
    assert runtime.name == "torch-cpu-float32"
