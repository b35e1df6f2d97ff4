"""Classification metrics, confidence intervals, significance tests and calibration, on NumPy arrays.

A case is the unit that is scored: an image, or a study. `labels` and `decisions` are the true and the
predicted class indices [case]; `probabilities` is [case, class]. This package does not import torch.
"""
