"""Writes datasets with lerobot, and records what `LeRobotDataset` reads from them.

It runs in lerobot's own environment, whose PyAV is older than ours, and so imports nothing of ours.
lerobot 0.4 writes version 3.0, and lerobot 0.3 writes version 2.1.

    python lerobot_oracle.py FOLDER [--pixel-step N]

That leaves the dataset in FOLDER/dataset, and the values in FOLDER/values.npz. With a step of 9, it
made tests/fixtures/lerobot-3.0 and lerobot-2.1.
"""

import argparse
import functools
import shutil
from pathlib import Path

import numpy as np
from lerobot.datasets import lerobot_dataset
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
from lerobot.datasets.video_utils import encode_video_frames

FPS = 10
LENGTHS = [13, 3, 21, 8]
TASKS = ["lift the cube", "öffne die Tür", "lift the cube", "push"]
FRONT = "observation.images.front"  # AV1, as lerobot encodes by default
WRIST = "observation.images.wrist"  # H.264, with B-frames and long groups of pictures
STILL = "observation.images.still"  # PNG, in the Parquet files
OFFSETS = {FRONT: [-2, 0], WRIST: [0, 1, 5], "observation.state": [-1, 0], "action": range(6)}

PICTURE_AXES = ["height", "width", "channels"]
FEATURES = {
    FRONT: {"dtype": "video", "shape": (64, 80, 3), "names": PICTURE_AXES},
    WRIST: {"dtype": "video", "shape": (48, 64, 3), "names": PICTURE_AXES},
    STILL: {"dtype": "image", "shape": (3, 8, 12), "names": ["channels", "height", "width"]},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
    "observation.contacts": {"dtype": "int32", "shape": (2, 2), "names": None},
    "action": {"dtype": "float64", "shape": (2,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
}


def picture(height, width, index):
    """A slope of colours with a bright square, which is elsewhere in each frame."""
    rows, columns = np.mgrid[:height, :width]
    red = rows * 160 // height + index
    green = columns * 160 // width + 2 * index
    pixels = np.stack([red, green, 200 - 3 * index + 0 * rows], axis=-1).astype(np.uint8)
    left = index * 3 % (width - 4)
    pixels[height // 4 : height // 2, left : left + width // 4] = 250
    return pixels


def encode(images, video, *args, **options):
    """lerobot's encoder, which its dataset gives no way to set for each camera."""
    if WRIST in str(images):
        options |= {"vcodec": "h264", "g": 12, "crf": 24}
    encode_video_frames(images, video, *args, **options)


def write(root):
    lerobot_dataset.encode_video_frames = encode
    dataset = LeRobotDataset.create("local/robot", FPS, FEATURES, root=root)
    is_version_3 = CODEBASE_VERSION == "v3.0"
    save_episode = dataset.save_episode
    if is_version_3:
        # So that there are several files of each kind, and several episodes in some.
        dataset.meta.info["data_files_size_in_mb"] = 0.009
        dataset.meta.info["video_files_size_in_mb"] = 0.007
        save_episode = functools.partial(save_episode, parallel_encoding=False)

    rng = np.random.default_rng(0)
    index = 0
    for length, task in zip(LENGTHS, TASKS):
        for number in range(length):
            frame = {
                FRONT: picture(64, 80, index),
                WRIST: picture(48, 64, index),
                STILL: picture(8, 12, index),
                "observation.state": rng.normal(size=3).astype(np.float32),
                "observation.contacts": rng.integers(9, size=(2, 2), dtype=np.int32),
                "action": rng.normal(size=2),
                "next.done": np.array([number == length - 1]),
            }
            if is_version_3:
                dataset.add_frame(frame | {"task": task})
            else:
                dataset.add_frame(frame, task)
            index += 1
        save_episode()
    if is_version_3:
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def values_in(dataset, prefix, pixel_step):
    """Each column of all the examples. Pictures become uint8, with their channels last."""
    examples = [dataset[index] for index in range(len(dataset))]
    values = {}
    for key in examples[0]:
        column = np.stack([np.asarray(example[key]) for example in examples])
        if key in dataset.meta.camera_keys:
            column = np.moveaxis(np.round(column * 255).astype(np.uint8), -3, -1)
            column = column[..., ::pixel_step, ::pixel_step, :]
        values[f"{prefix}/{key}"] = column
    return values


def read(root, pixel_step):
    # torchcodec needs the system's FFmpeg, where PyAV brings its own.
    open_dataset = functools.partial(LeRobotDataset, "local/robot", root, video_backend="pyav")
    frames = open_dataset()
    seconds = {key: [offset / FPS for offset in offsets] for key, offsets in OFFSETS.items()}
    values = values_in(frames, "frames", pixel_step)
    values |= values_in(open_dataset(delta_timestamps=seconds), "windows", pixel_step)
    for key, stats in frames.meta.stats.items():
        values |= {f"stats/{key}/{name}": value for name, value in stats.items()}
    return values


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pixel-step", type=int, default=1)
    args = parser.parse_args()
    write(args.folder / "dataset")
    np.savez_compressed(
        args.folder / "values.npz", **read(args.folder / "dataset", args.pixel_step)
    )
