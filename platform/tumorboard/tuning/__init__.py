"""Hyperparameter search with Ray Tune and Optuna, for members and for fusions."""
