"""Keys that come as the providers' own tools find them. Every service here is on loopback."""

import json
import os
import re
import sys
import time

import pytest

import hostglobal as hg
from hostglobal.io.storage import clients, credentials
from tests.io.storage.servers import ranged, serving

CONTENT = b'{"id": 1}\n{"id": 2}\n'


@pytest.fixture(autouse=True)
def no_keys(tmp_path, monkeypatch):
    for name in [x for x in os.environ if x.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(credentials, "_SECONDS_BETWEEN_SEARCHES", 0)
    (tmp_path / ".aws").mkdir()
    clients._client.cache_clear()


class Store:
    """Every object has the same content, for one key or token."""

    def __init__(self, key):
        self.key = key
        self.seen = []

    def __call__(self, request):
        given = request.headers.get("Authorization", "")
        self.seen.append(given)
        if request.path.startswith("/public") and not given:
            return ranged(request, CONTENT)
        if not re.search(rf"(Credential=|Bearer ){self.key}\b", given):
            return 403, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        return ranged(request, CONTENT)


@pytest.fixture
def s3(tmp_path):
    store = Store("FIRST")
    with serving(store) as store.url:
        (tmp_path / ".aws/config").write_text(
            f"[default]\nregion = eu-west-3\nendpoint_url = {store.url}\n"
        )
        yield store


def write_keys(folder, key):
    (folder / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id = {key}\naws_secret_access_key = hush\n"
    )


def test_keys_in_the_home_folder_work_and_are_read_again_when_they_expire(s3, tmp_path):
    write_keys(tmp_path, "FIRST")
    source = hg.sources.jsonl("s3://data/a.jsonl")
    assert source[0] == {"id": 1} and "/eu-west-3/" in s3.seen[-1]
    write_keys(tmp_path, "SECOND")
    s3.key = "SECOND"
    assert source[1] == {"id": 2}


def test_keys_from_a_process_are_renewed_before_they_expire(s3, tmp_path):
    def give(key, seconds):
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "hush", "Expiration": expiry}
        (tmp_path / "keys.json").write_text(json.dumps(keys))

    with (tmp_path / ".aws/config").open("a") as config:
        print(f"credential_process = cat {tmp_path}/keys.json", file=config)
    give("FIRST", 60)
    source = hg.sources.jsonl("s3://data/a.jsonl")
    give("SECOND", 3600)
    s3.key = "SECOND"
    assert source[1] == {"id": 2}


def test_a_failure_to_get_keys_says_so_and_public_data_needs_none(s3, tmp_path):
    with pytest.raises(hg.SourceError, match="botocore gets no credentials .NoCredentialsError"):
        hg.sources.jsonl("s3://data/a.jsonl")
    hg.configure(stores={"s3://public": {"skip_signature": True, "endpoint": s3.url}})
    assert len(hg.sources.jsonl("s3://public/a.jsonl")) == 2
    write_keys(tmp_path, "WRONG")
    with pytest.raises(hg.SourceError, match="permission is denied.*s3:ListBucket") as refusal:
        hg.sources.jsonl("s3://data/a.jsonl")
    assert "WRONG" not in str(refusal.value) and "hush" not in str(refusal.value)


def test_without_botocore_a_service_that_has_no_keys_is_not_taken_for_a_missing_file(
    s3, monkeypatch
):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with serving(lambda request: (404, {}, b"")) as service:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", service)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        with pytest.raises(hg.SourceError, match="no credentials could be had"):
            hg.sources.jsonl("s3://data/a.jsonl")


def test_federated_google_credentials_work_beside_an_accounts_address(tmp_path, monkeypatch):
    def exchange(request):
        if b"mine" not in request.body:
            return 400, {}, {}
        return 200, {}, {"access_token": "GOOGLE", "expires_in": 3600}

    with serving(Store("GOOGLE")) as endpoint, serving(exchange) as service:
        (tmp_path / "token").write_text("mine")
        account = {"type": "external_account", "audience": "lab", "token_url": service}
        account |= {"subject_token_type": "urn:ietf:params:oauth:token-type:jwt"}
        key = tmp_path / "key.json"
        key.write_text(json.dumps(account | {"credential_source": {"file": f"{tmp_path}/token"}}))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
        monkeypatch.setenv("SERVICE_ACCOUNT", "trainer@lab.example")
        hg.configure(
            stores={"gs://data": {"base_url": endpoint, "client_options": {"allow_http": True}}}
        )
        assert hg.sources.jsonl("gs://data/a.jsonl")[1] == {"id": 2}
        assert os.environ["SERVICE_ACCOUNT"] == "trainer@lab.example"


def test_a_url_is_requested_as_written_and_a_server_without_ranges_is_named():
    paths = []

    def answer(request):
        paths.append(request.path)
        return (200, {}, CONTENT) if "whole" in request.path else ranged(request, CONTENT)

    with serving(answer) as server:
        assert hg.sources.jsonl(f"{server}/refs%2Fconvert/c%2B%2B.jsonl?a=%2F")[1] == {"id": 2}
        assert set(paths) == {"/refs%2Fconvert/c%2B%2B.jsonl?a=%2F"}
        with pytest.raises(hg.SourceError, match="does not send it by ranges.*Content-Encoding"):
            hg.sources.jsonl(f"{server}/whole.jsonl")
