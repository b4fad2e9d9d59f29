"""`pipelines/weather.py`, run as its docstring says."""

import pytest

from tests.test_pipelines import launch, no_warning_from_us, numbers  # noqa: F401

pytestmark = pytest.mark.program


def test_two_hosts_learn_what_one_does_and_each_fetches_half(tmp_path):
    outputs = [launch("weather.py", hosts, 2, "--data", tmp_path / "a.zarr") for hosts in (2, 1)]
    (on_two,), (on_one,) = (numbers(r"held-out error ([\d.]+),", output) for output in outputs)
    assert on_two == pytest.approx(on_one, abs=2e-4)
    assert on_two < 0.045  # the field's variance is 1, and 0.04 of that cannot be forecast

    (half,), (whole,) = (numbers(r"fetched (\d+)", output) for output in outputs)
    assert 0.45 < half / whole < 0.55
