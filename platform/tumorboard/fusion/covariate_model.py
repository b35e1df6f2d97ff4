"""The LightGBM member that reads only covariates, and the meta-learner that joins it with the image members.

Neither sees whether a value is missing. That often depends on the diagnosis, as when only patients with a
tumor were asked, and a value that a user omits must not count as evidence.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from tumorboard.data.covariates import BACKGROUND_SIZE, Covariate
from tumorboard.settings import Settings

if TYPE_CHECKING:
    from lightgbm import Booster

MIN_PROBABILITY = 1e-6  # bounds the log-probabilities
BOOSTING_ROUNDS = 40
MIN_GROUPS_PER_LEAF = 5  # so that a leaf can't memorize one patient's slices
L2_PENALTY = 1.0  # per group; pulls the meta-learner toward returning the image probabilities unchanged


class CovariateMember(Settings):
    """Gradient-boosted trees on the covariates alone. The fields are stored in model.json."""

    covariates: tuple[Covariate, ...]
    trees: str  # in LightGBM's text format

    @cached_property
    def booster(self) -> Booster:
        """The parsed trees."""
        import lightgbm

        return lightgbm.Booster(model_str=self.trees)

    def predict(self, codes: np.ndarray) -> np.ndarray:
        """Map `codes` [row, covariate] to probabilities [row, class]."""
        return self.compute_outputs(codes)[0]

    def compute_outputs(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities [row, class] and the features [row, feature] of `codes`.

        Where a code is missing, both are the mean over that covariate's background.
        """
        # SHAP repeats a few rows very often. Unlike NaN, infinity equals itself.
        distinct, indices = np.unique(np.nan_to_num(codes, nan=np.inf), axis=0, return_inverse=True)
        imputed = np.where(np.isinf(distinct)[:, None], stack_backgrounds(self.covariates), distinct[:, None])
        features = _compute_features(self.covariates, imputed.reshape(-1, len(self.covariates)))
        probabilities = np.asarray(self.booster.predict(features, num_threads=1))
        shape = (len(distinct), BACKGROUND_SIZE, -1)
        return probabilities.reshape(shape).mean(1)[indices], features.reshape(shape).mean(1)[indices]


class CovariateModel(Settings):
    """A logistic meta-learner on the image probabilities, `member` and the covariates, as stored."""

    member: CovariateMember
    scales: tuple[float, float]  # of the log-probabilities of the images and of `member`
    weights: tuple[float, ...]  # [feature, class], flattened; the last feature is the constant 1

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        """The covariates, in the order of the codes."""
        return self.member.covariates

    def predict(self, image_probabilities: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
        """Map `image_probabilities` [..., class] and `codes` [..., covariate] to [..., class].

        The leading axes of `codes` are broadcast. If it is None, every value is missing.
        """
        codes = np.full(len(self.covariates), np.nan) if codes is None else codes
        member_probabilities, features = (
            values.reshape(*codes.shape[:-1], -1)
            for values in self.member.compute_outputs(codes.reshape(-1, len(self.covariates)))
        )
        inputs = _build_inputs(image_probabilities, member_probabilities, features)
        return softmax(_compute_logits(np.array([*self.scales, *self.weights]), inputs), axis=-1)

    def find_incomplete_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return whether each row of `codes` lacks a covariate that nearly all training cases had."""
        return (np.isnan(codes) & [covariate.is_required for covariate in self.covariates]).any(1)


def stack_backgrounds(covariates: Sequence[Covariate]) -> np.ndarray:
    """Return the codes [BACKGROUND_SIZE, covariate] that stand in for unknown values."""
    return np.array([covariate.background for covariate in covariates]).T


def fit_covariate_member(
    covariates: tuple[Covariate, ...],
    codes: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    group_size: float,
) -> CovariateMember:
    """Train the trees. `group_size` is the mean number of rows in a group, whose rows are not independent."""
    import lightgbm

    draws = stack_backgrounds(covariates)[np.random.default_rng(0).integers(BACKGROUND_SIZE, size=len(codes))]
    features = _compute_features(covariates, np.where(np.isnan(codes), draws, codes))
    parameters = {
        "objective": "multiclass",
        "num_class": class_count,
        "num_leaves": 4,
        "learning_rate": 0.1,
        "min_child_samples": round(MIN_GROUPS_PER_LEAF * group_size),
        "reg_lambda": 5 * group_size,
        "feature_pre_filter": False,
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, labels), BOOSTING_ROUNDS)
    return CovariateMember(covariates=covariates, trees=booster.model_to_string())


def fit_meta_learner(
    member: CovariateMember,
    image_probabilities: np.ndarray,
    member_probabilities: np.ndarray,
    codes: np.ndarray,
    labels: np.ndarray,
    group_size: float,
) -> CovariateModel:
    """Fit the meta-learner of `member`. Both probabilities are [row, class], and must be out of fold."""
    inputs = _build_inputs(image_probabilities, member_probabilities, member.compute_outputs(codes)[1])
    *log_probabilities, features = inputs
    targets = np.eye(image_probabilities.shape[1])[labels]
    prior = np.zeros(2 + features.shape[1] * targets.shape[1])
    prior[0] = 1

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_outputs = log_softmax(_compute_logits(parameters, inputs), axis=1)
        errors, offsets = (np.exp(log_outputs) - targets) / group_size, parameters - prior
        loss = L2_PENALTY * (offsets @ offsets) - (targets * log_outputs).sum() / group_size
        gradient = [*((errors * values).sum() for values in log_probabilities), *(features.T @ errors).flat]
        return loss, gradient + 2 * L2_PENALTY * offsets

    # A negative scale would only fit the shift in class frequencies between the folds.
    bounds = [(0, None)] * 2 + [(None, None)] * (len(prior) - 2)
    parameters = minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x.tolist()
    return CovariateModel(member=member, scales=parameters[:2], weights=parameters[2:])


def _compute_features(covariates: Sequence[Covariate], codes: np.ndarray) -> np.ndarray:
    return np.hstack(list(map(Covariate.compute_features, covariates, codes.T, strict=True)))


def _build_inputs(
    image_probabilities: np.ndarray, member_probabilities: np.ndarray, features: np.ndarray
) -> list[np.ndarray]:
    """Return both log-probabilities, and `features` from -1 to 1 followed by a constant."""
    return [
        np.log(image_probabilities.clip(MIN_PROBABILITY)),
        np.log(member_probabilities.clip(MIN_PROBABILITY)),
        np.concatenate([2 * features - 1, np.ones_like(features[..., :1])], -1),
    ]


def _compute_logits(parameters: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
    image_terms, member_terms, features = inputs
    weights = parameters[2:].reshape(features.shape[-1], -1)
    return parameters[0] * image_terms + parameters[1] * member_terms + features @ weights
