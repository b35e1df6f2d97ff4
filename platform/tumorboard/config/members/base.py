"""The settings that all members share, and the configs that a hyperparameter search derives from them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, ValidationError, model_validator

from tumorboard.config.architecture import Architecture
from tumorboard.config.backbone_names import ValidationContext
from tumorboard.config.hyperparameter_search import HyperparameterSearch
from tumorboard.config.imported_weights import ImportedWeights, Network, NetworkSource, needs_import
from tumorboard.data.augmentation import Augmentation
from tumorboard.ranges import Range, get_boundary_values
from tumorboard.settings import (
    OneOrMore,
    Settings,
    format_validation_error,
    get_error_path,
    get_primary_error,
    set_dotted_key,
)

UNSEARCHABLE_KEYS = {"head", "sizes", "search"}

ImageSize = Annotated[int, Field(ge=32, le=1024)]
CheckpointPath = Annotated[str | None, Field(min_length=1)]


class MemberConfig(Settings):
    """The base class of a member's config: a backbone, a head, and how to train them."""

    sizes: Annotated[tuple[ImageSize, ...], OneOrMore] = Field((224,), min_length=1)
    grey: bool = False
    refit: bool = False  # with a single hold-out, also train on it once it has been predicted
    needs_budget: bool = False  # leave the member out of a search without a time limit
    augmentation: Augmentation = Augmentation()
    search: HyperparameterSearch | None = None
    # Set by `models.weights_import`, so that configs differ if the content of their weights does.
    imported_weights: tuple[ImportedWeights, ...] = Field((), exclude_if=lambda weights: not weights)

    is_fine_tuned: ClassVar[bool]  # whether each fold trains a separate copy of the backbone
    pools_slices: ClassVar[bool] = False  # whether it predicts a study from all its slices together

    # Retained so that `with_values` resolves the backbone names in `search.over`. It survives pickling.
    _validation_context: ValidationContext = PrivateAttr(ValidationContext())

    if TYPE_CHECKING:  # each subclass declares `head` as a literal field

        @property
        def head(self) -> str: ...

    def model_post_init(self, context: Any) -> None:
        if context:
            self._validation_context = context

    @property
    def architecture(self) -> Architecture:
        """The backbone that the head receives its feature maps from."""
        raise NotImplementedError

    @property
    def networks(self) -> tuple[Network, ...]:
        """The networks of `architecture`. Their weights must have been imported, if they need that."""
        networks: list[Network] = []
        for source in self.list_network_sources():
            network = self.find_imported_weights(source) if needs_import(source) else source[0]
            if network is None:
                raise LookupError(f"The weights of {source} are unknown. Call `import_weights` on the space.")
            networks.append(network)
        return tuple(networks)

    @property
    def uses_masks(self) -> bool:
        """Whether the loss has a term for tumor masks."""
        return False

    def list_network_sources(self) -> list[NetworkSource]:
        """Return the `backbone` and the `checkpoint` of each network."""
        raise NotImplementedError

    def find_imported_weights(self, source: NetworkSource) -> ImportedWeights | None:
        """Return the entry of `imported_weights` for `source`, if there is one."""
        return next(
            (item for item in self.imported_weights if (item.backbone, item.checkpoint) == source), None
        )

    def list_view_keys(self) -> list[str]:
        """Return one key per view of the images whose features are cached. Equal keys share features."""
        return []

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a validated copy with the dotted keys in `values` set and without `search`."""
        content = self.model_dump(exclude={"search"})
        for key, value in values.items():
            set_dotted_key(content, key, value)
        return self.model_validate(content, context=self._validation_context)

    def with_side_dependent_labels(self) -> Self:
        """Return a copy for labels that a left-right flip changes: it never flips, and may read the side."""
        updates = {
            "augmentation": self.augmentation.model_copy(update={"flip": False}),
            "flip": False,
            "flip_averaging": False,
            "side_features": True,
        }
        fields = type(self).model_fields
        return self.model_copy(update={key: value for key, value in updates.items() if key in fields})

    def get_trial_config(self, values: Mapping[str, Any]) -> MemberConfig:
        """Return the config that a trial trains to evaluate `values`."""
        return self.with_values(values)

    def list_variants(self) -> list[Self]:
        """Return this config, and one copy for each choice and each range bound in `search.over`."""
        variants = [self]
        for key, domain in self.search.over.items() if self.search else ():
            is_weight_range = key == "class_weights" and isinstance(domain, Range)
            for value in get_boundary_values(domain):
                # Such a range applies to every class. The class names are not known yet.
                variants.append(self.with_values({key: {"": value} if is_weight_range else value}))
        return variants

    @model_validator(mode="after")
    def _validate_search_domains(self) -> Self:
        if not self.search:
            return self
        if invalid_keys := UNSEARCHABLE_KEYS & {key.split(".")[0] for key in self.search.over}:
            raise ValueError(f"search.over.{min(invalid_keys)} can't be searched. Add another member instead")
        for key in self.search.over:
            if key.endswith("checkpoint") and key.removesuffix("checkpoint") + "backbone" in self.search.over:
                raise ValueError(
                    f"search.over.{key} can't be searched together with its backbone. Search over local-dir: "
                    "backbones instead"
                )
        try:
            self.list_variants()
        except ValidationError as validation_error:
            error = get_primary_error(validation_error)
            path = get_error_path(error)
            raise ValueError(
                f"search.over.{'.'.join(path)}{format_validation_error(error, type(self), path)}"
            ) from None
        return self
