"""A pydicom plugin that decodes the JPEG family of transfer syntaxes with imagecodecs.

One of pydicom's built-in plugins for lossless JPEG is licensed under the GPL. This plugin is not, and it
also bounds the size of its output. Importing the module registers the plugin. pydicom looks up
`is_available` and `DECODER_DEPENDENCIES` by name.
"""

import io
from typing import Any

import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.pixels import get_decoder

PLUGIN_NAME = "imagecodecs"
DECODE_FUNCTION_NAMES = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
DECODER_DEPENDENCIES = dict.fromkeys(DECODE_FUNCTION_NAMES, (PLUGIN_NAME,))

_HEADER_MISMATCH_MESSAGE = "a compressed frame does not match the header"
_END_OF_IMAGE_MARKER = b"\xff\xd9"


def get_plugin_name(syntax: uid.UID) -> str:
    """Return the `decoding_plugin` argument of `pixel_array`: "" lets pydicom choose its own plugin."""
    return PLUGIN_NAME if is_available(syntax) else ""


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes the transfer syntax."""
    return syntax in DECODE_FUNCTION_NAMES


def decode_frame(source: bytes, runner: Any) -> bytearray:
    """Decode one compressed frame. `runner` is pydicom's `DecodeRunner`, which holds the header's values.

    The output array is preallocated from the header, so a stream that declares a larger image is rejected.
    """
    import imagecodecs

    if _END_OF_IMAGE_MARKER not in source[-16:]:  # libjpeg would silently fill the missing rows with gray
        raise ValueError("a compressed frame is truncated")
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        # OpenJPEG decodes the whole stream before the sizes are compared, so they are compared here first.
        with Image.open(io.BytesIO(source), formats=["JPEG2000"]) as stream_header:
            if stream_header.size != (runner.columns, runner.rows):
                raise ValueError(_HEADER_MISMATCH_MESSAGE)

    decode = getattr(imagecodecs, DECODE_FUNCTION_NAMES[runner.transfer_syntax])
    is_color = runner.samples_per_pixel == 3
    shape = (runner.rows, runner.columns, 3) if is_color else (runner.rows, runner.columns)
    for dtype in ("u2", "u1", "i2", "i1"):  # the stream's bit depth and sign may differ from the header's
        try:
            pixels = decode(source, out=np.zeros(shape, dtype))
        except ValueError:
            continue
        if is_color:
            runner.set_option("planar_configuration", 0)
        return bytearray(pixels.astype(f"<u{runner.bits_allocated // 8}").tobytes())
    raise ValueError(_HEADER_MISMATCH_MESSAGE)


# pydicom has no decoder to extend for the multi-component JPEG 2000 syntaxes.
for _syntax in DECODE_FUNCTION_NAMES.keys() - {uid.JPEG2000MC, uid.JPEG2000MCLossless}:
    get_decoder(_syntax).add_plugin(PLUGIN_NAME, (__name__, "decode_frame"))
