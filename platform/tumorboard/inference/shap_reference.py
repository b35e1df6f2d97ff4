"""The background that SHAP compares a case with: typical inputs of each class, and no patient's scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from tumorboard.data.preprocessing import resize_image
from tumorboard.errors import TumorboardError

IMAGE_SIZE = 32
MAX_AVERAGED_IMAGES = 200  # for each class
ROWS_PER_CLASS = 25
IMAGES_KEY = "/images"  # the other keys of the stored file are member names, which cannot contain "/"


@dataclass(frozen=True)
class ShapReference:
    """A mean image for each class, and a class-balanced sample of the members' out-of-fold probabilities."""

    images: np.ndarray  # uint8 [class, IMAGE_SIZE, IMAGE_SIZE, channel]
    member_probabilities: Mapping[str, np.ndarray]  # [row, class] by member name

    @classmethod
    def from_training_data(
        cls,
        images: np.ndarray,
        rows: np.ndarray,
        labels: np.ndarray,
        member_probabilities: Mapping[str, np.ndarray],
    ) -> Self:
        """Sample a reference. `rows` indexes `images`; `labels` and `member_probabilities` follow `rows`."""
        rng = np.random.default_rng(0)
        class_indices = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
        mean_images = [
            resize_image(images[np.sort(rows[indices[:MAX_AVERAGED_IMAGES]])].mean(0), IMAGE_SIZE)
            for indices in class_indices
        ]
        balanced_indices = np.concatenate([np.resize(indices, ROWS_PER_CLASS) for indices in class_indices])
        return cls(
            np.round(mean_images).astype(np.uint8),
            {name: probabilities[balanced_indices] for name, probabilities in member_probabilities.items()},
        )

    @classmethod
    def create_placeholder(cls, members: Sequence[str], class_count: int) -> Self:
        """Return a reference without images, in which all members give each class in turn about 90%."""
        probabilities = np.repeat(0.9 * np.eye(class_count) + 0.1 / class_count, ROWS_PER_CLASS, axis=0)
        return cls(np.empty(0), dict.fromkeys(members, probabilities))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the output of `to_bytes`."""
        arrays = safetensors.numpy.load(content)
        return cls(arrays.pop(IMAGES_KEY), arrays)

    def to_bytes(self) -> bytes:
        """Serialize the reference as safetensors."""
        return safetensors.numpy.save({IMAGES_KEY: self.images, **self.member_probabilities})

    def resize_images(self, size: int) -> np.ndarray:
        """Return the mean images as [class, size, size, channel]. A placeholder raises TumorboardError."""
        if not len(self.images):
            raise TumorboardError(
                "This model stores no background images for SHAP. Pass labeled scans as --background."
            )
        return np.stack([resize_image(image, size) for image in self.images])

    def stack_probabilities(self, members: Sequence[str]) -> np.ndarray:
        """Return the sampled probabilities of `members` as [row, member, class]."""
        return np.stack([self.member_probabilities[name] for name in members], 1)
