"""LeRobot datasets: windows beside `LeRobotDataset`, bytes from a bucket, and the time to open.

lerobot runs in an environment of its own (robots_peer.py), which is built on first use. Its fastest
backend, torchcodec, runs only if the system has FFmpeg's libraries.
"""

import functools
import json
import os
import subprocess
import time
from pathlib import Path
from unittest import mock

import av
import jax
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import hostglobal as hg
from benchmarks.robots_peer import CAMERAS, COMPARED, OFFSETS, ROWS
from benchmarks.timing import all_devices, compare, in_turns
from tests.buckets import Bucket
from tests.data.video import clips

ROOT = Path(__file__).parent.parent
MANY_EPISODES = 100_000


def our_epoch(source):
    start = time.perf_counter()
    options = {"shuffle": True, "read_threads": os.cpu_count()}
    with hg.Loader(source, batch_size=ROWS, mesh=all_devices(), **options) as loader:
        for batch in loader:
            jax.block_until_ready(batch)
    return time.perf_counter() - start


def check_equal(source, path):
    examples = [source[index] for index in COMPARED]
    with np.load(path) as expected:
        assert set(expected) == set(examples[0])
        for key in expected:
            values = np.stack([np.asarray(example[key]) for example in examples])
            np.testing.assert_array_equal(values, expected[key], f"{key} of {path}", strict=True)


def beside_lerobot(rounds, folder):
    subprocess.run([ROOT / "tests/trainers/build_lerobot"], check=True)
    command = [ROOT / ".venv-lerobot/bin/python", ROOT / "benchmarks/robots_peer.py", folder]
    offline = {
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    log = folder / "peer.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command,
            env=os.environ | offline,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as peer,
    ):

        def answer():
            line = peer.stdout.readline()
            assert line, log.read_text()[-3000:]
            return line

        def peers_epoch(backend, workers):
            print(backend, workers, file=peer.stdin, flush=True)
            return float(answer())

        backends = answer().split()
        frames = hg.sources.lerobot(folder / "dataset")
        source = frames.windows(OFFSETS, by="episode_index", edge="pad")
        for backend in backends:
            check_equal(source, folder / f"{backend}.npz")

        # Each setting has one epoch in which its workers start, and one that counts.
        cores = os.cpu_count()

        @functools.cache
        def seconds(backend, workers):
            peers_epoch(backend, workers)
            return peers_epoch(backend, workers)

        backend = min(backends, key=lambda backend: seconds(backend, cores))
        workers = min([cores, 2 * cores, 0], key=lambda workers: seconds(backend, workers))
        name = f"LeRobotDataset ({backend}, {workers} workers)"
        samplers = {
            "hostglobal": functools.partial(our_epoch, source),
            name: functools.partial(peers_epoch, backend, workers),
        }
        samples = in_turns(samplers, rounds)
    return compare(f"{len(source)} LeRobot windows, of three 640 × 480 frames", samples, {name: 1})


def bytes_from_a_bucket(folder):
    """Reads a shuffled eighth of one camera's frames, of which each costs at most its group."""
    (video,) = (folder / "dataset/videos" / CAMERAS[0]).rglob("*.mp4")
    with av.open(video) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    group_of_frame = np.cumsum([packet.is_keyframe for packet in packets]) - 1  # AV1 keeps order
    group_bytes = np.bincount(group_of_frame, [packet.size for packet in packets])

    (folder / "store").mkdir()
    bucket = Bucket(folder / "store")
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            url = bucket.upload(folder / "dataset", "robot")
            frames = hg.sources.lerobot(url, columns=[CAMERAS[0]])
            chosen = np.random.default_rng(0).permutation(len(frames))[: len(frames) // 8]
            with hg.Loader(frames.select(chosen), batch_size=ROWS, mesh=all_devices()) as loader:
                bytes_to_open = bucket.proxy.bytes(".mp4")
                for _ in loader:
                    pass
            bytes_of_frames = bucket.proxy.bytes(".mp4") - bytes_to_open
    finally:
        bucket.close()
    return {
        "work": "shuffled LeRobot frames from a bucket",
        "fetched ÷ their groups": bytes_of_frames / group_bytes[group_of_frame[chosen]].sum(),
        "fetched to open ÷ the video": bytes_to_open / video.stat().st_size,
    }


def write_many_episodes(folder, length=40, in_a_file=1000, fps=25):
    """A dataset of version 3.0. Its videos are short stand-ins, since opening decodes none."""
    episodes = np.arange(MANY_EPISODES)
    file_numbers = episodes // in_a_file
    listed = {
        "episode_index": episodes,
        "length": np.full(MANY_EPISODES, length),
        "dataset_from_index": episodes * length,
        "dataset_to_index": (episodes + 1) * length,
    }
    for prefix in ["data", *(f"videos/{camera}" for camera in CAMERAS)]:
        (folder / prefix).mkdir(parents=True)
        listed[f"{prefix}/chunk_index"] = 0 * episodes
        listed[f"{prefix}/file_index"] = file_numbers
        listed[f"{prefix}/from_timestamp"] = episodes % in_a_file * length / fps
        listed[f"{prefix}/to_timestamp"] = (episodes % in_a_file + 1) * length / fps
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    parquet.write_table(pa.table(listed), folder / "meta/episodes/chunk-000/file-000.parquet")
    tasks = pa.table({"task_index": [0], "task": ["wait"]})
    parquet.write_table(tasks, folder / "meta/tasks.parquet")

    for number in range(file_numbers[-1] + 1):
        indices = number * in_a_file * length + np.arange(in_a_file * length)
        rows = {
            "timestamp": (indices % length / fps).astype(np.float32),
            "frame_index": indices % length,
            "episode_index": indices // length,
            "index": indices,
            "task_index": 0 * indices,
        }
        # lerobot writes a row group for each episode.
        parquet.write_table(pa.table(rows), folder / f"data/{number}.parquet", length)
        for camera in CAMERAS:
            (folder / f"videos/{camera}/{number}.mp4").write_bytes(clips.plain())

    features = {name: {"dtype": str(values.dtype)} for name, values in rows.items()}
    features |= {camera: {"dtype": "video", "shape": [64, 96, 3]} for camera in CAMERAS}
    info = {
        "codebase_version": "v3.0",
        "fps": fps,
        "data_path": "data/{file_index}.parquet",
        "video_path": "videos/{video_key}/{file_index}.mp4",
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


def seconds_to_open(path):
    """Those until the frames are open, and until their windows are."""
    start = time.perf_counter()
    frames = hg.sources.lerobot(path)
    opened = time.perf_counter()
    frames.windows({"timestamp": range(8)}, by="episode_index", edge="pad")
    return {"s": opened - start, "with windows, s": time.perf_counter() - start}


def opening(folder):
    write_many_episodes(folder)
    figures = []
    for state in ("cold", "cached"):
        (seconds,) = hg.testing.run_hosts(seconds_to_open, hosts=1, args=(folder,), timeout=900)
        figures.append({"work": f"opening {MANY_EPISODES:,} episodes, {state}", **seconds})
    return figures


def run(rounds, folder):
    results = beside_lerobot(rounds, folder)
    return results, [bytes_from_a_bucket(folder), *opening(folder / "many")]
