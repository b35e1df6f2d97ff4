"""Builds an audit's files: the page report.html, and the tables of images and of likely label errors."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from PIL import Image

from tumorboard.audit.inspection import Audit
from tumorboard.audit.label_errors import LabelError
from tumorboard.data.batch_decoding import DecodedSlice, PathFormatter, decode_entries
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.preprocessing import scale_to_uint8
from tumorboard.data.splits import Split
from tumorboard.reports.audit_findings import Finding, format_class_counts
from tumorboard.reports.audit_verdict import Verdict
from tumorboard.reports.templating import load_template
from tumorboard.storage.path import StoragePath

REPORT_FILE = "report.html"
IMAGES_FILE = "images.parquet"
MAX_PREVIEW_SIZE = 192  # pixels


def build_image_table(audit: Audit, format_path: PathFormatter) -> pd.DataFrame:
    """Return the content of images.parquet, which has one row for each image."""
    manifest = audit.manifest
    return pd.DataFrame(
        {
            "path": [format_path(entry.path) for entry in manifest.entries],
            "slice": pd.array([entry.frame for entry in manifest.entries], "Int64"),
            "label": np.array(manifest.classes)[manifest.labels],
            "patient": [entry.patient for entry in manifest.entries],
            "copy_group": audit.duplicate_groups,
            "group": audit.groups,
            "group_is_inferred": audit.is_inferred,
            "has_two_labels": audit.has_two_labels,
            "leaks_into_test": ~audit.is_test & np.isin(audit.groups, audit.groups[audit.is_test]),
        }
    )


def build_label_error_table(
    manifest: Manifest, errors: Sequence[LabelError], format_path: PathFormatter
) -> pd.DataFrame:
    """Return one row for each of `errors`, with its path and with class names instead of indices."""
    table = pd.DataFrame(errors, columns=LabelError._fields)
    table.insert(1, "path", [format_path(manifest.entries[error.row].path) for error in errors])
    table.insert(2, "label", [manifest.classes[manifest.labels[error.row]] for error in errors])
    return table.assign(suggested=[manifest.classes[error.suggested] for error in errors])


def write_audit_page(
    output_directory: StoragePath,
    audit: Audit,
    verdict: Verdict,
    findings: Sequence[Finding],
    split: Split,
    format_path: PathFormatter,
) -> None:
    """Write report.html, a self-contained page that shows the example images uncropped."""
    page = load_template("audit.html").render(
        source=audit.manifest.source,
        class_counts=format_class_counts(audit.manifest),
        notes=audit.manifest.notes,
        class_balance=_build_class_balance_table(audit, split),
        verdict=verdict,
        findings=findings,
        previews=_encode_example_previews(findings, format_path),
        format_path=format_path,
    )
    output_directory.write_bytes(REPORT_FILE, page.encode(errors="replace"))


def encode_preview(scan: np.ndarray) -> str:
    """Encode a [height, width, channel] image as a base64 JPEG of at most MAX_PREVIEW_SIZE pixels a side."""
    pixels = scan if scan.dtype == np.uint8 else scale_to_uint8(scan)
    image = Image.fromarray(pixels.squeeze())
    image.thumbnail((MAX_PREVIEW_SIZE, MAX_PREVIEW_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def _encode_example_previews(
    findings: Sequence[Finding], format_path: PathFormatter
) -> dict[ManifestEntry, str]:
    """Decode each example image once. An image that cannot be decoded gets an empty preview."""
    previews = {
        entry: "" for finding in findings for example in finding.examples for entry in example.entries
    }
    entries = list(previews)

    def store_preview(row: int, decoded: DecodedSlice) -> None:
        previews[entries[row]] = encode_preview(decoded.image)

    decode_entries([replace(entry, mask=None) for entry in entries], format_path, store_preview)
    return previews


def _build_class_balance_table(audit: Audit, split: Split) -> pd.DataFrame:
    manifest = audit.manifest
    groups = pd.DataFrame({"duplicate_group": audit.duplicate_groups, "group": audit.groups})
    by_class = groups.groupby(manifest.labels)
    table = pd.DataFrame(
        {
            "images": by_class.size(),
            "distinct images": by_class["duplicate_group"].nunique(),
            "groups": by_class["group"].nunique(),
        }
    )
    if len(split.test):
        for subset, rows in (("training", split.train), ("test", split.test)):
            table[subset] = np.bincount(manifest.labels[rows], minlength=len(manifest.classes))[table.index]
        table["excluded"] = table["images"] - table["training"] - table["test"]
    return table.rename(index=dict(enumerate(manifest.classes)))
