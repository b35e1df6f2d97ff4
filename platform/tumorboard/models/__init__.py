"""Backbones, heads and the serialization of trained members.

The storage keys of a member's files are defined here, so that they can be used without importing torch.
"""


def get_backbone_key(backbone_key: str) -> str:
    """Return the storage key of a backbone's weights."""
    return f"backbones/{backbone_key}.safetensors"


def get_ood_detector_key(backbone_key: str) -> str:
    """Return the storage key of the out-of-distribution detector for a backbone's features."""
    return f"backbones/{backbone_key}.familiarity.safetensors"


def get_heads_key(member_name: str) -> str:
    """Return the storage key of the weights of a member's heads, one per fold."""
    return f"members/{member_name}.safetensors"


def get_metadata_key(member_name: str) -> str:
    """Return the storage key of a member's `MemberMetadata`."""
    return f"members/{member_name}.json"
