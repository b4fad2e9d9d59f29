"""Puts the text for each image into a rendered conversation, as a model's processor does.

The n-th token that the template wrote is taken to be for the n-th image. That holds only if the
template prints every image, and in order, so `PrintingCheck` tries both.
"""

import bisect
import re
from collections.abc import Sequence

from hostglobal.base.errors import ConfigError
from hostglobal.data.text import spans
from hostglobal.data.text.chat.formatter import Formatted, Formatters
from hostglobal.data.text.chat.forms import said
from hostglobal.data.text.chat.messages import ASSISTANT, USER, Chat, Message, is_image
from hostglobal.data.text.findings import UnusableRecordError

_STAND_IN = re.compile(r"HGIMAGE(\d+)X")


def expanded(
    text: str, edges: list[int], token: str, expansions: Sequence[str]
) -> tuple[str, list[int]]:
    """The text with each `token` replaced, and the edges of its targets, which have no image."""
    between = text.split(token)
    pieces = [between[0]]
    old_stops = []  # of each token in `text`
    growths = [0]  # of the text, once so many tokens are replaced
    image_spans = []
    old_offset = len(between[0])
    for expansion, following in zip(expansions, between[1:], strict=True):
        new_start = old_offset + growths[-1]
        image_spans.append((new_start, new_start + len(expansion)))
        old_stops.append(old_offset + len(token))
        growths.append(growths[-1] + len(expansion) - len(token))
        old_offset += len(token) + len(following)
        pieces += [expansion, following]

    new_text = "".join(pieces)
    moved = [edge + growths[bisect.bisect_right(old_stops, edge)] for edge in edges]
    gaps = [0, *moved, len(new_text)]  # the edges of what is no target
    left_out = [(start, stop) for start, stop in zip(gaps[::2], gaps[1::2]) if start < stop]
    return new_text, spans.all_but([*left_out, *image_spans], len(new_text))


def with_stand_ins(chat: Chat) -> Chat | None:
    """The conversation with a numbered text for each image, which shows the order of printing.

    It is None unless several messages have images. Those of one message keep their order.
    """
    messages = []
    messages_with_images = 0
    count = 0
    for message in chat.messages:
        if _has_an_image(message):
            messages_with_images += 1
            parts = []
            for part in message["content"]:
                parts.append(
                    {"type": "text", "text": f"HGIMAGE{count}X"} if is_image(part) else part
                )
                count += is_image(part)
            message = message | {"content": parts}
        messages.append(message)
    return chat._replace(messages=messages) if messages_with_images > 1 else None


def _has_an_image(message: Message) -> bool:
    content = message.get("content")
    return type(content) is list and any(map(is_image, content))


class PrintingCheck:
    """Checks that a template writes `token` once for each image, and in their order."""

    def __init__(self, formatters: Formatters, token: str, template_name: str) -> None:
        self._formatters = formatters
        self._token = token
        self._template_name = template_name
        self._writes_the_token = False  # until that has been tried

    def check(
        self, text: str, image_count: int, stand_ins: Formatted | UnusableRecordError | None
    ) -> None:
        """Raises unless `text` has the images. `stand_ins` is from `with_stand_ins`, rendered."""
        token_count = text.count(self._token)
        if token_count != image_count:
            self.check_template()
            raise UnusableRecordError(
                f"{self._template_name} writes {self._token!r} {token_count} time(s) for the "
                f"{image_count} image(s) of ",
                ", as when it has no place for one in a tool's reply or in an answer. Use map to "
                "move such images to a user's message, or pass another template.",
            )
        if stand_ins is None:
            return

        numbers = []
        if isinstance(stand_ins, Formatted):
            numbers = list(map(int, _STAND_IN.findall(stand_ins.text)))
        if numbers != list(range(image_count)):
            raise UnusableRecordError(
                f"{self._template_name} may print the images of ",
                " in another order than that of their parts. Use map to put the messages in the "
                "order in which they are printed, or pass another template.",
            )

    def check_template(self) -> None:
        """Raises if even a made-up question's image is not printed. No record is to blame then.

        Otherwise `bad="drop"` would leave out every record that has an image.
        """
        if self._writes_the_token:
            return
        question = said(USER, [{"type": "image"}, {"type": "text", "text": "text"}])
        chat = Chat([question, said(ASSISTANT)])
        (formatted,) = self._formatters.format([chat], with_texts=False)
        if isinstance(formatted, Formatted) and formatted.text.count(self._token) == 1:
            self._writes_the_token = True
            return

        if isinstance(formatted, Formatted):
            result = f"It prints a question with an image as {formatted.text[-300:]!r}."
        else:
            result = f"It fails: {formatted.sentence('a question with an image')}"
        raise ConfigError(
            f"{self._template_name} does not write {self._token!r} once for an image. {result} "
            "Give ImageSlots the token that it writes, or pass the template of a model that takes "
            "images."
        )
