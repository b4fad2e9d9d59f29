"""What public objects show of themselves, at a prompt and in a notebook."""

import inspect
from html.parser import HTMLParser

import numpy as np
import pyarrow
from pyarrow import parquet

import hostglobal as hg
from tests.helpers import make_mesh


class Unreadable:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        raise OSError("<b>read</b>")


class Page(HTMLParser):
    """The tags and the texts that a browser would find."""

    def __init__(self, source):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.feed(source._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_every_public_class_has_a_repr_of_its_own():
    classes = [getattr(hg, name) for name in hg.__all__ if inspect.isclass(getattr(hg, name))]
    assert [cls for cls in classes if cls.__repr__ is object.__repr__] == []


def test_a_repr_says_what_a_source_is_and_reads_nothing(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["a", "b"]}), path)
    source = hg.sources.parquet(path)
    path.unlink()
    assert repr(source[1:]) == f"Source(1 example, from {path}, columns=['id', 'text'])"
    assert repr(hg.sources.of(Unreadable())) == "Source(1,000 examples)"
    assert repr(hg.Pack([[1, 2, 3, 4, 5]], seq_len=2)).startswith("Pack(2 examples")
    mix = hg.Mix({"web": Unreadable(), "code": Unreadable()}, temperature=2)
    assert repr(mix) == "Mix(parts=['code', 'web'], unit='examples', temperature=2)"


def test_a_repr_says_how_far_a_stream_has_come(tmp_path):
    mesh = make_mesh(data=2)
    options = {"batch_size": 4, "mesh": mesh, "remainder": "pad", "with_valid": True}
    with hg.Loader(np.arange(30), **options) as loader:
        loader.seek(3)
        next(loader)
        assert repr(loader) == "Loader(name='input', batch_size=4, mesh={'data': 2}, at step 4)"
        with hg.Results(tmp_path / "out", loader, version="v1") as results:
            assert repr(results).endswith("out', version='v1', 0 of 30 rows committed)")
    assert repr(loader).endswith("closed)")

    with hg.GlobalIterator([np.arange(2)], mesh=mesh, name="eval") as iterator:
        next(iterator)
        assert repr(iterator) == "GlobalIterator(name='eval', mesh={'data': 2}, at step 1)"


def test_a_notebook_shows_the_first_rows_and_text_stays_text():
    markup = "<script>alert(1)</script> &amp;"
    record = {"<i>": markup, "nested": ["<u>"], "long": "x" * 10**6, "array": np.arange(8)}
    page = Page(hg.sources.of([record | {"id": f"id{i}"} for i in range(9)]))
    assert page.tags == {"p", "code", "table", "tr", "th", "td"}
    assert {"<i>", markup, "['<u>']", "int64[8]: 0, 1, 2, 3, 4, 5, …", "id4"} <= set(page.texts)
    assert "id5" not in page.texts and max(map(len, page.texts)) < 300


def test_a_notebook_says_if_the_rows_cannot_be_read():
    page = Page(hg.sources.of(Unreadable()))
    assert page.tags == {"p", "code"} and "OSError: <b>read</b>" in page.texts[-1]
