"""What a template writes before and after the assistant's turns, learnt from made-up ones.

No template is known by name. Short conversations are rendered with a placeholder for each text, and
what the template writes between two placeholders, its *glue*, is compared. With ChatML:

    <|im_start|>user  QUESTION<|im_end|>  <|im_start|>assistant  ANSWER<|im_end|>  <|im_start|>...
                              '------------ header ------------'       '-ending-'

A *header* runs from the previous message's text to where the model starts to generate. It is what
all ways of starting a turn have in common with the generation prompt. An *ending* is what the model
generates to stop. It is what follows an answer both when a question comes next and when nothing
does. A *tag* is an added token, or looks like `<this>` or `[THIS]`.
"""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from hostglobal.base.errors import ConfigError
from hostglobal.data.text.chat.forms import Forms, called, lead_ins, said
from hostglobal.data.text.chat.messages import ASSISTANT, TOOL, USER, Message, with_reasoning
from hostglobal.data.text.chat.outlines import PLACEHOLDER, placeholder

# The texts of the message before a turn, of the turn itself, and of the message after it.
_BEFORE = placeholder(0)
_OWN = placeholder(1)
_NEXT = placeholder(2)

_ANSWER = said(ASSISTANT, _OWN)

# The ways in which a turn may start. Templates may write other glue for each.
_WAYS_TO_START = [
    [_ANSWER],  # as the last turn
    [_ANSWER, said(USER), said(ASSISTANT)],  # as an earlier one
    [with_reasoning(said(ASSISTANT), _OWN)],
    [called(_OWN)],
]

_LIKE_A_TAG = (r"<[^<>\s]{1,60}>", r"\[/?[A-Z_]{2,40}\]")


class Ending(NamedTuple):
    """What ends a turn."""

    choices: list[str]  # of which the first that is found counts
    is_added: bool = False  # the template writes none, so the only choice is appended


