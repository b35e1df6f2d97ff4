"""Whole members on phantoms, on the detected device."""

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import weights
from tests.fitting import build_member_config, create_member_trainer, fit_member
from tests.processes import run_command
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.inference.member_runner import MemberRunner
from tumorboard.models.backbones import build_backbone
from tumorboard.models.member import load_members
from tumorboard.storage.path import StoragePath
from tumorboard.training.feature_store import DeadlineExceededError
from tumorboard.training.folds import MemberInProgress, TrainedFold, collect_probabilities

DEFAULT_SETTINGS = {
    "finetune": {"epochs": 6, "frozen_stages": 2},
    "joint": {"epochs": 6},
    "mil": {"epochs": 5, "width": 32, "bag_size": 2},
    "mil-finetune": {"epochs": 4, "frozen_stages": 4, "hidden": 32, "bag_size": 2, "rate": 0.003},
    "softmax": {"rate": 0.01, "epochs": 40, "patience": 10},
}

SMALL_BRANCHES = {
    "pretrained": {"backbone": weights.SMALL_BACKBONE, "frozen_stages": 3, "start": 3},
    "cnn": {"backbone": "test_resnet.untrained"},
}
# Fine-tuning at the full size, or with more trainable layers, takes several times as long.
FAST_SETTINGS = {
    "finetune": {"size": 96, "frozen_stages": 3},
    "mil-finetune": {"size": 64},
    "joint": {"size": 96, "branches": SMALL_BRANCHES},
}

LOAD_MEMBER_SCRIPT = """
import sys
from tumorboard.models.member import load_members
from tumorboard.storage.path import StoragePath

(member,) = load_members(StoragePath.from_location(sys.argv[1]), ["member"])
print(member.name, "timm" in sys.modules)
"""


class InMemoryCheckpointStore:
    """Keeps the latest checkpoint, and raises SystemExit after saving the one of `interrupted_epoch`."""

    def __init__(self, interrupted_epoch):
        self.interrupted_epoch = interrupted_epoch
        self.saved_epochs = []
        self.checkpoint = None

    def load(self):
        return self.checkpoint

    def save(self, states, metadata):
        copies = {
            name: {key: tensor.cpu().clone() for key, tensor in state.items()}
            for name, state in states.items()
        }
        self.checkpoint = copies, json.loads(json.dumps(metadata, allow_nan=False))
        self.saved_epochs.append(metadata["epoch"])
        if metadata["epoch"] == self.interrupted_epoch:
            raise SystemExit


def train_member(head, data, cache, size=128, **settings):
    config = build_member_config(head, **DEFAULT_SETTINGS.get(head, {}) | settings)
    return fit_member(data, cache, "member", config, size)


def adapt_to_head(training_set, head):
    """For a head that pools slices, make a study of each phantom patient's two slices."""
    if not MEMBER_CONFIG_CLASSES[head].pools_slices:
        return training_set
    return replace(training_set, studies=training_set.groups)


def save_and_load_runner(member, cache, tmp_path):
    directory = StoragePath.from_location(tmp_path)
    member.save(directory)
    return MemberRunner(load_members(directory, [member.name]), 1, cache)


def list_changed_keys(member, cache):
    """Return the keys of the first fold's backbone whose tensors differ from the pretrained ones."""
    pretrained = build_backbone(
        member.metadata.settings.architecture, member.metadata.size, cache
    ).state_dict()
    trained = next(iter(member.backbones.values())).tensors
    return [key for key in pretrained if not pretrained[key].equal(trained[key])]


def run_trial(data, cache, config, report_loss, deadline=math.inf, size=128):
    trainer = create_member_trainer(data, cache)
    return trainer.run_trial("member", config, size, "log_loss", deadline, math.inf, report_loss)


