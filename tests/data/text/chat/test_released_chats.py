"""Tokens under a released key are used again exactly where no changed rule applies.

tests/release has entries that a release wrote. Here today's code stores them under that key.
"""

import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.text.chat.encoder import ConversationEncoder
from hostglobal.io.cache.entries import Kind
from tests.data.text.chat.chatml import OPTIONS, TURNS
from tests.data.text.chat.conversations import CHATML, assistant, call, tool, user
from tests.data.text.corpus import write_jsonl
from tests.helpers import logged

TRANSCRIPT = "\n\nHuman: a\n\nAssistant:"
LIKE_MESSAGES = '[{"role": "assistant", "content": "b"}]'


def calling(**arguments):
    return {"messages": [user("a"), assistant("", tool_calls=[call(1, "f", **arguments)])]}


def with_answer(answer):
    return {"messages": [user("a"), answer, *TURNS]}


@pytest.fixture
def tokenized_again(monkeypatch):
    """Gives the numbers of the files whose released tokens are not used."""

    def find(step, source, released_options=None, **options):
        options = OPTIONS | {"bad": "drop"} | options
        start = ConversationEncoder.__init__
        encode = ConversationEncoder.encode

        def start_with_released_key(self, *arguments, **keywords):
            start(self, *arguments, **keywords)
            self.key = self.released_key

        with monkeypatch.context() as patch, logged():
            patch.setattr(ConversationEncoder, "__init__", start_with_released_key)
            patch.setattr(Kind, "name_of", Kind.released_name_of)
            step(source, **options | (released_options or {}))

        shards = []

        def counting_encode(self, shard, findings):
            shards.append(shard.number)
            return encode(self, shard, findings)

        with monkeypatch.context() as patch, logged():
            patch.setattr(ConversationEncoder, "encode", counting_encode)
            step(source, **options)
        return sorted(shards)

    return find


@pytest.mark.parametrize(
    ("step", "options", "unchanged", "changed"),
    [
        (
            hg.sources.chats,
            {},
            [
                {"messages": TURNS, "system": "", "chat_template_kwargs": {}},
                with_answer(assistant("b", weight=0)),
                calling(to="a", port=80, share=0.5),
                {"messages": None},
            ],
            [
                {"messages": TURNS, "system": "s"},
                {"messages": TURNS, "system_prompt": "s"},
                {"messages": TURNS, "functions": [{"name": "f"}]},
                {"messages": TURNS, "tools": [tool("f")]},
                {"messages": TURNS, "chat_template_kwargs": {"a": 1}},
                with_answer(assistant("b", loss=False)),
                with_answer(assistant([{"type": "text", "value": "b"}])),
                with_answer('{"role": "assistant", "content": "b"}'),
                {"messages": TRANSCRIPT + " b"},
                calling(share=1),
            ],
        ),
        (
            hg.sources.chats,
            {"template": "{{ tools | tojson }}" + CHATML},
            [{"messages": TURNS, "tools": [tool("f")], "functions": []}],
            [{"messages": TURNS, "functions": [{"name": "f"}]}],
        ),
        (
            hg.sources.chats,
            {"column": ["prompt", "completion"]},
            [{"prompt": "a", "completion": "b"}],
            [{"prompt": "a", "completion": each} for each in (LIKE_MESSAGES, TURNS, 4)],
        ),
        (hg.sources.chats, {"train_on": None}, [{"messages": TURNS[:3]}], [{"messages": TURNS}]),
        (
            hg.sources.chats,
            {"column": ["system", "prompt", "completion"]},
            [{"system": "s", "prompt": "a", "completion": "b"}],
            [{"prompt": TURNS[:3], "completion": "b"}, {"prompt": [["a", "b"]], "completion": "b"}],
        ),
        (
            hg.sources.preferences,
            {},
            [{"prompt": TURNS[:3], "chosen": "b", "rejected": "c"}],
            [
                {"prompt": TRANSCRIPT, "chosen": "b", "rejected": "c"},
                {"chosen": TRANSCRIPT + " b", "rejected": TRANSCRIPT + " c"},
                {"system": "s", "prompt": "a", "chosen": "b", "rejected": "c"},
                {"prompt": "a", "chosen": LIKE_MESSAGES, "rejected": "c"},
            ],
        ),
    ],
)
def test_only_a_file_with_a_record_that_is_read_otherwise_is_tokenized_again(
    tmp_path, tokenized_again, step, options, unchanged, changed
):
    records = unchanged + changed
    paths = [
        write_jsonl(tmp_path / f"{number}.jsonl", [unchanged[0], record])
        for number, record in enumerate(records)
    ]
    expected = list(range(len(unchanged), len(records)))
    assert tokenized_again(step, hg.sources.jsonl(paths), **options) == expected


def test_a_structs_keys_were_sorted_which_matters_only_where_they_are_printed(
    tmp_path, tokenized_again
):
    for number, (record, expected) in enumerate(
        [({"messages": TURNS}, []), (calling(b=1, a=2), [0])]
    ):
        path = tmp_path / f"{number}.parquet"
        parquet.write_table(pyarrow.Table.from_pylist([record]), path)
        assert tokenized_again(hg.sources.chats, hg.sources.parquet(path)) == expected


@pytest.mark.parametrize(("allow", "expected"), [(None, [1]), ("dropped-text", [])])
def test_tokens_that_lack_some_text_are_used_only_if_that_is_allowed(
    tmp_path, tokenized_again, allow, expected
):
    records = [{"messages": TURNS}, with_answer(assistant("b", reasoning_content="hm"))]
    paths = [write_jsonl(tmp_path / f"{i}.jsonl", [record]) for i, record in enumerate(records)]
    source = hg.sources.jsonl(paths)
    as_released = {"allow": "dropped-text"}
    assert tokenized_again(hg.sources.chats, source, as_released, allow=allow) == expected
