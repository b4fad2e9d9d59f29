"""`hg.sources.lerobot`, on what lerobot wrote: episodes of 13, 3, 21 and 8 frames."""

import contextlib
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.io.storage.local import LocalFile
from tests.data.formats.robots import oracle
from tests.data.formats.robots.oracle import FRONT, OFFSETS, STILL, WRIST
from tests.helpers import ROOT, check_resumes_exactly, make_mesh, whole_of
from tests.io.storage import servers

FIXTURES = ROOT / "tests/fixtures"
PIXEL_STEP = 9
EPISODES_OF_3 = "meta/episodes/chunk-000/file-000.parquet"
ROWS_OF_3 = "data/chunk-000/file-001.parquet"
ROWS_OF_2 = "data/chunk-000/episode_000002.parquet"

either_version = pytest.mark.parametrize("version", ["2.1", "3.0"])


@pytest.fixture
def copy(tmp_path):
    def copy(version, name="robot"):
        return shutil.copytree(FIXTURES / f"lerobot-{version}/dataset", tmp_path / name)

    return copy


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_column(path, name, changes):
    table = parquet.read_table(path)
    values = table[name].to_pylist()
    for row, value in changes.items():
        values[row] = value
    column = pa.array(values, table[name].type)
    parquet.write_table(table.set_column(table.column_names.index(name), name, column), path)


def wrist_videos(folder):
    return sorted(path for path in folder.rglob("*.mp4") if WRIST in str(path))


@either_version
def test_frames_windows_and_stats_are_those_that_lerobot_gave(version):
    folder = FIXTURES / f"lerobot-{version}"
    oracle.assert_reads_as_lerobot_did(folder / "dataset", folder, PIXEL_STEP)


def test_a_dataset_on_the_hub_is_the_same_as_its_copy():
    folder = FIXTURES / "lerobot-3.0/dataset"
    paths = [path for path in folder.rglob("*") if path.is_file()]
    hub = servers.Hub()
    hub.commit({str(path.relative_to(folder)): path.read_bytes() for path in paths})
    with (
        servers.serving(hub) as endpoint,
        servers.serving(hub.storage) as hub.storage_url,
        servers.pointed_at(endpoint),
    ):
        frames = pickle.loads(pickle.dumps(hg.sources.lerobot(servers.ROOT)))
        expected = {key: x[::5] for key, x in oracle.recorded(folder.parent, "frames").items()}
        oracle.assert_equal(list(frames[::5]), expected, PIXEL_STEP)
        assert frames.fingerprint == hg.sources.lerobot(folder).fingerprint


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.program)])
def test_a_loader_gives_those_windows_and_resumes(workers):
    folder = FIXTURES / "lerobot-3.0"
    expected = oracle.recorded(folder, "windows")
    windows = hg.sources.lerobot(folder / "dataset").windows(OFFSETS, "episode_index", edge="pad")

    def read(batch):
        indices = whole_of(batch["index"])
        for key in (FRONT, WRIST, STILL):
            pictures = whole_of(batch[key])[..., ::PIXEL_STEP, ::PIXEL_STEP, :]
            np.testing.assert_array_equal(pictures, expected[key][indices])
        for key in ("action", "action_is_pad"):
            np.testing.assert_array_equal(whole_of(batch[key]), expected[key][indices])
        assert list(batch["task"].value) == list(expected["task"][indices])
        return indices.tolist()

    def make():
        options = {"shuffle": True, "epochs": None}
        loader = hg.Loader(windows, batch_size=8, mesh=make_mesh(), workers=workers, **options)
        return loaders.enter_context(loader)

    with contextlib.ExitStack() as loaders:
        check_resumes_exactly(make, read, steps=3, after=1)


