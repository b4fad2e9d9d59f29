"""The encoder for conversations with images.

It adds two things to the stages of encoder.py. As records are read, it finds their images and
measures them. And once a conversation is rendered, it replaces the token that the template wrote
for each image. Both are done with the modules in ../images/.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text.chat import unused_media
from hostglobal.data.text.chat.conversations import Columns
from hostglobal.data.text.chat.encoder import MOST_CHARACTERS, ConversationEncoder, Item, Text
from hostglobal.data.text.chat.formatter import Formatted
from hostglobal.data.text.chat.records import Record
from hostglobal.data.text.chat.templates import Template
from hostglobal.data.text.encoding import Batch, Encoded
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.images import files
from hostglobal.data.text.images.files import ImageError, ImageFile, Size
from hostglobal.data.text.images.folders import ShardFiles
from hostglobal.data.text.images.places import ImageFinder, Place
from hostglobal.data.text.images.slots import Expander, ImageSlots
from hostglobal.data.text.images.stored import ROW_DTYPE
from hostglobal.data.text.images.tokens import PrintingCheck, expanded, with_stand_ins
from hostglobal.data.text.tokenizer import Tokenizer


@dataclasses.dataclass
class _ItemWithImages(Item):
    """A record's conversations, with the images that they share.

    Attributes:
      sizes: For each image. One that is a file is an `ImageFile` here, until it is measured.
      stand_ins: For each conversation, the rendering of `with_stand_ins`, if it needs one.
    """

    places: list[Place] = dataclasses.field(default_factory=list)
    sizes: list[Any] = dataclasses.field(default_factory=list)
    stand_ins: list[Any] = dataclasses.field(default_factory=list)


class ImageConversationEncoder(ConversationEncoder):
    """Makes a document of each conversation, and notes the place and the size of each image."""

    def __init__(
        self,
        slots: ImageSlots,
        tokenizer: Tokenizer,
        templates: Mapping[str, Template],
        columns: Columns,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, templates, columns, **options)
        self.expander: Expander = Expander(slots, tokenizer)
        self.finder: ImageFinder = ImageFinder(slots, columns.names)
        self.key = [*self.key, self.expander.key, sorted(self._used_media)]
        self.is_cached = self.expander.key is not None
        self.has_releases = False
        self.earlier_defaults = ()
        self._token = slots.token
        self._shard_files: dict[int, ShardFiles] = {}  # of the shards that are being read
        self._other_columns = [slots.column]
        self._printing = PrintingCheck(self._formatters, slots.token, self._template_name)

    def _batches(self, shard: Shard[Dataset]) -> Iterator[Batch]:
        self._shard_files[shard.number] = ShardFiles(shard)
        try:
            yield from super()._batches(shard)
        finally:
            self._shard_files.pop(shard.number, None)

    def _item_of(self, record: Record, shard: Shard[Dataset], number: int) -> Item:
        item = super()._item_of(record, shard, number)

        # A record that seems to lack images may have them under another name.
        if not self.finder.has_own_images(record, item.conversations):
            column = self.finder.columns[0]
            used = {column.partition(".")[0], *self._used_media}
            unused_media.check_image_columns(record, column, used)
        conversations, places = self.finder.find(record, item.conversations)

        # Bytes are measured at once, so that a batch holds none of them.
        sizes: list[Size | ImageFile] = []
        for image_number, place in enumerate(places):
            value = self.finder.image_at(record.example, place)
            column = self.finder.columns[place.column]
            data_files = self._shard_files[shard.number].of_record(number, column)
            try:
                source = files.source_of(value, data_files)
                sizes.append(files.measure_bytes(source) if isinstance(source, bytes) else source)
            except ImageError as error:
                raise UnusableRecordError.of_part(f"image {image_number}", str(error)) from None
        return _ItemWithImages(conversations, item.notes, places, sizes)

    def _encode_batch(self, batch: Batch) -> Encoded:
        with_images = [item for item in batch.items if item.conversations and item.places]
        if with_images:
            self._printing.check_template()
            self._measure_files(with_images)
            self._render_stand_ins(with_images)
        encoded = super()._encode_batch(batch)

        # A bad record is empty, and has no images.
        rows = []
        counts = np.zeros(len(batch.items), np.int64)
        first_lengths = encoded.lengths[:: self.documents_per_record]
        for row in np.flatnonzero(first_lengths).tolist():
            item = batch.items[row]
            rows += [(*place, *size) for place, size in zip(item.places, item.sizes)]
            counts[row] = len(item.places)
        return encoded._replace(image_counts=counts, image_table=np.array(rows, ROW_DTYPE.base))

    def _measure_files(self, items: list[_ItemWithImages]) -> None:
        """Puts a `Size`, or an `ImageError`, in the place of each `ImageFile`."""
        unmeasured = [size for item in items for size in item.sizes if type(size) is ImageFile]
        distinct = list(dict.fromkeys(unmeasured))
        measured = dict(zip(distinct, files.measure_files(distinct)))
        for item in items:
            item.sizes = [measured.get(size, size) for size in item.sizes]

    def _render_stand_ins(self, items: list[_ItemWithImages]) -> None:
        by_item = [[with_stand_ins(chat) for chat, _ in item.conversations] for item in items]
        wanted = [chat for chats in by_item for chat in chats if chat is not None]
        rendered = iter(self._formatters.format(wanted, with_texts=False))
        for item, chats in zip(items, by_item):
            item.stand_ins = [None if chat is None else next(rendered) for chat in chats]

    def _texts_of(self, item: Item, formatted: list[Formatted | UnusableRecordError]) -> list[Text]:
        texts = super()._texts_of(item, formatted)
        if not isinstance(item, _ItemWithImages):  # it is bad
            return texts

        expansions = self._expansions(item.sizes)
        stand_ins = item.stand_ins or [None] * len(texts)
        return [self._expanded(*pair, expansions) for pair in zip(texts, stand_ins)]

    def _expansions(self, sizes: list[Size | ImageError]) -> list[str]:
        expansions = []
        characters = 0
        for image_number, size in enumerate(sizes):
            if isinstance(size, ImageError):
                raise UnusableRecordError.of_part(f"image {image_number}", str(size))
            expansions.append(self.expander.text_for(size.height, size.width))
            characters += len(expansions[-1])
            if characters > MOST_CHARACTERS:
                raise UnusableRecordError.of_record(
                    f"has images whose tokens take more than {MOST_CHARACTERS:,} characters"
                )
        return expansions

    def _expanded(self, text: Text, stand_ins: Any, expansions: list[str]) -> Text:
        # Where tokens are disguised, one swap gives the template's own, and another undoes that.
        swapped = str if text.disguised is None else text.disguised.swapped
        rendering = swapped(text.text)
        self._printing.check(rendering, len(expansions), stand_ins)
        if not expansions:
            return text
        rendering, edges = expanded(rendering, text.edges, self._token, expansions)
        return Text(swapped(rendering), edges, text.disguised)

    def _tokenize(self, texts: list[Text]) -> tuple[list[np.ndarray], np.ndarray]:
        """As a processor does, it adds the tokenizer's own first token if the template has not."""
        tokens, mask = super()._tokenize(texts)
        leading_ids = self.tokenizer.leading_ids
        if not leading_ids:
            return tokens, mask

        masks = np.split(mask, np.cumsum(list(map(len, tokens)))[:-1])
        for row, ids in enumerate(tokens):
            if len(ids) and ids[: len(leading_ids)].tolist() != leading_ids:
                tokens[row] = np.append(leading_ids, ids)
                masks[row] = np.append([False] * len(leading_ids), masks[row])
        return tokens, np.concatenate(masks)
