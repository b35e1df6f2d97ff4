"""A trained member and its files: one head per fold, on a shared frozen backbone or one backbone per fold."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic import Field
from torch import Tensor, nn

from tumorboard import migrations
from tumorboard.config.members import AnyMemberConfig
from tumorboard.models import get_backbone_key, get_heads_key, get_metadata_key, get_ood_detector_key
from tumorboard.models.backbones import FeatureShapes
from tumorboard.models.heads import build_head
from tumorboard.models.heads.protocol import Head
from tumorboard.models.ood_detector import MahalanobisOodDetector
from tumorboard.models.quantization import dequantize_state_dict, quantize_state_dict
from tumorboard.models.serialization import BackboneState, read_state_dict, write_state_dict
from tumorboard.settings import Settings
from tumorboard.storage.path import StoragePath


class MemberMetadata(Settings):
    """The content of a member's JSON file. The field names are part of the stored format."""

    name: str
    settings: AnyMemberConfig
    size: int  # the side of the input images in pixels
    shapes: FeatureShapes
    classes: int  # the number of classes
    backbones: tuple[str, ...]  # each fold's backbone key; members on one frozen backbone share a key
    epochs: tuple[float, ...] = ()  # per fold; empty for a head that is not trained in epochs
    curve: tuple[tuple[float, float, float], ...] = ()  # the first fold's epoch, training and held-out loss
    training_seconds: float | None = None
    embedding_seconds: dict[str, float] = Field(default_factory=dict)  # by the cache key of each view
    stand_in_agreement: float | None = None  # how often a surrogate head predicts the same class, out of fold
    taught_by_masks: bool = False  # whether the loss included tumor masks
    int8: tuple[str, ...] = ()  # the keys of the backbones that are stored quantized
    flip_averaging: bool = False  # whether a prediction is the mean over the image and its mirror image
    corrects_feature_maps: bool = True


@dataclass(frozen=True)
class Member:
    """The trained models of all folds of one member."""

    metadata: MemberMetadata
    backbones: dict[str, BackboneState]  # by backbone key
    heads: list[Head]  # one per fold
    ood_detector: MahalanobisOodDetector | None  # for the first fold's backbone; format 1 has none

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def folds(self) -> list[tuple[str, Head]]:
        """Each fold's backbone key and head."""
        return list(zip(self.metadata.backbones, self.heads, strict=True))

    def save(self, directory: StoragePath) -> None:
        """Write the member to `directory`. The metadata is written last and marks it as complete."""
        for key, backbone in self.backbones.items():
            # Another member may have saved the same frozen backbone already.
            if self.metadata.settings.is_fine_tuned or not directory.exists(get_backbone_key(key)):
                state = (
                    quantize_state_dict(backbone.tensors) if key in self.metadata.int8 else backbone.tensors
                )
                write_state_dict(directory, get_backbone_key(key), state)
        if self.ood_detector:
            detector_key = get_ood_detector_key(self.metadata.backbones[0])
            write_state_dict(directory, detector_key, vars(self.ood_detector))
        write_state_dict(directory, get_heads_key(self.name), nn.ModuleList(self.heads).state_dict())
        directory.write_json(get_metadata_key(self.name), self.metadata.model_dump(mode="json"))


def list_saved_members(directory: StoragePath) -> list[str]:
    """Return the names of the members that are completely saved in `directory`."""
    file_names = (directory / "members").list_names()
    return [file_name.removesuffix(".json") for file_name in file_names if file_name.endswith(".json")]


def read_member_metadata(directory: StoragePath, name: str) -> MemberMetadata:
    """Read the metadata of the member `name`. Its backbone names are complete, so timm is not imported."""
    return MemberMetadata.model_validate(
        migrations.upgrade_member_metadata(directory.read_json(get_metadata_key(name)))
    )


def copy_members(source: StoragePath, target: StoragePath, names: Iterable[str]) -> None:
    """Copy the files of the named members, each one's metadata last, and each shared file once."""
    file_keys: list[str] = []
    for name in names:
        backbone_keys = read_member_metadata(source, name).backbones
        file_keys += filter(source.exists, [get_ood_detector_key(backbone_keys[0])])
        file_keys += [*map(get_backbone_key, backbone_keys), get_heads_key(name), get_metadata_key(name)]
    for file_key in dict.fromkeys(file_keys):
        source.copy_to(target, file_key)


def load_members(directory: StoragePath, names: Iterable[str]) -> list[Member]:
    """Load the named members onto the CPU, without downloads. A shared backbone is loaded once."""
    loaded_backbones: dict[str, BackboneState] = {}
    members = []
    for name in names:
        metadata = read_member_metadata(directory, name)
        for key in set(metadata.backbones) - set(loaded_backbones):
            tensors = dequantize_state_dict(read_state_dict(directory, get_backbone_key(key)))
            architecture = replace(
                metadata.settings.architecture, corrects_feature_maps=metadata.corrects_feature_maps
            )
            loaded_backbones[key] = BackboneState(architecture, metadata.size, tensors)
        backbones = {key: loaded_backbones[key] for key in metadata.backbones}
        heads = _load_heads(directory, name, metadata)
        members.append(Member(metadata, backbones, heads, _load_ood_detector(directory, metadata)))
    return members


def load_head_state(heads: nn.Module, state: dict[str, Tensor]) -> None:
    """Load `state` into a head or a list of heads, resizing buffers such as a KNN's training set."""
    for key, buffer in heads.named_buffers():
        buffer.resize_(state[key].shape)
    heads.load_state_dict(state)


def _load_heads(directory: StoragePath, name: str, metadata: MemberMetadata) -> list[Head]:
    heads = [
        build_head(metadata.settings, metadata.shapes, metadata.classes).eval() for _ in metadata.backbones
    ]
    load_head_state(nn.ModuleList(heads), read_state_dict(directory, get_heads_key(name)))
    return heads


def _load_ood_detector(directory: StoragePath, metadata: MemberMetadata) -> MahalanobisOodDetector | None:
    key = get_ood_detector_key(metadata.backbones[0])
    return MahalanobisOodDetector(**read_state_dict(directory, key)) if directory.exists(key) else None
