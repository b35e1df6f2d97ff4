"""Resamples a volume onto the slices of another grid with SimpleITK, by position and without registration."""

import numpy as np
import SimpleITK

OUTSIDE_VALUE = -1  # for a pixel that the volume does not cover; decoded values are never negative


class VolumeResampler:
    """Interpolates `voxels` [frame, row, column] linearly. `transform` maps a grid's indices to theirs."""

    def __init__(self, voxels: np.ndarray, transform: np.ndarray) -> None:
        # Both images have the identity geometry, so that physical points are (column, row, frame) indices.
        self._image = SimpleITK.GetImageFromArray(voxels.astype(np.float32, copy=False))
        self._transform = SimpleITK.AffineTransform(
            transform[:3, :3].ravel().tolist(), transform[:3, 3].tolist()
        )

    def resample_frame(self, frame: int, height: int, width: int) -> np.ndarray:
        """Return float32 [height, width]: the grid's slice `frame`."""
        resampler = SimpleITK.ResampleImageFilter()
        resampler.SetNumberOfThreads(1)  # the callers decode several studies in threads
        resampler.SetSize((width, height, 1))
        resampler.SetOutputOrigin((0, 0, frame))
        resampler.SetTransform(self._transform)
        resampler.SetDefaultPixelValue(OUTSIDE_VALUE)
        return SimpleITK.GetArrayFromImage(resampler.Execute(self._image))[0]
