"""The training loop, checkpoints, loaders and the feature store. This package does not import Ray."""