@pytest.mark.parametrize("head", MEMBER_CONFIG_CLASSES)
def test_member_learns_and_reproduces_its_out_of_fold_predictions_after_loading(
    head, training_set, cache, tmp_path
):
    training_set = adapt_to_head(training_set, head)
    member, probabilities = train_member(head, training_set, cache, **FAST_SETTINGS.get(head, {}))
    assert (probabilities.argmax(1) == training_set.labels).mean() > 0.5  # chance is 0.25
    runner = save_and_load_runner(member, cache, tmp_path)
    outputs = runner(training_set.pixels.images.read(), training_set.rows).pool_slices(training_set.studies)
    reloaded_probabilities = outputs.probabilities[training_set.rows, training_set.folds, 0]
    assert np.abs(reloaded_probabilities - probabilities).mean() < 0.02


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("head", MEMBER_CONFIG_CLASSES)
def test_out_of_fold_predictions_do_not_depend_on_the_labels_of_their_fold(head, training_set, cache):
    training_set = adapt_to_head(training_set, head)
    is_first_fold = training_set.folds == 0
    changed_labels = np.where(is_first_fold, (training_set.labels + 1) % 4, training_set.labels)
    settings = {"epochs": 2, "size": 32, "rate": 0.01} if MEMBER_CONFIG_CLASSES[head].is_fine_tuned else {}
    _, original = train_member(head, training_set, cache, **settings)
    _, relabeled = train_member(head, replace(training_set, labels=changed_labels), cache, **settings)
    np.testing.assert_allclose(relabeled[is_first_fold], original[is_first_fold], atol=1e-5)
    assert np.abs(relabeled[~is_first_fold] - original[~is_first_fold]).max() > 0.1


def test_loading_a_member_does_not_import_timm(training_set, cache, tmp_path):
    member, _ = train_member("linear", training_set, cache)
    member.save(StoragePath.from_location(tmp_path))
    assert run_command(sys.executable, "-c", LOAD_MEMBER_SCRIPT, tmp_path).stdout.split() == [
        "member",
        "False",
    ]


def test_frozen_stages_keep_their_weights_and_batch_statistics(training_set, cache):
    member, _ = train_member("finetune", training_set, cache, size=64, epochs=1, frozen_stages=2)
    changed_keys = list_changed_keys(member, cache)
    # The first two stages are the stem and block 0.
    assert {key.split(".")[2] for key in changed_keys if "blocks" in key} == {"1", "2", "3", "4", "5"}
    assert "network.bn1.running_mean" not in changed_keys


def test_knn_with_two_networks_three_views_and_an_auxiliary_head(training_set, cache, tmp_path):
    backbones = [weights.SMALL_BACKBONE, "plain_cnn"]
    member, probabilities = train_member(
        "knn", training_set, cache, backbone=backbones, depths="last", views=3, auxiliary={"rate": 0.01}
    )
    neighbors_by_view = member.heads[0].known.unflatten(0, (3, -1))
    assert neighbors_by_view.shape[1:] == ((training_set.folds != 0).sum(), 576 + 256)
    assert not torch.allclose(neighbors_by_view[0], neighbors_by_view[1], atol=0.1)
    assert not torch.allclose(neighbors_by_view[1], neighbors_by_view[2], atol=0.1)

    runner = save_and_load_runner(member, cache, tmp_path)
    images = training_set.pixels.images.read()
    feature_maps = runner.compute_feature_maps(images)
    reloaded_probabilities = runner.compute_outputs(images, feature_maps).probabilities[
        training_set.rows, training_set.folds, 0
    ]
    assert np.abs(reloaded_probabilities - probabilities).mean() < 0.02
    backbone_key, head = runner.members[0].folds[0]
    auxiliary_predictions = head.compute_logits(feature_maps[backbone_key]).argmax(1).cpu().numpy()
    assert (auxiliary_predictions == training_set.labels).mean() > 0.7


