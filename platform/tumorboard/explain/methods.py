"""The explanation methods by name. A method that is listed here is available in every interface."""

from collections.abc import Callable
from importlib import import_module

from tumorboard.explain import cam, fusion_shap, visualizations
from tumorboard.explain.protocol import Attribution, AttributionRequest, ExplanationMethod


def _import_lazily(module_name: str, function_name: str) -> Callable[[AttributionRequest], Attribution]:
    """Defer a module that imports Captum, which takes seconds and which the default methods do not need."""
    return lambda request: getattr(import_module(f"{__package__}.{module_name}"), function_name)(request)


METHODS = {
    "gradcam": ExplanationMethod(
        cam.compute_gradcam,
        "Grad-CAM: where the features raise the score of the class.",
        is_cheap=True,
    ),
    "gradcam++": ExplanationMethod(
        cam.compute_gradcam_plus_plus,
        "Grad-CAM++: where the features that raise the score of the class are strong.",
        is_cheap=True,
    ),
    "attention": ExplanationMethod(
        cam.compute_attention,
        "Attention: the regions that the attention heads weight most. It is the same for every class.",
        is_cheap=True,
    ),
    "focus": ExplanationMethod(
        cam.compute_focus,
        "Focus: the regions that strongly activate all attention heads and affect the score of the class.",
        is_cheap=True,
    ),
    "guided-gradcam": ExplanationMethod(
        _import_lazily("gradients", "compute_guided_gradcam"),
        "Guided Grad-CAM: Grad-CAM multiplied by the guided gradient.",
        needs_smoothing=True,
    ),
    "gradcam-saliency": ExplanationMethod(
        _import_lazily("gradients", "compute_gradcam_saliency"),
        "Grad-CAM multiplied by saliency.",
        needs_smoothing=True,
    ),
    "saliency": ExplanationMethod(
        _import_lazily("gradients", "compute_saliency"),
        "Saliency: the pixels to which the score of the class is most sensitive.",
        needs_smoothing=True,
    ),
    "smoothgrad": ExplanationMethod(
        _import_lazily("gradients", "compute_smoothgrad"),
        "SmoothGrad: saliency, averaged over noisy copies of the image.",
        default_sample_count=16,
        needs_smoothing=True,
    ),
    "integrated-gradients": ExplanationMethod(
        _import_lazily("gradients", "compute_integrated_gradients"),
        "Integrated Gradients: each pixel's contribution to the class score, relative to a mean image.",
        default_sample_count=32,
        needs_smoothing=True,
    ),
    "pixel-shap": ExplanationMethod(
        _import_lazily("gradients", "compute_pixel_shap"),
        "SHAP: each pixel's contribution to the score of the class, relative to images of all classes.",
        default_sample_count=32,
        needs_smoothing=True,
    ),
    "shap": ExplanationMethod(
        _import_lazily("superpixels", "compute_region_shap"),
        "SHAP: each region's contribution to the probability of the class.",
        default_sample_count=192,
    ),
    "lime": ExplanationMethod(
        _import_lazily("superpixels", "compute_lime"),
        "LIME: the regions that lower the probability of the class when they are blurred.",
        default_sample_count=192,
    ),
    "canny": ExplanationMethod(
        visualizations.detect_edges,
        "Canny edges of the image.",
        is_scored=False,
        uses_decoded_image=True,
    ),
    "feature-maps": ExplanationMethod(
        visualizations.compute_layer_maps,
        "Feature maps: what each layer responds to, regardless of the class.",
        is_scored=False,
    ),
    "member-shap": ExplanationMethod(
        fusion_shap.compute_member_shap,
        "SHAP: the contribution of each member, and of any covariate, to the probability of the class.",
        is_scored=False,
    ),
    "feature-shap": ExplanationMethod(
        fusion_shap.compute_feature_shap,
        "SHAP: the contribution of each member's probability of each class to the probability of this class.",
        is_scored=False,
    ),
}
ALIASES = {
    "ig": "integrated-gradients",
    "region-shap": "shap",
    "gradcampp": "gradcam++",
    "gradcam  ": "gradcam++",  # a URL's query string decodes each + as a space
    "gradcam-plus-plus": "gradcam++",
}
