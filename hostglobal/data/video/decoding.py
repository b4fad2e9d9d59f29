"""Decodes some frames of a video, from just the packets that they need.

Frames that share a key packet make one *run*: the packets from that key to the last one that any of
them needs. The bytes of many runs are fetched at once. Each run then gets a new decoder, so that
nothing which was decoded before can change its frames, and so that any thread may read any video.

A decoder is given each packet's number as its time, and gives that back with the frame. So a frame
is known by its packet, and never by counting.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import BadRecordError, summarise
from hostglobal.base.extras import require
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.video.track import MOST_PIXELS, Track
from hostglobal.data.video.wholeness import damaged
from hostglobal.io.storage.files import File

_FETCHED_AT_ONCE = 32 << 20  # bytes
_MOST_CONVERTERS = 16  # of each thread
_MOST_EARLIER_GROUPS = 4
_MOST_HELD_FRAMES = 16  # that H.264 may hold back, to show them later

_of_thread = threading.local()


@functools.cache
def library() -> Any:
    """PyAV."""
    return require("av", extra="video")


@contextlib.contextmanager
def naming_errors(file: File, part: str) -> Iterator[None]:
    """Makes a `SourceError` of whatever FFmpeg raises on some `part` of a video."""
    try:
        yield
    except library().FFmpegError as error:
        raise damaged(file, f"{part} cannot be decoded ({summarise(error, most=200)})") from None


@dataclasses.dataclass
class Run:
    """Some frames in order, and the packets that give them."""

    group: int
    packets: range
    frames: list[int]


def runs_of(track: Track, frames: Iterable[int]) -> list[Run]:
    """The runs that give some frames, which ascend."""
    runs: list[Run] = []
    for frame in frames:
        group = track.group_of(frame)
        key = int(track.keys[group])
        stop = int(track.packets[frame]) + 1

        # A run goes on into the next group if no packet lies between them.
        last = runs[-1] if runs else None
        if last is not None and last.packets.start <= key <= last.packets.stop:
            last.packets = range(last.packets.start, max(stop, last.packets.stop))
            last.frames.append(frame)
        else:
            runs.append(Run(group, range(key, stop), [frame]))
    return runs


def pictures(
    file: File, track: Track, frames: Sequence[int], shape: tuple[int, int] | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each of some ascending frames with its upright pixels, resized to `shape` if given."""
    runs = runs_of(track, frames)
    contents = fetched(file, track, [number for run in runs for number in run.packets])
    for run in runs:
        of_run = (content for _, content in zip(run.packets, contents))
        for frame, decoded in _frames_of(file, track, run, of_run):
            with naming_errors(file, f"frame {frame}"):
                pixels = _as_rgb(file, track, frame, decoded, shape)
            yield frame, pixels


def fetched(file: File, track: Track, packets: Sequence[int]) -> Iterator[bytes]:
    """Yields the bytes of some packets, of which as many as is safe are fetched together."""
    starts = track.starts[packets].astype(np.int64)
    sizes = track.sizes[packets].astype(np.int64)
    portions = np.cumsum(sizes) // _FETCHED_AT_ONCE
    for portion in np.unique(portions):
        is_in_portion = portions == portion
        yield from _read_joined(file, starts[is_in_portion], sizes[is_in_portion])


def _read_joined(file: File, starts: np.ndarray, sizes: np.ndarray) -> Iterator[bytes]:
    """Reads packets. Those with only a header or a little sound between them share a request."""
    spans: list[list[int]] = []  # each a start and a stop
    places = []  # of each packet: its span, and where it lies in that
    for start, size in zip(starts.tolist(), sizes.tolist()):
        if not spans or not 0 <= start - spans[-1][1] <= max(size, 1024):
            spans.append([start, start])
        spans[-1][1] = start + size
        places.append((len(spans) - 1, start - spans[-1][0], size))

    contents = file.read([start for start, _ in spans], [stop - start for start, stop in spans])
    for span, offset, size in places:
        yield contents[span][offset : offset + size]


def _frames_of(
    file: File, track: Track, run: Run, contents: Iterable[bytes]
) -> Iterator[tuple[int, Any]]:
    """Yields each frame of a run, with what the decoder made of it."""
    waiting = {int(track.packets[frame]): frame for frame in run.frames}
    for decoded in decode(file, track, run.packets, contents):
        if decoded.pts in waiting:
            yield waiting.pop(decoded.pts), decoded

    # An encoder that refreshes a picture strip by strip has it whole only some time after a key.
    for group in reversed(range(max(0, run.group - _MOST_EARLIER_GROUPS), run.group)):
        if not waiting:
            break
        packets = range(int(track.keys[group]), max(waiting) + 1)
        for decoded in decode(file, track, packets, fetched(file, track, packets)):
            if decoded.pts in waiting:
                yield waiting.pop(decoded.pts), decoded
    if waiting:
        raise damaged(file, f"the decoder gives no picture for frame {min(waiting.values())}")


