"""The kinds of images that are not anatomical slices, and the words that identify them in a name.

Each kind is a singular noun, as it appears in messages.
"""

import re

NON_IMAGE = "non-image object"
SEGMENTATION = "segmentation"
UNSPLIT_MOSAIC = "mosaic"
SCREEN_CAPTURE = "screen capture"
LOCALIZER = "localiser"
PROJECTION = "projection"
PARAMETER_MAP = "parameter map"
PHASE = "phase image"
COMPLEX_PART = "real or imaginary image"
DIFFUSION = "diffusion image"
PERFUSION = "perfusion image"
TIME_SERIES = "time-series image"

UNREADABLE_KINDS = (NON_IMAGE, UNSPLIT_MOSAIC)  # selecting their series does not make them usable
MIN_TIME_POINTS = 3  # two images of one position are usually taken before and after contrast

_PATTERNS = {
    SCREEN_CAPTURE: r"screen ?(save|shot|capture)s?|key images?",
    LOCALIZER: r"\w*(locali[sz]er|scout|survey)\w*|pilot|loc|3 ?pl(ane)?",
    SEGMENTATION: r"segmentations?|masks?|label ?maps?",
    DIFFUSION: r"[a-z]?(dwi|dti|adc)|diff|diffusion|tracew|dki|colfa|fractional aniso\w*",
    PERFUSION: r"perf|perfusion|pwi|dsc|dce|(p|pc)?asl|(r|rel|n)?cb[fv]|(r|rel)?mtt|ttp|tmax|ktrans",
    TIME_SERIES: r"bold|(rs)?fmri",
    PHASE: r"pha|part phase|phasediff|(swi|filt|filtered) phase|^phase|phase (images?|map)",
    PROJECTION: r"mip|minip|mnip",
    PARAMETER_MAP: r"field ?map(ping)?|t [12] ?map",
}
_COMPILED_PATTERNS = {kind: re.compile(rf"\b({pattern})\b") for kind, pattern in _PATTERNS.items()}
# A stereotactic "localization" is a diagnostic series for surgical navigation.
_NAVIGATION_PATTERN = re.compile(
    r"\b(stereo\w*|stealth|brainlab|(neuro)?nav(igation)?|frameless|fiducials?)\b"
)


def classify_name(name: str) -> str:
    """Return the kind that a series description or a file name states, or "" for an anatomical image."""
    words = " ".join(re.findall(r"[a-z]+|\d+", name.casefold()))
    for kind, pattern in _COMPILED_PATTERNS.items():
        if pattern.search(words) and not (kind == LOCALIZER and _is_navigation_series(words)):
            return kind
    return ""


def _is_navigation_series(words: str) -> bool:
    return bool(_NAVIGATION_PATTERN.search(words)) and not re.search(r"scout|survey|3 ?pl", words)
