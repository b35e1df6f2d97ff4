"""The `data` settings of a search space, which control how a source is read and split."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, field_validator, model_validator

from tumorboard.data.formats.sequence_names import normalize_sequence_name
from tumorboard.data.sequences.layout import SequenceLayout, sort_sequence_names
from tumorboard.settings import OneOrMore, Settings

NonEmptyString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ScoringUnit = Literal["image", "study"]
SplitBy = Literal["group", "image"]

MAX_OUTER_FOLDS = 20
NO_COLUMN = "none"  # as `data.columns.patient`, it states that no unmapped column holds patient IDs


class ColumnNames(Settings):
    """`data.columns`: the header of each column in a label table, where it differs from the field's name."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: NonEmptyString | None = None
    label: NonEmptyString | None = None
    patient: NonEmptyString | None = None
    split: NonEmptyString | None = None
    fold: NonEmptyString | None = None
    mask: NonEmptyString | None = None
    sequence: NonEmptyString | None = None
    study: NonEmptyString | None = None


class DataOptions(Settings):
    """The `data` section of a search space."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    columns: ColumnNames = ColumnNames()
    # Maps a label to a class name, or to null to drop its images.
    classes: dict[NonEmptyString, NonEmptyString | None] = Field(default_factory=dict)
    # The DICOM series to use, each by its number or by a substring of its description. Empty uses all
    # anatomical series.
    series: Annotated[tuple[NonEmptyString, ...], OneOrMore] = ()
    # The MRI sequences to use, each with the numbers or parts of names that select its series, if any. Empty
    # uses those that most studies have.
    sequences: dict[NonEmptyString, Annotated[tuple[NonEmptyString, ...], OneOrMore]] = Field(
        default_factory=dict
    )
    find_sequences: bool = True  # false treats each series as further slices, and ignores `_seg` files
    skip_unreadable: bool = False
    labels_of: ScoringUnit | Literal["auto"] = "auto"  # whether a label covers one slice or a whole study
    max_slices: int = Field(48, ge=2)  # per study
    heads: bool | Literal["auto"] = "auto"  # whether the images are head scans, which are cropped to the head
    split_by: SplitBy = "group"  # "image" lets a patient cross the split, which inflates the scores
    test_share: float = Field(0.2, ge=0.05, le=0.5)  # fraction of the groups, if no test set is predefined
    outer_folds: int | None = Field(None, ge=2, le=MAX_OUTER_FOLDS)  # draw folds for --test-fold to select
    folds_by: NonEmptyString | None = None  # an attribute, each of whose subgroups becomes a fold
    drop_exact_copies: bool = False
    subgroups: Annotated[tuple[NonEmptyString, ...], OneOrMore] = ()  # the attributes to report scores by
    min_subgroup_size: int = Field(5, ge=1)  # in patients; smaller subgroups are merged
    covariates: Annotated[tuple[NonEmptyString, ...], OneOrMore] = ()  # the attributes that a model reads

    @field_validator("sequences", mode="before")
    @classmethod
    def _normalize_sequences(cls, value: Any) -> Any:
        """Accept a name, a list of names or a mapping, with any spelling of the known sequences."""
        if not isinstance(value, dict):
            value = dict.fromkeys(
                map(str, value if isinstance(value, list | tuple) else filter(None, [value]))
            )
        sequences = {
            normalize_sequence_name(str(name)): () if selectors is None else selectors
            for name, selectors in value.items()
        }
        if len(sequences) < len(value):
            raise ValueError("it names a sequence twice")
        return sequences

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sequences and not self.find_sequences:
            raise ValueError("sequences needs find_sequences=true")
        if self.folds_by and self.outer_folds:
            raise ValueError("set only one of folds_by (--by) and outer_folds (--folds)")
        if len(set(self.covariates)) < len(self.covariates):
            raise ValueError("covariates names a column twice")
        return self

    @property
    def sequence_layout(self) -> SequenceLayout:
        """The layout that `sequences` asks for, without planes."""
        return SequenceLayout(names=sort_sequence_names(self.sequences)).add_selectors(self.sequences)

    @property
    def subgroup_names(self) -> tuple[str, ...]:
        """The attributes that scores are reported by."""
        return tuple(dict.fromkeys(filter(None, [*self.subgroups, self.folds_by])))

    @property
    def attribute_names(self) -> tuple[str, ...]:
        """All attributes that these settings name."""
        return tuple(dict.fromkeys([*self.subgroup_names, *self.covariates]))
