"""The hosts that tests share must reach only the stores of the test that is running."""

import os

import pytest


@pytest.mark.parametrize("endpoint", ["http://127.0.0.1:1", "http://127.0.0.1:2", None])
def test_hosts_have_this_tests_endpoint_whichever_test_started_them(
    run_hosts, monkeypatch, endpoint
):
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    if endpoint is not None:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert run_hosts(lambda: os.environ.get("AWS_ENDPOINT_URL")) == [endpoint] * 2