@either_version
def test_filters_splits_and_windows_read_no_video(version, monkeypatch):
    read = LocalFile.read

    def read_unless_video(file, starts, sizes):
        assert not file.name.endswith(".mp4")
        return read(file, starts, sizes)

    monkeypatch.setattr(LocalFile, "read", read_unless_video)
    frames = hg.sources.lerobot(FIXTURES / f"lerobot-{version}/dataset")
    assert len(frames.filter([("episode_index", "in", [1, 3])])) == 3 + 8
    lifts = frames.filter([("task", "==", "lift the cube")])
    assert lifts.column("index").tolist() == [*range(13), *range(16, 37)]
    assert lifts.column("action").dtype == np.float32
    assert len(lifts.windows(4, by="episode_index")) == 10 + 18
    sides = frames.split({"train": 0.5, "test": 0.5}, by="episode_index")
    assert sum(map(len, sides.values())) == 45
    assert sides["test"].stats["action"]["count"] == 45


def test_columns_need_no_other_camera_and_size_resizes_every_one(copy):
    folder = copy("3.0")
    shutil.rmtree(folder / "videos" / FRONT)
    with pytest.raises(
        hg.SourceError, match=rf"{FRONT}/chunk-000/file-000\.mp4 is missing.*columns="
    ):
        hg.sources.lerobot(folder)
    with pytest.raises(hg.SourceError, match='no column .actions.. Did you mean "action"'):
        hg.sources.lerobot(folder, columns=["actions"])

    whole = hg.sources.lerobot(folder, columns=[WRIST, STILL, "task"])[20]
    small = hg.sources.lerobot(folder, columns=[WRIST, STILL, "task"], size=(6, 4))[20]
    assert set(small) == {WRIST, STILL, "task"}
    for key in (WRIST, STILL):
        expected = Image.fromarray(np.asarray(whole[key])).resize((4, 6), Image.BILINEAR)
        assert np.abs(small[key] - np.asarray(expected, float)).mean() < 4


def test_it_is_a_kind_in_yaml_that_the_commands_take(tmp_path, capsys):
    config = tmp_path / "robot.yaml"
    config.write_text(f"""
mesh: {{data: -1}}
batch_size: 8
remainder: drop
source:
  kind: lerobot
  path: {FIXTURES}/lerobot-3.0/dataset
  columns: [episode_index, action, {WRIST}]
  size: [6, 10]
  then:
    - windows: {{size: {{action: [0, 1, 2]}}, by: episode_index, edge: pad}}
""")
    with hg.load_config(config).loader() as loader:
        batch = next(loader)
    assert (batch[WRIST].shape, batch["action"].shape) == ((8, 6, 10, 3), (8, 3, 2))
    for command in (["prepare"], ["explain", "--hosts", "2"], ["show", "--step", "0"]):
        assert not main([*command, str(config)]), capsys.readouterr()


def test_version_2_0_has_its_stats_in_one_file(copy):
    folder = copy("2.1")
    edit_info(folder, codebase_version="v2.0")
    (folder / "meta/episodes_stats.jsonl").unlink()
    with pytest.raises(hg.SourceError, match=r"stats\.json is missing"):
        _ = hg.sources.lerobot(folder).stats
    (folder / "meta/stats.json").write_text('{"action": {"mean": [1.5, 2]}}')
    assert hg.sources.lerobot(folder).stats["action"]["mean"].tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("version", "file", "column", "changes", "message"),
    [
        ("2.1", ROWS_OF_2, "episode_index", {20: 3}, "episode_index 3, which is another"),
        ("2.1", ROWS_OF_2, "frame_index", {4: 5, 5: 4}, "frame_index 4, which is out of order"),
        ("2.1", ROWS_OF_2, "timestamp", {4: 0.43}, "frame 4 of episode 2.* that of no frame"),
        ("2.1", ROWS_OF_2, "timestamp", {4: 0.3}, "not after that of the frame before"),
        ("2.1", ROWS_OF_2, "timestamp", {4: None}, "timestamp None"),
        ("2.1", ROWS_OF_2, "task_index", {4: 7}, "task_index 7, which has no text"),
        ("3.0", ROWS_OF_3, "index", {4: 0}, "does not follow from dataset_from_index"),
        ("3.0", ROWS_OF_3, "timestamp", {20: 2.1}, "past the episode's to_timestamp"),
        ("3.0", EPISODES_OF_3, "data/file_index", {1: 1}, "it has 16 frames, and not 13"),
        ("3.0", EPISODES_OF_3, "length", {1: 4}, "episode 1 has a length"),
        ("3.0", EPISODES_OF_3, "episode_index", {1: 0}, "an episode twice"),
        ("3.0", EPISODES_OF_3, f"videos/{WRIST}/from_timestamp", {1: 1.2}, "to itself"),
    ],
)
def test_episodes_that_disagree_with_their_metadata_are_refused_at_once(
    copy, version, file, column, changes, message
):
    folder = copy(version)
    hg.sources.lerobot(folder)  # the cache then has a verdict, which must not be used again
    edit_column(folder / file, column, changes)
    with pytest.raises(hg.SourceError, match=message) as caught:
        hg.sources.lerobot(folder)
    assert str(folder / ("meta/episodes" if file == EPISODES_OF_3 else file)) in str(caught.value)


