"""Holds masks against `transformers`' text, on every template in TRL's wheel that prints images.

As in chat/proof.py, each text of the assistant's starts with `A` and a digit, and any other with
`U`. Image n expands to `In.` and its token, so the text shows where each one went. As a script, it
prints all.
"""

import collections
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
from tests.data.text.chat.proof import bare
from tests.data.text.images.pictures import IMAGE, picture, text
from tests.helpers import logged, outcome

ASK = user([text("U1 ask.")])
SAY = assistant([text("A1 say.")])
SAY_MORE = assistant([text("A2 say.")])
CALL = assistant([text("")], tool_calls=[call(1, "weather", city="A3 Oslo.")])
TOOLS = {"tools": [tool("weather")]}
KINDS = {
    "no image": {"messages": [ASK, SAY]},
    "one image": {"messages": [user([IMAGE, text("U1 ask.")]), SAY]},
    "several images": {"messages": [user([text("U1 ask."), IMAGE, text("U2 ask."), IMAGE]), SAY]},
    "images in later turns": {
        "messages": [
            *(user([IMAGE, text("U1 ask.")]), SAY),
            *(user([text("U2 ask."), IMAGE]), SAY_MORE),
        ]
    },
    "an image with no text": {"messages": [ASK, SAY, user([IMAGE]), SAY_MORE]},
    "an image in an answer": {
        "messages": [ASK, assistant([text("A1 say."), IMAGE, text("A2 say.")])]
    },
    "an image in a tool's reply": TOOLS
    | {"messages": [ASK, CALL, reply(1, "weather", [text("U3 rain."), IMAGE]), SAY]},
    "a reply that is only an image": TOOLS
    | {"messages": [ASK, CALL, reply(1, "weather", [IMAGE]), SAY]},
    "a prompt": {"messages": [user([IMAGE, text("U1 ask.")])], "is_prompt": True},
}


def image_count(chat):
    return sum(part == IMAGE for message in chat["messages"] for part in message["content"])


def token_in(with_image, without):
    """The tag that a template adds for an image, or None. Of several, it is the middle one."""
    if not with_image or not without:
        return None
    added = re.findall(TAG, with_image["text"])
    for tag in set(re.findall(TAG, without["text"])):
        added = [other for other in added if other != tag]
    is_a_notice = "<reminder>" in added  # that the model takes no images
    return added[len(added) // 2] if added and not is_a_notice else None


def ours(path, token, renderable):
    """For each kind, our `pieces`, or why it is refused."""

    def named(height, width):
        return f"I{height}.{token}"

    tokenizer = tokenizer_for(path.read_text())
    options = {"tokenizer": tokenizer, "template": path, "variables": NAMES}
    options |= {"images": hg.ImageSlots(token=token, expand=named), "allow": "dropped-text"}

    def tokenized(kinds, **more):
        records = []
        for kind in kinds:
            images = [picture(number + 1) for number in range(image_count(KINDS[kind]))]
            records.append({"tools": None} | KINDS[kind] | {"kind": kind, "images": images})
        found = {}
        for each in hg.sources.chats(records, keep=["kind"], **options, **more):
            each.setdefault("loss_mask", [False] * len(each["tokens"]))
            found[each["kind"]] = pieces(each, tokenizer)
        return found

    with logged():
        found = tokenized([kind for kind in renderable if kind != "a prompt"], bad="drop")
        for kind in set(renderable) - set(found):
            train_on = None if kind == "a prompt" else "assistant"
            result = outcome(lambda kind=kind, on=train_on: tokenized([kind], train_on=on))
            found[kind] = result if isinstance(result, hg.HostGlobalError) else result[kind]
    return found


def fault_in(found, kind, rendered, token, prompt):
    """What is wrong with our pieces, if anything."""
    between = rendered.split(token)
    images = [f"I{n}.{token}{rest}" for n, rest in enumerate(between[1:], start=1)]
    expected = between[0] + "".join(images)
    whole = "".join(found)
    others = found[::2]
    targets = found[1::2]
    if whole != expected and not re.fullmatch(TAG, whole.removeprefix(expected)):
        return "the text differs"
    if any(re.search(r"A\d ", x) for x in others) or any(re.search(r"[UI]\d", x) for x in targets):
        return "planted text is on the wrong side"
    if any(token in x for x in targets):
        return "an image is a target"
    if kind == "a prompt":
        return None

    # An image within an answer parts its targets in two.
    answer_count = sum(message["role"] == "assistant" for message in KINDS[kind]["messages"])
    if kind == "an image in an answer":
        targets = [targets[0] + "".join(targets[1:])]
    if len(targets) != answer_count or not all(re.search(f"({TAG})\\Z", x) for x in targets):
        return "the targets are not whole turns"
    if kind == "one image" and bare(others[0]) != bare(prompt.replace(token, f"I1.{token}")):
        return "the turn does not start where the prompt ends"
    return None


def verdicts(kinds=KINDS):
    """By kind and then by template: "right", "refused: ..." or "wrong: ...".

    A template that does not print all of a kind's images and texts must refuse it, and has none.
    """
    paths = sorted(oracle.TEMPLATES.glob("*.jinja"))
    paths = [x for x in paths if not x.stem.endswith("_training") and "image" in x.read_text()]
    chats = list(KINDS.values())
    requests = [{"template": str(path), "chats": chats, "variables": NAMES} for path in paths]

    found = collections.defaultdict(dict)
    for path, renderings in zip(paths, oracle.ask(oracle.render, requests)):
        rendered = dict(zip(KINDS, renderings))
        token = token_in(rendered["one image"], rendered["no image"])
        if token is None:
            continue
        results = ours(path, token, [kind for kind in kinds if rendered[kind]])
        for kind, result in results.items():
            theirs = rendered[kind]["text"]
            if theirs.count(token) != image_count(KINDS[kind]):
                if not isinstance(result, Exception):
                    found[kind][path.stem] = f"wrong: an image is lost, in {result}"
            elif isinstance(result, Exception):
                found[kind][path.stem] = f"refused: {result}"
            else:
                fault = fault_in(result, kind, theirs, token, rendered["a prompt"]["text"])
                found[kind][path.stem] = f"wrong: {fault}, in {result}" if fault else "right"
    return found


if __name__ == "__main__":
    for kind, by_name in verdicts().items():
        print(f"{kind}: {list(by_name.values()).count('right')} of {len(by_name)}")
        for name, verdict in by_name.items():
            if verdict != "right":
                print(f"  {name}: {verdict}")
