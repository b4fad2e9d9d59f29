"""Makes the `Track` of a video, by letting PyAV's demuxer go through its packets.

An MP4 lists its packets in a header. PyAV gives their times only as it demuxes them, so after the
first frame the demuxer is given zeros in place of the file, and nothing more is fetched. Other
containers have no such list, and are read once from start to end.

Mostly a packet is a frame, and their times give their order. Where the file leaves that in doubt,
all of it is decoded once, and the decoder's order counts.
"""

import array
import collections
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from hostglobal.base import settings
from hostglobal.base.errors import BadRecordError, SourceError
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.video import decoding
from hostglobal.data.video.decoding import library
from hostglobal.data.video.track import MOST_FRAMES, MOST_PIXELS, Track, Turn
from hostglobal.data.video.wholeness import Container, checked_container, damaged
from hostglobal.io.storage.files import File, SeekableFile, Stamp

_FIRST_READ = 16 << 10  # bytes. Each read that goes on from the last is twice as long
_LONGEST_READ = 8 << 20
_DEMUXED_BYTES = 4096  # that FFmpeg asks for at once
_KEPT_READS = 12  # so that a file of up to 32 MB is fetched only once
_BLOCK_HEADER_BYTES = 16  # at most, between where Matroska says that a packet is and its bytes
_SHARE_OF_MEMORY = 0.25  # of the limit on decoded blocks, which tracks may take beside those
_TRACK_OVERHEAD = 4096  # bytes, beside its arrays

_OPTIONS = {
    "protocol_whitelist": "none",  # so that nothing in a video can make FFmpeg open anything
    "fflags": "noparse+nofillin",  # packets and times come as they are stored
    "probesize": "32",
    "max_pixels": str(MOST_PIXELS),
    "threads": "1",
}
_SETTINGS = ("width", "height", "bits_per_coded_sample", "color_range", "colorspace")


class _Tracks:
    """The tracks of the files that were used last."""

    def __init__(self) -> None:
        self._tracks: collections.OrderedDict[Stamp, Track] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        # A thread that wants a file which another is scanning waits for that one.
        self._scans: weakref.WeakValueDictionary[Stamp, Any] = weakref.WeakValueDictionary()

    def of(self, file: File) -> Track:
        stamp = file.stamp
        with self._lock:
            if stamp in self._tracks:
                self._tracks.move_to_end(stamp)
                return self._tracks[stamp]
            scanning = self._scans.setdefault(stamp, threading.Lock())

        with scanning:
            track = self._tracks.get(stamp)
            if track is None:
                track = scan(file)
                self._keep(stamp, track)
        return track

    def _keep(self, stamp: Stamp, track: Track) -> None:
        most_bytes = settings.memory() * _SHARE_OF_MEMORY
        with self._lock:
            self._tracks[stamp] = track
            self._nbytes += track.nbytes + _TRACK_OVERHEAD
            while self._nbytes > most_bytes and len(self._tracks) > 1:
                _, dropped = self._tracks.popitem(last=False)
                self._nbytes -= dropped.nbytes + _TRACK_OVERHEAD


track_of = _Tracks().of


class _Stream(SeekableFile):
    """A file for the demuxer, which asks for a little at a time.

    Attributes:
      is_blank: Whether it gives zeros from now on.
      error: That of a read which failed. FFmpeg would take it for the end of the file.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.is_blank = False
        self.error: SourceError | None = None
        self._spans: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=_KEPT_READS)

    def fetch(self, start: int, size: int) -> None:
        """Reads a range, and keeps it as the first of the spans that later reads look in."""
        self._spans.appendleft((start, self._file.read([start], [size])[0]))

    def read(self, size: int = -1) -> bytes:
        size = max(0, min(size, self._file.size - self._position))
        if self.is_blank:
            self._position += size
            return bytes(size)

        content = b""
        while len(content) < size and self.error is None:
            try:
                piece = self._from(self._position, size - len(content))
            except SourceError as error:
                self.error = error
                break
            content += piece
            self._position += len(piece)
        return content

    def _from(self, position: int, size: int) -> bytes:
        """Up to so many bytes, and at least one."""
        ahead = _FIRST_READ
        for start, data in self._spans:
            if start <= position < start + len(data):
                return data[position - start : position - start + size]
            if 0 <= position - start - len(data) < len(data):
                ahead = max(ahead, min(2 * len(data), _LONGEST_READ))
        self.fetch(position, max(size, ahead))
        return self._spans[0][1][:size]


def scan(file: File) -> Track:
    """Checks a video, and lists its packets."""
    stream = _Stream(file)
    try:
        kind = checked_container(file, stream)
        if kind.header is not None and kind.header[1] > _FIRST_READ:
            stream.fetch(*kind.header)
        stream.seek(0)
        with (
            decoding.naming_errors(file, "its header or its first frame"),
            _opened(stream, kind) as container,
        ):
            return _track_in(file, kind, stream, container)
    finally:
        if stream.error is not None:  # it is the cause of whatever else went wrong
            raise stream.error


def _opened(stream: _Stream, kind: Container) -> Any:
    """PyAV's demuxer."""
    # Before its version 19, PyAV refuses a video whose title is no UTF-8, unless it is told not to.
    av = library()
    leniency = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(stream, "r", kind.format, _OPTIONS, buffer_size=_DEMUXED_BYTES, **leniency)


