"""Builds studies of several sequences, in which each sequence has a marker that the others lack."""

import nibabel
import numpy as np

from tests import scans
from tumorboard.data.batch_decoding import decode_entries
from tumorboard.data.parallel import raise_read_errors

SHAPE = (8, 48, 40)  # slices, rows, columns
AFFINE = np.diag([-4.0, -4, 5, 1])
MARKERS = {"t1": (14, 20), "flair": (24, 12), "t1ce": (24, 28), "t2": (34, 20)}  # (row, column)
DESCRIPTIONS = {"t1": "Ax T1", "flair": "Ax T2 FLAIR", "t1ce": "Ax T1 +C", "t2": "t2_tse_tra"}
THREE_SEQUENCES = ("t1", "flair", "t1ce")


def make_volume(sequence, shape=SHAPE):
    """Return a head of 100 times a factor of `sequence`, with a marker of twice that in the slices 2 to 5."""
    rows, columns = np.indices(shape[1:])
    volume = np.tile(100 * (np.hypot((rows - 24) / 20, (columns - 20) / 16) < 1), (shape[0], 1, 1))
    row, column = MARKERS[sequence]
    volume[2:6, row - 3 : row + 3, column - 3 : column + 3] = 200
    return (volume * (1 + list(MARKERS).index(sequence))).astype(np.uint16)


def encode_volume(volume, affine=AFFINE, description=""):
    """Return `volume`, which is [slice, row, column] or has the sequences first, as NIfTI."""
    image = nibabel.Nifti1Image(volume.T, affine)
    image.header["descrip"] = description
    return image.to_bytes()


def make_files(pattern, sequences=THREE_SEQUENCES):
    """Return a NIfTI file for each of `sequences`, whose name replaces `{}` in `pattern`."""
    return {pattern.format(sequence): encode_volume(make_volume(sequence)) for sequence in sequences}


def make_dicom_files(patient, sequences=THREE_SEQUENCES):
    files = {}
    for number, sequence in enumerate(sequences, 1):
        files |= scans.make_dicom_series(
            patient, make_volume(sequence), number, DESCRIPTIONS[sequence], PixelSpacing=[4, 4]
        )
    return files


def decode_manifest(manifest):
    """Return the `DecodedSlice` of each entry."""
    slices = {}
    raise_read_errors(sorted(set(decode_entries(manifest.entries, str, slices.__setitem__).values())))
    return [slices[row] for row in range(len(slices))]


def read_marker_levels(image):
    """Return the color at each sequence's marker. Tissue is 85 and a marker 170."""
    return {sequence: image[position].tolist() for sequence, position in MARKERS.items()}
