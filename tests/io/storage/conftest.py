import pytest

from tests import writers
from tests.io.storage.servers import Hub, serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, with five examples as Parquet and as JSON lines."""
    from huggingface_hub import constants

    files = {}
    for suffix in ("parquet", "jsonl"):
        written = writers.write(tmp_path / suffix, suffix, (2, 1, 2)).iterdir()
        files |= {f"{suffix}/en/{path.name}": path.read_bytes() for path in written}
    hub = Hub()
    hub.commit(files)
    hub.commit({"a b.jsonl": b'{"id": 9}'}, "refs/convert/parquet")
    with serving(hub) as endpoint, serving(hub.storage) as hub.storage_url:
        monkeypatch.setenv("HF_TOKEN", Hub.TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub
