"""The mistakes that the writer of a new step or format could make are safe, or are refused."""

import dataclasses

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.config.signatures import fields_of
from hostglobal.config.values import Text
from hostglobal.data import step
from hostglobal.data.formats.records.by_record import RecordDataset, RecordFormat
from hostglobal.data.sources import source as source_module
from hostglobal.data.sources.source import Source, applied
from hostglobal.data.step import Step
from hostglobal.data.views.changing import change_each
from hostglobal.data.views.grouping import keep_where
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.listing import find
from tests.data.text.corpus import write_jsonl
from tests.helpers import FIXTURES


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """The steps that a test defines are forgotten after it."""
    registry = list(step.STEP_TYPES)
    monkeypatch.setattr(step, "STEP_TYPES", registry)
    monkeypatch.setattr(source_module, "STEP_TYPES", registry)


def texts_in(path, *texts):
    return hg.sources.jsonl(write_jsonl(path, [{"text": text} for text in texts]))


def test_a_step_that_looks_across_files_is_run_again_when_any_changes(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Distinct(Step):
        name = "distinct"

        def apply(self, dataset):
            texts = [example["text"] for shard in dataset.shards for example in shard.stream()]
            is_first = np.array([texts.index(text) == index for index, text in enumerate(texts)])
            by_shard = np.split(is_first, dataset.starts[1:])
            return keep_where(dataset, self, lambda shard: by_shard[shard.number])

    def unique(*parts):
        return [example["text"] for example in applied(Distinct(), hg.sources.concat(parts))]

    first = texts_in(tmp_path / "first.jsonl", "a", "b")
    second = texts_in(tmp_path / "second.jsonl", "a", "c")
    assert unique(second) == ["a", "c"]
    assert unique(first, second) == ["a", "b", "c"]
    assert unique(first, first) == ["a", "b"]


@pytest.mark.parametrize("answer", [[True], [True] * 3, [0, 1]])
def test_a_step_must_give_one_bool_for_each_example(tmp_path, answer):
    @dataclasses.dataclass(frozen=True)
    class Careless(Step):
        name = "careless"

        def apply(self, dataset):
            return keep_where(dataset, self, lambda _: answer)

    with pytest.raises(TypeError, match="careless must give a bool for each of the 2 examples"):
        applied(Careless(), texts_in(tmp_path / "a.jsonl", "a", "b"))


def test_a_step_that_changes_examples_is_known_by_its_fields(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Fill(Step):
        template: str
        name = "fill"

        def apply(self, dataset):
            return change_each(dataset, self, lambda row: {"text": self.template.format(**row)})

    texts = texts_in(tmp_path / "a.jsonl", "a")
    question, answer = (applied(Fill(template), texts) for template in ("{text}?", "{text}!"))
    assert [list(view.groups("text")) for view in (question, answer)] == [["a?"], ["a!"]]
    assert question.fingerprint != answer.fingerprint

    # To YAML its field is text, although a chat's field of that name may be a path.
    annotation, _ = fields_of(Fill, "")["template"]
    assert annotation == Text

    Fill.chooses_records = True
    with pytest.raises(TypeError, match="its chooses_records must be False"):
        applied(Fill("{text}"), texts)


def test_a_step_cannot_take_a_name_that_is_in_use():
    with pytest.raises(TypeError, match="both called 'filter'"):
        type("Other", (Step,), {"name": "filter"})

    type("Other", (Step,), {"name": "read_batch"})
    with pytest.raises(TypeError, match="a source has a 'read_batch' already"):
        source_module._add_methods()


class Separated(RecordFormat):
    name = "separated"

    def __init__(self, files, separator):
        super().__init__(files)
        self.options = separator

    def scan(self, number, stream, summary):
        start = 0
        for piece in stream.read().split(self.options.encode()):
            yield Span(start, len(piece))
            start += len(piece) + 1

    def decode(self, record):
        return {"text": record.data.decode()}


def test_a_formats_tokens_depend_on_its_options(tmp_path):
    def tokens_of(source):
        tokenizer = FIXTURES / "text_v1/tokenizer.json"
        documents = hg.sources.tokenized(source, tokenizer=tokenizer, eos=0)
        return [document["tokens"].tolist() for document in documents]

    def opened_with(separator):
        return Source(RecordDataset(Separated(find(tmp_path / "a.txt", ""), separator)))

    (tmp_path / "a.txt").write_text("one;two three,four")
    assert tokens_of(opened_with(";")) == tokens_of(["one", "two three,four"])
    assert tokens_of(opened_with(",")) == tokens_of(["one;two three", "four"])
