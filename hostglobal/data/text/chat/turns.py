"""Finds the assistant's turns in a rendered outline, where no text of the user's can mislead.

The placeholders show which message is printed where. A turn starts after the first header that lies
between the previous message and its own first placeholder. It stops after an ending that lies
between its last placeholder and the next message. A message with no text has no placeholder to
narrow the search, so wherever that leaves two answers, the turn is *lost* rather than guessed.

The search runs on all the glue as one text, with one character for each placeholder. Its results
are `Place`s in the glue, which hold for every conversation that has this outline.
"""

import bisect
import dataclasses
import itertools
from typing import NamedTuple

from hostglobal.data.text.chat.delimiters import Delimiters
from hostglobal.data.text.chat.messages import ASSISTANT, Message, texts_in
from hostglobal.data.text.chat.outlines import CALL_NAME, Owner, RenderedOutline

Place = tuple[int, int]  # the number of a glue, and an offset in it

_ANY_PLACEHOLDER = "\0"


class Turn(NamedTuple):
    """What the model generates for a message. A template may print a message as several."""

    message: int
    start: Place
    stop: Place


class Turns(NamedTuple):
    """All those of an outline."""

    turns: list[Turn]
    appended: str  # to the text, to end the last turn


class LostTurnError(Exception):
    """A turn cannot be found with certainty. `sought` says what, such as the end of a message."""

    def __init__(self, sought: str) -> None:
        super().__init__(sought)
        self.sought = sought


@dataclasses.dataclass
class _Run:
    """Consecutive placeholders of one message; or a message that has none, and so no offsets."""

    message: int
    role: str
    start: int | None = None
    stop: int | None = None
    has_calls: bool = False


def find_turns(
    messages: list[Message], owners: list[Owner], rendered: RenderedOutline, delimiters: Delimiters
) -> Turns:
    """The assistant's turns. `messages` and `owners` are those of an `Outline`."""
    text = _ANY_PLACEHOLDER.join(rendered.glue)
    glue_starts = list(itertools.accumulate((len(glue) + 1 for glue in rendered.glue), initial=0))

    def place_of(offset: int) -> Place:
        glue = bisect.bisect_right(glue_starts, offset, hi=len(rendered.glue)) - 1
        return glue, offset - glue_starts[glue]

    runs = _with_blank_messages(_printed_runs(messages, owners, rendered), messages, owners)
    turns: list[Turn] = []
    appended = ""
    delimiters_used: set[str] = set()
    passed = 0  # the end of the last placeholder or header

    for i, (run, bound) in enumerate(zip(runs, _bounds_of(runs, len(text)))):
        if run.role != ASSISTANT:
            passed = run.stop or passed
            continue
        previous = runs[i - 1] if i > 0 else None
        following = runs[i + 1] if i + 1 < len(runs) else None

        headers = delimiters.headers(None if previous is None else previous.role)
        glue_before = text[passed : bound if run.start is None else run.start]
        start = passed + _end_of_header(glue_before, headers, run, previous)
        passed = run.stop or start

        ending = delimiters.ending(run.has_calls, None if following is None else following.role)
        if ending.is_added:
            (appended,) = ending.choices
            stop = len(text) + len(appended)
        else:
            stop = passed + _end_of_ending(text[passed:bound], ending.choices, run, following)

        if turns and place_of(start) < turns[-1].stop:
            raise LostTurnError(f"the start of message {run.message}")
        turns.append(Turn(run.message, place_of(start), place_of(stop)))
        delimiters_used.update(headers, ending.choices)

    # What an outline keeps of a message, such as a mark, is printed as if it were glue.
    for number, message in enumerate(messages):
        if any(delimiter in kept for kept in texts_in(message) for delimiter in delimiters_used):
            raise LostTurnError(f"what message {number}, which quotes a delimiter, is part of")
    return Turns(turns, appended)


def _end_of_header(glue: str, headers: list[str], run: _Run, previous: _Run | None) -> int:
    """Where the first header in some glue ends. Of two that start together, the longer counts."""
    present = [header for header in headers if header in glue]

    # After another's blank message, the glue has that one's delimiters too, which may be the same.
    follows_blank = previous is not None and previous.start is None and previous.role != ASSISTANT
    is_ambiguous = follows_blank and any(glue.count(header) > 1 for header in present)
    if not present or is_ambiguous:
        raise LostTurnError(f"the start of message {run.message}")

    first = min(present, key=lambda header: (glue.find(header), -len(header)))
    return glue.find(first) + len(first)


def _end_of_ending(glue: str, choices: list[str], run: _Run, following: _Run | None) -> int:
    """Where the first of the `choices` that some glue has ends."""
    stops = [glue.find(choice) + len(choice) for choice in choices if choice in glue]

    # Before a blank message, the glue has that one's ending too. If another choice comes sooner,
    # either could be this turn's.
    precedes_blank = following is not None and following.start is None
    if not stops or (precedes_blank and stops[0] > min(stops)):
        raise LostTurnError(f"the end of message {run.message}")
    return stops[0]


def _bounds_of(runs: list[_Run], text_length: int) -> list[int]:
    """For each run, where the first placeholder of any later run starts, or else the text's end."""
    bounds = []
    bound = text_length
    for run in reversed(runs):
        bounds.append(bound)
        if run.start is not None:
            bound = run.start
    return bounds[::-1]


def _printed_runs(
    messages: list[Message], owners: list[Owner], rendered: RenderedOutline
) -> list[_Run]:
    """The runs of placeholders, in the order in which they are printed."""
    runs: list[_Run] = []
    call_names_seen = set()
    stop = 0
    for number, glue_before in zip(rendered.numbers, rendered.glue):
        start = stop + len(glue_before)
        stop = start + 1
        if number in call_names_seen:  # a tool's reply may repeat the function's name
            continue

        message, part = owners[number]
        if not runs or runs[-1].message != message:
            runs.append(_Run(message, messages[message]["role"], start))
        runs[-1].stop = stop
        if part == CALL_NAME:
            call_names_seen.add(number)
            runs[-1].has_calls = True
    return runs


def _with_blank_messages(
    printed: list[_Run], messages: list[Message], owners: list[Owner]
) -> list[_Run]:
    """The `printed` runs, and between them one for each message that is printed with no text.

    A message whose text is all left out is taken not to be printed, unless it is the assistant's.
    """
    with_text = {message for message, _ in owners}
    with_printed_text = {run.message for run in printed}
    blank = []
    for number, message in enumerate(messages):
        role = message["role"]
        if number not in (with_printed_text if role == ASSISTANT else with_text):
            blank.append(_Run(number, role))

    runs = []
    waiting = blank[::-1]  # the next is last
    for run in printed:
        while waiting and waiting[-1].message < run.message:
            runs.append(waiting.pop())
        runs.append(run)
    return runs + waiting[::-1]