@pytest.mark.parametrize("weighting", ["scheduled", "learned"])
def test_joint_member_updates_its_branch_weights_but_not_a_frozen_branch(weighting, training_set, cache):
    branches = {
        "frozen": {
            "backbone": weights.SMALL_BACKBONE,
            "frozen": True,
            "start": 0.7,
            "step": 0.2,
            "bound": 0.1,
        },
        "cnn": {"backbone": "plain_cnn", "pooling": "flatten", "hidden": 8, "start": 0.3},
    }
    member, _ = train_member(
        "joint", training_set, cache, size=32, branches=branches, weights=weighting, epochs=3, rate=0.01
    )
    frozen_branch_weight = member.heads[0].log_weights.softmax(0)[0].item()
    if weighting == "scheduled":
        assert frozen_branch_weight == pytest.approx(0.5)  # both branches have 0.3 in the third epoch
    else:
        assert 1e-5 < abs(frozen_branch_weight - 0.7) < 0.1
    assert {key.split(".")[1] for key in list_changed_keys(member, cache)} == {"1"}


@pytest.mark.usefixtures("deterministic_algorithms")
def test_fold_resumes_from_a_custom_checkpoint_store(training_set, cache, tmp_path):
    trainer, config = (
        create_member_trainer(training_set, cache),
        build_member_config("attention", epochs=4, checkpoint_seconds=0),
    )
    uninterrupted, resumed = (
        MemberInProgress("member", config, 128, StoragePath.from_location(tmp_path / name)) for name in "ab"
    )
    trainer.train_fold(uninterrupted, 0)
    assert uninterrupted.directory.list_names() == ["0.safetensors"]  # the default checkpoint is removed

    store = InMemoryCheckpointStore(interrupted_epoch=2)
    with pytest.raises(SystemExit):
        trainer.train_fold(resumed, 0, checkpoint_store=store)
    assert resumed.list_missing_folds(3) == [0, 1, 2]
    trainer.train_fold(resumed, 0, checkpoint_store=store)

    assert store.saved_epochs == [1, 2, 3]
    assert resumed.list_missing_folds(3) == [1, 2]
    np.testing.assert_array_equal(
        resumed.load_fold(0)[0].probabilities, uninterrupted.load_fold(0)[0].probabilities
    )


