"""Fingerprints of a model's training images, with which it recognizes their duplicates without any pixels.

A fingerprint is a thumbnail's hash and its keypoints, with each descriptor component reduced to one bit.
Since no pixels can be compared, two images count as duplicates if enough keypoints fit one affine transform.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import safetensors.numpy

from tumorboard.audit.duplicates import hash_thumbnail, select_candidate_pairs
from tumorboard.audit.keypoints import KEYPOINT_DTYPE, KeypointIndex

MIN_INLIERS = 15  # out of at most `keypoints.MAX_MATCHES_PER_PAIR`
POSITION_SCALE = 2  # stored position units per thumbnail pixel


@dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of a set of images. The fields are stored as tensors under these names."""

    hashes: np.ndarray  # uint8 [image, byte]
    counts: np.ndarray  # [image], the number of keypoints
    places: np.ndarray  # uint8 [keypoint, 2], positions multiplied by POSITION_SCALE
    bits: np.ndarray  # uint8 [keypoint, 16], packed binary descriptors

    @classmethod
    def from_keypoints(cls, thumbnails: np.ndarray, keypoints: np.ndarray, rows: np.ndarray) -> Self:
        """Fingerprint `thumbnails[rows]`. `rows` is ascending, and `keypoints` covers all `thumbnails`."""
        selected = keypoints[np.isin(keypoints["row"], rows)]
        descriptors = selected["descriptor"]
        return cls(
            np.array([list(hash_thumbnail(thumbnails[row])) for row in rows], np.uint8),
            np.bincount(selected["row"], minlength=len(thumbnails))[rows],
            (POSITION_SCALE * selected["position"]).round().astype(np.uint8),
            np.packbits(descriptors > descriptors.mean(1, keepdims=True, dtype=np.float32), axis=1),
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the output of `to_bytes`."""
        return cls(**safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        """Serialize the fingerprints in the safetensors format."""
        return safetensors.numpy.save(vars(self))

    def match_known_images(self, known: Fingerprints) -> np.ndarray:
        """Return for each of these images whether it is a duplicate of an image in `known`."""
        query_count, known_count = len(self.hashes), len(known.hashes)
        known_hashes = set(map(bytes, known.hashes))
        is_duplicate = np.array([bytes(image_hash) in known_hashes for image_hash in self.hashes])
        rows = np.arange(query_count + known_count, dtype=np.int32)
        keypoints = np.concatenate([self._to_keypoints(0), known._to_keypoints(query_count)])
        index = KeypointIndex(keypoints, len(rows))
        groups = np.where(rows < query_count, 0, rows)  # as one group, the queries cannot match each other
        matches = index.find_nearest_images(np.pad(~is_duplicate, (0, known_count)), groups)
        for query_row, known_row, is_flipped in select_candidate_pairs(matches, groups):
            if not is_duplicate[query_row]:
                positions = index.match_positions(query_row, known_row, is_flipped)
                is_duplicate[query_row] = _has_affine_alignment(*positions)
        return is_duplicate

    def _to_keypoints(self, first_row: int) -> np.ndarray:
        """Return an array of `KEYPOINT_DTYPE`, with the images numbered from `first_row`."""
        keypoints = np.empty(len(self.places), KEYPOINT_DTYPE)
        keypoints["row"] = first_row + np.repeat(np.arange(len(self.counts)), self.counts)
        keypoints["position"] = self.places / POSITION_SCALE
        keypoints["descriptor"] = np.unpackbits(self.bits, axis=1)
        return keypoints


def _has_affine_alignment(positions: np.ndarray, other_positions: np.ndarray) -> bool:
    """Return whether at least `MIN_INLIERS` distinct positions fit one affine transform."""
    if len(positions) < MIN_INLIERS:
        return False
    _, inliers = cv2.estimateAffine2D(other_positions, positions, ransacReprojThreshold=1.5, maxIters=300)
    if inliers is None:
        return False
    # SIFT reports some positions twice, with different orientations.
    return len(np.unique(positions[inliers.ravel() > 0].round(), axis=0)) >= MIN_INLIERS
