"""Reads single-frame, multi-frame and mosaic DICOM as upright slices. No window is applied."""

import math
import warnings
import zlib
from functools import cached_property
from typing import IO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from tumorboard.data.formats import dicom_codecs, dicom_frames, series_kinds
from tumorboard.data.formats.black_level import to_zero_based_image
from tumorboard.data.formats.dicom_elements import (
    get_description,
    get_field_strength,
    get_frame_item,
    get_manufacturer,
    get_text,
    get_values,
    get_vector,
)
from tumorboard.data.formats.dicom_frames import DicomFrame
from tumorboard.data.formats.dicom_kinds import classify_file, is_secondary_capture
from tumorboard.data.formats.dicom_sequences import identify_dicom_sequence
from tumorboard.data.formats.geometry import LPS_TO_RAS
from tumorboard.data.formats.protocol import (
    Scan,
    ScanMetadata,
    check_deflate_stream,
    check_image_limits,
    drop_redundant_channels,
)

_DEMOGRAPHIC_KEYWORDS = ("PatientName", "PatientBirthDate", "PatientSex", "StudyDate")
# The keywords of the padding value and of the other end of its range, for each type of pixel data.
_PADDING_KEYWORDS = [
    (f"{prefix}PixelPaddingValue", f"{prefix}PixelPaddingRangeLimit")
    for prefix in ("", "Float", "DoubleFloat")
]

warnings.filterwarnings("ignore", module="pydicom")  # scanners violate the standard in many harmless ways


