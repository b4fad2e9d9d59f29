"""`hg.video.open`: which frame is which, what it looks like, and what is fetched for it."""

import io
import os
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest

import hostglobal as hg
from hostglobal.data.video import scanning
from hostglobal.io.storage import requests
from tests.data.video import clips
from tests.data.video.clips import COUNT, numbers_in
from tests.helpers import make_mesh, whole_of
from tests.io.storage.servers import ranged, serving

FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
KINDS = {
    "B-frames": (clips.H264, "mp4", {}),
    "open groups": (clips.OPEN_H264, "mp4", {}),
    "refreshed in strips": (clips.REFRESHED_H264, "mp4", {}),
    "open HEVC": (clips.OPEN_HEVC, "mp4", {}),
    "AV1": (clips.AV1, "mp4", {}),
    "WebM": (clips.VP9, "webm", {}),
    "live WebM": (clips.VP9, "webm", {"options": {"live": "1"}}),
    "MKV": (clips.OPEN_H264, "matroska", {}),
    "AVI": (clips.MPEG4, "avi", {}),
    "PNG": (clips.PNG, "mov", {}),
    "fragments": (clips.H264, "mp4", {"options": FRAGMENTS}),
    "a late start": (clips.H264, "mp4", {"times": range(100, 100 + COUNT)}),
    "a varying rate": (clips.H264, "mp4", {"times": [n + n * n // 9 for n in range(COUNT)]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_frame_i_is_the_ith_that_is_shown_however_it_is_reached(kind):
    codec, format, options = KINDS[kind]
    content = clips.write(codec, format, **options)
    video = hg.video.open(content)
    assert (video.shape, video.dtype) == ((COUNT, 64, 96, 3), np.uint8)
    assert numbers_in(video) == list(range(COUNT))

    expected = clips.played(content)
    for index in [*range(COUNT), slice(13, 35, 3), slice(None, None, -7), [33, 2, 15, 2]]:
        np.testing.assert_array_equal(np.asarray(video[index]), expected[index])
    np.testing.assert_array_equal(
        np.asarray(video[5:9, 3:40:2, -9:, 1]), expected[5:9, 3:40:2, -9:, 1]
    )


def test_frames_that_an_edit_list_hides_are_not_counted():
    video = hg.video.open(clips.write(clips.H264, times=range(-5, COUNT - 5)))
    assert [numbers_in(frame) for frame in video] == list(range(5, COUNT))


def remuxed(content, format, keep=lambda number, packet: True):
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", format) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(source.demux(video=0)):
            if packet.size and keep(number, packet):
                packet.stream = stream
                target.mux(packet)
    return file.getvalue()


def test_a_clip_cut_from_an_open_group_starts_with_its_first_whole_frame():
    content = clips.write(clips.OPEN_H264)
    _, second_key, *_ = np.flatnonzero([is_key for _, _, is_key in clips.packets_in(content)])
    assert second_key < 16  # so frames that are shown before it follow it
    video = hg.video.open(remuxed(content, "matroska", lambda number, _: number >= second_key))
    assert [numbers_in(frame) for frame in video] == list(range(16, COUNT))


def test_clips_that_were_joined_are_each_decoded_with_their_own_header():
    other = clips.write(("libx264", {"profile": "baseline", "g": "16"}))
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(clips.plain())) as first,
        av.open(io.BytesIO(other)) as second,
        av.open(file, "w", "mp4") as target,
    ):
        stream = target.add_stream_from_template(first.streams.video[0])
        packets = [each for clip in (first, second) for each in clip.demux(video=0) if each.size]
        header = second.streams.video[0].codec_context.extradata
        kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
        side_data = av.packet.PacketSideData(kind, len(header))
        side_data.update(header)
        packets[COUNT].set_sidedata(side_data)
        for packet in packets[COUNT:]:
            packet.pts += COUNT * packet.duration
            packet.dts += COUNT * packet.duration
        for packet in packets:
            packet.stream = stream
            target.mux(packet)
    assert file.getvalue().count(b"avcC") == 2

    video = hg.video.open(file.getvalue())
    expected = np.concatenate([clips.played(clips.plain()), clips.played(other)])
    for index in (slice(None), 70):
        np.testing.assert_array_equal(np.asarray(video[index]), expected[index])


def test_b_frames_are_put_in_order_where_a_container_has_lost_their_times():
    def lose_time(number, packet):
        packet.pts = packet.dts = number * packet.duration
        return True

    video = hg.video.open(remuxed(clips.plain(), "mp4", lose_time))
    assert [numbers_in(frame) for frame in video] == list(range(COUNT))


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),  # a phone that is upright
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_frames_are_turned_upright(matrix, upright):
    content = bytearray(clips.plain())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    expected = upright(clips.played(clips.plain()))
    np.testing.assert_array_equal(np.asarray(hg.video.open(content)), expected)

    _, height, width, _ = expected.shape
    halved = np.asarray(hg.video.open(content, size=(height // 2, width // 2)))
    means = expected.reshape(COUNT, height // 2, 2, width // 2, 2, 3).mean((2, 4))
    assert np.abs(halved - means).mean() < 6


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red_weight", "blue_weight"),
    [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)],
)
@pytest.mark.parametrize(("codec", "format"), [("libx264", "mp4"), ("ffv1", "matroska")])
def test_colours_follow_the_stated_range_and_matrix(
    codec, format, matrix, red_weight, blue_weight, is_full_range
):
    """H.264 states them in its own header, and for FFV1 only the container does."""
    red, green, blue = colour = np.array([200, 40, 90]) / 255
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = np.array([(blue - luma) / (1 - blue_weight), (red - luma) / (1 - red_weight)]) / 2
    stored = [255 * luma, *(128 + 255 * chroma)]
    if not is_full_range:
        stored = [16 + 219 * luma, *(128 + 224 * chroma)]
    planes = np.repeat(np.round(stored), [1024, 256, 256]).astype(np.uint8).reshape(48, 32)

    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, 25, {"qp": "0"}, width=32, height=32)
        stream.codec_context.pix_fmt = "yuv420p"
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace = matrix
            tagged.color_range = 2 if is_full_range else 1
        container.mux([*stream.encode(frame), *stream.encode()])
    for size in (None, 8):
        pixels = np.asarray(hg.video.open(file.getvalue(), size=size))
        assert np.abs(pixels - 255 * colour).max() <= 3


@pytest.mark.parametrize("kind", ["B-frames", "WebM", "MKV", "AVI", "fragments"])
def test_a_video_that_is_cut_anywhere_is_refused_when_it_is_opened(tmp_path, kind):
    codec, format, options = KINDS[kind]
    content = clips.write(codec, format, noise=40, **options)
    for start, size, _ in clips.packets_in(content)[1::6]:
        path = tmp_path / f"cut-{start}"
        # What is cut just between two fragments is a whole video, and a shorter one.
        path.write_bytes(content[: start + size - (kind == "fragments")])
        with pytest.raises(hg.SourceError, match=f"cut-{start} is damaged"):
            hg.video.open(path)


@pytest.mark.parametrize(
    ("kind", "marker"), [("MKV", b"\x1f\x43\xb6\x75"), ("fragments", b"trun"), ("AVI", b"00dc")]
)
def test_damage_that_would_renumber_the_frames_is_refused(kind, marker):
    codec, format, options = KINDS[kind]
    content = clips.write(codec, format, noise=40, **options)
    place = content.index(marker, len(content) // 3 if kind != "MKV" else 500)
    with pytest.raises(hg.SourceError, match="is damaged"):
        hg.video.open(content[:place] + bytes(8) + content[place + 8 :])


@pytest.mark.parametrize("codec", [clips.H264, clips.AV1, clips.MPEG4], ids=lambda codec: codec[0])
def test_a_damaged_frame_is_not_painted_over_and_other_groups_are_still_read(tmp_path, codec):
    content = bytearray(clips.write(codec, noise=90))
    start, size, _ = [packet for packet in clips.packets_in(content) if packet[2]][1]
    content[start + size // 2 : start + size] = bytes(size - size // 2)
    (tmp_path / "harmed.mp4").write_bytes(content)
    video = hg.video.open(tmp_path / "harmed.mp4")
    assert numbers_in(video[:10]) == list(range(10))
    with pytest.raises(hg.SourceError, match=r"harmed\.mp4 is damaged"):
        np.asarray(video[20])


def test_too_many_pixels_or_frames_are_refused_before_any_is_decoded(monkeypatch):
    content = bytearray(clips.write(clips.PNG, "mov", times=range(2)))
    struct.pack_into(">HH", content, content.rindex(b"png ") + 28, 9000, 9000)
    start, size, _ = clips.packets_in(clips.write(clips.PNG, "mov", times=range(2)))[0]
    struct.pack_into(">II", content, content.index(b"IHDR", start, start + size) + 4, 9000, 9000)
    with pytest.raises(hg.SourceError, match="more than 67,108,864 pixels"):
        hg.video.open(content)

    for content in (clips.plain(), clips.write(clips.VP9, "webm")):
        monkeypatch.setattr(scanning, "MOST_FRAMES", COUNT)
        assert len(hg.video.open(content)) == COUNT
        monkeypatch.setattr(scanning, "MOST_FRAMES", COUNT - 1)
        with pytest.raises(hg.SourceError, match="more than 39 frames"):
            hg.video.open(content)


def test_a_playlist_and_other_things_that_are_no_video_are_refused(tmp_path):
    (tmp_path / "real.mp4").write_bytes(clips.plain())
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXTINF:1,\nreal.mp4\n#EXT-X-ENDLIST\n")
    for name in ("list.mp4", "list.m3u8"):
        with pytest.raises(hg.SourceError, match=f"{name} starts with .* is no MP4"):
            hg.video.open(tmp_path / name)
    with pytest.raises(hg.SourceError, match=r"absent\.mp4 is missing"):
        hg.video.open(tmp_path / "absent.mp4")
    with pytest.raises(hg.ConfigError, match=r'example\["video"\]\["bytes"\]'):
        hg.video.open({"bytes": clips.plain()})


def test_a_title_need_not_be_utf_8():
    content = clips.write(clips.MPEG4, "avi").replace(b"Lavf", b"\xe9t\xe9 ")
    assert len(hg.video.open(content)) == COUNT


def test_a_file_that_changes_is_named(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(clips.plain())
    video = hg.video.open(path)
    path.write_bytes(clips.write(clips.H264, times=range(20)))
    with pytest.raises(hg.SourceError, match=r"clip\.mp4 has changed"):
        np.asarray(video[3])
    assert len(hg.video.open(path)) == 20


def test_a_url_gives_up_its_index_and_then_only_the_groups_that_are_read(monkeypatch):
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 0)
    content = clips.write(("libx264", clips.H264[1] | {"qp": "4"}), times=range(160), noise=150)
    packets = clips.packets_in(content)
    fetched = []
    is_down = False

    def answer(request):
        if is_down:
            return 403, {}, b""
        status, headers, body = ranged(request, content)
        fetched.append(len(body))
        return status, headers, body

    with serving(answer) as address:
        video = hg.video.open(f"{address}/clip.mp4")
        assert sum(fetched) < len(content) / 8
        fetched.clear()
        assert numbers_in(video[[116, 48]]) == [116, 48]

        # Frame 48 is a key, and frame 116 is the first to be decoded after its own.
        assert sorted(fetched) == sorted([packets[48][1], packets[112][1] + packets[113][1]])
        is_down = True
        with pytest.raises(hg.SourceError, match=r"clip\.mp4") as caught:
            np.asarray(video[5])
        assert "damaged" not in str(caught.value)


def test_threads_share_many_videos_in_bounded_memory_with_no_file_left_open(tmp_path, monkeypatch):
    hg.configure(memory="100kB")
    tracks = scanning._Tracks()
    monkeypatch.setattr(scanning, "track_of", tracks.of)
    for number in range(20):
        (tmp_path / f"{number}.mp4").write_bytes(clips.plain())
    videos = [hg.video.open(tmp_path / f"{number}.mp4") for number in range(20)]
    videos = pickle.loads(pickle.dumps(videos))
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda task: numbers_in(videos[task % 20][task // 3]), range(120))
        assert list(seen) == [task // 3 for task in range(120)]
    assert 1 < len(tracks._tracks) < 7
    assert not [file for file in psutil.Process(os.getpid()).open_files() if ".mp4" in file.path]


def clip_of(example, rng):
    frames = hg.video.open(example["mp4"])
    start = rng.integers(len(frames) - 3)
    return {"start": start, "video": frames[start : start + 4]}


def test_a_transform_gives_clips_and_skip_bad_skips_a_video_that_is_cut():
    examples = [{"mp4": clips.plain()}] * 15 + [{"mp4": clips.plain()[:-9]}]
    loader = hg.Loader(
        examples, batch_size=16, mesh=make_mesh(), transform=clip_of, skip_bad=1, with_valid=True
    )
    ((batch, valid),) = loader
    assert whole_of(valid).tolist() == [True] * 15 + [False]
    expected = whole_of(batch["start"])[:15, None] + np.arange(4)
    assert numbers_in(whole_of(batch["video"])[:15]) == expected.tolist()