def test_a_row_takes_the_frame_at_its_timestamp_if_rows_were_dropped(copy):
    folder = copy("2.1")
    parquet.write_table(parquet.read_table(folder / ROWS_OF_2).take([2, 3, 9]), folder / ROWS_OF_2)
    listed = folder / "meta/episodes.jsonl"
    listed.write_text(listed.read_text().replace('"length": 21', '"length": 3'))
    with pytest.raises(hg.SourceError, match=r"info\.json says that there are 45 frames"):
        hg.sources.lerobot(folder)

    edit_info(folder, total_frames=27)
    kept = 16 + np.array([2, 3, 9])
    expected = oracle.recorded(FIXTURES / "lerobot-2.1", "frames")
    expected = {key: values[kept] for key, values in expected.items()}
    oracle.assert_equal(list(hg.sources.lerobot(folder)[16:19]), expected, PIXEL_STEP)


def test_a_frame_that_is_not_at_its_timestamp_is_an_error_before_training(copy):
    folder = copy("3.0")
    edit_column(folder / EPISODES_OF_3, f"videos/{WRIST}/from_timestamp", {2: 1.602})
    frames = hg.sources.lerobot(folder)
    np.asarray(frames[15][WRIST])
    message = r"file-000\.mp4 has no frame at 1\.6020 s.* nearest is at 1\.6000 s"
    with pytest.raises(hg.SourceError, match=message):
        np.asarray(frames[16][WRIST])
    with pytest.raises(hg.SourceError, match=message):
        hg.Loader(frames, batch_size=8, mesh=make_mesh(), epochs=None)


def test_a_video_that_is_too_short_or_of_another_size_or_replaced_is_named(copy):
    folder = copy("2.1")
    first, shortest, *_ = wrist_videos(folder)
    earlier = hg.sources.lerobot(folder)
    shutil.copy(shortest, first)
    with pytest.raises(hg.SourceError, match=r"000000\.mp4 has changed"):
        np.asarray(earlier[0][WRIST])
    with pytest.raises(hg.SourceError, match=r"000000\.mp4 has no frame at 0\.3000 s"):
        np.asarray(hg.sources.lerobot(folder)[3][WRIST])

    shutil.copy(str(first).replace(WRIST, FRONT), first)
    with pytest.raises(hg.SourceError, match=r"000000\.mp4 has .* \(64, 80\), .* \(48, 64\)"):
        np.asarray(hg.sources.lerobot(folder)[3][WRIST])
    assert np.asarray(hg.sources.lerobot(folder, size=8)[3][WRIST]).shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data_path": "../other/data/chunk-000/episode_{episode_index:06d}.parquet"},
            "not in its",
        ),
        ({"video_path": "OTHER/videos/chunk-000/{video_key}/episode_000000.mp4"}, "not in its"),
        ({"data_path": "{episode_index.real}"}, "its data_path is"),
        ({"data_path": "{episode}"}, "its data_path is"),
        ({"codebase_version": "v1.6"}, "of version 'v1.6'"),
        ({"fps": 0}, "its fps is 0"),
        ({"features": None}, "its features is None"),
    ],
)
def test_metadata_that_is_malformed_or_leaves_the_folder_is_refused(copy, changes, message):
    folder = copy("2.1")
    other = copy("2.1", "other")
    edit_info(folder, **json.loads(json.dumps(changes).replace("OTHER", str(other))))
    with pytest.raises(hg.SourceError, match=rf"robot/meta/info\.json .*{message}"):
        hg.sources.lerobot(folder)


