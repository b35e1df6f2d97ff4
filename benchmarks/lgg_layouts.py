"""Writes the TCGA-LGG patients, whose slices have T1, FLAIR and T1 with contrast as colors, as studies."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cv2
import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid

SPACING = (1.2, 1.2, 5.0)  # mm; the publisher gives none
SERIES_DESCRIPTIONS = {"t1": "AX T1 SE", "flair": "AX T2 FLAIR", "t1ce": "AX T1 SE +C"}

Volumes = Mapping[str, np.ndarray]  # [slice, row, column] by BraTS suffix


def read_patient(root: Path, patient: str) -> dict[str, np.ndarray]:
    """Return the three sequences and, as `seg`, the mask."""
    images, masks = (
        np.stack([np.asarray(Image.open(file)) for file in sorted((root / kind / patient).iterdir())])
        for kind in ("images", "masks")
    )
    sequences = {name: images[..., index].astype(np.int16) for index, name in enumerate(SERIES_DESCRIPTIONS)}
    return sequences | {"seg": (masks > 0).astype(np.uint8)}


def add_t2(volumes: Volumes) -> dict[str, np.ndarray]:
    """Return `volumes` with a fourth sequence. The data has no T2, so it is the mean of FLAIR and T1."""
    return {**volumes, "t2": (volumes["flair"] + volumes["t1"]) // 2}


def resize_to_brats(volumes: Volumes) -> dict[str, np.ndarray]:
    """Return four sequences of 240 x 240 x 155 voxels."""

    def resize_volume(volume: np.ndarray) -> np.ndarray:
        slices = np.stack([cv2.resize(pixels, (240, 240)) for pixels in 16 * volume.astype(np.float32)])
        return cv2.resize(slices.reshape(len(slices), -1), (240 * 240, 155)).reshape(155, 240, 240)

    resized = {name: resize_volume(volumes[name]) for name in SERIES_DESCRIPTIONS}
    return {name: volume.astype(np.int16) for name, volume in add_t2(resized).items()}


def write_brats(directory: Path, patient: str, volumes: Volumes) -> Path:
    """Write one NIfTI file for each of `volumes`, and return their directory."""
    (directory / patient).mkdir(parents=True)
    for name, volume in volumes.items():
        _save_nifti(volume.T, directory / patient / f"{patient}_{name}.nii.gz")
    return directory / patient


def write_4d(directory: Path, patient: str, volumes: Volumes) -> Path:
    """Write one file as in the Medical Segmentation Decathlon, with other channel order, and return it."""
    names = {"flair": "FLAIR", "t1": "T1w", "t1ce": "t1gd"}
    directory.mkdir(exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps({"modality": dict(enumerate(names.values()))}))
    _save_nifti(np.stack([volumes[name] for name in names]).T, directory / f"{patient}.nii.gz")
    return directory / f"{patient}.nii.gz"


def write_dicom(directory: Path, patient: str, volumes: Volumes) -> Path:
    """Write numbered files as a PACS exports them, from the head down and with a localizer."""
    (directory / patient).mkdir(parents=True)
    series = {"3 PLANE LOC": volumes["t1"][:3]}
    series |= {description: volumes[name] for name, description in SERIES_DESCRIPTIONS.items()}
    study_uid = uid.generate_uid()
    for number, (description, volume) in enumerate(series.items(), 1):
        series_uid = uid.generate_uid()
        for instance, index in enumerate(reversed(range(len(volume))), 1):
            dataset = pydicom.Dataset()
            dataset.SOPClassUID = uid.MRImageStorage
            dataset.set_pixel_data(number * volume[index].astype(np.uint16), "MONOCHROME2", 16)
            elements: dict[Any, Any] = {
                "Modality": "MR",
                "PatientID": patient,
                "StudyInstanceUID": study_uid,
                "SeriesInstanceUID": series_uid,
                "SeriesNumber": number,
                "SeriesDescription": description,
                "InstanceNumber": instance,
                "PixelSpacing": list(SPACING[:2]),
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "ImagePositionPatient": [0, 0, SPACING[2] * index],
            }
            dataset.update(elements)
            dataset.save_as(directory / patient / f"IM{number}{instance:04}", enforce_file_format=True)
    return directory / patient


def _save_nifti(voxels: np.ndarray, path: Path) -> None:
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-SPACING[0], -SPACING[1], SPACING[2], 1])), path)


LAYOUT_WRITERS: dict[str, Callable[[Path, str, Volumes], Path]] = {
    "brats": write_brats,
    "4d": write_4d,
    "dicom": write_dicom,
}
