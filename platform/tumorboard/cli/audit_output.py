"""Runs the checks of the `audit` command, and writes and prints their findings."""

import sys
from collections.abc import Sequence

import numpy as np

from tumorboard.audit.confounders import find_confounders
from tumorboard.audit.inspection import audit_dataset, get_audit_views
from tumorboard.audit.overlap import find_overlap
from tumorboard.audit.shortcuts import find_shortcuts
from tumorboard.data.dataset import compute_content_hashes, decode_views, infer_preprocessing
from tumorboard.data.manifest import Manifest
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.manifest_reader import read_manifest, read_unlabeled_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.splits import Split, get_predefined_test_mask
from tumorboard.errors import format_count, format_list
from tumorboard.reports.audit_findings import build_overlap_finding, collect_findings, format_class_counts
from tumorboard.reports.audit_report import IMAGES_FILE, REPORT_FILE, build_image_table, write_audit_page
from tumorboard.reports.audit_verdict import build_verdict
from tumorboard.storage.cache import CachedArray
from tumorboard.storage.path import StoragePath

MAX_PRINTED_DETAILS = 5  # Per finding.


def write_audit(
    sources: Sequence[str],
    other_source: str | None,
    options: DataOptions,
    test_fold: int | None,
    output_directory: StoragePath,
    cache_directory: StoragePath,
) -> None:
    """Audit the data set in `sources`, write the report to `output_directory` and print a summary.

    If `other_source` is given, also report the images and patients that both data sets contain.
    """
    with Workspace() as workspace:
        manifest = read_manifest(sources, options, workspace)
        other_manifest = None
        if other_source is not None:
            other_manifest = read_unlabeled_manifest(other_source, options, workspace)
            for note in other_manifest.notes:
                print(f"{other_manifest.source}: {note}", file=sys.stderr)
        get_predefined_test_mask(manifest, test_fold)  # Rejects an unknown fold before the slow decoding.
        output_directory.check_writable()
        cache_directory.check_writable()
        print(f"Auditing {format_count(len(manifest.entries), 'image')}...", file=sys.stderr)
        crop_to_head = infer_preprocessing(manifest, 0, options.heads).crop_to_head

        def decode_images(source_manifest: Manifest) -> tuple[Manifest, dict[str, CachedArray]]:
            """Return the manifest of the readable images, and their decoded views by name."""
            return decode_views(
                source_manifest,
                compute_content_hashes(source_manifest),
                get_audit_views(crop_to_head),
                cache_directory,
                workspace.get_origin,
                options.skip_unreadable,
            )

        manifest, views = decode_images(manifest)
        test_mask = get_predefined_test_mask(manifest, test_fold)
        audit = audit_dataset(manifest, views["thumbnails"], test_mask, crop_to_head)
        is_in_test_group = np.isin(audit.groups, audit.groups[audit.is_test])
        training_rows = np.flatnonzero(~is_in_test_group & ~audit.has_two_labels)
        split = Split(training_rows, np.flatnonzero(audit.is_test))
        shortcuts = find_shortcuts(views["traits"].read(), manifest.labels, audit.groups, split)
        findings = collect_findings(
            audit, shortcuts, find_confounders(manifest, audit.groups, split.train, options)
        )
        image_table = build_image_table(audit, workspace.get_origin)
        if other_manifest:
            other_manifest, other_views = decode_images(other_manifest)
            overlap = find_overlap(
                manifest, views["thumbnails"].read(), other_manifest, other_views["thumbnails"].read()
            )
            findings.insert(0, build_overlap_finding(manifest, overlap))
            image_table["copy_in_other"] = [
                workspace.get_origin(other_manifest.entries[row].path) if row >= 0 else None
                for row in overlap.duplicate_rows
            ]
        output_directory.write_table(IMAGES_FILE, image_table)
        verdict = build_verdict(audit, split)
        write_audit_page(output_directory, audit, verdict, findings, split, workspace.get_origin)
    print(f"{verdict.title}. {verdict.leakage_text}\n{verdict.split_text}\n")
    print(format_class_counts(manifest), *manifest.notes, sep="\n")
    for finding in findings:
        details = format_list(finding.details, MAX_PRINTED_DETAILS)
        print(f"\n{finding.title}: {finding.summary}{details}\n  {finding.action}")
    print(f"\nSee {output_directory / REPORT_FILE} and {output_directory / IMAGES_FILE}.")
