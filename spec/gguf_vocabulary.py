"""Writes a tokenizer.json from the token list and the few switches that a GGUF file keeps.

The library writes all but the tokens and merges. Giving it those is slow, and a worker wants only the text.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from greenroom.spec.errors import SetupError
from greenroom.spec.gguf_header import REDOWNLOAD, read_header

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # how SentencePiece writes one
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Splitter(NamedTuple):
    """How text is cut into the words that merges never cross. A file gives only its name."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # text is first brought to Unicode's NFC


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LETTERS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3_WORDS = rf"{_LETTERS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2_WORDS = rf"{_LETTERS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_SPLITTERS = {
    "default": _Splitter((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": _Splitter((_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitter((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Splitter((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitter((_QWEN2_WORDS,), composes=True)),
    "tekken": _Splitter((_TEKKEN_WORDS,), whole_words=True, adds_bos=True),
}


def read_gguf_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, str], str | None]:
    """The tokenizer, its named tokens, and the chat template."""
    text, named, chat_template = read_gguf_tokenizer_json(path)
    with _explaining_faults(path):
        return Tokenizer.from_str(text), named, chat_template


def read_gguf_tokenizer_json(path: Path) -> tuple[str, dict[str, str], str | None]:
    metadata = read_header(path).metadata
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    with _explaining_faults(path):
        tokens = fields["tokens"]
        named = {
            name: tokens[fields[key]]
            for name, key in _NAMED_IDS.items()
            if 0 <= fields.get(key, -1) < len(tokens)
        }
        return _write_json(fields, named, path), named, metadata.get("tokenizer.chat_template")


@contextmanager
def _explaining_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except KeyError as error:
        raise SetupError(
            f"{path} lacks {_PREFIX}{error.args[0]}.", "Use a file that includes its tokenizer."
        ) from None
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} has no usable tokenizer: {error}.", REDOWNLOAD) from None


def _write_json(fields: dict[str, Any], named: dict[str, str], path: Path) -> str:
    tokens = fields["tokens"]
    kinds = fields.get("token_type") or [_Kind.NORMAL] * len(tokens)
    ids: dict[str, int] = {}
    for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if kind != _Kind.UNUSED:  # these only pad the list to the embedding's height
            ids.setdefault(token, index)

    if fields["model"] == "gpt2":
        splitter = _find_splitter(fields.get("pre", "default"), path)
        tokenizer, adds_bos = _byte_level(splitter), splitter.adds_bos
        merges = [merge.partition(" ")[::2] for merge in fields["merges"]]
    elif fields["model"] == "llama":
        tokenizer, adds_bos = _sentencepiece(ids, kinds, fields), True
        merges = _merges_by_score(ids, kinds, fields["scores"])
    else:
        raise SetupError(
            f"{path} has a tokenizer of the kind {fields['model']!r}, which Greenroom does not support.",
            "Use a file with a 'gpt2' or 'llama' tokenizer, or the model's safetensors form.",
        )

    before = ["bos_token"] if fields.get("add_bos_token", adds_bos) and "bos_token" in named else []
    after = ["eos_token"] if fields.get("add_eos_token") and "eos_token" in named else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, fields[_NAMED_IDS[name]]) for name in before + after],
    )

    described = msgspec.json.decode(tokenizer.to_str())
    described["model"] |= {"vocab": ids, "merges": merges}
    literal = {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}
    as_spelt = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    described["added_tokens"] = [
        {"id": index, "content": token, "special": kinds[index] != _Kind.USER_DEFINED} | as_spelt
        for token, index in ids.items()
        if kinds[index] in literal
    ]
    return msgspec.json.encode(described).decode()


def _find_splitter(name: str, path: Path) -> _Splitter:
    if name not in _SPLITTERS:
        raise SetupError(
            f"{path} needs the pre-tokenizer {name!r}, which Greenroom does not support.",
            f"Use the model's safetensors form, or a file with one of: {', '.join(_SPLITTERS)}.",
        )
    return _SPLITTERS[name]


def _byte_level(splitter: _Splitter) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=splitter.whole_words))
    if splitter.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _merges_by_score(ids: dict[str, int], kinds: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored token: BPE, with merges in that order."""
    pieces = {token: scores[index] for token, index in ids.items() if kinds[index] == _Kind.NORMAL}
    # Runs of spaces share one score, and a tie goes to the leftmost pair, whose left half is the longest.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in pieces.items()
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]


def _sentencepiece(ids: dict[str, int], kinds: list[int], fields: dict[str, Any]) -> Tokenizer:
    unknown = next((token for token, index in ids.items() if kinds[index] == _Kind.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
