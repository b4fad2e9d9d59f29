"""Which of a record's values is the image for each image part of its messages.

A `Place` says where an image lies in its record, so that it can be found again without reading the
messages as a conversation. `image_at` follows one. Tokenizing takes its images through that very
function, so a place that is stored always leads to the image that was counted.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.data.examples.columns import value_in
from hostglobal.data.text.chat.conversations import Conversation
from hostglobal.data.text.chat.messages import (
    IMAGE_KEYS,
    ImagePart,
    Message,
    is_filled,
    listed,
    texts_in,
)
from hostglobal.data.text.chat.records import SYSTEM_NAMES, Record
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.images.slots import IMAGES, ImageSlots

_OF_IMAGES = 0  # the number of the column that `ImageSlots` names


class Place(NamedTuple):
    """Where an image lies in a record."""

    column: int  # among the `columns` of an `ImageFinder`
    item: int  # the number of the image in the column of images, or of the message in another
    part: int = 0  # of that message


class ImageFinder:
    """Finds the images of records whose messages are in the columns with these `names`."""

    def __init__(self, slots: ImageSlots, names: Sequence[str]) -> None:
        self._slots = slots
        self.columns = [slots.column, *names, *SYSTEM_NAMES]

    def find(
        self, record: Record, conversations: list[Conversation]
    ) -> tuple[list[Conversation], list[Place]]:
        """The conversations as a template is to see them, and the place of each of their images."""
        column = self._slots.column
        # Records need not have the default column, but another that none has is misspelt.
        value = record.get(column) if column == IMAGES else record.column(column, is_optional=True)
        count_in_column = len(_as_list(value))

        prepared = []
        places_by_side = []
        for conversation in conversations:
            messages, parts = self._with_plain_parts(conversation.chat.messages)
            chat = conversation.chat._replace(messages=messages)
            prepared.append(conversation._replace(chat=chat))
            places_by_side.append(self._places_of(parts, count_in_column, record))

        places, *of_other_sides = places_by_side
        for other in of_other_sides:
            if not self._are_the_same_images(record.example, places, other):
                raise UnusableRecordError.of_record(
                    "has other images on one side than on the other, but a pair has one list of "
                    "them. Keep the images in the prompt"
                )
        return prepared, places

    def has_own_images(self, record: Record, conversations: list[Conversation]) -> bool:
        """Whether the column, or some part, has an image."""
        if is_filled(self.image_at(record.example, Place(_OF_IMAGES, 0))):
            return True
        contents = [
            message.get("content") for chat, _ in conversations for message in chat.messages
        ]
        parts = [part for content in contents if type(content) is list for part in content]
        return any(
            self._own_place(part, record.example) for part in parts if type(part) is ImagePart
        )

    def image_at(self, example: Any, place: Place) -> Any:
        """The value at a place in a record, or None if it has none there."""
        if not isinstance(example, Mapping):
            example = {self.columns[1]: example}
        name = self.columns[place.column]
        try:
            value = value_in(example, name)
            if place.column == _OF_IMAGES:
                return _as_list(value)[place.item]
            message = listed(value, name, None)[place.item]
            if isinstance(message, str | bytes):
                message = json.loads(message)
            content = message.get("content")
            part = (message["value"] if content is None else content)[place.part]
            return next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
        except (LookupError, AttributeError, TypeError, ValueError, UnusableRecordError):
            return None

    def _with_plain_parts(self, messages: list[Message]) -> tuple[list[Message], list[ImagePart]]:
        """The messages with a plain part for each image and each marker, and what those were."""
        token = self._slots.token
        plain_messages = []
        image_parts = []
        for number, message in enumerate(messages):
            content = self._split_at_markers(message.get("content"))
            texts = []
            if type(content) is list:
                image_parts += [part for part in content if type(part) is ImagePart]
                # The token may be cut between two parts.
                texts.append("".join(part.get("text", "\0") for part in content))
                message = message | {"content": list(map(dict, content))}

            if any(token in text for text in (*texts, *texts_in(message))):
                raise UnusableRecordError.of_part(
                    f"message {number}",
                    f"has {token!r} in its text, where it would pass for an image. If it stands "
                    f"for one, pass ImageSlots(..., marker={token!r}). Otherwise mend that record, "
                    'or pass bad="drop".',
                )
            plain_messages.append(message)
        return plain_messages, image_parts

    def _split_at_markers(self, content: Any) -> Any:
        """Content with an image part for each marker. The text around those stays as it is."""
        marker = self._slots.marker
        if marker is None or content is None or (type(content) is str and marker not in content):
            return content

        if type(content) is str:
            content = [{"type": "text", "text": content}]

        parts: list[Message] = []
        for part in content:
            if marker not in part.get("text", ""):
                parts.append(part)
                continue
            for number, text in enumerate(part["text"].split(marker)):
                if number > 0:
                    parts.append(ImagePart())
                if text:
                    parts.append(part | {"text": text})
        return parts

    def _places_of(
        self, parts: list[ImagePart], count_in_column: int, record: Record
    ) -> list[Place]:
        """The column has an image for every part, or else for each that has none of its own."""
        own_places: list[Place | None] = [None] * len(parts)
        if count_in_column != len(parts):
            own_places = [self._own_place(part, record.example) for part in parts]
        if count_in_column != own_places.count(None):
            raise self._count_error(own_places.count(None), count_in_column, record)

        places = []
        taken = 0
        for part, own_place in zip(parts, own_places):
            if own_place is not None:
                places.append(own_place)
                continue
            if part.index not in (None, taken):
                raise UnusableRecordError.of_record(
                    f"has an image part with the index {part.index!r:.20}, where image {taken} "
                    f"comes. Use map to put {self._slots.column!r} in the order of the parts."
                )
            places.append(Place(_OF_IMAGES, taken))
            taken += 1
        return places

    def _own_place(self, part: ImagePart, example: Any) -> Place | None:
        """The place of the image that a part has in it, if it has one."""
        if part.origin is None or part.origin[0] not in self.columns[1:]:
            return None
        name, message_number, part_number = part.origin
        place = Place(self.columns.index(name, 1), message_number, part_number)
        return None if self.image_at(example, place) is None else place

    def _count_error(
        self, part_count: int, count_in_column: int, record: Record
    ) -> UnusableRecordError:
        column = self._slots.column
        problem = f"has {part_count} image part(s) to fill, and {count_in_column} in {column!r}"
        if not part_count and self._slots.marker is None:
            problem += (
                '. Give each image a part, {"type": "image"}. If some text in the messages stands '
                'for an image, name that, as in ImageSlots(..., marker="<image>").'
            )
        elif column not in record.column_names():
            problem += (
                f". {suggest(column, record.column_names())} Name the images' column with "
                "ImageSlots(..., column=...), or mend that record."
            )
        return UnusableRecordError.of_record(problem)

    def _are_the_same_images(self, example: Any, one: list[Place], other: list[Place]) -> bool:
        if len(one) != len(other):
            return False
        return all(
            place == other_place
            or _are_equal(self.image_at(example, place), self.image_at(example, other_place))
            for place, other_place in zip(one, other)
        )


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other)


def _as_list(value: Any) -> Sequence[Any]:
    """The value of a column of images, which may be one image alone, JSON text, or a null."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError):  # a file's name may start so too
            value = json.loads(value)
    if isinstance(value, np.ndarray):
        is_one_image = value.ndim != 1 or (value.dtype == np.uint8 and value.size > 0)
        return [value] if is_one_image else list(value)
    if isinstance(value, list | tuple):
        return value
    return [] if value is None or (isinstance(value, str) and not value) else [value]
