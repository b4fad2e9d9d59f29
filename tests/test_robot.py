"""pipelines/robot.py on real hosts, and the guide's lines on the datasets of our tests."""

import runpy
import shutil
import tarfile

import numpy as np
import pytest

from tests.data.video import clips
from tests.helpers import ROOT, whole_of
from tests.test_docs import examples
from tests.test_pipelines import launch, no_warning_from_us, steps  # noqa: F401

pytestmark = pytest.mark.program


def test_chunks_are_learnt_on_two_hosts_and_resumed_on_one_with_the_same_batches(tmp_path):
    options = ["--log", "--save-every", "60"]
    unbroken = steps(launch("robot.py", 2, 1, tmp_path, "--steps", "90", *options))
    resumed = steps(launch("robot.py", 1, 4, tmp_path, "--steps", "90", *options))
    assert set(resumed) == set(range(61, 91))
    for step, (digest, loss) in resumed.items():
        assert digest == unbroken[step][0]
        assert abs(loss - unbroken[step][1]) < 1e-3

    losses = [loss for _, loss in unbroken.values()]
    assert np.mean(losses[-10:]) < 0.1 * np.mean(losses[:3])


def test_the_guides_loaders_give_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/lerobot-3.0/dataset", "data/robot")
    (tmp_path / "clip").write_bytes(clips.plain())
    with tarfile.open("data/videos.tar", "w") as archive:
        for number in range(8):
            archive.add("clip", f"{number}.mp4")

    files, _, _ = examples(ROOT / "docs/how-to/train-on-video-and-robots.md")
    batches = {}
    for name in ("clips.py", "chunks.py"):
        (tmp_path / name).write_text(files[name])
        with runpy.run_path(name)["loader"] as loader:
            batches |= next(loader)
    assert batches["video"].shape == (8, 8, 224, 224, 3)
    assert batches["action"].shape == (8, 50, 2)
    assert whole_of(batches["action_is_pad"])[:, -1].all()
