"""The result that users get: one explanation on the decoded image's pixel grid, and its file encodings."""

import io
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from tumorboard.data.preprocessing import convert_channels, scale_to_uint8
from tumorboard.explain.shapley import Shap
from tumorboard.inference.predictions import Prediction

MAX_OVERLAY_OPACITY = 0.55


@dataclass(frozen=True)
class Explanation:
    """One method's explanation of one prediction."""

    prediction: Prediction
    method: str  # the method that was used, which may have replaced the requested one
    target: str  # the class that is explained
    caption: str
    notes: list[str]
    image: np.ndarray  # as decoded, [height, width, channel]
    signed: (
        np.ndarray | None
    )  # float32 [height, width]; 1 at the peak, negative for evidence against `target`
    taught_by_masks: bool  # whether the map shows attention that was trained with masks
    shap: Shap | None
    layers: dict[str, np.ndarray]  # by layer name, [row, column, map] on a downscaled image

    @property
    def map(self) -> np.ndarray | None:
        """The heatmap from 0 to 1, which is 0 outside the crop. None for member-shap and feature-shap."""
        return None if self.signed is None else self.signed.clip(0)

    @property
    def is_chart(self) -> bool:
        """Whether `overlay_png` is a chart, which is not aligned with the image."""
        return self.signed is None or bool(self.layers)

    def shrink_to(self, max_size: int) -> Explanation:
        """Downscale the image and heatmap to at most `max_size` pixels a side, so that they draw quickly."""
        scale = max_size / max(self.image.shape[:2])
        if scale >= 1:
            return self
        height, width = (max(round(side * scale), 1) for side in self.image.shape[:2])

        def resize_pixels(pixels: np.ndarray) -> np.ndarray:
            resized = cv2.resize(pixels.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
            return resized.reshape(height, width, *pixels.shape[2:])

        signed = None if self.signed is None else resize_pixels(self.signed)
        if signed is not None and signed.max() > 0:
            signed /= signed.max()  # area averaging would fade thin lines
        return replace(self, image=resize_pixels(self.image), signed=signed)

    def overlay_png(self) -> bytes:
        """Return a PNG of the heatmap on the image, the grid of layers, or the SHAP waterfall chart."""
        heatmap = self.map
        if heatmap is not None and not self.layers:
            return encode_png(overlay_heatmap(self.image, heatmap))
        from tumorboard.explain import figures  # matplotlib is slow to import

        if self.shap:
            return figures.plot_shap_waterfall(self.shap, self.target)
        return figures.plot_layer_grid(self.layers)

    def encode_map_npy(self) -> bytes | None:
        """Return `map` as the content of a .npy file, or None if the method has no heatmap."""
        heatmap = self.map
        if heatmap is None:
            return None
        buffer = io.BytesIO()
        np.save(buffer, heatmap)
        return buffer.getvalue()


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend `heatmap`, from 0 to 1, over `image` as uint8 RGB. Where it is 0, it is transparent."""
    return blend_heatmap(scale_to_uint8(image), heatmap, MAX_OVERLAY_OPACITY)


def blend_heatmap(pixels: np.ndarray, heatmap: np.ndarray, max_opacity: float) -> np.ndarray:
    """Blend `heatmap` over uint8 `pixels`, with an opacity of `max_opacity` where it is 1.

    Color `pixels` become gray, because their colors would look like those of the heatmap.
    """
    opacity, gray = max_opacity * heatmap, convert_channels(pixels, 1)
    return cv2.blendLinear(convert_channels(gray, 3), colorize_heatmap(heatmap), 1 - opacity, opacity)


def colorize_heatmap(heatmap: np.ndarray) -> np.ndarray:
    """Map `heatmap`, from 0 to 1, to uint8 RGB."""
    colors = cv2.applyColorMap((heatmap * 255).astype(np.uint8), cv2.COLORMAP_TURBO)
    return cv2.cvtColor(colors, cv2.COLOR_BGR2RGB)


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode uint8 [height, width, channel] pixels as a PNG, favoring speed over size."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
