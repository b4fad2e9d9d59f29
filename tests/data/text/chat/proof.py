"""Holds the masks of every template in TRL's wheel against oracles. As a script, it prints all.

Each text of the assistant's starts with `A` and a digit, and any other with `U` and a digit. So
what must and must not be a target can be seen without knowing the template.
"""

import collections
import json
import re

import hostglobal as hg
from tests.data.text.chat import oracle
from tests.data.text.chat.conversations import (
    NAMES,
    TAG,
    assistant,
    call,
    pieces,
    reply,
    tokenizer_for,
    tool,
    user,
)
from tests.helpers import logged, outcome

TURNS = [user("U1 ask."), assistant("A1 say."), user("U2 ask."), assistant("A2 say.")]
CALLS = [call(1, "weather", city="A3 Oslo."), call(2, "time", city="A4 Rome.")]
REPLIES = [reply(1, "weather", "U3 rain."), reply(2, "time", "U4 noon.")]
TOOLS = {"tools": [tool("weather"), tool("time")]}
KINDS = {
    "one turn": {"messages": TURNS[:2]},
    "several turns": {"messages": [*TURNS, user(" U3 a\n\nb. "), assistant("\nA3 c\n\nd. ")]},
    "a system message": {"messages": [{"role": "system", "content": "U0 be kind."}, *TURNS]},
    "reasoning": {
        "messages": [
            *(TURNS[0], TURNS[1] | {"reasoning_content": "A5 hm."}),
            *(TURNS[2], TURNS[3] | {"reasoning_content": "A6 hm."}),
        ]
    },
    "reasoning in tags": {
        "messages": [
            *(TURNS[0], assistant("<think>\nA5 hm.\n</think>\n\nA1 say.")),
            *(TURNS[2], assistant("<think>\nA6 hm.\n</think>\n\nA2 say.")),
        ]
    },
    "a tool call": TOOLS | {"messages": [TURNS[0], assistant("", tool_calls=CALLS[:1])]},
    "a call and its reply": TOOLS
    | {"messages": [TURNS[0], assistant("", tool_calls=CALLS[:1]), REPLIES[0], *TURNS[1:]]},
    "two calls at once": TOOLS
    | {"messages": [TURNS[0], assistant("A0 wait.", tool_calls=CALLS), *REPLIES, TURNS[1]]},
    "other scripts": {
        "messages": [
            *(user("U1 你好 Привет."), assistant("A1 مرحبا 😀.")),
            *(user("U2 नमस्ते."), assistant("A2 こんにちは e\u0301.")),
        ]
    },
    "an answer that repeats": {"messages": [x | {"content": "U1 ask."} for x in TURNS]},
}
PLANTED = re.compile(r"[AU]\d [^.]*\.")
THINKING = r"</?think>|<\|channel>thought\n<channel\|>"


def forms_of(chat):
    """With content as text or as parts, and arguments as objects or as JSON text."""

    def in_form(message, as_parts, as_json):
        if as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        calls = json.loads(json.dumps(message.get("tool_calls", [])))
        for each in calls if as_json else ():
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        return message | ({"tool_calls": calls} if calls else {})

    forms = [(False, False), (False, True), (True, False), (True, True)]
    return [chat | {"messages": [in_form(x, *form) for x in chat["messages"]]} for form in forms]


def renders(kind, rendered):
    """Not so if a template leaves a tool's call or reply out, which is refused by default."""
    wanted = {"a tool call": "A3 ", "a call and its reply": "U3 ", "two calls at once": "A4 "}
    return wanted.get(kind, "") in rendered["text"]


def is_sound(rendered):
    """Not so if a template, given a form that it does not take, prints a `repr` or nothing."""
    return (
        bool(rendered)
        and "U1 " in rendered["text"]
        and not re.search(r"'(text|city)': '", rendered["text"])
    )


def expectations(names):
    """For each template and kind: its rendering, its twin's, and the first answer's prompt."""
    chats = [form for chat in KINDS.values() for form in forms_of(chat)]
    chats += forms_of({"messages": TURNS[:1], "is_prompt": True})
    paths = [oracle.TEMPLATES / f"{name}{x}.jinja" for name in names for x in ("", "_training")]
    requests = [
        {"template": str(x), "chats": chats, "variables": NAMES} for x in paths if x.exists()
    ]
    found = dict(zip((x["template"] for x in requests), oracle.ask(oracle.render, requests)))
    expected = {}
    for name, path, twin_path in zip(names, paths[::2], paths[1::2]):
        own, twin = found[str(path)], found.get(str(twin_path), [None] * len(chats))
        expected[name] = {
            kind: next(((own[i], twin[i]) for i in range(at, at + 4) if is_sound(own[i])), None)
            for kind, at in zip([*KINDS, "prompt"], range(0, len(chats), 4))
        }
    return expected


