"""One face for the libraries that tokenize, and the ways in which users may name a tokenizer.

`Tokenizer` runs a `tokenizer.json`, by either of the interfaces of Hugging Face's `tokenizers`,
0.2x and 1.x. `SentencePiece` runs a `.model` file. Beside `encode`, each answers the questions that
the encoders have about it, mostly by trying it on made-up text. `load_tokenizer` opens either.
"""

import functools
import hashlib
import itertools
import json
import numbers
import os
import re
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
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

# Text of the kinds on which versions of a library might differ. Cache keys depend on it.
_PROBE = "  It's 12345.6,\tOK?\r\n\n  \u00e9 e\u0301 \ufb01 \u4e2d\u6587 \u0416\u00a0\U0001f600  "

# Pairs of texts whose joint shows whether a tokenizer adds or loses a space there.
_JOINTS = [("un", "happy"), ("Answer:", "Paris"), ("Answer: ", "Paris"), ("Answer:\n", "Paris")]

# Byte-level BPE writes each byte that does not print as a character from U+0100 on.
_UNPRINTED_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], start=256))

_SENTENCEPIECE_SPACE = "\u2581"


class Tokenizer:
    """A `tokenizer.json`. It adds no token, and neither truncates, pads nor drops merges at random.

    Attributes:
      added: The tokens that are cut out of a text before the model sees it.
      special: Those of them that are marked as special.
      unknown: The token for text that the vocabulary lacks, if there is one.
      strips_spaces: Whether any added token takes the spaces beside it.
      digest: Of all in its file that bears on its tokens.
      largest_id: Of any token.
    """

    def __init__(self, content: bytes) -> None:
        library = require("tokenizers", extra="text")
        self._content = content
        self._major_version = library.__version__.partition(".")[0]

        spec = json.loads(content)
        model = spec["model"]
        self._post_processor = spec.get("post_processor")
        spec |= {"truncation": None, "padding": None, "post_processor": None}
        if model.get("dropout"):
            model["dropout"] = None
        plain_json = json.dumps(spec, sort_keys=True)
        self.digest = hashlib.sha256(plain_json.encode()).hexdigest()

        # Version 1.x must compile a tokenizer before it encodes.
        loaded = library.Tokenizer.from_str(plain_json)
        self._is_compiled = hasattr(loaded, "compile")
        self._inner = loaded.compile() if self._is_compiled else loaded
        self.largest_id: int = max(self._inner.get_vocab().values())

        added = spec.get("added_tokens") or ()
        self.added: list[str] = [token["content"] for token in added]
        self.special: list[str] = [token["content"] for token in added if token.get("special")]
        self.unknown = _unknown_token(model)
        self._stripping = [
            token["content"] for token in added if token.get("lstrip") or token.get("rstrip")
        ]
        self.strips_spaces = bool(self._stripping)

        # How its vocabulary writes tokens.
        self._is_byte_level = '"ByteLevel"' in json.dumps(spec.get("pre_tokenizer"))
        self._subword_prefix = model.get("continuing_subword_prefix") or ""
        self._word_suffix = model.get("end_of_word_suffix") or ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _parsed, (self._content,)

    @property
    def dtype(self) -> str:
        """The type in which its tokens are stored."""
        return "<u2" if self.largest_id < 1 << 16 else "<i4"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text. It uses every core."""
        if self._is_compiled:
            encodings = self._inner.encode_batch(texts, add_special_tokens=False)
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, tokens: np.ndarray) -> str:
        """The text of some tokens, with the special ones."""
        return str(self._inner.decode(tokens.tolist(), skip_special_tokens=False))

    def id_of(self, argument: str, token: Any) -> int | None:
        """The id that an argument names, whose value is a token's text, its id, or None."""
        if token is None:
            return None
        if isinstance(token, str):
            token_id = self._inner.token_to_id(token)
            if token_id is None:
                raise ConfigError(
                    f"{argument}: the tokenizer has no token {token!r}. "
                    f"{suggest(token, self.added)} For an ordinary token, give its id."
                )
            return int(token_id)

        is_integer = isinstance(token, numbers.Integral) and not isinstance(token, bool)
        if not is_integer or not 0 <= int(token) <= self.largest_id:
            raise ConfigError(
                f"{argument} must be a token's text, an id from 0 to {self.largest_id}, or None, "
                f"but is {token!r}."
            )
        return int(token)

    @functools.cached_property
    def library_digest(self) -> str:
        """A digest that differs between versions of `tokenizers` which may give other tokens."""
        probes = [_PROBE]
        for token in [*self.added[:8], *self._stripping[:8]]:
            probes.append(f"a {token} b{token}{token}  c\n{token}\n d")

        results: list[Any] = []
        for probe in probes:
            try:
                (tokens,) = self.encode([probe])
                results.append(tokens.tolist())
            except Exception:  # a vocabulary with no token for what it lacks
                results.append(None)
        return digest_of([self._major_version, results])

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
        """Each token, by its id."""
        tokens = {token_id: token for token, token_id in self._inner.get_vocab().items()}
        # `tokenizers` 1.x also lists an added token under a second, byte-level name.
        return tokens | {self._inner.token_to_id(token): token for token in self.added}

    @functools.cached_property
    def spellings(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that each token stands for, and how many those are. Both are by id."""
        added = set(self.added)
        spellings = np.full(self.largest_id + 1, b"", object)
        for token_id, token in self.vocabulary.items():
            spellings[token_id] = token.encode() if token in added else self._spelling(token)
        return spellings, np.fromiter(map(len, spellings), np.int64, len(spellings))

    def _spelling(self, token: str) -> bytes:
        """The bytes that a token of the model's own vocabulary stands for."""
        unmarked = token.removeprefix(self._subword_prefix).removesuffix(self._word_suffix)
        if unmarked:  # otherwise it is the mark itself, such as "##" in a text
            token = unmarked
        if self._is_byte_level:
            return token.translate(_UNPRINTED_BYTES).encode("latin-1", "replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # one byte of a character that it lacks
            return bytes.fromhex(token[3:5])
        return token.replace(_SENTENCEPIECE_SPACE, " ").encode()

    def renamed(self, new_names: Mapping[str, str]) -> tuple["Tokenizer", np.ndarray]:
        """A tokenizer whose added tokens have other names, and for each of its ids, the id here.

        The old names are ordinary text to it, even where the model's own vocabulary has them.
        """
        spec = json.loads(self._content)
        for token in spec["added_tokens"]:
            if token["content"] in new_names:
                token["content"] = new_names[token["content"]]
                token["normalized"] = False
        _rename_in_model(spec["model"], new_names)
        renamed = Tokenizer(json.dumps(spec).encode())

        old_names = {new: old for old, new in new_names.items()}
        ids_by_name = self._inner.get_vocab()
        real_ids = np.zeros(renamed.largest_id + 1, np.int64)
        for token_id, token in renamed.vocabulary.items():
            real_ids[token_id] = ids_by_name[old_names.get(token, token)]
        return renamed, real_ids


class SentencePiece(Tokenizer):
    """A `.model` file, by its own library, to which `</s>` in a document is ordinary text."""

    def __init__(self, content: bytes) -> None:
        library = require("sentencepiece", extra="text")
        model = library.SentencePieceProcessor(model_proto=content)
        self._model = model
        self._content = content
        self._major_version = "sentencepiece"
        self._post_processor = None  # its library adds no token unless it is asked to
        self.digest = hashlib.sha256(content).hexdigest()

        # The methods that it inherits ask only these two things of the library's tokenizer.
        ids = {model.id_to_piece(token_id): token_id for token_id in range(len(model))}
        self._inner = types.SimpleNamespace(get_vocab=ids.copy, token_to_id=ids.get)
        self.largest_id = len(model) - 1

        self.added = [token for token, token_id in ids.items() if model.is_control(token_id)]
        self.special = self.added
        self.unknown = model.id_to_piece(model.unk_id())
        self._stripping = []
        self.strips_spaces = False

        self._is_byte_level = False
        self._subword_prefix = ""
        self._word_suffix = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePiece, (self._content,)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int64) for ids in self._model.encode(list(texts))]

    def decode(self, tokens: np.ndarray) -> str:
        # The library would print nothing for a control token.
        texts = []
        for is_control, run in itertools.groupby(tokens.tolist(), self._model.is_control):
            if is_control:
                texts += self._model.id_to_piece(list(run))
            else:
                texts.append(self._model.decode(list(run)))
        return "".join(texts)