class Delimiters:
    """Those of one template. It raises `ConfigError` if the template's turns cannot be found.

    Attributes:
      headers: `_learn_headers`, remembered.
      ending: `_learn_ending`, remembered.
      opening: What the generation prompt has beyond the header, such as `<think>`. Where a turn
        starts so, the model does not have to generate that.
      prompt_has_header: Whether asking for a generation prompt gives the assistant's header.
    """

    def __init__(self, forms: Forms, added_tokens: Iterable[str], template_name: str) -> None:
        self._forms = forms
        self._template_name = template_name
        self.headers = functools.cache(self._learn_headers)
        self.ending = functools.cache(self._learn_ending)

        # Glue is compared by *units*: tags, words, and single characters.
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        any_tag = "|".join([*map(re.escape, longest_first), *_LIKE_A_TAG])
        self._tag = re.compile(any_tag)
        self._unit = re.compile(rf"{any_tag}|\w+|.", re.DOTALL)

        # What follows a question: before an answer, at the very end, and as a generation prompt.
        question = [said(USER, _BEFORE)]
        self._glues_after_user = self._glues_before_turn(question)
        unprompted = _after(forms.probe(question, prompt=False), _BEFORE)
        prompted = _after(forms.probe(question, prompt=True), _BEFORE)
        if self._glues_after_user[0] is None or unprompted is None or prompted is None:
            raise self._refusal("does not print a user's message and then the assistant's answer")

        # `self._header` is the one after a user's message. The others are worked out from it.
        shared = self._common(*(glue for glue in self._glues_after_user if glue is not None))
        self._has_prompt = unprompted != prompted
        if self._has_prompt:
            self._header = self._common(shared, prompted)
            self.opening = prompted[len(self._header) :]
            prompt_adds_nothing = self._common(unprompted, prompted).strip() == self._header.strip()
            if prompt_adds_nothing or re.match(r"\w", self.opening):
                raise self._refusal("has a generation prompt that is not how it starts an answer")
        else:
            self._header = shared.rstrip(" ")  # a space is part of the answer's first token
            self.opening = ""
        if not self._header.strip():
            raise self._refusal("writes nothing between a user's message and the answer")
        self.prompt_has_header = prompted.startswith(self._header.rstrip())

    def tags_between_turns(self) -> set[str]:
        """The tags that a message would need, to end its own turn and start another."""
        tags = set(self._first_tag(self._header))  # a later one may be `<think>`
        for next_role in (USER, None):
            tags.update(self._tag.findall(self._glue_after_turn(next_role) or ""))
        return tags

    def _learn_headers(self, previous_role: str | None) -> list[str]:
        """The headers after a message with that role, or at the start. The longest is first."""
        if previous_role == USER:
            return [self._from_first_tag(self._header)]
        if previous_role is None:
            return self._headers_after([])
        for lead_in in lead_ins(previous_role):
            headers = self._headers_after([*lead_in, said(previous_role, _BEFORE)])
            if headers:
                return headers
        return []

    def _headers_after(self, before: list[Message]) -> list[str]:
        """The headers after some made-up messages, or none if the template refuses those."""
        # After a user's message, it is known which part of each glue the model generates. It
        # generates the same after any other, so what comes before that part is the header.
        headers = set()
        for glue, glue_after_user in zip(self._glues_before_turn(before), self._glues_after_user):
            if glue is None or glue_after_user is None:
                continue
            generated = glue_after_user[len(self._header) :]
            if glue.endswith(generated):
                headers.add(self._from_first_tag(glue.removesuffix(generated)))
        return sorted(filter(str.strip, headers), key=len, reverse=True)

    def _learn_ending(self, has_calls: bool, next_role: str | None) -> Ending:
        """The ending of a turn that a message with `next_role` follows; with None, of the last."""
        at_end = self._glue_after_turn(None) or ""
        before_user = self._glue_after_turn(USER) or ""

        if not at_end.strip() and self._tag.match(before_user.strip()):
            return self._ending_by_next_turn(has_calls, next_role, before_user)
        if not self._tag.search(at_end):
            raise self._refusal("ends an answer with no token, so a model cannot learn to stop")

        # Some templates always print a generation prompt. Then what the two glues share runs on
        # into the next turn's start, and only the first tag of each is an ending.
        shared = self._common(before_user, at_end).strip()
        tag_count = len(self._tag.findall(shared))
        runs_on = not self._has_prompt and tag_count > 1 and self._ends_in_header(at_end)
        if tag_count and not runs_on:
            choices = [self._to_last_tag(shared)]
        else:
            choices = self._first_tag(before_user) + self._first_tag(at_end)

        if has_calls:
            choices += self._other_ending_of_calls(choices)
        return Ending(list(dict.fromkeys(choices)))

    def _ending_by_next_turn(
        self, has_calls: bool, next_role: str | None, before_user: str
    ) -> Ending:
        """For a template whose turns end only by the start of the next: that one's first tag."""
        closes_calls = (self._glue_after_turn(None, has_calls) or "").rstrip()
        glue = self._glue_after_turn(next_role or USER, has_calls) or ""
        choices = self._first_tag(glue.removeprefix(closes_calls) + before_user)
        return Ending(choices, is_added=next_role is None)

    def _other_ending_of_calls(self, choices: list[str]) -> list[str]:
        """The tag that ends a turn with calls, if that is none of these `choices`."""
        probed = [self._glue_after_turn(next_role, has_calls=True) for next_role in (TOOL, None)]
        glues = [glue for glue in probed if glue is not None]
        if not glues or any(choice in glues[0] for choice in choices):
            return []
        return self._tag.findall(self._common(*glues))[-1:]

    def _ends_in_header(self, glue: str) -> bool:
        """Whether glue ends as the header does, but for the unit that closes a user's message."""
        header_units = self._unit.findall(self._header.strip())
        return glue.rstrip().endswith("".join(header_units[1:]))

    # Experiments. Each gives None where the template refuses, or leaves out a placeholder.

    def _glues_before_turn(self, before: list[Message]) -> list[str | None]:
        """For each way to start, the glue from the last of `before` to the turn's own text."""
        glues = []
        for start in _WAYS_TO_START:
            text = self._forms.probe(before + start)
            if before:
                text = _after(text, _BEFORE)
            glues.append(_glue_before(text, _OWN))
        return glues

    def _glue_after_turn(self, next_role: str | None, has_calls: bool = False) -> str | None:
        """The glue from a turn's last text to a message with this role, or to the very end."""
        turn = called("f", {"a": _OWN}) if has_calls else _ANSWER
        if next_role is None:
            return _after(self._forms.probe([said(USER), turn]), _OWN)
        text = self._forms.probe([said(USER), turn, said(next_role, _NEXT)])
        return _glue_before(_after(text, _OWN), _NEXT)

    # Cutting glue.

    def _common(self, *texts: str) -> str:
        """What they all start with. It never ends within a tag or a word."""
        shared = []
        for units in zip(*map(self._unit.findall, texts)):
            if len(set(units)) > 1:
                break
            shared.append(units[0])
        return "".join(shared)

    def _first_tag(self, glue: str) -> list[str]:
        """Its first tag in a list, or none."""
        return self._tag.findall(glue)[:1]

    def _from_first_tag(self, glue: str) -> str:
        """Glue without what precedes any tag, which may be quotes that close the last message."""
        match = self._tag.search(glue)
        return glue[match.start() :] if match else glue

    def _to_last_tag(self, glue: str) -> str:
        *_, last_match = self._tag.finditer(glue)
        return glue[: last_match.end()]

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._template_name} {problem}. Pass another template.")


def _after(text: str | None, mark: str) -> str | None:
    """All that follows the last `mark`, or None if there is none."""
    if text is None or mark not in text:
        return None
    return text.rpartition(mark)[2]


def _glue_before(text: str | None, mark: str) -> str | None:
    """What precedes the first `mark`, back to any other placeholder; or None if there is none."""
    if text is None or mark not in text:
        return None
    return PLACEHOLDER.split(text.partition(mark)[0])[-1]
