"""Real templates that leave text out, and records' variables, beside `transformers`."""

import pytest

import hostglobal as hg
from tests.data.text.chat import oracle
from tests.data.text.chat.chatml import END
from tests.data.text.chat.conversations import NAMES, assistant, pieces, tokenizer_for, user
from tests.data.text.chat.proof import KINDS, TURNS
from tests.helpers import logged

CALLING = KINDS["a call and its reply"]
LAST_ANSWER = "<think>\nA6 hm.\n</think>\n\nA2 say." + END


def found(name, records, source=hg.sources.chats, **options):
    """The `pieces` of each record under TRL's template of that name; of a pair, the chosen's."""
    path = oracle.TEMPLATES / f"{name}.jinja"
    tokenizer = tokenizer_for(path.read_text())
    examples = source(records, tokenizer=tokenizer, template=path, variables=NAMES, **options)
    return [pieces(each.get("chosen", each), tokenizer) for each in examples]


@pytest.mark.parametrize(
    ("name", "record", "options", "lost"),
    [
        ("smollm2", CALLING, {}, "tool calls"),
        ("smollm2", CALLING, {"train_on": "last"}, "tool calls"),
        ("smollm2", CALLING, {"train_on": None}, "tool calls"),
        ("smollm2", CALLING | {"messages": TURNS}, {}, "the schemas of tools"),
        ("smollm2", KINDS["reasoning"], {}, "reasoning"),
        ("phi3_5", {"messages": [*TURNS[:2], CALLING["messages"][2], *TURNS[2:]]}, {}, "tool mess"),
    ],
)
def test_a_record_that_loses_text_is_bad_unless_that_is_allowed(name, record, options, lost):
    records = [{"messages": TURNS}, record]
    with pytest.raises(
        hg.SourceError, match=f'out {lost}.*example 1.*allow="dropped-text"'
    ) as error:
        found(name, records, **options)
    assert 'bad="drop"' not in str(error.value)

    with logged() as lines:
        assert len(found(name, records, allow="dropped-text", **options)) == 2
    assert len(lines) == 1 and lost in lines[0]


def test_a_template_that_prints_calls_needs_no_allowance_and_a_bad_record_can_be_dropped():
    with logged() as lines:
        (whole,) = found("qwen3", [CALLING])
    assert "A3 Oslo." in whole[1] and not lines
    with logged() as lines:
        assert len(found("smollm2", [CALLING, {"messages": TURNS}], bad="drop")) == 1
    assert "1 of 2 records are dropped" in lines[0]


def test_an_earlier_turn_that_loses_its_reasoning_is_no_target():
    only_last = {"messages": [*TURNS[:3], TURNS[3] | {"reasoning_content": "A6 hm."}]}
    records = [KINDS["reasoning"], KINDS["reasoning in tags"], only_last]
    with logged() as lines:
        default = found("qwen3", records)
    assert not lines
    both = ["A1 say." + END, LAST_ANSWER]
    assert [each[1::2] for each in default] == [[LAST_ANSWER], [LAST_ANSWER], both]

    with logged():
        allowed = found("qwen3", records, allow="dropped-text")
    assert [each[1::2] for each in allowed] == [both] * 3


def test_a_pair_may_lose_the_reasoning_of_its_prompt_but_not_of_its_answer():
    messages = KINDS["reasoning"]["messages"]
    in_prompt = {"prompt": messages[:3], "chosen": "good", "rejected": "bad"}
    in_answer = in_prompt | {"chosen": messages[3:]}
    assert found("smollm2", [in_prompt], hg.sources.preferences)[0][1] == "good" + END
    with pytest.raises(hg.SourceError, match="leaves out reasoning, as in message 3"):
        found("smollm2", [in_answer], hg.sources.preferences)


def test_a_records_variables_give_the_text_of_transformers():
    messages = [user("a"), assistant("b")]
    settings = [{"enable_thinking": False}, {"enable_thinking": True}]
    request = {"template": str(oracle.TEMPLATES / "qwen3.jinja")}
    request["chats"] = [{"messages": messages}, {"messages": messages[:1], "is_prompt": True}]
    expected = oracle.ask(oracle.render, [request | {"variables": each} for each in settings])

    records = [{"messages": messages, "chat_template_kwargs": each} for each in settings]
    trained = found("qwen3", records)
    prompts = found("qwen3", records, train_on=None)
    for ours, our_prompt, (whole, prompt) in zip(trained, prompts, expected, strict=True):
        assert "".join(ours) == whole["text"]
        assert our_prompt == ours[:1] == [prompt["text"]]
    assert prompts[0] != prompts[1]
