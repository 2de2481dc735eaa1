"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.encoder_config import lowers_case
from greenroom.spec.errors import SetupError
from greenroom.spec.gguf_vocabulary import read_gguf_tokenizer, read_gguf_tokenizer_json
from greenroom.spec.text_files import read_json_object, read_text

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


class FrameEntry(NamedTuple):
    token_id: int | None  # None stands for the next text
    token_type: int


class _ListedToken(msgspec.Struct):
    id: int
    content: str


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, named_tokens: dict[str, str], chat_template: str | None) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.named_tokens = named_tokens  # such as eos_token, for templates
        self.chat_template = chat_template
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = {text: token_id for token_id, text in self._added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        self._decoder = tokenizer.decoder
        self._byte_level = self._decode(["a", "Ġ"]) == "a "
        self._byte_fallback = self._decode(["<0x41>"]) == "A"
        self.piece = functools.cache(self._piece)

    @property
    def eos_token_id(self) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))
        return token_id

    def eos_ids(self, checkpoint: Checkpoint) -> set[int]:
        """Every token with which the model ends an answer."""
        candidates = (*checkpoint.eos_token_ids, self.eos_token_id)
        return {token for token in candidates if token is not None and token < checkpoint.config.vocab_size}

    def to_json(self) -> str:
        """The tokenizer, as a tokenizer.json holds it."""
        return str(self._tokenizer.to_str())

    def spellings(self, token_ids: list[int]) -> list[str]:
        """The tokens as the vocabulary lists them."""
        return [self._tokenizer.id_to_token(token_id) or "" for token_id in token_ids]

    def frame(self, num_texts: int, add_special_tokens: bool) -> list[FrameEntry]:
        """How one text, or a pair, is laid out among special tokens."""
        sample = self._tokenizer.encode(
            "a", "a" if num_texts == 2 else None, add_special_tokens=add_special_tokens
        )
        frame, seen = [], set()
        for token_id, text, token_type in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if text is None or text not in seen:
                frame.append(FrameEntry(token_id if text is None else None, token_type))
                seen.add(text)
        return frame

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encoder_with_aliases(self, aliases: Mapping[int, str]) -> Callable[[str], list[int]]:
        """Encodes as if these added tokens were spelt as their aliases, and their own spelling were text."""
        twin = Tokenizer(self._tokenizer.model)  # which shares the model, and does not copy it
        twin.normalizer, twin.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        spelt = {token_id: aliases.get(token_id, token.content) for token_id, token in added.items()}
        twin.add_tokens(
            [
                AddedToken(
                    spelt[id],
                    single_word=t.single_word,
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for id, t in added.items()
            ]
        )
        # Some models list such a token among their own pieces too. It is then spelt out by characters.
        unknown = self.named_tokens.get("unk_token")
        own_ids = {
            token_id: [piece.id for character in text for piece in twin.model.tokenize(character)]
            for token_id in aliases
            if (text := self._added[token_id]) != unknown and twin.model.token_to_id(text) == token_id
        } | {twin.token_to_id(text): [token_id] for token_id, text in spelt.items()}

        def encode(text: str) -> list[int]:
            (encoding,) = twin.encode_batch_fast([text])
            return [own for token_id in encoding.ids for own in own_ids.get(token_id, (token_id,))]

        return encode

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _piece(self, token_id: int, opens_text: bool = False) -> bytes:
        """The token's bytes. At the start of a text, some tokenizers drop a word's leading space."""
        if token_id in self._added and (self._byte_level or token_id in self.special_ids):
            return str(self._added[token_id]).encode()
        token = self._tokenizer.id_to_token(token_id)
        if token is None:  # models often have more rows than the tokenizer has tokens
            return b""
        if self._byte_level:
            return b"".join(
                bytes([_BYTE_OF_CHARACTER[c]]) if c in _BYTE_OF_CHARACTER else c.encode() for c in token
            )
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)) and int(match[1], 16) >= 0x80:
            return bytes.fromhex(match[1])
        return (self._decode([token]) if opens_text else self._decode(["a", token])[1:]).encode()

    def _decode(self, tokens: list[str]) -> str:
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)


def load_vocabulary(path: Path) -> Vocabulary:
    """From a GGUF file or a model's folder."""
    return Vocabulary(*read_gguf_tokenizer(path)) if path.is_file() else _load_folder(path)


def read_tokenizer_json(checkpoint: Checkpoint) -> tuple[str, set[int]]:
    """Its vocabulary's `to_json` and `eos_ids`. Loading that is slow, and the files usually say as much."""
    path = Path(checkpoint.path)
    eos_ids = {token for token in checkpoint.eos_token_ids if token < checkpoint.config.vocab_size}
    if path.is_file():  # which has one end token for both the model and the tokenizer
        return read_gguf_tokenizer_json(path)[0], eos_ids
    if not lowers_case(path):
        with contextlib.suppress(SetupError, msgspec.DecodeError):  # loading explains these
            fields = msgspec.json.decode(read_text(path / "tokenizer.json"), type=dict[str, msgspec.Raw])
            added = msgspec.json.decode(fields.get("added_tokens", b"[]"), type=list[_ListedToken])
            own_eos = _named_tokens(path, _read_config(path)).get("eos_token")
            if any(token.content == own_eos and token.id in eos_ids for token in added):
                return msgspec.json.encode(fields | {"padding": None, "truncation": None}).decode(), eos_ids
    vocabulary = load_vocabulary(path)
    return vocabulary.to_json(), vocabulary.eos_ids(checkpoint)


def _load_folder(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    cure = (
        "Download it, or save one with transformers: AutoTokenizer.from_pretrained(...).save_pretrained(...)."
    )
    if not path.exists():
        raise SetupError(f"{folder} has no tokenizer.json.", cure)
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} is not a usable tokenizer: {error}.", cure) from None
    if lowers_case(folder):
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    config = _read_config(folder)
    return Vocabulary(tokenizer, _named_tokens(folder, config), _chat_template(folder, config))


def _read_config(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / "tokenizer_config.json", optional=True)


def _named_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    declared = read_json_object(folder / "special_tokens_map.json", optional=True) | config
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name in _SPECIAL_NAMES
        if (token := declared.get(name))
    }


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = (read_json_object(folder / "chat_template.json", optional=True) | config).get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template
