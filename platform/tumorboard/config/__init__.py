"""The schema of a search space and its YAML loader. This package imports neither torch nor timm."""
