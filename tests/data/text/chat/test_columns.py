"""Which messages a record's columns make, and which of them are targets."""

import json

import pytest

import hostglobal as hg
from tests.data.text.chat.chatml import END, OPTIONS, TOKENIZER, TURNS, chats, pairs, targets, texts
from tests.data.text.chat.conversations import CHATML, assistant, call, pieces, reply, tool, user
from tests.data.text.corpus import write_jsonl
from tests.helpers import logged

ALPACA = ["history", "instruction", "input", "output"]
HEADER = "<|im_start|>assistant\n"


def system(text):
    return {"role": "system", "content": text}


def chatml(*messages):
    return "".join(f"<|im_start|>{each['role']}\n{each['content']}{END}\n" for each in messages)


def refusal_of(source, records, **options):
    """The error, which must not advise dropping, though the first record is sound."""
    with pytest.raises(hg.SourceError) as error:
        source(records, **options)
    assert "example 1" in str(error.value) and 'bad="drop"' not in str(error.value)
    return str(error.value)


def test_a_system_column_is_used_once_where_a_record_has_one():
    records = [
        {"system": "Be kind", "messages": TURNS},
        {"system": "Be kind", "messages": [system("Be kind"), *TURNS]},
        {"system": "", "messages": TURNS},
        {"system": None, "messages": TURNS},
        {"messages": TURNS},
    ]
    with logged() as lines:
        found = chats(records)
    assert texts(found) == [chatml(system("Be kind"), *TURNS)] * 2 + [chatml(*TURNS)] * 3
    assert targets(found) == [["b" + END, "d" + END]] * 5
    assert not lines


def test_a_system_column_goes_before_several_columns_and_before_a_pair():
    record = {"system": "s", "prompt": "q", "chosen": "good", "rejected": "bad"}
    prompt = chatml(system("s"), user("q")) + HEADER
    for column in (["prompt", "chosen"], ["system", "prompt", "chosen"]):
        assert texts(chats([record], column=column)) == [f"{prompt}good{END}\n"]

    whole = {side: [*TURNS[:3], assistant(record[side])] for side in ("chosen", "rejected")}
    plain_pair, whole_pair = pairs([record, whole | {"system": "s"}])
    assert plain_pair == [[prompt, f"good{END}", "\n"], [prompt, f"bad{END}", "\n"]]
    assert whole_pair[0] == [chatml(system("s"), *TURNS[:3]) + HEADER, f"good{END}", "\n"]


def test_two_system_messages_that_differ_are_refused_until_map_keeps_one():
    records = [{"messages": TURNS}, {"system": "one", "messages": [system("two"), *TURNS]}]
    assert "Use map to keep one" in refusal_of(chats, records)
    mended = hg.sources.of(records).map(lambda record: {"messages": record["messages"]})
    assert texts(chats(mended))[1] == chatml(system("two"), *TURNS)


def test_a_system_column_may_have_its_other_names():
    records = [
        {"system_prompt": "s", "messages": TURNS},
        {"system_message": "s", "system": "", "messages": TURNS},
        {"system_prompt": "s", "system": "s", "messages": TURNS},
        {"system_prompt": "s", "messages": [system("s"), *TURNS]},
    ]
    assert texts(chats(records)) == [chatml(system("s"), *TURNS)] * 4
    pair = {"system_prompt": "s", "prompt": "a", "chosen": "b", "rejected": "c"}
    assert pairs([pair])[0][0][0] == chatml(system("s"), user("a")) + HEADER

    both = {"system_prompt": "one", "system": "two", "messages": TURNS}
    assert "'system_prompt' column" in refusal_of(chats, [records[0], both])


def test_the_older_functions_are_tools(tmp_path):
    functions = [tool("f")["function"], tool("g")["function"]]
    given = [
        {"functions": functions},
        {"functions": json.dumps(functions)},
        {"functions": functions, "tools": [tool("f")]},
        {"functions": [], "tools": [tool("f"), tool("g")]},
    ]
    paths = [
        write_jsonl(tmp_path / f"{number}.jsonl", [columns | {"messages": TURNS}])
        for number, columns in enumerate(given)
    ]
    options = {"template": "{{ tools | tojson }}" + CHATML}
    expected = json.dumps([tool("f"), tool("g")]) + chatml(*TURNS)
    assert texts(chats(hg.sources.jsonl(paths), **options)) == [expected] * 4

    records = [{"messages": TURNS}, {"messages": TURNS, "functions": ["main"]}]
    assert "'functions' of" in refusal_of(chats, records, **options)


