"""The schema of a search space, composed of the settings of each stage."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tumorboard.config.imported_weights import Network
from tumorboard.config.members import AnyMemberConfig
from tumorboard.config.members.base import ImageSize
from tumorboard.config.resources import ResourceConfig
from tumorboard.data.class_names import find_class_index
from tumorboard.data.options import DataOptions
from tumorboard.data.splits import MIN_GROUPS
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.fusion.limits import Limits
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import Tuning
from tumorboard.metrics.scores import (
    BASELINE_ROW_NAME,
    COVARIATE_BASELINE_ROW_NAME,
    COVARIATE_FUSION_ROW_NAME,
    Objective,
)
from tumorboard.settings import OneOrMore, Settings

DEFAULT_FUSIONS = ("soft-vote", "greedy", "weighted", "class-weighted", "lightgbm")
MAX_FOLD_COUNT = 20


def _validate_fusion_name(name: str) -> str:
    if name not in FUSION_METHODS:
        raise ValueError(f"{name} is not a fusion. {suggest_closest_name(name, FUSION_METHODS)}")
    return name


def _validate_fold_count(fold_count: int) -> int:
    if fold_count != 1 and not MIN_GROUPS <= fold_count <= MAX_FOLD_COUNT:
        raise ValueError(f"use 1 for a single hold-out, or from {MIN_GROUPS} to {MAX_FOLD_COUNT}")
    return fold_count


FoldCount = Annotated[int, AfterValidator(_validate_fold_count)]
FusionName = Annotated[str, AfterValidator(_validate_fusion_name)]
MemberName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]  # used in file names


class SearchSpace(Settings):
    """The members and fusions that a search may try, and its budget. See docs/reference/search-space.md."""

    time_budget: float | None = Field(300, ge=0)
    data: DataOptions = DataOptions()
    objective: Objective = "log_loss"
    folds: Annotated[tuple[FoldCount, ...], OneOrMore] = Field((5, 4, 3), min_length=1)
    holdout: float = Field(0.2, ge=0.05, le=0.5)
    pace: Literal["first", "even"] = "first"
    fallback_sizes: Annotated[tuple[ImageSize, ...], OneOrMore] = ()
    limits: Limits = Limits()
    review_share: float = Field(0.14, gt=0, le=1)
    members: dict[MemberName, AnyMemberConfig] = Field(min_length=1)  # in training order
    fusions: Annotated[tuple[FusionName, ...], OneOrMore] = DEFAULT_FUSIONS
    trials: dict[FusionName, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    tuning: dict[FusionName, Tuning] = Field(default_factory=dict)
    vote_weights: dict[MemberName, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    resources: ResourceConfig = Field(ResourceConfig(), exclude=True)

    @property
    def max_image_size(self) -> int:
        """The largest size that any member may use. Images are preprocessed once, at this size."""
        return max(max(member.sizes) for member in self.members.values())

    @property
    def backbones(self) -> list[Network]:
        """The distinct networks that the members or their searches may use."""
        variants = [variant for member in self.members.values() for variant in member.list_variants()]
        return list(dict.fromkeys(name for variant in variants for name in variant.architecture.networks))

    def get_fusion_trial_counts(self) -> dict[str, int]:
        """Return the trial count of each selected fusion, simplest first, or 0 if it is not tuned."""
        return {
            name: self.trials.get(name, method.default_trial_count) if method.default_trial_count else 0
            for name, method in FUSION_METHODS.items()
            if name in self.fusions
        }

    def select_members_for_labels(self, by_study: bool) -> Self:
        """Leave out the members that pool slices, unless `by_study` says that labels cover whole studies."""
        members = {
            name: member for name, member in self.members.items() if by_study or not member.pools_slices
        }
        if not members:
            raise TumorboardError(
                f"{', '.join(self.members)} can only learn from labels of whole studies, but each label "
                "covers one image. Add a member with another head, or set data.labels_of to study."
            )
        removed_names = self.members.keys() - members.keys()
        weights = {name: weight for name, weight in self.vote_weights.items() if name not in removed_names}
        return self.model_copy(update={"members": members, "vote_weights": weights})

    def validate_class_names(self, classes: Sequence[str]) -> None:
        """Raise TumorboardError if a recall limit or a class weight names a class outside `classes`."""
        class_names_by_key = {"limits.recall": list(self.limits.recall)}
        for member_name, member in self.members.items():
            all_weights = [getattr(variant, "class_weights", None) for variant in member.list_variants()]
            class_names_by_key[f"members.{member_name}.class_weights"] = [
                class_name for weights in all_weights if isinstance(weights, dict) for class_name in weights
            ]
        for key, class_names in class_names_by_key.items():
            try:
                for class_name in filter(None, class_names):  # a searched range has an empty name
                    find_class_index(class_name, classes)
            except TumorboardError as error:
                raise TumorboardError(f"{key}: {error}") from None

    @field_validator("members", mode="before")
    @classmethod
    def _drop_null_members(cls, members: Any) -> Any:
        if isinstance(members, dict):
            return {name: member for name, member in members.items() if member is not None}
        return members

    @field_validator("members")
    @classmethod
    def _drop_members_that_need_a_budget(
        cls, members: dict[str, AnyMemberConfig], info: ValidationInfo
    ) -> dict[str, AnyMemberConfig]:
        if info.data.get("time_budget") is not None:
            return members
        if not (remaining := {name: member for name, member in members.items() if not member.needs_budget}):
            raise ValueError("every member has needs_budget, so give a time budget")
        return remaining

    @model_validator(mode="after")
    def _validate_member_names(self) -> Self:
        covariate_rows = (
            [COVARIATE_BASELINE_ROW_NAME, COVARIATE_FUSION_ROW_NAME] if self.data.covariates else []
        )
        if reserved_names := set(self.members) & {*FUSION_METHODS, BASELINE_ROW_NAME, *covariate_rows}:
            raise ValueError(
                f"{min(reserved_names)} is the name of a fusion or a baseline. Give the member another"
            )
        return self

    @model_validator(mode="after")
    def _validate_searches(self) -> Self:
        for name, tuning in self.tuning.items():
            valid_keys = FUSION_METHODS[name].hyperparameters
            if unknown_keys := {*tuning.start, *tuning.over} - set(valid_keys):
                key = min(unknown_keys)
                suggestion = suggest_closest_name(key, valid_keys)
                raise ValueError(f"tuning.{name} has no setting {key}. {suggestion}".strip())
        for name, member in self.members.items():
            if member.search and member.search.workers > 1 and not member.is_fine_tuned:
                raise ValueError(f"members.{name}.search.workers: only finetune and joint members use DDP")
        return self