@pytest.fixture
def holdout_set(training_set):
    return replace(training_set, folds=np.where(training_set.folds == 0, 0, -1))


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("head", ["linear", "finetune"])
def test_refit_learns_from_the_holdout_without_changing_its_predictions(head, holdout_set, cache, tmp_path):
    is_holdout = holdout_set.folds == 0
    relabeled_set = replace(holdout_set, labels=np.where(is_holdout, 0, holdout_set.labels))
    (original, expected), (relabeled, actual) = (
        train_member(head, data, cache, size=64, refit=True) for data in (holdout_set, relabeled_set)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    images, rows = holdout_set.pixels.images.read(), holdout_set.rows[is_holdout]
    original_mean, relabeled_mean = (
        MemberRunner([member], 1, cache)(images, rows).probabilities[..., 0].mean()
        for member in (original, relabeled)
    )
    assert relabeled_mean > original_mean + 0.2


@pytest.mark.usefixtures("deterministic_algorithms")
def test_fold_resumes_inside_its_refit(holdout_set, cache, tmp_path):
    class RefitInterruptingStore(InMemoryCheckpointStore):
        def save(self, states, metadata):
            super().save(states, metadata)
            if "validated" in states:
                raise SystemExit

    trainer = create_member_trainer(holdout_set, cache)
    config = build_member_config("finetune", epochs=9, frozen_stages=4, refit=True, checkpoint_seconds=0)
    uninterrupted, resumed = (
        MemberInProgress("member", config, 32, StoragePath.from_location(tmp_path / name)) for name in "ab"
    )
    trainer.train_fold(uninterrupted, 0)
    first_store, second_store = RefitInterruptingStore(None), InMemoryCheckpointStore(None)
    with pytest.raises(SystemExit):
        trainer.train_fold(resumed, 0, checkpoint_store=first_store)
    second_store.checkpoint = first_store.checkpoint
    trainer.train_fold(resumed, 0, checkpoint_store=second_store)

    (expected, _), (actual, _) = uninterrupted.load_fold(0), resumed.load_fold(0)
    assert not second_store.saved_epochs  # only the refit's last, partial epoch was left
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    torch.testing.assert_close(actual.backbone.state_dict(), expected.backbone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("mirrored_confidence", "expected"), [(0.1, False), (0.95, True)])
def test_flip_averaging_is_used_only_if_it_lowers_the_validation_loss(
    mirrored_confidence, expected, training_set
):
    def build_probabilities(labels, confidence):
        return np.where(np.eye(4)[labels], confidence, (1 - confidence) / 3)

    labels = training_set.labels
    folds = [
        TrainedFold(
            *(None, None, (), build_probabilities(labels[training_set.folds == index], 0.9), None),
            mirrored_probabilities=build_probabilities(
                labels[training_set.folds == index], mirrored_confidence
            ),
        )
        for index in range(3)
    ]
    probabilities, flip_averaging = collect_probabilities(folds, training_set.folds, labels)
    assert flip_averaging == expected
    np.testing.assert_allclose(probabilities, build_probabilities(labels, 0.925 if expected else 0.9))


def test_attention_pooling_learns_from_masks_and_flip_averaging_survives_loading(
    training_set, cache, tmp_path
):
    member, probabilities = train_member(
        "finetune",
        training_set,
        cache,
        size=96,
        pooling="attention",
        flip_averaging=True,
        frozen_stages=4,
    )
    assert member.metadata.taught_by_masks
    assert (probabilities.argmax(1) == training_set.labels).mean() > 0.5
    images, rows, folds = training_set.pixels.images.read(), training_set.rows, training_set.folds
    reloaded = save_and_load_runner(member, cache, tmp_path)(images, rows).probabilities[rows, folds, 0]
    assert np.abs(reloaded - probabilities).mean() < 0.01

    member = replace(member, metadata=member.metadata.model_copy(update={"flip_averaging": True}))
    runner = MemberRunner([member], 1, cache)
    plain, mirrored = (runner(batch, np.arange(4)).probabilities for batch in (images, images[:, :, ::-1]))
    np.testing.assert_allclose(plain, mirrored, atol=0.01)


def test_trial_reports_each_epoch_but_the_last_and_returns_the_final_loss(training_set, cache):
    def run_softmax_trial(epochs):
        config, losses = build_member_config("softmax", epochs=epochs, schedule="constant"), []
        return run_trial(training_set, cache, config, losses.append), losses

    final_loss, losses = run_softmax_trial(epochs=4)
    _, longer_trial_losses = run_softmax_trial(epochs=5)
    assert len(losses) == 3
    assert [*losses, final_loss] == pytest.approx(longer_trial_losses, abs=0.01)
    assert final_loss < losses[0]


def test_trial_does_not_depend_on_the_labels_of_the_first_fold(training_set, cache):
    relabeled = replace(training_set, labels=np.where(training_set.folds == 0, 0, training_set.labels))
    config = build_member_config("linear")
    expected = run_trial(training_set, cache, config, pytest.fail)
    assert run_trial(relabeled, cache, config, pytest.fail) == pytest.approx(expected, abs=1e-4)


def test_trial_stops_when_the_callback_raises(training_set, cache):
    with pytest.raises(SystemExit) as exit_info:
        run_trial(training_set, cache, build_member_config("softmax", epochs=10**6), sys.exit)
    assert math.isfinite(exit_info.value.code)


@pytest.mark.parametrize("epochs", [2, 5])
def test_diverged_trial_raises_and_reports_only_finite_losses(epochs, training_set, cache):
    config, losses = build_member_config("attention", rate=1e38, epochs=epochs, batch=64), []
    with pytest.raises(FloatingPointError, match=r"diverged at step \d+ \(loss=nan, rate=1e\+38\)"):
        run_trial(training_set, cache, config, losses.append)
    assert np.isfinite(losses).all()


def test_trial_raises_if_the_deadline_passes_before_its_features_are_embedded(training_set, cache):
    with pytest.raises(DeadlineExceededError):
        config = build_member_config("linear", backbone="plain_cnn")
        run_trial(training_set, cache, config, pytest.fail, deadline=0, size=32)
