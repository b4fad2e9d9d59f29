"""Writes small videos in which each frame shows its own number, as stripes of black and white."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

COUNT = 40
_BITS = 8
_X264 = "keyint=16:scenecut=0:bframes=3:b-adapt=0"
_X265 = "keyint=16:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"
H264 = ("libx264", {"x264-params": _X264})
OPEN_H264 = ("libx264", {"x264-params": f"{_X264}:open-gop=1"})
REFRESHED_H264 = ("libx264", {"x264-params": "keyint=8:intra-refresh=1"})
OPEN_HEVC = ("libx265", {"x265-params": _X265, "preset": "ultrafast"})
AV1 = ("libsvtav1", {"g": "16", "preset": "10", "svtav1-params": "lp=1"})
VP9 = ("libvpx-vp9", {"g": "16", "deadline": "realtime"})
MPEG4 = ("mpeg4", {"g": "16", "bf": "2"})
PNG = ("png", {})


def picture(number, noise=0):
    bits = (number >> np.arange(_BITS)) & 1
    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:32] = np.repeat(bits * 255, 96 // _BITS)[:, None]
    pixels[32:] = 100 + np.random.default_rng(number).integers(noise + 1, size=(32, 96, 3))
    return pixels


def numbers_in(frames):
    stripes = np.asarray(frames)[..., 16, 6::12, 0] > 127
    return (stripes << np.arange(_BITS)).sum(-1).tolist()


def write(codec, format="mp4", *, times=range(COUNT), noise=0, options=None):
    """The bytes of a video. `times` are in 25ths of a second."""
    name, codec_options = codec
    file = io.BytesIO()
    with av.open(file, "w", format, options=options or {}) as container:
        stream = container.add_stream(name, 25, codec_options, width=96, height=64)
        stream.codec_context.pix_fmt = "rgb24" if name == "png" else "yuv420p"
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number, noise))
            frame.pts = time
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@functools.cache
def plain():
    return write(H264)


def played(content):
    """All the frames, as PyAV gives them when it plays a video from start to end."""
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def packets_in(content):
    """The start and the size of each packet, and whether it is a key."""
    with av.open(io.BytesIO(content)) as container:
        packets = container.demux(video=0)
        return [(packet.pos, packet.size, packet.is_keyframe) for packet in packets if packet.size]
