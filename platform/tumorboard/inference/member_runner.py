"""Runs several members on the same images, with one forward pass for each distinct backbone."""

import copy
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from tumorboard.inference.outputs import BLANK_IMAGE_OOD_SCORE, MemberOutputs
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.member import Member
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.runtimes.backends import OpenVinoRuntime, Runtime, select_fastest_runtime
from tumorboard.runtimes.device import detect_device
from tumorboard.storage.path import StoragePath
from tumorboard.storage.sharded_rows import RowSource
from tumorboard.training.feature_store import pool_features, split_into_batches

MIRRORED_SUFFIX = " mirrored"  # follows a backbone's key, for the features of the mirror images


class MemberRunner:
    """Holds the members' heads and a runtime for each of their backbones. It is thread-safe."""

    def __init__(
        self,
        members: Sequence[Member],
        channels: int,
        cache: StoragePath | None,
        backbone_cache: BackboneCache | None = None,
    ) -> None:
        """Move the heads to this machine's device and create the runtimes.

        `cache` stores compiled backbones on disk. `backbone_cache` supplies runtimes that this process has
        already created, and replaces `channels` and `cache` if it is given.
        """
        self.members = tuple(members)
        self.member_names = tuple(member.name for member in members)
        self._runtimes: dict[str, Runtime] = {}  # by backbone key
        self._runtime_lock = threading.Lock()  # an OpenVINO runtime has a single request queue
        self._thread_pool = ThreadPoolExecutor(torch.get_num_threads())
        device_config = detect_device()
        get_runtime = (
            backbone_cache.get_runtime
            if backbone_cache
            else partial(select_fastest_runtime, channels=channels, cache=cache)
        )
        for member in members:
            for head in member.heads:
                head.to(device_config.device)
            member_device_config = (
                device_config
                if len(member.backbones) == 1
                else device_config.adapt_to_member(member.metadata.settings)
            )
            for key, state in member.backbones.items():
                if key not in self._runtimes:
                    self._runtimes[key] = get_runtime(state, member_device_config)

    def __call__(self, images: RowSource, rows: np.ndarray) -> MemberOutputs:
        """Run the members on `images[rows]`, one batch at a time, so that `images` can be a memory map."""
        batch_outputs = []
        for batch_rows in split_into_batches(rows):
            batch = images[batch_rows]
            batch_outputs.append(self.compute_outputs(batch, self.compute_feature_maps(batch)))
        return MemberOutputs.concatenate(batch_outputs)

    def select_fold(self, fold: int) -> MemberRunner:
        """Return a runner of one validation fold's models. It shares the runtimes and has no OOD detector."""
        runner = copy.copy(self)
        runner.members = tuple(_select_member_fold(member, fold) for member in self.members)
        runner._runtimes = {key: self._runtimes[key] for member in runner.members for key in member.backbones}
        return runner

    def compute_feature_maps(self, images: np.ndarray) -> dict[str, FeatureMaps]:
        """Return the feature maps of a batch of preprocessed images, by backbone key."""
        runtimes = self._runtimes.values()
        # OpenVINO runs a single image on one core, so the other backbones can use the remaining cores.
        use_threads = len(images) == 1 and all(isinstance(runtime, OpenVinoRuntime) for runtime in runtimes)
        map_runtimes = self._thread_pool.map if use_threads else map
        with self._runtime_lock:
            feature_maps = map_runtimes(lambda runtime: runtime(images), runtimes)
            return dict(zip(self._runtimes, feature_maps, strict=True)) | {
                key + MIRRORED_SUFFIX: self._runtimes[key](images[:, :, ::-1])
                for member in self.members
                if member.metadata.flip_averaging
                for key in member.backbones
            }

    @torch.no_grad()
    def compute_outputs(self, images: np.ndarray, feature_maps: dict[str, FeatureMaps]) -> MemberOutputs:
        """Return each member's probabilities and OOD score for `images`, given their `feature_maps`."""
        ood_scores = np.full((len(images), len(self.members)), np.nan)
        for member_index, member in enumerate(self.members):
            if member.ood_detector:  # it was fitted on the first fold's backbone
                features = pool_features(feature_maps[member.metadata.backbones[0]])
                ood_scores[:, member_index] = member.ood_detector(features).numpy()
        is_blank = np.ptp(images, axis=(1, 2)).max(1) == 0
        ood_scores[is_blank] = BLANK_IMAGE_OOD_SCORE
        outputs = [predict_folds(member, feature_maps).cpu().numpy() for member in self.members]
        class_count = self.members[0].metadata.classes
        probabilities = np.stack([output[..., :class_count] for output in outputs], 2)
        scores = np.full(probabilities.shape[:3], np.nan, np.float32)
        for member_index, member in enumerate(self.members):
            if member.metadata.settings.pools_slices:
                scores[..., member_index] = outputs[member_index][..., class_count]
        attention_scores = None if np.isnan(scores).all() else scores
        return MemberOutputs(self.member_names, probabilities, ood_scores, attention_scores=attention_scores)

    @torch.no_grad()
    def measure_latencies(self, image: np.ndarray) -> dict[str, dict[str, float]]:
        """Return the milliseconds that each member takes for one preprocessed `image`.

        A member's entry has the time of each of its backbones under the backbone's key, so that a shared
        backbone can be counted once, and the total time of its heads under the member's name.
        """
        batch = image[None]
        feature_maps = self.compute_feature_maps(batch)
        measure_seconds = detect_device().measure_seconds
        backbone_ms = {
            key: 1000 * measure_seconds(partial(runtime, batch)) for key, runtime in self._runtimes.items()
        }
        latencies = {}
        for member in self.members:
            head_seconds = sum(
                measure_seconds(partial(head, feature_maps[key])) for key, head in member.folds
            )
            pass_count = 1 + member.metadata.flip_averaging
            latencies[member.name] = {key: pass_count * backbone_ms[key] for key in member.backbones}
            latencies[member.name][member.name] = pass_count * 1000 * head_seconds
        return latencies


def predict_folds(member: Member, feature_maps: dict[str, FeatureMaps]) -> torch.Tensor:
    """Return the `Head.compute_outputs` of `member` as [image, fold, output], from `compute_feature_maps`."""
    suffixes = ["", MIRRORED_SUFFIX] if member.metadata.flip_averaging else [""]
    passes = [
        torch.stack([head.compute_outputs(feature_maps[key + suffix]) for key, head in member.folds], 1)
        for suffix in suffixes
    ]
    return torch.stack(passes).mean(0)


def _select_member_fold(member: Member, fold: int) -> Member:
    key, head = member.folds[fold]
    metadata = member.metadata.model_copy(update={"backbones": (key,)})
    return Member(metadata, {key: member.backbones[key]}, [head], ood_detector=None)