def masks_of(name):
    """For each kind, our `pieces`, or why it is refused."""
    path = oracle.TEMPLATES / f"{name}.jinja"
    tokenizer = tokenizer_for(path.read_text())
    options = {"tokenizer": tokenizer, "template": path, "variables": NAMES}
    options["allow"] = "dropped-text"  # so that every turn is a target
    records = [{"tools": None} | chat | {"kind": kind} for kind, chat in KINDS.items()]
    with logged():
        try:
            source = hg.sources.chats(records, bad="drop", keep=["kind"], **options)
        except (hg.ConfigError, hg.SourceError) as error:
            return dict.fromkeys(KINDS, error)
        found = {each["kind"]: pieces(each, tokenizer) for each in source}
        for record in (each for each in records if each["kind"] not in found):
            found[record["kind"]] = outcome(lambda x=record: hg.sources.chats([x], **options))
            assert isinstance(found[record["kind"]], hg.SourceError)
    return found


def fault_in(ours, kind, rendered, twin, prompt):
    """What is wrong with our pieces, if anything."""
    text, targets, others = "".join(ours), ours[1::2], ours[::2]
    if text != rendered["text"] and not re.fullmatch(TAG, text.removeprefix(rendered["text"])):
        return "the text differs"
    if any(re.search(r"A\d ", x) for x in others) or any(re.search(r"U\d ", x) for x in targets):
        return "planted text is on the wrong side"
    if any(len(PLANTED.findall(x)) != len(re.findall(r"[AU]\d ", x)) for x in ours):
        return "a text is cut"
    if len(targets) < sum(x["role"] == "assistant" for x in KINDS[kind]["messages"]):
        return "a turn is missing"
    if not all(re.search(f"({TAG})\\Z", x) for x in targets):
        return "a turn does not end with a token"
    if kind == "one turn" and bare(others[0]) != bare(prompt["text"]):
        return "the turn does not start where the prompt ends"
    if twin and twin["text"] == rendered["text"]:
        marked = [bare(text[a:b]) for a, b in twin["spans"]]
        # Some twins mark an EOS that comes after the last turn's end, and some mark no reasoning.
        if marked[-1:] == [NAMES["eos_token"]] == [ours[-1].strip()]:
            marked.pop()
        own = bare("".join(targets))
        if "".join(marked) not in (own, re.sub(r"A\dhm\.", "", own)):
            return f"the twin marks {marked}"
    return None


def told_apart(texts):
    """With a unique text for each of the repeated ones, in order."""
    unique = iter(x["content"] for x in TURNS)
    return [re.sub("U1 ask.", lambda _: next(unique), text) for text in texts]


def bare(text):
    return "".join(re.sub(THINKING, "", text).split())


def verdicts():
    """By kind and then by template: "right", "refused: ..." or "wrong: ...". A template that
    cannot render a kind has none.
    """
    paths = sorted(oracle.TEMPLATES.glob("*.jinja"))
    names = [x.stem for x in paths if not x.stem.endswith("_training")]
    found = collections.defaultdict(dict)
    for name, expected in expectations(names).items():
        masks = masks_of(name)
        for kind in (each for each in KINDS if expected[each] and renders(each, expected[each][0])):
            ours = masks[kind]
            if isinstance(ours, Exception):
                found[kind][name] = f"refused: {ours}"
                continue
            if kind == "an answer that repeats":
                (text,) = told_apart([expected[kind][0]["text"]])
                ours, expected[kind] = told_apart(ours), ({"text": text}, None)
            fault = fault_in(ours, kind, *expected[kind], expected["prompt"][0])
            found[kind][name] = f"wrong: {fault}, in {ours}" if fault else "right"
    return found


if __name__ == "__main__":
    for kind, by_name in verdicts().items():
        print(f"{kind}: {list(by_name.values()).count('right')} of {len(by_name)}")
        for name, verdict in by_name.items():
            if verdict != "right":
                print(f"  {name}: {verdict}")