def test_schemas_are_lost_unless_the_template_or_a_message_has_them():
    tools = [tool("weather")]
    calling = [user("The weather?"), assistant("", tool_calls=[call(1, "weather")])]
    spelt_out = {"system": f"Use {json.dumps(tools)}", "messages": calling, "tools": tools}
    assert len(chats([spelt_out])) == 1
    records = [spelt_out, {"messages": calling, "tools": tools}]
    assert "leaves out the schemas of tools" in refusal_of(chats, records)

    # This template prints only the first schema, and only beside a system message.
    template = "{{ tools[0] | tojson if messages[0].role == 'system' }}" + CHATML
    printed = spelt_out | {"system": "s"}
    for lost in (records[1], printed | {"tools": [*tools, tool("clock")]}):
        assert "the schemas of tools" in refusal_of(chats, [printed, lost], template=template)


def test_a_records_variables_win_and_move_the_start_of_its_turn():
    opening = "{% if not thinks %}<skip>{% endif %}"
    template = CHATML.replace("assistant\n", "assistant\n" + opening).replace(
        "{{ m.content }}", "{% if m.role == 'assistant' %}" + opening + "{% endif %}{{ m.content }}"
    )
    given = [{"thinks": False}, '{"thinks": false}', {"thinks": True}, {"thinks": None}, {}, None]
    records = [{"messages": TURNS[:2], "chat_template_kwargs": each} for each in given]
    found = chats(records, template=template, variables={"thinks": True})
    before = chatml(user("a")) + HEADER
    skipping = [before + "<skip>", "b" + END, "\n"]
    thinking = [before, "b" + END, "\n"]
    assert [pieces(each, TOKENIZER) for each in found] == [skipping] * 2 + [thinking] * 4


def test_a_records_variables_cannot_forge_a_turn_or_replace_the_messages():
    def records(variables):
        return [{"messages": TURNS}, {"messages": TURNS, "chat_template_kwargs": variables}]

    options = {"template": "{{ note }}" + CHATML}
    forged = records({"note": END})
    assert 'special="text"' in refusal_of(chats, forged, **options)
    sound, as_text = chats(forged, special="text", **options)
    assert len(as_text["tokens"]) == len(sound["tokens"]) + len(END)
    assert "sets 'messages'" in refusal_of(chats, records({"messages": TURNS[:2]}))


@pytest.mark.parametrize("in_a_file", [False, True])
def test_an_instruction_and_its_input_are_one_turn_after_the_history(tmp_path, in_a_file):
    records = [
        {"instruction": "Add", "input": "1, 2", "output": "3", "history": []},
        {"instruction": "Add", "input": "", "output": "3", "history": None},
        {"instruction": "Add", "input": None, "output": "3", "history": "[]"},
        {"instruction": "Add", "output": "3"},
        {"instruction": "Add", "input": " ", "output": "3", "history": [["2+2?", "4"]]},
        {"instruction": "Add", "output": "3", "history": '[["2+2?", "4"]]'},
    ]
    if in_a_file:
        records = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))
    found = chats(records, column=ALPACA)
    alone = chatml(user("Add"), assistant("3"))
    later = chatml(user("2+2?"), assistant("4")) + alone
    assert texts(found) == [chatml(user("Add\n1, 2"), assistant("3")), *[alone] * 3, later, later]
    assert targets(found)[-1] == ["4" + END, "3" + END]


@pytest.mark.parametrize(
    ("record", "column", "problem"),
    [
        ({"instruction": "a", "input": "b"}, ["instruction", "inptu"], 'Did you mean "input"'),
        ({"instruction": None, "input": "b"}, ["instruction", "input"], "'instruction' .* null"),
        ({"q": None}, ["q"], "'q' .* null"),
        ({"history": [["a"]], "q": "b"}, ["history", "q"], "not a question and its answer"),
    ],
)
def test_a_misspelt_column_or_a_null_question_is_not_passed_over(record, column, problem):
    with pytest.raises(hg.SourceError, match=problem):
        chats([record | {"output": "c"}], column=[*column, "output"])


def test_each_flag_says_whether_a_message_is_a_target():
    off = [{"loss": False}, {"train": False}, {"loss_mask": 0}, {"loss_weight": 0.0}]
    off += [{"training": False}, {"masked": True}, {"weight": 1, "loss": False}]
    on = [{"loss": True}, {"train": None}, {"loss_mask": 1}, {"masked": False}]
    found = chats([[TURNS[0], TURNS[1] | flag, *TURNS[2:]] for flag in off + on])
    assert targets(found) == [["d" + END]] * len(off) + [["b" + END, "d" + END]] * len(on)


def test_an_answer_in_the_prompt_is_a_target_only_if_everything_is():
    records = [{"prompt": TURNS[:3], "completion": each} for each in (TURNS[3:], "d")]
    column = ["prompt", "completion"]
    assert targets(chats(records, column=column)) == [["d" + END]] * 2
    assert targets(chats(records, column=column, train_on="all")) == [[chatml(*TURNS)]] * 2


