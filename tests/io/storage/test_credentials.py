"""Keys that come as the providers' own tools find them. Every service here is on loopback."""

import json
import os
import re
import sys
import time
from unittest import mock

import pytest

import hostglobal as hg
from hostglobal.io.storage import clients, credentials, requests
from tests.buckets import GOOGLE_KEY
from tests.helpers import eventually
from tests.io.storage.servers import ranged, serving

CONTENT = b'{"id": 1}\n{"id": 2}\n'


@pytest.fixture(autouse=True)
def no_keys(tmp_path, monkeypatch):
    for name in [
        x for x in os.environ if x.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "SERVICE_"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # Should a fault leave obstore with no keys, it would ask these, where nothing listens.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, "127.0.0.1:1")
    monkeypatch.setattr(credentials, "_SECONDS_BETWEEN_SEARCHES", 0)
    monkeypatch.setattr(requests, "_roots_reached", set())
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
        if self.key is None and given.strip() in ("", "Bearer"):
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


def test_without_botocore_an_outage_of_the_service_that_gave_keys_is_waited_out(
    s3, monkeypatch, clock
):
    refusals_left = 0

    def give_keys(request):
        nonlocal refusals_left
        if refusals_left:
            refusals_left -= 1
            return 503, {}, b""
        if not request.path.endswith("/role"):
            return 200, {}, b"role"
        keys = {"AccessKeyId": "FIRST", "SecretAccessKey": "hush", "Token": "hush"}
        return 200, {}, keys | {"Expiration": "2020-01-01T00:00:00Z"}  # so each request asks

    monkeypatch.setitem(sys.modules, "botocore", None)
    hg.configure(stores={"s3://data": {"retry_config": {"max_retries": 0}}})
    with serving(give_keys) as service:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", service)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        refusals_left = 1
        with pytest.raises(hg.SourceError, match="no credentials could be had"):
            hg.sources.jsonl("s3://data/a.jsonl")
        source = hg.sources.jsonl("s3://data/a.jsonl")
        refusals_left = 3
        assert source[1] == {"id": 2} and refusals_left == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_BEARER_TOKEN_BEDROCK", "for another service"),
        ("AWS_SKIP_SIGNATURE", "false"),
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_BACKUP_ACCESS_KEY", "for another program"),
    ],
)
def test_a_variable_that_gives_no_keys_leaves_the_search_to_botocore(
    s3, tmp_path, monkeypatch, name, value
):
    write_keys(tmp_path, "FIRST")
    monkeypatch.setenv(name, value)
    assert hg.sources.jsonl("s3://data/a.jsonl")[0] == {"id": 1}


def test_an_option_decides_over_the_variable_whether_requests_are_signed(s3, tmp_path, monkeypatch):
    write_keys(tmp_path, "FIRST")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    hg.configure(stores={"s3://data": {"skip_signature": False}})
    assert hg.sources.jsonl("s3://public/a.jsonl")[0] == {"id": 1} and set(s3.seen) == {""}
    assert hg.sources.jsonl("s3://data/a.jsonl")[0] == {"id": 1}


def test_s3s_refusal_names_the_option_for_a_bucket_whose_requester_pays(s3, tmp_path):
    def answer(request):
        is_paid = request.headers.get("x-amz-request-payer") == "requester"
        return ranged(request, CONTENT) if is_paid else (403, {}, b"")

    write_keys(tmp_path, "FIRST")
    with serving(answer) as endpoint:
        hg.configure(stores={"s3://data": {"endpoint": endpoint}})
        advice = re.escape('stores={"s3://data": {"request_payer": True}}')
        with pytest.raises(hg.SourceError, match=f"requester pays.*{advice}"):
            hg.sources.jsonl("s3://data/a.jsonl")
        hg.configure(stores={"s3://data": {"endpoint": endpoint, "request_payer": True}})
        assert hg.sources.jsonl("s3://data/a.jsonl")[1] == {"id": 2}