def _unknown_token(model: dict[str, Any]) -> str | None:
    """The token for text that a model's vocabulary lacks. Unigram gives it by its id."""
    unknown_id = model.get("unk_id")
    name: str | None = model.get("unk_token")
    if unknown_id is not None:
        name = model["vocab"][unknown_id][0]
    return name


def _rename_in_model(model: dict[str, Any], new_names: Mapping[str, str]) -> None:
    """Changes the JSON of a model so that it cannot give the tokens with the old names."""
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram's
        model["vocab"] = [[new_names.get(token, token), score] for token, score in vocabulary]
    else:
        model["vocab"] = {new_names.get(token, token): id_ for token, id_ in vocabulary.items()}

    # A model that does not state its type is taken for BPE if it has the key "merges".
    if "merges" in model:
        old_names = new_names.keys()
        model["merges"] = [
            merge for merge in model["merges"] if old_names.isdisjoint(_tokens_of(merge))
        ]
    if model.get("unk_token") in new_names:
        model["unk_token"] = new_names[model["unk_token"]]


def _tokens_of(merge: str | list[str]) -> list[str]:
    """The two tokens that a merge joins, and the one that it gives."""
    parts = merge.split(" ") if isinstance(merge, str) else merge
    return [*parts, "".join(parts)]