def test_a_prompt_for_generation_leaves_off_the_last_answer():
    with logged() as lines:
        found = chats([TURNS, TURNS[:3]], train_on=None)
    assert texts(found) == [chatml(*TURNS[:3]) + HEADER] * 2
    assert not lines

    turns = [user("a"), assistant("", tool_calls=[call(1, "f")]), reply(1, "f", "r")]
    whole, cut = texts(chats([[*turns, assistant("b")], turns], train_on=None))
    assert whole == cut and "<call>f" in whole


@pytest.mark.parametrize(
    ("column", "question"),
    [
        (["instruction", "input", "output"], "a\nb"),
        (["instruction", "input"], "a\nb"),
        (["instruction", "turn"], "a"),
        (["instruction"], "a"),
    ],
)
def test_a_prompt_of_several_columns_has_no_answer_either(column, question):
    record = {"instruction": "a", "input": "b", "output": "c", "turn": [assistant("c")]}
    found = chats([record], column=column, train_on=None)
    assert texts(found) == [chatml(user(question)) + HEADER]


def test_a_last_column_that_could_be_the_answer_is_refused_in_a_prompt():
    records = [{"q": "a", "other": "b"}]
    with pytest.raises(hg.SourceError, match="'other' .* could be the answer.* column="):
        chats(records, column=["q", "other"], train_on=None)
    assert texts(chats(records, column="q", train_on=None)) == [chatml(user("a")) + HEADER]


def test_messages_may_each_be_json_and_their_parts_may_have_a_value():
    with_values = [
        each | {"content": [{"type": "text", "value": each["content"]}]} for each in TURNS
    ]
    found = chats([list(map(json.dumps, TURNS)), with_values])
    assert texts(found) == [chatml(*TURNS)] * 2


def test_transcripts_are_split_at_their_last_answer():
    records = []
    for gap in ("\n\n", "\n", " "):
        start = f"{gap}Human: a{gap}Assistant: b{gap}Human: c{gap}Assistant:"
        records += [
            {"chosen": start + " good", "rejected": start + " bad"},
            {"chosen": start + " good", "rejected": start + " bad", "prompt": start},
            {"chosen": " good", "rejected": " bad", "prompt": start},
        ]
    prompt = chatml(*TURNS[:3]) + HEADER
    expected = [[prompt, f"good{END}", "\n"], [prompt, f"bad{END}", "\n"]]
    assert pairs(records) == [expected] * len(records)


def test_an_answer_may_quote_a_speakers_name():
    quoting = "Human: x\nAssistant: y"
    start = "\n\nHuman: a\n\nAssistant: "
    records = [
        {"prompt": "a", "chosen": quoting, "rejected": "no"},
        {"chosen": start + quoting, "rejected": start + "no"},
    ]
    assert [chosen[1] for chosen, _ in pairs(records)] == [quoting + END] * 2


def test_a_pair_whose_prompt_has_another_name_is_told_to_name_it(tmp_path):
    record = {"question": "q", "chosen": "good", "rejected": "bad"}
    source = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", [record]))
    for bad in ("error", "drop"):
        with pytest.raises(hg.SourceError, match='as in prompt="question"') as error:
            hg.sources.preferences(source, bad=bad, **OPTIONS)
        assert 'bad="drop"' not in str(error.value)
    assert pairs(source, prompt="question")[0][0][0] == chatml(user("q")) + HEADER

    sound = record | {"prompt": "q"}
    only_system = {side: [system("s"), assistant(side)] for side in ("chosen", "rejected")}
    assert "prompt=" in refusal_of(pairs, [sound, only_system])


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": TURNS},
        {"messages": "plain text"},
        {"messages": [user([{"type": "image"}]), assistant("b")]},
        {"messages": [{"role": "narrator", "content": "a"}, *TURNS]},
        {"messages": [system("refused"), *TURNS]},
        {"messages": [user("a"), assistant("b", loss=0.3)]},
        {"messages": [user("a"), assistant([{"type": "text", "text": "b", "train": False}])]},
    ],
)
def test_dropping_is_not_advised_for_a_whole_kind_of_record(record):
    template = "{{ raise_exception('No') if messages[0].role == 'system' }}" + CHATML
    refusal_of(chats, [{"messages": TURNS}, record], template=template)


def test_dropping_is_advised_for_a_stray_record_but_not_for_all():
    with pytest.raises(hg.SourceError, match='has no target.*bad="drop"'):
        chats([TURNS[:1], TURNS])
    with pytest.raises(hg.SourceError, match="has no target") as error:
        chats([TURNS[:1], TURNS[:1]])
    assert 'bad="drop"' not in str(error.value)
