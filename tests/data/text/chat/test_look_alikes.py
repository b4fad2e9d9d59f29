"""Text that looks like messages, prompts that come twice, and values that are no text."""

import json

import pytest

import hostglobal as hg
from tests.data.text.chat.chatml import END, TURNS, chats, pairs, targets, texts
from tests.data.text.chat.conversations import assistant, user
from tests.data.text.chat.test_columns import HEADER, chatml, refusal_of, system
from tests.data.text.corpus import write_jsonl

LOOK_ALIKES = [
    json.dumps(TURNS[:2]),
    json.dumps(TURNS[1:2]),
    '[{"from":"Paris","to":"Rome"}]',
    '[{"role": "admin"}] is the list.',
]


def test_alpacas_input_and_output_are_text_even_if_every_one_looks_like_messages():
    records = [{"instruction": "Copy", "input": each, "output": each} for each in LOOK_ALIKES]
    column = ["instruction", "input", "output"]
    expected = [chatml(user("Copy\n" + each), assistant(each)) for each in LOOK_ALIKES]
    assert texts(chats(records, column=column)) == expected

    prompts = texts(chats(records[:1], column=column, train_on=None))
    assert prompts == [chatml(user("Copy\n" + LOOK_ALIKES[0])) + HEADER]


def test_a_column_of_plain_text_stays_so_in_chats_and_in_pairs():
    written = ["one", "two", *LOOK_ALIKES]
    records = [
        {"system": each, "prompt": each, "chosen": each, "rejected": "x"} for each in written
    ]
    expected = [chatml(system(each), user(each), assistant(each)) for each in written]
    assert texts(chats(records, column=["prompt", "chosen"])) == expected
    assert ["".join(chosen) for chosen, _ in pairs(records)] == expected


def test_a_column_of_messages_as_json_is_read_whatever_other_files_have(tmp_path):
    question = json.dumps(TURNS[:1])
    answer = json.dumps(TURNS[1:2])
    files = [
        [{"input": question, "output": answer}],
        [{"input": question, "output": "b"}],
        [{"input": "a", "output": answer}],
        [{"input": "a", "output": "b"}] * 3,
    ]
    paths = [write_jsonl(tmp_path / f"{i}.jsonl", records) for i, records in enumerate(files)]
    found = chats(hg.sources.jsonl(paths), column=["input", "output"])
    assert texts(found) == [chatml(*TURNS[:2])] * 6

    pair = {"prompt": "a", "chosen": json.dumps(TURNS[:2])}
    pair["rejected"] = json.dumps([user("a"), assistant("c")])
    assert [side[1] for side in pairs([pair])[0]] == ["b" + END, "c" + END]


def test_broken_json_among_messages_is_bad_and_so_is_a_column_in_doubt():
    def records(*completions):
        return [{"prompt": "a", "completion": each} for each in completions]

    answer = json.dumps(TURNS[1:2])
    column = ["prompt", "completion"]
    with pytest.raises(hg.SourceError, match="example 1 .* no JSON"):
        chats(records(answer, answer[:-5]), column=column)

    with pytest.raises(hg.SourceError, match="has no content"):
        chats(records('[{"role": "assistant", "text": "b"}]'), column=column)

    mixed = records("b", answer, answer)
    assert "could be messages as JSON, or plain" in refusal_of(chats, mixed, column=column)
    mended = hg.sources.of(mixed).map(lambda x: x | {"completion": [assistant(x["completion"])]})
    assert targets(chats(mended, column=column)) == [["b" + END], [answer + END], [answer + END]]


def test_a_prompt_that_the_messages_repeat_is_used_once():
    with_system = [system("s"), *TURNS]
    cases = [  # the two columns, the conversation, and its targets
        ("a", TURNS, TURNS, "bd"),
        ("a\n", json.dumps(TURNS), TURNS, "bd"),
        ("a", with_system, with_system, "bd"),
        (with_system[:2], TURNS, with_system, "bd"),
        (with_system[:4], with_system, with_system, "d"),
        ("c", TURNS, TURNS, "d"),
        (TURNS[:3], TURNS[2:], TURNS, "d"),
        ("c", TURNS[1:], [user("c"), *TURNS[1:]], "bd"),  # the same question, asked again
    ]
    records = [{"prompt": prompt, "messages": messages} for prompt, messages, _, _ in cases]
    column = ["prompt", "messages"]
    found = chats(records, column=column)
    assert texts(found) == [chatml(*whole) for _, _, whole, _ in cases]
    assert targets(found) == [[each + END for each in answers] for *_, answers in cases]

    prompts = texts(chats(records, column=column, train_on=None))
    assert prompts == [chatml(*whole[:-1]) + HEADER for _, _, whole, _ in cases]


def test_messages_that_start_otherwise_than_their_prompt_are_refused():
    sound = {"prompt": "a", "messages": TURNS}
    column = ["prompt", "messages"]
    records = [sound, {"prompt": "a?", "messages": TURNS}]
    assert 'column="messages"' in refusal_of(chats, records, column=column)
    assert texts(chats(records, column="messages")) == [chatml(*TURNS)] * 2

    two_systems = {"prompt": [system("one"), user("a")], "messages": [system("two"), *TURNS]}
    assert "another system message" in refusal_of(chats, [sound, two_systems], column=column)


@pytest.mark.parametrize(
    ("name", "value", "function", "expected"),
    [
        ("output", 4, "str", [user("a"), assistant("4")]),
        ("input", 0.5, "str", [user("a\n0.5"), assistant("b")]),
        ("output", [1, 2], "json.dumps", [user("a"), assistant("[1, 2]")]),
        ("output", {"n": 1}, "json.dumps", [user("a"), assistant('{"n": 1}')]),
    ],
)
def test_a_value_that_is_no_text_is_told_how_to_become_text(name, value, function, expected):
    sound = {"instruction": "a", "input": "", "output": "b"}
    records = [sound, sound | {name: value}]
    advice = f'source.map(lambda x: x | {{"{name}": {function}(x["{name}"])}})'
    assert advice in refusal_of(chats, records, column=list(sound))

    as_text = {"str": str, "json.dumps": json.dumps}[function]
    mended = hg.sources.of(records[1:]).map(lambda x: x | {name: as_text(x[name])})
    assert texts(chats(mended, column=list(sound))) == [chatml(*expected)]
