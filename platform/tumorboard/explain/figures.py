"""Draws the explanations that are charts as PNGs: SHAP's plots, the grid of layers and a study's overview."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from tumorboard.explain.fonts import find_fonts
from tumorboard.explain.shapley import Shap
from tumorboard.explain.study_evidence import SequenceEvidence, SliceEvidence

MAX_BARS = 12
MAX_LAYER_COLUMNS = 5
POSITIVE_COLOR = "#d55e00"
NEGATIVE_COLOR = "#0072b2"


def plot_shap_waterfall(shap: Shap, target: str) -> bytes:
    """Plot how the SHAP values lead from the background's probability of `target` to this case's."""
    steps = sorted(shap.values.items(), key=lambda item: -abs(item[1]))
    if len(steps) > MAX_BARS:
        remaining = steps[MAX_BARS - 1 :]
        steps[MAX_BARS - 1 :] = [(f"{len(remaining)} others", sum(value for _, value in remaining))]
    names, values = zip(*steps[::-1], strict=True)
    figure = Figure((6.4, 1.3 + 0.32 * len(steps)), layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False
    colors = _choose_colors(values)
    bars = axes.barh(range(len(names)), values, left=shap.base + np.cumsum(values) - values, color=colors)
    axes.bar_label(bars, [f"{value:+.3f}" for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), names)
    for probability in (shap.base, shap.output):
        axes.axvline(probability, color="gray", linestyle=":", linewidth=1)
    axes.margins(x=0.18)
    figure.supxlabel(
        f"probability of {target}: {shap.base:.3f} on average, {shap.output:.3f} for this case", fontsize=10
    )
    return _encode_figure(figure)


def plot_shap_summary(image_shaps: Sequence[Shap]) -> bytes:
    """Plot one dot per image for each of the inputs with the largest mean absolute SHAP value."""
    names = sorted(
        image_shaps[0].values, key=lambda name: sum(abs(shap.values[name]) for shap in image_shaps)
    )
    names = names[-MAX_BARS:]
    figure = Figure((6.4, 1.6 + 0.36 * len(names)), layout="constrained")
    axes = figure.subplots()
    rng = np.random.default_rng(0)
    for index, name in enumerate(names):
        values = [shap.values[name] for shap in image_shaps]
        input_probabilities = [(shap.inputs or {})[name] for shap in image_shaps]
        jittered_y = index + rng.uniform(-0.25, 0.25, len(image_shaps))
        dots = axes.scatter(values, jittered_y, 14, input_probabilities, cmap="coolwarm", vmin=0, vmax=1)
    axes.set_yticks(range(len(names)), names)
    axes.axvline(0, color="gray", linewidth=1)
    axes.set_xlabel("SHAP value for each image's target class")
    has_covariates = any(name.startswith("covariate ") for name in names)
    figure.colorbar(
        dots,
        label="member's probability, or covariate's quantile" if has_covariates else "member's probability",
    )
    return _encode_figure(figure)


def plot_layer_grid(layers: Mapping[str, np.ndarray]) -> bytes:
    """Plot each layer's [row, column, map] array as a column: its overall response, then its channels.

    After MAX_LAYER_COLUMNS layers, the columns wrap into a new block below.
    """
    column_count = min(len(layers), MAX_LAYER_COLUMNS)
    map_count = max(layer_maps.shape[2] for layer_maps in layers.values())
    block_count = math.ceil(len(layers) / column_count)
    figure = Figure((1.9 * column_count, block_count * (0.5 + 1.6 * map_count)))
    cells = figure.subplots(
        block_count * map_count, column_count, squeeze=False, gridspec_kw={"hspace": 0.3, "wspace": 0.05}
    )
    for axes in cells.flat:
        axes.axis("off")
    for layer_index, (layer_name, layer_maps) in enumerate(layers.items()):
        block, column = divmod(layer_index, column_count)
        first_row = block * map_count
        cells[first_row, column].set_title(layer_name.replace(" ", "\n"), fontsize=6.5)
        for map_index in range(layer_maps.shape[2]):
            colormap = "gray" if map_index else "viridis"
            cells[first_row + map_index, column].imshow(layer_maps[..., map_index], colormap)
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.4 / figure.get_figheight())
    return _encode_figure(figure)


def plot_study_overview(
    overlays: Sequence[tuple[int | None, np.ndarray]],
    slices: Sequence[SliceEvidence],
    sequences: Sequence[SequenceEvidence],
    target: str,
) -> bytes:
    """Plot `overlays`, each a slice number with an RGB image, above the evidence by slice and by sequence."""
    figure = Figure((8, 5.6 if overlays else 2.8), layout="constrained")
    figure.suptitle(f"Evidence for {target}")
    panels = figure.subfigures(1 + bool(overlays), squeeze=False)[:, 0]
    for index, (slice_number, overlay) in enumerate(overlays):
        axes = panels[0].add_subplot(1, len(overlays), index + 1, title=f"slice {slice_number}")
        axes.imshow(overlay)
        axes.axis("off")
    width_ratios = [3, 1][: 1 + bool(sequences)]
    charts = panels[-1].subplots(1, len(width_ratios), squeeze=False, width_ratios=width_ratios)[0]
    numbers, values = [item.slice for item in slices], [item.evidence for item in slices]
    spacing = min(np.diff(np.unique(numbers)), default=1)
    charts[0].bar(numbers, values, 0.8 * spacing, color=_choose_colors(values))
    charts[0].set(xlabel="slice", ylabel="fraction of the evidence")
    charts[0].xaxis.set_major_locator(MaxNLocator(integer=True))
    if sequences:
        values = [item.evidence for item in sequences]
        charts[1].bar([item.name for item in sequences], values, color=_choose_colors(values))
        charts[1].set(xlabel="sequence", ylabel="log-odds lost without it")
        charts[1].tick_params("x", labelsize=8)
    return _encode_figure(figure)


def _choose_colors(values: Sequence[float]) -> list[str]:
    return [POSITIVE_COLOR if value > 0 else NEGATIVE_COLOR for value in values]


def _encode_figure(figure: Figure) -> bytes:
    labels = figure.findobj(Text)
    families = [font.family for font in find_fonts("".join(label.get_text() for label in labels))]
    for label in labels:
        label.set(parse_math=False, fontfamily=families)  # a class name may contain dollar signs
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
