"""The settings that keep a local Ray off the network. This module does not import Ray, which reads them."""

from pathlib import Path

LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_metadata_queries(home: Path) -> None:
    """Write the file without which a Ray head with this `home` queries three cloud metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