def _track_in(file: File, kind: Container, stream: _Stream, container: Any) -> Track:
    video = _checked_video(file, container)
    decoder = video.codec_context
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MOST_PIXELS)}
    listed = _Packets(file, kind, decoder.extradata)
    has_index = len(video.index_entries) > 1
    codec_settings = {name: getattr(decoder, name) for name in _SETTINGS}

    # Only a decoded frame tells its true size, and how it is to be turned.
    packets = _packets_of(container, video)
    first_frames = []
    for packet in packets:
        if packet.size and not listed.starts:
            listed.offset = _offset_of(file, stream, packet)
        listed.add(packet)
        if listed.keys:
            first_frames = packet.decode()
        if first_frames:
            break
    if not first_frames:
        raise damaged(file, "it has no frame that can be decoded")
    first_frame = first_frames[0]

    stream.is_blank = kind.header is not None
    for packet in packets:
        listed.add(packet)
    listed.check_none_is_lost(container, video)
    if kind.format == "avi" and not has_index and listed.times[-1] + 1 < video.frames:
        raise damaged(file, f"it has lost its index, and some of its {video.frames:,} frames")

    if decoder.pix_fmt is not None:
        codec_settings["pix_fmt"] = decoder.pix_fmt
    if kind.format == "avi":  # some of its codecs are told apart only by this
        codec_settings["codec_tag"] = decoder.codec_tag
    track = listed.track(video, first_frame, codec_settings)
    if listed.leaves_order_in_doubt(decoder):
        track = _in_decoders_order(file, track)
    return track


def _packets_of(container: Any, video: Any) -> Iterator[Any]:
    """The packets of one stream, and then an empty one that ends it."""
    for other in container.streams:
        if other.index != video.index:
            other.discard = library().stream.Discard.all
    for packet in container.demux(video):
        # An empty packet within a stream stands for a frame that was dropped.
        if packet.size or (packet.dts is None and packet.pts is None):
            yield packet


def _checked_video(file: File, container: Any) -> Any:
    """The first stream of moving pictures, if it is within our limits."""
    cover = library().stream.Disposition.attached_pic
    videos = [video for video in container.streams.video if not video.disposition & cover]
    if not videos:
        raise BadRecordError(f"{file.name} has no video in it. Leave it out.")
    video = videos[0]
    decoder = video.codec_context
    if decoder is None:
        raise BadRecordError(f"PyAV has no decoder for {file.name}. Encode it as H.264 or AV1.")

    # FFmpeg forgets a size that passes the limit which it was given.
    if not 0 < decoder.width * decoder.height <= MOST_PIXELS:
        raise BadRecordError(
            f"{file.name} has frames of more than {MOST_PIXELS:,} pixels, which is the limit, or "
            "does not state their size. Encode it at a smaller size."
        )
    if video.frames > MOST_FRAMES:
        raise _too_long(file)
    return video


def _too_long(file: File) -> BadRecordError:
    return BadRecordError(
        f"{file.name} has more than {MOST_FRAMES:,} frames, which is the limit. Cut it into parts."
    )


def _offset_of(file: File, stream: _Stream, packet: Any) -> int:
    """How far a packet's bytes lie after the place that the demuxer gives for it."""
    position = stream.tell()
    stream.seek(packet.pos or 0)
    stored = stream.read(packet.size + _BLOCK_HEADER_BYTES)
    stream.seek(position)
    offset = stored.find(bytes(packet))
    if offset < 0:
        raise _repacked(file)
    return offset


def _repacked(file: File) -> BadRecordError:
    return BadRecordError(
        f"the frames of {file.name} cannot be read by range, since its container has repacked "
        "them. Copy them to a plain one, as with `ffmpeg -i IN -c copy OUT.mov`."
    )


