"""Every pixel and value of ours, against lerobot's own. `make test-trainers` runs this."""

import os
import subprocess

import pytest

from tests.data.formats.robots import oracle
from tests.helpers import ROOT

LEROBOT = ROOT / ".venv-lerobot"


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_what_lerobot_writes_is_read_as_it_reads_it(tmp_path, version):
    environment = os.environ | {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(LEROBOT / "version-2.1") if version == "2.1" else "",
    }
    command = [LEROBOT / "bin/python", ROOT / "tests/trainers/lerobot_oracle.py", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert f'"v{version}"' in (tmp_path / "dataset/meta/info.json").read_text()
    oracle.assert_reads_as_lerobot_did(tmp_path / "dataset", tmp_path, pixel_step=1)
