"""Fuses the members' outputs into decisions and review flags, for test scoring and for every prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tumorboard.fusion.attention_pooling import pool_with_attention
from tumorboard.fusion.protocol import Fusion
from tumorboard.fusion.study_rule import split_by_case
from tumorboard.inference.review_rule import ReviewRule, compute_disagreement
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import ReviewScores, Scores

OOD_THRESHOLD = 1.0  # detectors scale their scores so that an image above this is out of distribution (OOD)
BLANK_IMAGE_OOD_SCORE = 100.0  # for an image whose pixels all have the same value


@dataclass(frozen=True)
class MemberOutputs:
    """The outputs of several members for the same images, before fusion."""

    members: tuple[str, ...]
    probabilities: np.ndarray  # [image, fold, member, class]
    ood_scores: np.ndarray  # [image, member]; NaN for a member without an OOD detector
    covariate_codes: np.ndarray | None = None  # [image, covariate]; the caller adds them for the fusion
    # [image, fold, member]; NaN for a member that does not pool slices, and None if no member does.
    attention_scores: np.ndarray | None = None

    @classmethod
    def concatenate(cls, batches: Sequence[MemberOutputs]) -> MemberOutputs:
        """Join the outputs of the same members along the image axis, before covariates are added."""
        scores = [batch.attention_scores for batch in batches if batch.attention_scores is not None]
        return cls(
            batches[0].members,
            np.concatenate([batch.probabilities for batch in batches]),
            np.concatenate([batch.ood_scores for batch in batches]),
            attention_scores=np.concatenate(scores) if scores else None,
        )

    def select_images(self, indices: np.ndarray | Sequence[int]) -> MemberOutputs:
        """Return the outputs for the images at `indices`."""
        codes = None if self.covariate_codes is None else self.covariate_codes[indices]
        scores = None if self.attention_scores is None else self.attention_scores[indices]
        return MemberOutputs(
            self.members, self.probabilities[indices], self.ood_scores[indices], codes, scores
        )

    def select_members(self, members: Sequence[str]) -> MemberOutputs:
        """Return the outputs of the named members, in the given order."""
        indices = [self.members.index(name) for name in members]
        probabilities, ood_scores = self.probabilities[:, :, indices], self.ood_scores[:, indices]
        scores = None if self.attention_scores is None else self.attention_scores[:, :, indices]
        return MemberOutputs(tuple(members), probabilities, ood_scores, self.covariate_codes, scores)

    def pool_slices(self, study_ids: np.ndarray | None) -> MemberOutputs:
        """Give each image its study's probabilities, for the members that pool slices with attention."""
        if self.attention_scores is None or study_ids is None:
            return self
        probabilities = pool_with_attention(self.probabilities, self.attention_scores, study_ids)
        return replace(self, probabilities=probabilities)


@dataclass(frozen=True)
class EnsembleOutputs:
    """The fused outputs for several cases. A case is an image or a study."""

    predictions: Predictions
    disagreement: np.ndarray  # [case], in nats
    ood_scores: np.ndarray  # [case]; NaN if no member has an OOD detector
    prediction_sets: np.ndarray  # boolean [case, class]
    review_reasons: dict[str, np.ndarray]  # a boolean [case] for each reason

    def compute_scores(self, ground_truth: GroundTruth) -> Scores:
        """Return the classification metrics together with those of the review flags."""
        scores = ground_truth.score_predictions(self.predictions)
        return scores.model_copy(update={"review": self._compute_review_scores(ground_truth)})

    def _compute_review_scores(self, ground_truth: GroundTruth) -> ReviewScores:
        labels = ground_truth.labels
        is_flagged = np.any(list(self.review_reasons.values()), axis=0)
        is_wrong = self.predictions.decisions != labels
        return ReviewScores(
            needs_review=is_flagged.mean(),
            errors_caught=is_flagged[is_wrong].mean() if is_wrong.any() else None,
            unfamiliar=self.review_reasons["unfamiliar"].mean(),
            set_size=self.prediction_sets.sum(1).mean(),
            set_coverage={
                ground_truth.classes[label]: self.prediction_sets[labels == label, label].mean()
                for label in np.unique(labels)
            },
        )


def fuse_outputs(
    fusion: Fusion,
    review_rule: ReviewRule,
    member_outputs: MemberOutputs,
    study_ids: np.ndarray | None = None,
) -> EnsembleOutputs:
    """Apply `fusion` and `review_rule` to `member_outputs`, which may hold members that the fusion omits.

    The result has a row for each image. If the fusion has a study rule and `study_ids` gives each image's
    study, it has a row for each study.
    """
    member_outputs = member_outputs.select_members(fusion.members)
    if not fusion.study_rule:
        study_ids = None
    member_outputs = member_outputs.pool_slices(study_ids)
    codes = member_outputs.covariate_codes
    probabilities = fusion.fuse_folds(member_outputs.probabilities, member_outputs.members, study_ids, codes)
    predictions = Predictions(probabilities, fusion.predict_classes(probabilities))
    member_probabilities = aggregate_by_study(member_outputs.probabilities.mean(1), study_ids)
    image_ood_scores = np.ma.masked_invalid(member_outputs.ood_scores).mean(1).filled(np.nan)
    ood_scores = aggregate_by_study(image_ood_scores, study_ids)
    covariate_reasons = {}
    if fusion.covariate_model:
        assert codes is not None
        is_incomplete = fusion.covariate_model.find_incomplete_rows(codes)
        covariate_reasons["missing_covariates"] = (
            aggregate_by_study(is_incomplete.astype(float), study_ids) > 0
        )
    return EnsembleOutputs(
        predictions=predictions,
        disagreement=compute_disagreement(member_probabilities, fusion.rule.shares),
        ood_scores=ood_scores,
        prediction_sets=review_rule.compute_prediction_sets(predictions),
        review_reasons={
            "unfamiliar": ood_scores > OOD_THRESHOLD,
            **review_rule.compute_review_reasons(predictions, member_probabilities),
            **covariate_reasons,
        },
    )


def aggregate_by_study(values: np.ndarray, study_ids: np.ndarray | None) -> np.ndarray:
    """Reduce `values` from [image, ...] to [study, ...], or return them unchanged without `study_ids`.

    Scalar scores are reduced with the median, and probabilities with the mean.
    """
    if study_ids is None:
        return values
    reduce = np.median if values.ndim == 1 else np.mean
    return np.array([reduce(study_values, 0) for study_values in split_by_case(values, study_ids)])