class DicomScan(Scan):
    """A DICOM file, with or without a preamble."""

    def __init__(self, file: IO[bytes]) -> None:
        _check_inflated_size(file)
        self._dataset = dataset = pydicom.dcmread(file, defer_size=4096, force=True)
        # pydicom reads the deferred pixel data from `buffer`. If that is None, it reopens the file by name.
        dataset.buffer = dataset.buffer or file  # type: ignore[assignment]
        if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a preamble has no file meta header
            is_implicit = dataset.original_encoding[0]
            syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax

        excluded_kind = classify_file(dataset)
        frames = [] if excluded_kind == series_kinds.NON_IMAGE else self._list_frames()
        anatomical_frames = [frame for frame in frames if not frame.kind]
        self._frames = dicom_frames.sort_frames(anatomical_frames or frames)
        first_frame = self._frames[0] if frames else DicomFrame(0, 0, 0)
        if first_frame.kind in series_kinds.UNREADABLE_KINDS or not excluded_kind:
            excluded_kind = first_frame.kind
        if not excluded_kind and dicom_frames.has_time_points(dataset, self._frames):
            excluded_kind = series_kinds.TIME_SERIES

        self.has_orientation = first_frame.layout is not None
        instance_number = get_vector(dataset, "InstanceNumber", 1)
        description = get_description(dataset)
        is_transposed = bool(first_frame.layout and first_frame.layout.axes[0])
        self.metadata = ScanMetadata(
            format=f"DICOM {dataset.file_meta.TransferSyntaxUID}",
            frame_count=len(self._frames) or 1,
            pixel_count=first_frame.width * first_frame.height,
            width=first_frame.height if is_transposed else first_frame.width,
            patient=get_text(dataset, "PatientID"),
            study=get_text(dataset, "StudyInstanceUID"),
            series=get_text(dataset, "SeriesInstanceUID"),
            series_number=get_text(dataset, "SeriesNumber"),
            description=description,
            sequence=identify_dicom_sequence(dataset, description),
            plane=first_frame.layout.plane if first_frame.layout else "",
            position=dicom_frames.compute_position(first_frame),
            instance_number=None if instance_number is None else int(instance_number[0]),
            echo_time=get_text(dataset, "EchoTime"),
            manufacturer=get_manufacturer(dataset),
            field_strength=get_field_strength(dataset),
            demographics=" ".join(get_text(dataset, keyword) for keyword in _DEMOGRAPHIC_KEYWORDS),
            is_secondary_capture=is_secondary_capture(dataset),
            excluded_kind=excluded_kind,
            skipped_frame_kinds=tuple(frame.kind for frame in frames if frame.kind and anatomical_frames),
            affine=dicom_frames.compute_stack_affine(self._frames or [first_frame]),
        )

    def read_frame(self, index: int) -> np.ndarray:
        """Return slice `index` with its palette, rescale, padding and MONOCHROME1 inversion applied."""
        dataset, frame = self._dataset, self._frames[index]
        pixels = self._decode_frame(frame.stored_index)
        pixels = pixels[frame.top : frame.top + frame.height, frame.left : frame.left + frame.width]
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            pixels = apply_color_lut(pixels, dataset)[..., :3]
        if pixels.ndim == 3:
            image = drop_redundant_channels(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
        else:
            values = apply_modality_lut(pixels, self._find_rescale_dataset(frame.stored_index))
            values = values.astype(np.float32)
            if dataset.PhotometricInterpretation == "MONOCHROME1":
                values = -values
            image = to_zero_based_image(values, self._find_padding(pixels))
        return frame.orient_pixels(image)

    def get_pixel_steps(self, index: int) -> np.ndarray | None:
        """Return [2, 3]: the LPS step in mm along a row and down a column of upright slice `index`."""
        frame = self._frames[index]
        if frame.layout is None or frame.stored_affine is None:
            return None
        affine = LPS_TO_RAS @ frame.layout.orient_affine(frame.stored_affine, (1, 1, 1))
        return affine[:3, :2].T

    def get_stored_index(self, index: int) -> int:
        return self._frames[index].stored_index

    def orient_pixels(self, index: int, pixels: np.ndarray) -> np.ndarray:
        return self._frames[index].orient_pixels(pixels)

    @cached_property
    def _plugin_name(self) -> str:
        return dicom_codecs.get_plugin_name(self._dataset.file_meta.TransferSyntaxUID)

    def _decode_frame(self, stored_index: int) -> np.ndarray:
        return pixel_array(self._dataset, index=stored_index, decoding_plugin=self._plugin_name)

    def _list_frames(self) -> list[DicomFrame]:
        """Check the limits, and return all slices in stored order."""
        dataset = self._dataset
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        bytes_per_pixel = math.ceil(dataset.BitsAllocated / 8) * dataset.SamplesPerPixel
        check_image_limits(dataset.Columns, dataset.Rows, frame_count, bytes_per_pixel)
        frames = [dicom_frames.read_frame_header(dataset, index) for index in range(frame_count)]
        if frame_count > 1 or "MOSAIC" not in get_values(dataset, "ImageType"):
            return frames
        tiles = dicom_frames.split_mosaic(dataset, frames[0], lambda: self._decode_frame(0))
        return tiles or [DicomFrame(0, dataset.Columns, dataset.Rows, kind=series_kinds.UNSPLIT_MOSAIC)]

    def _find_rescale_dataset(self, stored_index: int) -> pydicom.Dataset:
        """Return the rescale parameters of a frame, else the shared ones, else the file's."""
        if item := get_frame_item(self._dataset, stored_index, "PixelValueTransformationSequence"):
            return item
        # pydicom gives None for an element that is present but empty, and cannot rescale with it.
        is_empty = any(
            self._dataset.get(keyword, 0) is None for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        return pydicom.Dataset() if is_empty else self._dataset

    def _find_padding(self, pixels: np.ndarray) -> np.ndarray | None:
        """Return which of the stored `pixels` the header declares as padding, or None if it declares none."""
        for keywords in _PADDING_KEYWORDS:
            limits = [value for keyword in keywords for value in get_values(self._dataset, keyword)]
            if limits and all(isinstance(limit, int | float) for limit in limits):
                # The cast corrects a value whose sign differs from the pixels', such as 63536 for -2000.
                cast_limits = np.array(limits).astype(pixels.dtype)
                return (pixels >= cast_limits.min()) & (pixels <= cast_limits.max())
        return None


def _check_inflated_size(file: IO[bytes]) -> None:
    """Reject a deflated file that exceeds the byte limit, because pydicom inflates it without any limit."""
    read_preamble(file, force=True)  # type: ignore[arg-type]
    file_meta = read_dataset(
        file,  # type: ignore[arg-type]
        is_implicit_VR=False,
        is_little_endian=True,
        stop_when=lambda tag, *_: tag.group != 2,
    )
    if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        check_deflate_stream(file, -zlib.MAX_WBITS)
    file.seek(0)
