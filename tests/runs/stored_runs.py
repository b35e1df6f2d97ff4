"""Restores the runs that released versions stored, which are checked in without their pretrained weights."""

import shutil
from pathlib import Path

from tests import weights
from tumorboard.config.architecture import Architecture
from tumorboard.models import get_backbone_key
from tumorboard.models.backbones import build_backbone
from tumorboard.models.serialization import write_state_dict
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath

FORMAT1_DIRECTORY = Path(__file__).with_name("format1")  # version 0.1.0, on 20 phantoms with one slice each
FORMAT1_IMAGE_SIZE = 96


def copy_format1_run(storage_directory, cache):
    """Return the format 1 run as `released` in `storage_directory`, with backbone weights from `cache`."""
    shutil.copytree(FORMAT1_DIRECTORY, storage_directory / "released")
    run = Run(StoragePath.from_location(storage_directory), "released")
    state_dict = build_backbone(
        Architecture((weights.SMALL_BACKBONE,)), FORMAT1_IMAGE_SIZE, cache
    ).state_dict()
    key = get_backbone_key(f"{weights.SMALL_BACKBONE}-{FORMAT1_IMAGE_SIZE}")
    for directory in (run.directory, run.model_directory):
        write_state_dict(directory, key, state_dict)
    return run
