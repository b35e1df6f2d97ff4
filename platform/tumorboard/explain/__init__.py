"""Explanations of an ensemble's predictions, as heatmaps and Shapley values.

`Explainer` predicts an image once and builds an `AttributionRequest`. Each method is a function from that
request to an `Attribution`, which `Explainer` projects onto the original image as an `Explanation`. To add a
method, write such a function and list it in `methods.METHODS`.
"""

DEFAULT_TOP_COUNT = 3  # the number of slices of a study that get a heatmap
