"""Converts a model's members and fusion to one ONNX graph, and verifies it against the model."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.errors import TumorboardError
from tumorboard.export.fusion_graph import build_rule_module
from tumorboard.export.standalone_predict import INPUT_PREFIX, run_graph
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.member_runner import MIRRORED_SUFFIX, predict_folds
from tumorboard.inference.model_directory import ModelInfo
from tumorboard.models.backbones import create_input_tensor
from tumorboard.models.member import Member

OUTPUT_NAMES = ("probabilities", "label", "fold_probabilities", "member_probabilities")
MAX_DIFFERENCE = 0.002  # between a probability of the graph and that of float32 torch or NumPy
SAMPLE_IMAGE_COUNT = 2


class MembersModule(nn.Module):
    """Maps one uint8 [1, size, size, channel] image for each of `sizes` to [1, fold, member, class]."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.members = members
        self.sizes = sorted({member.metadata.size for member in members})
        states = {key: state for member in members for key, state in member.backbones.items()}
        self.size_indices = {key: self.sizes.index(state.size) for key, state in states.items()}
        self.mirrored_keys = {
            key for member in members if member.metadata.flip_averaging for key in member.backbones
        }
        self.backbones = nn.ModuleList(state.backbone for state in states.values())
        self.heads = nn.ModuleList(head for member in members for head in member.heads)

    def forward(self, *images: Tensor) -> Tensor:
        feature_maps = {}
        for (key, size_index), backbone in zip(self.size_indices.items(), self.backbones, strict=True):
            feature_maps[key] = backbone(images[size_index])
            if key in self.mirrored_keys:
                feature_maps[key + MIRRORED_SUFFIX] = backbone(images[size_index].flip(2))
        return torch.stack([predict_folds(member, feature_maps) for member in self.members], 2)

    def create_inputs(self, image: np.ndarray) -> tuple[Tensor, ...]:
        """Return the arguments of `forward` for one preprocessed `image`."""
        return tuple(create_input_tensor(size, image[None]) for size in self.sizes)


class EnsembleModule(nn.Module):
    """Maps the inputs of `MembersModule` to OUTPUT_NAMES."""

    def __init__(self, members: Sequence[Member], fusion: Fusion) -> None:
        super().__init__()
        self.members = MembersModule(members)
        self.rule = build_rule_module(fusion.rule)
        self.class_weights = nn.Buffer(torch.tensor(fusion.class_weights or [1]).float())

    def forward(self, *images: Tensor) -> tuple[Tensor, ...]:
        member_probabilities = self.members(*images)
        fold_probabilities = self.rule(member_probabilities[0])[None]
        probabilities = fold_probabilities.mean(1)
        label = (probabilities * self.class_weights).argmax(1)
        return probabilities, label, fold_probabilities, member_probabilities


def write_ensemble_graph(path: Path, info: ModelInfo, fusion: Fusion, members: Sequence[Member]) -> None:
    """Write the graph to `path`. Raise TumorboardError that names a part that fails to convert or differs."""
    module = EnsembleModule(members, fusion).eval()
    images = generate_sample_pixels(SAMPLE_IMAGE_COUNT, info.size, info.channels)
    with torch.no_grad():
        expected = torch.cat(
            [module.members(*module.members.create_inputs(image)) for image in images]
        ).numpy()
    try:
        session = _convert_module(module, module.members, images[0], path)
    except Exception as error:  # the converter and the runtime share no exception type
        part = _find_unconvertible_member(members, images[0], path) or f"fusion {info.row}"
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TumorboardError(
            f"The {part} cannot be exported to ONNX: {cause.rstrip('.')}. Export another row as RUN/ROW."
        ) from error
    outputs = run_graph(session, images)
    actual = outputs["member_probabilities"]
    differences = {
        f"member {member.name}": abs(actual - expected)[:, :, index].max()
        for index, member in enumerate(members)
    }
    fused = fusion.fuse_folds(actual, fusion.members)
    differences[f"fusion {info.row}"] = abs(outputs["probabilities"] - fused).max()
    for part, difference in differences.items():
        if not difference <= MAX_DIFFERENCE:
            raise TumorboardError(
                f"The {part} cannot be exported to ONNX: its probabilities would change by {difference:.3f}. "
                "Export another row as RUN/ROW."
            )


def _convert_module(
    module: nn.Module, members: MembersModule, image: np.ndarray, path: Path
) -> onnxruntime.InferenceSession:
    """Write `module`, which has the inputs of `members`, to `path`, and load it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module,
            members.create_inputs(image),
            input_names=[f"{INPUT_PREFIX}{size}" for size in members.sizes],
            output_names=None if module is members else OUTPUT_NAMES,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces with this machine's paths
    program.save(path)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def _find_unconvertible_member(members: Sequence[Member], image: np.ndarray, path: Path) -> str | None:
    """Convert each member alone, and return `member NAME` for the first that fails."""
    for member in members:
        module = MembersModule([member]).eval()
        try:
            _convert_module(module, module, image, path)
        except Exception:
            return f"member {member.name}"
    return None