def test_its_identity_has_no_paths_and_notices_other_videos_tasks_and_sizes(copy):
    folder = copy("3.0")
    original = hg.sources.lerobot(FIXTURES / "lerobot-3.0/dataset").fingerprint
    assert hg.sources.lerobot(folder).fingerprint == original
    assert hg.sources.lerobot(folder, size=8).fingerprint != original

    # The encoder's note of its settings changes, and so neither the size nor a frame does.
    video = wrist_videos(folder)[1]
    video.write_bytes(video.read_bytes().replace(b"crf=24", b"crf=25"))
    with_other_video = hg.sources.lerobot(folder).fingerprint
    assert with_other_video != original

    assert len(hg.sources.lerobot(folder).filter([("task", "==", "push")])) == 8
    edit_column(folder / "meta/tasks.parquet", "__index_level_0__", {1: "push", 2: "pull"})
    assert len(hg.sources.lerobot(folder).filter([("task", "==", "push")])) == 3
    assert hg.sources.lerobot(folder).fingerprint != with_other_video


def test_a_saved_state_still_fits():
    """States hold these digests, so they may never change."""
    fingerprint = hg.sources.lerobot(FIXTURES / "lerobot-3.0/dataset").fingerprint
    assert (str(fingerprint), fingerprint.sample) == ("02411cc9e2442e28", "2d51713dddcfec95")


@either_version
@pytest.mark.parametrize("across_files", [None, True])
def test_no_window_crosses_an_episode_even_without_by(version, across_files):
    frames = hg.sources.lerobot(FIXTURES / f"lerobot-{version}/dataset", columns=["index"])
    padded = frames.windows({"index": range(3)}, edge="pad", across_files=across_files)
    assert padded[11]["index"].tolist() == [11, 12, 12]
    assert padded[11]["index_is_pad"].tolist() == [False, False, True]

    numbers = hg.sources.of({"index": np.arange(45)})
    views = [frames.map(dict), hg.sources.zip([numbers, frames])]
    for view in views:
        assert len(view.windows(4, across_files=across_files)) == 10 + 0 + 18 + 5
    assert len(frames[2:].windows(4, across_files=across_files)) == 8 + 0 + 18 + 5
    twice = hg.sources.concat([frames, frames])
    assert len(twice.windows(4, across_files=across_files)) == 2 * 33


@pytest.mark.parametrize(("version", "longer", "replaced"), [("2.1", 2, 0), ("3.0", 0, 1)])
def test_a_video_that_outlasts_its_episodes_is_refused(copy, version, longer, replaced):
    folder = copy(version)
    videos = wrist_videos(folder)
    shutil.copy(videos[longer], videos[replaced])
    with pytest.raises(hg.SourceError, match=rf"{videos[replaced].name} has frames up to"):
        hg.Loader(hg.sources.lerobot(folder), batch_size=8, mesh=make_mesh(), epochs=None)
    assert hg.sources.lerobot(folder, allow="longer-videos").fingerprint


def test_a_video_that_is_too_short_gives_none_of_its_frames(copy):
    folder = copy("3.0")
    longer, shorter = wrist_videos(folder)
    shutil.copy(shorter, longer)
    with pytest.raises(hg.SourceError, match=r"file-000\.mp4 has its last frame at 0\.7000 s"):
        np.asarray(hg.sources.lerobot(folder)[0][WRIST])


def test_a_camera_of_an_unknown_dtype_is_named(copy):
    folder = copy("2.1")
    info = folder / "meta/info.json"
    info.write_text(info.read_text().replace('"dtype": "video"', '"dtype": "Video"'))
    with pytest.raises(hg.SourceError, match=r"info\.json .* has the dtype 'Video'"):
        hg.sources.lerobot(folder)
    assert len(hg.sources.lerobot(folder, columns=["action"])) == 45
