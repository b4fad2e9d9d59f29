"""A Hugging Face tokenizer, by either of the interfaces of `tokenizers`, 0.2x and 1.x."""

import functools
import hashlib
import itertools
import json
import numbers
import os
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError, suggest, summarise
from hostglobal.base.extras import is_a, require
from hostglobal.base.settings import is_url
from hostglobal.io.cache import hub_copies
from hostglobal.io.storage.listing import one

_FILE = "tokenizer.json"
_MOST_BYTES = 1 << 28
_PROBE = "  It's 12345.6,\tOK?\r\n\n  \u00e9 e\u0301 \ufb01 \u4e2d\u6587 \u0416\u00a0\U0001f600  "
# Pairs of texts whose joint shows whether a tokenizer adds or loses a space there.
_JOINTS = [("un", "happy"), ("Answer:", "Paris"), ("Answer: ", "Paris"), ("Answer:\n", "Paris")]
# Byte-level BPE writes each byte that does not print as a character from U+0100 on.
_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], start=256))


class Tokenizer:
    """It adds no token, and neither truncates, pads nor drops merges at random."""

    def __init__(self, text: bytes) -> None:
        library = require("tokenizers", extra="text")
        given = json.loads(text)
        self._post_processor = given.get("post_processor")
        spec = given | {"truncation": None, "padding": None, "post_processor": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        plain = json.dumps(spec, sort_keys=True)
        loaded = library.Tokenizer.from_str(plain)
        self._text = text
        added = spec.get("added_tokens") or ()
        self.added: list[str] = [token["content"] for token in added]
        self.special: list[str] = [token["content"] for token in added if token.get("special")]
        self.unknown = _unknown_token(spec["model"])
        self._is_byte_level = '"ByteLevel"' in json.dumps(spec.get("pre_tokenizer"))
        self._word_marks = [
            spec["model"].get(key) or ""
            for key in ("continuing_subword_prefix", "end_of_word_suffix")
        ]
        self._stripping = [x["content"] for x in added if x.get("lstrip") or x.get("rstrip")]
        self.strips_spaces = bool(self._stripping)  # beside some tokens
        self._major_version = library.__version__.partition(".")[0]
        self._is_compiled = hasattr(loaded, "compile")
        self._inner = loaded.compile() if self._is_compiled else loaded
        self.digest = hashlib.sha256(plain.encode()).hexdigest()
        self.largest_id: int = max(self._inner.get_vocab().values())
        self.dtype = "<u2" if self.largest_id < 1 << 16 else "<i4"

    def __reduce__(self) -> tuple[Any, ...]:
        return _parsed, (self._text,)

    @functools.cached_property
    def library_digest(self) -> str:
        """Differs between versions of `tokenizers` that may give other tokens."""
        tokens = [*self.added[:8], *self._stripping[:8]]
        found: list[Any] = []
        for text in [_PROBE, *(f"a {x} b{x}{x}  c\n{x}\n d" for x in tokens)]:
            try:
                found.append(self.encode([text])[0].tolist())
            except Exception:  # a vocabulary with no token for what it lacks
                found.append(None)
        return digest_of([self._major_version, found])

    @functools.cached_property
    def leading_ids(self) -> list[int]:
        """The tokens that the tokenizer's own settings put before a text, such as `<s>`."""
        if self._post_processor is None:
            return []

        # The library shows what the post-processor does, on a vocabulary of one word.
        word_id = self.largest_id + 1
        model = {"type": "WordLevel", "vocab": {"a": word_id}, "unk_token": "a"}
        spec = {"version": "1.0", "model": model, "post_processor": self._post_processor}
        try:
            probe = require("tokenizers", extra="text").Tokenizer.from_str(json.dumps(spec))
            if self._is_compiled:
                probe = probe.compile()
            ids = list(probe.encode("a").ids)
            leading_ids = ids[: ids.index(word_id)]
        except Exception as error:
            raise ConfigError(
                f"the tokenizer's post_processor cannot be run ({summarise(error, most=300)}), so "
                "what it puts before a text is unknown. Give bos as a token, or as None."
            ) from None
        return leading_ids

    @functools.cached_property
    def changes_text_at_joints(self) -> bool:
        """Whether two texts that are tokenized apart can read otherwise than they do together."""
        for first, second in _JOINTS:
            try:
                *apart, together = self.encode([first, second, first + second])
            except Exception:  # a vocabulary with no token for what it lacks
                continue
            if self.decode(np.concatenate(apart)) != self.decode(together):
                return True
        return False

    @functools.cached_property
    def vocabulary(self) -> dict[int, str]:
        """By id. `tokenizers` 1.x also lists an added token under a second, byte-level name."""
        found = {number: token for token, number in self._inner.get_vocab().items()}
        return found | {self._inner.token_to_id(token): token for token in self.added}

    @functools.cached_property
    def spellings(self) -> tuple[np.ndarray, np.ndarray]:
        """By id: the bytes that each token stands for, and how many those are."""
        spellings, added = np.full(self.largest_id + 1, b"", object), set(self.added)
        for number, token in self.vocabulary.items():
            spellings[number] = token.encode() if token in added else self._spelling(token)
        return spellings, np.fromiter(map(len, spellings), np.int64, len(spellings))

    def _spelling(self, token: str) -> bytes:
        token = token.removeprefix(self._word_marks[0]).removesuffix(self._word_marks[1]) or token
        if self._is_byte_level:
            return token.translate(_BYTES).encode("latin-1", "replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("\u2581", " ").encode()

    def renamed(self, names: Mapping[str, str]) -> tuple["Tokenizer", np.ndarray]:
        """One whose added tokens have other names, and for each of its ids, the id here.

        The old names are ordinary text to it, even where the model's own vocabulary has them.
        """
        spec = json.loads(self._text)
        for token in spec["added_tokens"]:
            if token["content"] in names:
                token |= {"content": names[token["content"]], "normalized": False}
        model = spec["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(x, x), score] for x, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(x, x): number for x, number in model["vocab"].items()}

        # A model that does not state its type is taken for BPE if it has the key "merges".
        if "merges" in model:
            model["merges"] = [x for x in model["merges"] if names.keys().isdisjoint(_tokens_of(x))]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]

        other = Tokenizer(json.dumps(spec).encode())
        old_names = {new: old for old, new in names.items()}
        own_ids = self._inner.get_vocab()
        ids = np.zeros(other.largest_id + 1, np.int64)
        for number, token in other.vocabulary.items():
            ids[number] = own_ids[old_names.get(token, token)]
        return other, ids

    def id_of(self, name: str, token: Any) -> int | None:
        """The id for the argument `name`, which is a token's text, its id, or None."""
        if token is None:
            return None
        if isinstance(token, str):
            if (found := self._inner.token_to_id(token)) is not None:
                return int(found)
            raise ConfigError(
                f"{name}: the tokenizer has no token {token!r}. {suggest(token, self.added)} "
                "For an ordinary token, give its id."
            )
        is_id = isinstance(token, numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= int(token) <= self.largest_id:
            raise ConfigError(
                f"{name} must be a token's text, an id from 0 to {self.largest_id}, or None, but "
                f"is {token!r}."
            )
        return int(token)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each. It uses every core."""
        if self._is_compiled:
            found = self._inner.encode_batch(texts, add_special_tokens=False)
            return [np.from_dlpack(each.ids_dlpack) for each in found]
        found = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int64) for each in found]

    def decode(self, tokens: np.ndarray) -> str:
        return str(self._inner.decode(tokens.tolist(), skip_special_tokens=False))


class SentencePiece(Tokenizer):
    """A `.model` file, by its own library, to which `</s>` in a document is ordinary text."""

    def __init__(self, text: bytes) -> None:
        self._model = model = require("sentencepiece", extra="text").SentencePieceProcessor(
            model_proto=text
        )
        pieces = {model.id_to_piece(number): number for number in range(len(model))}
        self._inner = types.SimpleNamespace(get_vocab=pieces.copy, token_to_id=pieces.get)
        self.added = self.special = [x for x, number in pieces.items() if model.is_control(number)]
        self.unknown = model.id_to_piece(model.unk_id())
        self._text = text
        self._post_processor = None  # its library adds no token unless it is asked to
        self._stripping = []
        self.strips_spaces = False
        self._major_version = "sentencepiece"
        self._is_byte_level = False
        self._word_marks = ["", ""]
        self.digest = hashlib.sha256(text).hexdigest()
        self.largest_id = len(model) - 1
        self.dtype = "<u2" if self.largest_id < 1 << 16 else "<i4"

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePiece, (self._text,)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(each, np.int64) for each in self._model.encode(list(texts))]

    def decode(self, tokens: np.ndarray) -> str:
        runs = itertools.groupby(tokens.tolist(), self._model.is_control)
        spelt = {True: lambda x: "".join(self._model.id_to_piece(x)), False: self._model.decode}
        return "".join(spelt[is_control](list(run)) for is_control, run in runs)


def _sentencepiece(content: bytes, name: str) -> Tokenizer:
    try:
        return SentencePiece(content)
    except RuntimeError:
        raise SourceError(f"{name} is not a SentencePiece model. Give one, or a {_FILE}.") from None


def _unknown_token(model: dict[str, Any]) -> str | None:
    """The token for text that a model's vocabulary lacks. Unigram gives it by its id."""
    unknown_id = model.get("unk_id")
    name: str | None = model.get("unk_token")
    if unknown_id is not None:
        name = model["vocab"][unknown_id][0]
    return name


def _tokens_of(merge: str | list[str]) -> list[str]:
    """The two tokens that a merge joins, and the one that it gives."""
    parts = merge.split(" ") if isinstance(merge, str) else merge
    return [*parts, "".join(parts)]


@functools.lru_cache(maxsize=4)
def _parsed(text: bytes) -> Tokenizer:
    return Tokenizer(text)


def load_tokenizer(given: Any) -> Tokenizer:
    """`given` is a name on the hub, the path of a tokenizer's file, or a `tokenizers.Tokenizer`."""
    require("tokenizers", extra="text")
    if is_a(given, "tokenizers", "Tokenizer"):
        return _checked(given.to_str().encode(), "the tokenizer")
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(
            f"tokenizer must be a name on the hub, the path of a {_FILE}, or a "
            f"tokenizers.Tokenizer, but is a {type(given).__name__}. Of a tokenizer from "
            "transformers, pass .backend_tokenizer."
        )
    if isinstance(given, str) and not names_a_file(given):
        return hub_copies.load(given, ".json", functools.partial(_download, given), _checked)
    is_folder = os.path.isdir(os.path.expanduser(given))
    file = one(os.path.join(given, _FILE) if is_folder else given)
    if file.size > _MOST_BYTES:
        raise SourceError(f"{file.name} has more than 256 MiB, and so is no {_FILE}.")
    if file.name.lower().endswith(".model"):
        return _sentencepiece(file.head(file.size), file.name)
    return _checked(file.head(file.size), file.name)


def names_a_file(name: str, folder: str | os.PathLike[str] = "") -> bool:
    """Rather than a model on the hub."""
    is_path = (
        is_url(name)
        or name.startswith(("/", ".", "~"))
        or name.lower().endswith((".json", ".model"))
    )
    place = os.path.join(folder, name)
    return is_path or os.path.isfile(place) or os.path.isfile(os.path.join(place, _FILE))


def folder_of(given: str | os.PathLike[str]) -> str | None:
    """Where a tokenizer's other files lie; None for a model on the hub."""
    if isinstance(given, str) and not names_a_file(given):
        return None
    path = os.fspath(given)
    return path if os.path.isdir(os.path.expanduser(path)) else os.path.dirname(path) or "."


def on_hub(name: str) -> dict[str, str | None]:
    """The library's arguments for `NAME` or `NAME@REVISION`."""
    return {"repo_id": name.partition("@")[0], "revision": name.partition("@")[2] or None}


def _download(name: str) -> bytes:
    try:
        with open(
            require("huggingface_hub", extra="text").hf_hub_download(
                **on_hub(name), filename=_FILE
            ),
            "rb",
        ) as f:
            return f.read()
    except Exception as error:
        raise SourceError(
            f"the tokenizer {name!r} is no {_FILE} or folder with one, nor on the hub "
            f"({summarise(error, most=300)}). Check the name, and HF_TOKEN if it is gated."
        ) from None


def _checked(text: bytes, name: str) -> Tokenizer:
    try:
        return _parsed(text)
    except Exception as error:
        version = require("tokenizers", extra="text").__version__
        raise SourceError(
            f"{name} cannot be loaded by tokenizers {version} ({summarise(error, most=300)}). Give "
            f"a whole {_FILE}; one that a later version saved needs that version."
        ) from None
