"""Audio files, as FFmpeg writes them."""

import io
import types

import av
import numpy as np


def encode(channels, rate, format, codec, piped=False, tags=None, **options):
    """The bytes of a file with the samples `[channels, N]`."""
    buffer, layout = io.BytesIO(), ["mono", "stereo"][len(channels) - 1]
    # In a pipe, FFmpeg cannot go back to write the length into the header.
    target = types.SimpleNamespace(write=buffer.write) if piped else buffer
    with av.open(target, "w", format, options=options) as file:
        file.metadata.update(tags or {})
        stream = file.add_stream(codec, rate, layout=layout)
        stream.codec_context.qscale = codec == "libmp3lame"  # A variable bit rate.
        file.start_encoding()
        frame = av.AudioFrame.from_ndarray(np.float32(channels), "fltp", layout)
        frame.rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()
