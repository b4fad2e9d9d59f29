"""lerobot's side of robots.py. It runs in lerobot's environment, and imports nothing of ours.

It writes a dataset into the folder that it is given, and saves some of its windows beside that.
Then each line of its input names a video backend and a number of workers, and it answers with the
seconds that an epoch takes under those.
"""

import functools
import os
import sys
import time
from pathlib import Path

import numpy as np

FPS = 30
EPISODES = 4
LENGTH = 64
ROWS = 16
CAMERAS = ["observation.images.top", "observation.images.wrist"]
OFFSETS = {CAMERAS[0]: [-1, 0], "observation.state": [-1, 0], "action": range(50)}
COMPARED = range(0, EPISODES * LENGTH, 21)


def write(root):
    """Films a drifting texture at 640 × 480, with lerobot's default encoding."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from PIL import Image

    axes = ["height", "width", "channels"]
    features = {key: {"dtype": "video", "shape": (480, 640, 3), "names": axes} for key in CAMERAS}
    for key in ("observation.state", "action"):
        features[key] = {"dtype": "float32", "shape": (14,), "names": None}
    dataset = LeRobotDataset.create("local/robot", FPS, features, root, image_writer_threads=2)

    rng = np.random.default_rng(0)
    for _ in range(EPISODES):
        coarse = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8))
        texture = np.asarray(coarse.resize((640, 480), Image.BICUBIC))
        for number in range(LENGTH):
            frame = {key: np.roll(texture, 3 * number, axis) for axis, key in enumerate(CAMERAS)}
            for key in ("observation.state", "action"):
                frame[key] = rng.normal(size=14).astype(np.float32)
            dataset.add_frame(frame | {"task": "drift"})
        dataset.save_episode()
    dataset.finalize()


def windows(root, backend):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    seconds = {key: [offset / FPS for offset in offsets] for key, offsets in OFFSETS.items()}
    return LeRobotDataset("local/robot", root, delta_timestamps=seconds, video_backend=backend)


def save_compared(root, backend, path):
    dataset = windows(root, backend)
    examples = [dataset[index] for index in COMPARED]
    values = {key: np.stack([np.asarray(each[key]) for each in examples]) for key in examples[0]}
    for key in CAMERAS:
        values[key] = np.moveaxis(np.round(values[key] * 255).astype(np.uint8), -3, -1)
    np.savez(path, **values)


def main(folder):
    import torch
    from lerobot.datasets import video_utils

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print is no answer
    root = folder / "dataset"
    write(root)

    backends = ["pyav"]
    try:
        import torchcodec.decoders  # noqa: F401

        backends.append("torchcodec")
    except RuntimeError:  # it needs the system's FFmpeg
        pass
    for backend in backends:
        save_compared(root, backend, folder / f"{backend}.npz")
    print(*backends, file=answers)

    @functools.cache
    def loader(backend, workers):
        video_utils._default_decoder_cache.clear()  # or forked workers would share its open files
        dataset = windows(root, backend)
        return torch.utils.data.DataLoader(
            dataset, ROWS, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )

    for line in sys.stdin:
        backend, workers = line.split()
        batches = loader(backend, int(workers))
        start = time.perf_counter()
        for _ in batches:
            pass
        print(time.perf_counter() - start, file=answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