class TokenService:
    """Exchanges a federated identity for a token, which is at once due to be renewed."""

    def __init__(self):
        self.token = "GOOGLE"
        self.drops_left = 0
        self.store = Store("GOOGLE")

    def __call__(self, request):
        if self.drops_left:
            self.drops_left -= 1
            raise ConnectionResetError
        if b"mine" not in request.body:
            return 400, {}, {}
        return 200, {}, {"access_token": self.token, "expires_in": 100}


@pytest.fixture
def google(tmp_path, monkeypatch):
    """Federated credentials, which obstore cannot read by itself, for `gs://data`."""
    service = TokenService()
    with serving(service.store) as endpoint, serving(service) as token_url:
        (tmp_path / "token").write_text("mine")
        account = {"type": "external_account", "audience": "lab", "token_url": token_url}
        account |= {"subject_token_type": "urn:ietf:params:oauth:token-type:jwt"}
        key = tmp_path / "key.json"
        key.write_text(json.dumps(account | {"credential_source": {"file": f"{tmp_path}/token"}}))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
        monkeypatch.setenv("GOOGLE_BASE_URL", endpoint)
        yield service


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SERVICE_ACCOUNT", "trainer@lab.example"),
        ("GOOGLE_SERVICE_ACCOUNT", "trainer@lab.example"),
        ("GOOGLE_SERVICE_ACCOUNT_EMAIL", "trainer@lab.example"),
        ("GOOGLE_SKIP_SIGNATURE", "0"),
    ],
)
def test_federated_google_credentials_work_beside_a_variable_that_gives_no_keys(
    google, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    # Another thread may read the environment, or start a process, at any moment.
    with mock.patch("os.putenv") as putenv, mock.patch("os.unsetenv") as unsetenv:
        assert hg.sources.jsonl("gs://data/a.jsonl")[1] == {"id": 2}
    assert putenv.call_args_list == unsetenv.call_args_list == []


def test_keys_that_are_given_for_gcs_win_beside_an_accounts_address(google, monkeypatch):
    monkeypatch.setenv("SERVICE_ACCOUNT", "trainer@lab.example")
    google.store.key = "GIVEN"
    hg.configure(stores={"gs://data": {"bearer_token": "GIVEN"}})
    assert hg.sources.jsonl("gs://data/a.jsonl")[1] == {"id": 2}


def test_an_accounts_address_that_cannot_be_overridden_is_named(google, monkeypatch):
    monkeypatch.setenv("SERVICE_ACCOUNT", "trainer@lab.example")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", GOOGLE_KEY)
    with pytest.raises(hg.SourceError, match="takes SERVICE_ACCOUNT for the path of a key.*Unset"):
        hg.sources.jsonl("gs://data/a.jsonl")
    monkeypatch.delenv("SERVICE_ACCOUNT")
    google.store.key = None  # that key's token is empty
    assert hg.sources.jsonl("gs://data/a.jsonl")[1] == {"id": 2}


def test_a_token_that_cannot_be_renewed_is_used_for_as_long_as_it_is_good(google):
    source = hg.sources.jsonl("gs://data/a.jsonl")
    google.drops_left = 1
    eventually(lambda: source[1] == {"id": 2} and google.drops_left == 0)
    assert set(google.store.seen) == {"Bearer GOOGLE"}


def test_once_it_has_expired_that_is_an_outage(google, clock, monkeypatch):
    monkeypatch.setattr(credentials, "time", clock)
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 20)
    clock.real_pause = 0.11  # obstore asks for keys no more often than that
    source = hg.sources.jsonl("gs://data/a.jsonl")
    google.token = google.store.key = "SECOND"
    google.drops_left = 2
    assert source[1] == {"id": 2} and google.drops_left == 0

    google.store.key = "THIRD"
    google.drops_left = 9999
    with pytest.raises(hg.SourceError, match="a.jsonl.*google.auth gets no credentials"):
        source[0]
    assert clock.skipped > 10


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
