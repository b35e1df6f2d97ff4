"""Exposes the application builder under the `import_path` that config.yaml names."""

from tumorboard.serving.deployment import build_application_from_config as app

__all__ = ["app"]
