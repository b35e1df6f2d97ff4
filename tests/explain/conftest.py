"""Small ensembles that classify the images of squares.py. They train on a GPU if there is one."""

import numpy as np
import pytest
from pydantic import TypeAdapter

from tests import weights
from tests.explain.squares import CLASSES, IMAGE_SIZE, SQUARE_SIZE, generate_image
from tests.fitting import fit_member
from tumorboard.config.members import AnyMemberConfig
from tumorboard.data.dataset import PixelArrays
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.inference.model_directory import REFERENCE_FILE, ModelInfo, save_model
from tumorboard.inference.shap_reference import ShapReference
from tumorboard.runs.loaded_model import Model
from tumorboard.runs.run import ModelLocation
from tumorboard.storage.cache import CachedArray
from tumorboard.storage.path import StoragePath
from tumorboard.training.training_set import TrainingSet

MEMBER_CONFIGS = {
    "resnet": {"backbone": "test_resnet.untrained", "head": "finetune", "epochs": 4, "rate": 3e-3},
    "vit": {"backbone": "test_vit.untrained", "head": "attention", "epochs": 15},
    "knn": {"backbone": weights.SMALL_BACKBONE, "head": "knn"},
}
ROWS = np.arange(180)
LABELS = ROWS % 2
FOLDS = ROWS // 2 % 3
OUT_OF_FOLD_FILE = "out_of_fold.npy"


@pytest.fixture(scope="session")
def trained_members(build_once, cache):
    """The directory with the members of MEMBER_CONFIGS, their SHAP reference and OUT_OF_FOLD_FILE."""

    def train_members(directory):
        storage = StoragePath.from_location(directory)
        corners = np.random.default_rng(0).integers(IMAGE_SIZE - SQUARE_SIZE, size=(len(ROWS), 2))
        images = CachedArray(storage, "squares")
        images.write(np.stack([generate_image(row, corners[row] if LABELS[row] else None) for row in ROWS]))
        training_set = TrainingSet(PixelArrays(images, None), ROWS, LABELS, ROWS, FOLDS, CLASSES)
        probabilities = {}
        for name, fields in MEMBER_CONFIGS.items():
            config = TypeAdapter(AnyMemberConfig).validate_python(fields)
            member, probabilities[name] = fit_member(training_set, cache, name, config, IMAGE_SIZE)
            member.save(storage)
        reference = ShapReference.from_training_data(images.read(), ROWS, LABELS, probabilities)
        storage.write_bytes(REFERENCE_FILE, reference.to_bytes())
        np.save(directory / OUT_OF_FOLD_FILE, np.stack([*probabilities.values()], 1).astype(float))

    return build_once("square-members", train_members)


@pytest.fixture(scope="session")
def create_model(trained_members, tmp_path_factory):
    """`create_model(members, fusion)` fits a fusion of the named members, and loads it as a new Model."""
    probabilities = np.load(trained_members / OUT_OF_FOLD_FILE)
    out_of_fold = OutOfFoldData(tuple(MEMBER_CONFIGS), probabilities, LABELS, FOLDS)
    model_info = ModelInfo(
        name="squares",
        row="",
        classes=CLASSES,
        size=IMAGE_SIZE,
        channels=1,
        heads=False,
        synthetic=True,
        data_fingerprint="",
        settings={},
        versions={},
        set_thresholds=(0.5, 0.5),
    )

    def create_model(members=tuple(MEMBER_CONFIGS), fusion="soft-vote"):
        fusion_method = FUSION_METHODS[fusion](out_of_fold.select_members(members), "log_loss")
        fitted_fusion = fusion_method.fit(fusion_method.get_initial_parameters())
        model_directory = StoragePath.from_location(tmp_path_factory.mktemp("model"))
        save_model(model_directory, model_info, fitted_fusion, StoragePath.from_location(trained_members))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUMORBOARD_RUNTIME", "float32")  # compiling would take longer than these tests
            return Model.load(ModelLocation(model_directory))

    return create_model


@pytest.fixture(scope="session")
def ensemble_model(create_model):
    """The soft vote of all three members. Tests share it, so they must not modify it."""
    return create_model()