# Finding and opening a tokenizer.


def load_tokenizer(given: Any) -> Tokenizer:
    """Opens a model's name on the hub, the path of a file, or a `tokenizers.Tokenizer`."""
    require("tokenizers", extra="text")
    if is_a(given, "tokenizers", "Tokenizer"):
        return _from_json(given.to_str().encode(), "the tokenizer")
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(
            f"tokenizer must be a name on the hub, the path of a {_FILE}, or a "
            f"tokenizers.Tokenizer, but is a {type(given).__name__}. Of a tokenizer from "
            "transformers, pass .backend_tokenizer."
        )
    if isinstance(given, str) and not names_a_file(given):
        return hub_copies.load(given, ".json", functools.partial(_download, given), _from_json)

    is_folder = os.path.isdir(os.path.expanduser(given))
    file = one(os.path.join(given, _FILE) if is_folder else given)
    if file.size > _MOST_BYTES:
        raise SourceError(f"{file.name} has more than 256 MiB, and so is no {_FILE}.")
    content = file.head(file.size)
    if file.name.lower().endswith(".model"):
        return _from_sentencepiece(content, file.name)
    return _from_json(content, file.name)


def names_a_file(name: str, folder: str | os.PathLike[str] = "") -> bool:
    """Whether a name is of a file or a folder, rather than of a model on the hub."""
    if is_url(name) or name.startswith(("/", ".", "~")):
        return True
    if name.lower().endswith((".json", ".model")):
        return True
    path = os.path.join(folder, name)
    return os.path.isfile(path) or os.path.isfile(os.path.join(path, _FILE))


def folder_of(given: str | os.PathLike[str]) -> str | None:
    """The folder that has a tokenizer's other files, or None for a model on the hub."""
    if isinstance(given, str) and not names_a_file(given):
        return None
    path = os.fspath(given)
    if os.path.isdir(os.path.expanduser(path)):
        return path
    return os.path.dirname(path) or "."


def hub_arguments(name: str) -> dict[str, str | None]:
    """The arguments of `huggingface_hub` for `NAME` or `NAME@REVISION`."""
    repository, _, revision = name.partition("@")
    return {"repo_id": repository, "revision": revision or None}


def _download(name: str) -> bytes:
    try:
        hub = require("huggingface_hub", extra="text")
        path = hub.hf_hub_download(**hub_arguments(name), filename=_FILE)
        return Path(path).read_bytes()
    except Exception as error:
        raise SourceError(
            f"the tokenizer {name!r} is no {_FILE} or folder with one, nor on the hub "
            f"({summarise(error, most=300)}). Check the name, and HF_TOKEN if it is gated."
        ) from None


def _from_json(content: bytes, name: str) -> Tokenizer:
    try:
        return _parsed(content)
    except Exception as error:
        version = require("tokenizers", extra="text").__version__
        raise SourceError(
            f"{name} cannot be loaded by tokenizers {version} ({summarise(error, most=300)}). Give "
            f"a whole {_FILE}; one that a later version saved needs that version."
        ) from None


def _from_sentencepiece(content: bytes, name: str) -> Tokenizer:
    try:
        return SentencePiece(content)
    except RuntimeError:
        raise SourceError(f"{name} is not a SentencePiece model. Give one, or a {_FILE}.") from None


# The parts of a mix often have one tokenizer, and a large one is slow to parse.
@functools.lru_cache(maxsize=4)
def _parsed(content: bytes) -> Tokenizer:
    return Tokenizer(content)
