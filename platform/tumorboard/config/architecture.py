"""The description of a backbone, from which `models.backbones.build_backbone` builds the module."""

from dataclasses import dataclass
from typing import Literal

from tumorboard.config.imported_weights import Network

Depths = Literal["both", "last", "early"]
# Their final features in timm are reordered tokens, class tokens, hidden states or an earlier stage.
IRREGULAR_FAMILIES = ("efficientvim_", "hiera_", "hieradet_", "pit_", "sam2_hiera_")


@dataclass(frozen=True)
class Architecture:
    """One or more networks that receive the same image. Its string form is part of stored file names."""

    networks: tuple[Network, ...]
    grey: bool = False  # one input channel, normalized with mean 0.5 and standard deviation 0.5
    depths: Depths = "both"  # which feature maps each network returns
    corrects_feature_maps: bool = True  # see `migrations.upgrade_member_metadata`

    @property
    def uses_intermediates_only(self) -> bool:
        """Whether a network's last map must come from timm's intermediates instead of its final features."""
        names = map(str, self.networks)
        return self.corrects_feature_maps and any(name.startswith(IRREGULAR_FAMILIES) for name in names)

    def __str__(self) -> str:
        names = map(str, self.networks)
        suffixes = "-grey" * self.grey + f"-{self.depths}" * (self.depths != "both")
        suffixes += "-ordered" * self.uses_intermediates_only
        return "+".join(names) + suffixes