def decode(file: File, track: Track, packets: range, contents: Iterable[bytes]) -> Iterator[Any]:
    """Yields PyAV's frames for the packets from a key on. Each has its packet's number as `pts`."""
    has_shown_key = False
    for decoded in _all_output(file, track, packets, contents):
        # What is shown before the key may refer to frames that this decoder has not seen.
        has_shown_key = has_shown_key or decoded.pts == packets.start
        is_whole = not decoded.is_corrupt
        if has_shown_key and not is_whole:
            raise damaged(file, f"the picture at byte {track.starts[decoded.pts]:,} has errors")
        if is_whole:
            yield decoded


def _all_output(
    file: File, track: Track, packets: range, contents: Iterable[bytes]
) -> Iterator[Any]:
    with naming_errors(file, f"the pictures from byte {track.starts[packets.start]:,} on"):
        header_start = max(start for start in track.headers if start <= packets.start)
        decoder = _new_decoder(track, header_start)
        first_key, stop_key = track.keys.searchsorted([packets.start, packets.stop])
        keys = set(track.keys[first_key:stop_key].tolist())
        for number, content in zip(packets, contents, strict=True):
            if number in track.headers and number > header_start:  # clips were joined here
                yield from decoder.decode(None)
                decoder = _new_decoder(track, number)

            # FFmpeg reads a little past a packet's end, so it must allocate that itself.
            packet = library().Packet(len(content))
            packet.update(content)
            packet.pts = number
            packet.is_keyframe = number in keys
            yield from decoder.decode(packet)
            show_sign_of_life()
        yield from decoder.decode(None)


def _new_decoder(track: Track, header_start: int) -> Any:
    decoder = library().CodecContext.create(track.codec, "r")
    for name, value in track.settings.items():
        setattr(decoder, name, value)
    decoder.extradata = track.headers[header_start]
    decoder.thread_count = 1  # a loader has its own threads, and FFmpeg's would hide errors

    # By default FFmpeg paints over damage. H.264 marks such frames, and if it were told to raise
    # it would also do so at the key of an open group, for references that no later frame needs.
    checks = "crccheck+bitstream+buffer+explode"
    if track.codec == "h264":
        checks = "crccheck"
        decoder.reorder_depth = _MOST_HELD_FRAMES  # or it may drop frames until it has learnt that
    decoder.options = {"err_detect": checks, "max_pixels": str(MOST_PIXELS)}
    return decoder


def _as_rgb(
    file: File, track: Track, frame: int, decoded: Any, shape: tuple[int, int] | None
) -> np.ndarray:
    """The upright pixels of one of PyAV's frames, by the range and the matrix that it states."""
    stored_shape = (decoded.height, decoded.width)
    if shape is None and stored_shape != track.stored_shape:
        raise BadRecordError(
            f"frame {frame} of {file.name} has a height and width of {stored_shape}, but the first "
            f"has {track.stored_shape}. Pass size= to give them all one size."
        )
    height, width = stored_shape
    if shape is not None:
        height, width = shape[::-1] if track.turn.transposes else shape

    converter = _converter((decoded.format.name, stored_shape, height, width))
    methods = library().video.reformatter.Interpolation
    method = methods.BILINEAR
    if (height, width) != stored_shape:
        method |= methods.FULL_CHR_H_INT  # or each two pixels of the result share one colour
    rgb = converter.reformat(decoded, width, height, "rgb24", interpolation=method, threads=1)
    pixels: np.ndarray = rgb.to_ndarray()
    if track.turn.transposes:
        pixels = pixels.swapaxes(0, 1)
    if track.turn.flips_rows:
        pixels = pixels[::-1]
    if track.turn.flips_columns:
        pixels = pixels[:, ::-1]
    return pixels


def _converter(conversion: tuple[Any, ...]) -> Any:
    """This thread's converter for frames of one kind. To set one up costs more than to use it."""
    converters = vars(_of_thread).setdefault("converters", {})
    if conversion not in converters:
        if len(converters) == _MOST_CONVERTERS:
            converters.clear()
        converters[conversion] = library().video.reformatter.VideoReformatter()
    return converters[conversion]
