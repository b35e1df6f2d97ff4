"""The shortcut baseline: how well image size, file type and background predict the label without anatomy."""

import zlib
from dataclasses import dataclass

import numpy as np

from tumorboard.data.batch_decoding import DecodedSlice
from tumorboard.data.dataset import ImageView
from tumorboard.data.preprocessing import find_head_box, resize_image
from tumorboard.data.splits import Split, assign_folds, compute_max_fold_count
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import Scores

# The columns of `_extract_shortcut_features` that belong to each cue.
CUE_COLUMNS = {"size": slice(0, 3), "file type": slice(3, 5), "background": slice(5, 16)}
MAX_FOLDS = 3
MAX_TRAINING_ROWS = 8_000  # bounds the training time
BOOSTING_ROUNDS = 25


def _extract_shortcut_features(decoded: DecodedSlice) -> np.ndarray:
    """Return 16 features: the dimensions, the file format, the corners' intensities and the head's box."""
    image = decoded.image
    height, width, channel_count = image.shape
    white_level = 255 if image.dtype == np.uint8 else max(float(image.max()), 1e-30)
    patch_height, patch_width = max(height // 16, 1), max(width // 16, 1)
    patches = [
        image[y, x]
        for y in (np.s_[:patch_height], np.s_[-patch_height:])
        for x in (np.s_[:patch_width], np.s_[-patch_width:])
    ]
    corners = np.reshape(patches, (4, -1)) / white_level
    head_box = np.array(find_head_box(resize_image(image, 64))) / 64
    background = [*corners.mean(1), corners.std(1).min(), corners.min(), (corners == 0).mean(), *head_box]
    format_code = zlib.crc32(decoded.metadata.format.encode()) % 2**20  # exact in float32
    return np.array([width, height, width / height, format_code, channel_count, *background], np.float32)


SHORTCUT_FEATURE_VIEW = ImageView(1, (16,), np.float32, _extract_shortcut_features)


@dataclass(frozen=True)
class ShortcutScores:
    """The cross-validated scores of the shortcut models on the training rows."""

    by_cue: dict[str, Scores]  # of a model for each cue in CUE_COLUMNS
    combined: Scores  # of the model on all cues
    probabilities: np.ndarray  # [row, class] of the combined model; 0 outside the training and test rows


def find_shortcuts(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, split: Split
) -> ShortcutScores | None:
    """Cross-validate small LightGBM models on `features`, the array of `SHORTCUT_FEATURE_VIEW`.

    The folds keep `groups` whole. Test rows get the mean prediction of the fold models. Return None if
    `split.train` has fewer than two classes, or too few groups for two folds.
    """
    train_labels, train_groups = labels[split.train], groups[split.train]
    if len(np.unique(train_labels)) < 2:
        return None
    max_fold_count = compute_max_fold_count(train_labels, train_groups)
    if max_fold_count < 2:
        return None
    folds = assign_folds(train_labels, train_groups, min(MAX_FOLDS, max_fold_count), seed=0)
    fold_count, class_count = folds.max() + 1, labels.max() + 1
    ground_truth = GroundTruth(list(map(str, range(class_count))), train_labels, train_groups)

    def cross_validate(columns: slice) -> tuple[Scores, np.ndarray]:
        probabilities = np.zeros((len(labels), class_count))
        for fold in range(fold_count):
            fit_rows = np.random.default_rng(fold).permutation(split.train[folds != fold])[:MAX_TRAINING_ROWS]
            predict_rows = np.concatenate([split.train[folds == fold], split.test])
            probabilities[predict_rows] += _fit_and_predict(
                features[:, columns], labels, fit_rows, predict_rows
            )
        probabilities[split.test] /= fold_count
        out_of_fold = probabilities[split.train]
        return ground_truth.score_predictions(Predictions(out_of_fold, out_of_fold.argmax(1))), probabilities

    scores_by_cue = {cue: cross_validate(columns)[0] for cue, columns in CUE_COLUMNS.items()}
    combined_scores, combined_probabilities = cross_validate(slice(None))
    return ShortcutScores(scores_by_cue, combined_scores, combined_probabilities)


def _fit_and_predict(
    features: np.ndarray, labels: np.ndarray, fit_rows: np.ndarray, predict_rows: np.ndarray
) -> np.ndarray:
    """Train a model on `fit_rows` and return its probabilities [len(predict_rows), class]."""
    import lightgbm

    parameters = {
        "objective": "multiclass",
        "num_class": labels.max() + 1,
        "num_leaves": 8,
        "learning_rate": 0.2,
        "min_child_samples": int(np.clip(len(fit_rows) // 20, 2, 20)),
        "min_data_in_bin": 1,
        "reg_lambda": 2,
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    dataset = lightgbm.Dataset(features[fit_rows], labels[fit_rows])
    return np.asarray(lightgbm.train(parameters, dataset, BOOSTING_ROUNDS).predict(features[predict_rows]))