class _Packets:
    """The packets that a demuxer has given so far."""

    def __init__(self, file: File, kind: Container, header: bytes | None) -> None:
        self._file = file
        self._kind = kind
        self.offset = 0
        self.headers = {0: header}
        self.starts = array.array("q")
        self.sizes = array.array("q")
        self.times = array.array("q")
        self.keys = array.array("q")
        self.hidden = array.array("q")  # those that an edit list leaves out
        self.has_delayed_frames = False
        self.lacks_times = False

    def add(self, packet: Any) -> None:
        size = packet.size
        if not size:
            return
        number = len(self.starts)
        if number == MOST_FRAMES:
            raise _too_long(self._file)
        if number % 1024 == 0:
            show_sign_of_life()

        if packet.is_corrupt:
            raise damaged(self._file, f"it is cut short in frame {number}")
        if packet.pos is None:
            raise _repacked(self._file)
        self.starts.append(packet.pos + self.offset)
        self.sizes.append(size)

        time = packet.pts
        if time is None:
            self.lacks_times = True
            time = packet.dts or 0
        elif time != packet.dts:
            self.has_delayed_frames = True
        self.times.append(time)
        if packet.is_keyframe:
            self.keys.append(number)
        if packet.is_discard:
            self.hidden.append(number)
        if packet.has_sidedata("new_extradata"):
            self.headers[number] = bytes(packet.get_sidedata("new_extradata"))

    def check_none_is_lost(self, container: Any, video: Any) -> None:
        """Raises if the demuxer has passed over a part of the file that it could not follow."""
        file = self._file
        starts = np.array(self.starts)
        if (starts + self.sizes).max() > file.size:
            raise damaged(file, "it is cut short")
        if self._kind.format == "matroska":
            if not np.diff(starts).all():
                raise _repacked(file)  # several frames share a block
            return

        if len(starts) < len(video.index_entries):
            stated = sum(entry.size > 0 for entry in video.index_entries)
            if len(starts) < stated:
                raise damaged(file, f"it has {len(starts):,} of its {stated:,} frames")
        if self._kind.fragment_bytes:
            entries = (entry for stream in container.streams for entry in stream.index_entries)
            unlisted = self._kind.fragment_bytes - sum(entry.size for entry in entries)
            if unlisted > 0:
                raise damaged(file, f"{unlisted:,} bytes of its fragments are in no frame")

    def leaves_order_in_doubt(self, decoder: Any) -> bool:
        """Whether some packet may have no frame, or the times may not be those of showing."""
        if self.lacks_times or self._kind.format == "avi" or decoder.name in ("vp8", "libvpx"):
            return True
        if decoder.has_b_frames and not self.has_delayed_frames:
            return True

        # A clip that was cut from another may start with frames whose references are gone.
        is_shown = np.ones(len(self.times), bool)
        is_shown[self.hidden] = False
        first_key = self.keys[0]
        is_early = np.array(self.times) < self.times[first_key]
        is_early[:first_key] = True
        return bool((is_early & is_shown).any())

    def track(self, video: Any, first_frame: Any, codec_settings: dict[str, Any]) -> Track:
        """The track, if each packet is a frame that is shown at its time."""
        times = np.array(self.times)
        keys = np.array(self.keys)
        shown = np.delete(np.arange(len(times)), self.hidden)
        packets = shown[np.argsort(times[shown], kind="stable")]
        return Track(
            codec=video.codec_context.name,
            settings=codec_settings,
            headers=self.headers,
            stored_shape=(first_frame.height, first_frame.width),
            turn=_turn_of(self._file, first_frame),
            starts=_narrowed(np.array(self.starts)),
            sizes=_narrowed(np.array(self.sizes)),
            keys=_narrowed(keys),
            key_frames=_narrowed(times[packets].searchsorted(times[keys])),
            packets=_narrowed(packets),
            times=_narrowed(times[packets]),
            time_base=Fraction(video.time_base.numerator, video.time_base.denominator),
        )


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """The same numbers in half the memory, if they fit."""
    return numbers.astype(np.int32) if np.abs(numbers).max() < 1 << 31 else numbers


def _in_decoders_order(file: File, track: Track) -> Track:
    """Decodes a whole video, and gives its track with just the frames that came, as they came."""
    every_packet = range(int(track.keys[0]), len(track.starts))
    contents = decoding.fetched(file, track, every_packet)
    decoded = decoding.decode(file, track, every_packet, contents)
    packets = np.fromiter((frame.pts for frame in decoded), np.int32)
    packets = packets[np.isin(packets, track.packets)]
    if not len(packets) or len(np.unique(packets)) < len(packets):
        raise _repacked(file)

    frame_of_packet = np.zeros(len(track.starts), np.int32)
    frame_of_packet[packets] = np.arange(len(packets))
    times = track.times[np.isin(track.packets, packets)]
    key_frames = frame_of_packet[track.keys]
    return dataclasses.replace(track, packets=packets, key_frames=key_frames, times=times)


def _turn_of(file: File, frame: Any) -> Turn:
    """What a frame's display matrix asks for."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()

    # It takes the stored column x and row y to the column a·x + c·y and the row b·x + d·y.
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if not b and not c:
        return Turn(flips_rows=d < 0, flips_columns=a < 0)
    if not a and not d:
        return Turn(transposes=True, flips_rows=b < 0, flips_columns=c < 0)
    raise BadRecordError(
        f"{file.name} is to be turned by {frame.rotation}°, which is no quarter turn. Encode it "
        "again, upright."
    )
