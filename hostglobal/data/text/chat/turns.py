"""Finds the assistant's turns in a rendered outline, where no text of the user's can mislead."""

import bisect
import dataclasses
import itertools
from typing import NamedTuple

from hostglobal.data.text.chat.delimiters import Delimiters
from hostglobal.data.text.chat.messages import ASSISTANT, Message, texts_in
from hostglobal.data.text.chat.outlines import CALL_NAME, Owner, Rendered

Place = tuple[int, int]  # the number of a glue, and an offset in it
_TEXT = "\0"  # stands for any placeholder


class Turn(NamedTuple):
    """What the model generates for a message. A template may print a message as several."""

    message: int
    start: Place
    stop: Place


class Turns(NamedTuple):
    turns: list[Turn]
    appended: str  # to the text, to end the last turn


class LostTurnError(Exception):
    """Its message says what cannot be found."""


@dataclasses.dataclass
class _Run:
    """Consecutive placeholders of one message; or a message that has none, with no `first`."""

    message: int
    first: int | None = None  # where they start
    last: int | None = None  # and end
    has_calls: bool = False


def find_turns(
    messages: list[Message], owners: list[Owner], rendered: Rendered, delimiters: Delimiters
) -> Turns:
    """`messages` and `owners` are those of an `Outline`."""
    text, runs = _TEXT.join(rendered.glue), _runs(messages, owners, rendered)
    glue_starts = list(itertools.accumulate((len(x) + 1 for x in rendered.glue), initial=0))
    roles = [messages[run.message]["role"] for run in runs]
    bounds = [len(text)]  # for each run, where the next placeholder starts
    for run in reversed(runs[1:]):
        bounds.append(bounds[-1] if run.first is None else run.first)
    turns, appended, used = list[Turn](), "", set[str]()
    seen = 0  # the end of the last placeholder or header

    def place(offset: int) -> Place:
        glue = bisect.bisect_right(glue_starts, offset, hi=len(rendered.glue)) - 1
        return glue, offset - glue_starts[glue]

    for i, (run, bound) in enumerate(zip(runs, reversed(bounds))):
        if roles[i] != ASSISTANT:
            seen = run.last or seen
            continue
        is_last = i + 1 == len(runs)
        headers = delimiters.headers(roles[i - 1] if i else None)
        before = text[seen : bound if run.first is None else run.first]
        found = [(before.find(x), -len(x)) for x in headers if x in before]
        follows_empty = i and runs[i - 1].first is None and roles[i - 1] != ASSISTANT
        if not found or (follows_empty and any(before.count(x) > 1 for x in headers)):
            raise LostTurnError(f"the start of message {run.message}")
        start = seen + min(found)[0] - min(found)[1]
        seen = run.last or start
        ending = delimiters.ending(run.has_calls, None if is_last else roles[i + 1])
        after = text[seen:bound]
        stops = [seen + after.find(x) + len(x) for x in ending.choices if x in after]
        if ending.is_added:
            (appended,) = ending.choices
            stops = [len(text) + len(appended)]
        if not stops or (not is_last and runs[i + 1].first is None and stops[0] > min(stops)):
            raise LostTurnError(f"the end of message {run.message}")
        if turns and place(start) < turns[-1].stop:
            raise LostTurnError(f"the start of message {run.message}")
        turns.append(Turn(run.message, place(start), place(stops[0])))
        used |= {*headers, *ending.choices}
    for number, message in enumerate(messages):
        if any(x in left for left in texts_in(message) for x in used):
            raise LostTurnError(f"what message {number}, which quotes a delimiter, is part of")
    return Turns(turns, appended)


def _runs(messages: list[Message], owners: list[Owner], rendered: Rendered) -> list[_Run]:
    """In the order in which they are printed. A message whose text is all dropped has none, unless
    it is the assistant's.
    """
    printed, named, at = list[_Run](), set[int](), -1
    for number, glue in zip(rendered.numbers, rendered.glue):
        at += len(glue) + 1
        message, part = owners[number]
        if number in named:  # a tool's reply may repeat the function's name
            continue
        if not printed or printed[-1].message != message:
            printed.append(_Run(message, at))
        printed[-1].last = at + 1
        if part == CALL_NAME:
            named.add(number)
            printed[-1].has_calls = True
    have_text, are_printed = {x for x, _ in owners}, {run.message for run in printed}
    blank = {
        number
        for number, message in enumerate(messages)
        if number not in (are_printed if message["role"] == ASSISTANT else have_text)
    }
    runs, waiting = list[_Run](), sorted(blank, reverse=True)
    for run in printed:
        while waiting and waiting[-1] < run.message:
            runs.append(_Run(waiting.pop()))
        runs.append(run)
    return runs + [_Run(number) for number in reversed(waiting)]
