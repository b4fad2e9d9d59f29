"""What a template writes before and after the assistant's turns, learnt from made-up ones.

A *header* runs from the previous message's text to where the model starts to generate. An *ending*
is what the model generates to stop. A *tag* is an added token, or looks like `<this>` or `[THIS]`.
"""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from hostglobal.base.errors import ConfigError
from hostglobal.data.text.chat.forms import Forms, called, lead_ins, said
from hostglobal.data.text.chat.messages import ASSISTANT, REASONING, TOOL, USER, Message
from hostglobal.data.text.chat.outlines import PLACEHOLDER, placeholder

_BEFORE, _OWN, _NEXT = map(placeholder, range(3))
_ANSWER = said(ASSISTANT, _OWN)
# The ways in which a turn may start: as the last, as an earlier one, by reasoning, or by a call.
_STARTS = [
    [_ANSWER],
    [_ANSWER, said(USER), said(ASSISTANT)],
    [said(ASSISTANT) | dict.fromkeys(REASONING[:2], _OWN)],
    [called(_OWN)],
]


class Ending(NamedTuple):
    choices: list[str]  # of which the first that is found counts
    is_added: bool = False  # the template writes none, so the only choice is appended


class Delimiters:
    """Those of one template. It raises `ConfigError` if the template's turns cannot be found.

    Attributes:
      opening: What the generation prompt has beyond the header, such as `<think>`. Where a turn
        starts so, the model does not have to generate that.
      prompt_has_header: Whether asking for a generation prompt gives the assistant's header.
    """

    def __init__(self, forms: Forms, added_tokens: Iterable[str], name: str) -> None:
        self._forms, self._name = forms, name
        tokens = sorted((x for x in added_tokens if x.strip()), key=len, reverse=True)
        tags = "|".join([*map(re.escape, tokens), r"<[^<>\s]{1,60}>", r"\[/?[A-Z_]{2,40}\]"])
        self._tag, self._unit = re.compile(tags), re.compile(rf"{tags}|\w+|.", re.DOTALL)
        self.headers = functools.cache(self._learn_headers)
        self.ending = functools.cache(self._learn_ending)
        question = [said(USER, _BEFORE)]
        self._starts = self._glues(question)
        bare, prompted = (_after(forms.probe(question, prompt=x), _BEFORE) for x in (False, True))
        if self._starts[0] is None or bare is None or prompted is None:
            raise self._refusal("does not print a user's message and then the assistant's answer")
        shared = self._common(*(each for each in self._starts if each is not None))
        self._has_prompt = bare != prompted
        self._header = self._common(shared, prompted) if self._has_prompt else shared.rstrip(" ")
        self.opening = prompted[len(self._header) :] if self._has_prompt else ""
        self.prompt_has_header = prompted.startswith(self._header.rstrip())
        adds_nothing = self._common(bare, prompted).strip() == self._header.strip()
        if self._has_prompt and (adds_nothing or re.match(r"\w", self.opening)):
            raise self._refusal("has a generation prompt that is not how it starts an answer")
        if not self._header.strip():
            raise self._refusal("writes nothing between a user's message and the answer")

    def tags_between_turns(self) -> set[str]:
        """Those that a message would need, to end its own turn and start another."""
        glues = [self._glue_to(USER, False), self._glue_to(None, False)]
        ending = {tag for glue in glues for tag in self._tag.findall(glue or "")}
        return ending.union(self._tag.findall(self._header)[:1])  # a later one may be `<think>`

    def _learn_headers(self, role: str | None) -> list[str]:
        """After a message with that role, or at the start. The longest is first."""
        if role == USER:
            return [self._from_first_tag(self._header)]
        for before in [[]] if role is None else lead_ins(role):
            glues = self._glues([] if role is None else [*before, said(role, _BEFORE)])
            found = {
                self._from_first_tag(glue.removesuffix(own))
                for glue, start in zip(glues, self._starts)
                if glue is not None and start is not None
                if glue.endswith(own := start[len(self._header) :])
            }
            if headers := sorted(filter(str.strip, found), key=len, reverse=True):
                return headers
        return []

    def _learn_ending(self, has_calls: bool, next_role: str | None) -> Ending:
        """Of a turn that a message with `next_role` follows; with None, of the last."""
        last, usual = self._glue_to(None, False) or "", self._glue_to(USER, False) or ""
        if not self._tag.search(last) and (last.strip() or not self._tag.match(usual.strip())):
            raise self._refusal("ends an answer with no token, so a model cannot learn to stop")
        if not last.strip():  # a turn ends only by the start of the next
            own = (self._glue_to(None, has_calls) or "").rstrip()
            glue = (self._glue_to(next_role or USER, has_calls) or "").removeprefix(own)
            return Ending(self._tag.findall(glue + usual)[:1], is_added=next_role is None)
        shared = self._common(usual, last).strip()
        opens_another = not self._has_prompt and len(self._tag.findall(shared)) > 1
        if self._tag.search(shared) and not (opens_another and self._ends_in_header(last)):
            choices = [self._to_last_tag(shared)]
        else:
            choices = [x for glue in (usual, last) for x in self._tag.findall(glue)[:1]]
        if has_calls:
            glues = [x for role in (TOOL, None) if (x := self._glue_to(role, True)) is not None]
            if not any(choice in glue for choice in choices for glue in glues[:1]):
                choices += self._tag.findall(self._common(*glues))[-1:] if glues else []
        return Ending(list(dict.fromkeys(choices)))

    def _ends_in_header(self, glue: str) -> bool:
        return glue.rstrip().endswith("".join(self._unit.findall(self._header.strip())[1:]))

    def _glues(self, before: list[Message]) -> list[str | None]:
        """For each of `_STARTS`, what lies between the last of `before` and the turn's own text."""
        found = []
        for start in _STARTS:
            text = self._forms.probe(before + start)
            found.append(_until(_after(text, _BEFORE) if before else text, _OWN))
        return found

    def _glue_to(self, role: str | None, has_calls: bool) -> str | None:
        """From a turn's last text to that of a message with this role, or to the very end."""
        turn = called("f", {"a": _OWN}) if has_calls else _ANSWER
        following = [] if role is None else [said(role, _NEXT)]
        rest = _after(self._forms.probe([said(USER), turn, *following]), _OWN)
        return rest if role is None else _until(rest, _NEXT)

    def _common(self, *texts: str) -> str:
        """What they all start with. It never ends within a tag or a word."""
        units = zip(*map(self._unit.findall, texts))
        return "".join(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, units))

    def _from_first_tag(self, glue: str) -> str:
        """What comes before may be quotes that close the previous message."""
        return glue[found.start() :] if (found := self._tag.search(glue)) else glue

    def _to_last_tag(self, glue: str) -> str:
        return glue[: max(found.end() for found in self._tag.finditer(glue))]

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._name} {problem}. Pass another template.")


def _after(text: str | None, mark: str) -> str | None:
    return text.rpartition(mark)[2] if text is not None and mark in text else None


def _until(text: str | None, mark: str) -> str | None:
    if text is None or mark not in text:
        return None
    return PLACEHOLDER.split(text.partition(mark)[0])[-1]
