"""The domain of one searched setting: a list of choices or a numeric range."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from tumorboard.settings import Settings

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


class Range(Settings):
    """The closed interval from `low` to `high`, sampled on a logarithmic scale if `log` is set."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        return self


def _get_domain_tag(value: Any) -> str:
    """Return the union tag of `value`. `get_error_path` omits tags with brackets from messages."""
    return "[range]" if isinstance(value, dict | Range) else "[choices]"


Domain = Annotated[
    Annotated[Range, Tag("[range]")] | Annotated[tuple[Any, ...], Field(min_length=1), Tag("[choices]")],
    Discriminator(_get_domain_tag),
]


def get_boundary_values(domain: Domain) -> tuple[Any, ...]:
    """Return both bounds of a range, or all choices of a list."""
    return (domain.low, domain.high) if isinstance(domain, Range) else domain


def build_distribution(domain: Domain, is_integer: bool) -> BaseDistribution:
    """Return the Optuna distribution for `domain`. `is_integer` applies only to a range."""
    from optuna import distributions

    if not isinstance(domain, Range):
        return distributions.CategoricalDistribution([encode_parameter(choice) for choice in domain])
    if is_integer:
        return distributions.IntDistribution(int(domain.low), int(domain.high), domain.log)
    return distributions.FloatDistribution(domain.low, domain.high, domain.log)


def encode_parameter(choice: Any) -> Any:
    """Return `choice` as an Optuna parameter. Optuna stores only scalars, so containers become JSON."""
    return json.dumps(choice) if isinstance(choice, dict | list | tuple) else choice


def decode_parameter(domain: Domain, parameter: Any) -> Any:
    """Return the value in `domain` that `encode_parameter` maps to `parameter`."""
    if isinstance(domain, Range):
        return parameter
    return next(choice for choice in domain if encode_parameter(choice) == parameter)
