"""Holds a source against the values that tests/trainers/lerobot_oracle.py recorded."""

import numpy as np

import hostglobal as hg

FRONT = "observation.images.front"
WRIST = "observation.images.wrist"
STILL = "observation.images.still"
OFFSETS = {FRONT: [-2, 0], WRIST: [0, 1, 5], "observation.state": [-1, 0], "action": range(6)}


def recorded(folder, prefix):
    with np.load(folder / "values.npz") as values:
        names = [name for name in values if name.startswith(f"{prefix}/")]
        return {name.removeprefix(f"{prefix}/"): values[name] for name in names}


def assert_equal(examples, expected, pixel_step):
    """Checks keys, dtypes, shapes and values."""
    assert set(examples[0]) == set(expected)
    for key, values in expected.items():
        column = np.stack([np.asarray(example[key]) for example in examples])
        if key in (FRONT, WRIST, STILL):
            assert isinstance(examples[0][key], hg.Lazy)
            column = column[..., ::pixel_step, ::pixel_step, :]
        np.testing.assert_array_equal(column, values, key, strict=True)


def assert_reads_as_lerobot_did(path, folder, pixel_step):
    frames = hg.sources.lerobot(path)
    windows = frames.windows(OFFSETS, by="episode_index", edge="pad")
    assert_equal(list(frames), recorded(folder, "frames"), pixel_step)
    assert_equal(list(windows), recorded(folder, "windows"), pixel_step)

    assert windows.fps == 10
    expected = recorded(folder, "stats")
    stats = {
        f"{key}/{name}": x for key, of_key in windows.stats.items() for name, x in of_key.items()
    }
    assert set(stats) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(stats[name], values, 1e-9, 1e-12, err_msg=name, strict=True)
