import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from greenroom.actors.tokenizer.encoder import Encoded
from greenroom.actors.tokenizer.stream import StopScanner, TextStream
from greenroom.spec.sampling import SamplingParams, TokenScores
from greenroom.spec.vocabulary import Vocabulary, load_vocabulary
from greenroom.transport.messages import Output, TextOptions
from support.checkpoints import EOS, VOCAB_SIZE, write_tokenizer

WORDS = ["▁", "▁▁", "a", "b", "▁a", "▁the", "é", "▁世"]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json")), load_vocabulary(folder)


@pytest.fixture(scope="module")
def byte_fallback():
    """Laid out like Llama 2's."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer, Vocabulary(tokenizer, {}, None)


def play(vocabulary, groups, finish="length", min_tokens=0, opens_text=True, **text):
    """The text, tokens, scored tokens, finish reason and stop reason, given the tokens of each output."""
    prompt = Encoded([5], None, SamplingParams(min_tokens=min_tokens, logprobs=0), 1000, opens_text)
    stream = TextStream(vocabulary, {EOS}, "request", 0, prompt, TextOptions(**text))
    deltas, first = [], 0
    for number, group in enumerate(groups, 1):
        scores = [TokenScores(-float(first + offset), 1, [], []) for offset in range(len(group))]
        deltas.append(
            stream.advance(Output(0, first, group, finish if number == len(groups) else None, scores))
        )
        first += len(group)
        if deltas[-1].finish_reason:
            break
    return (
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.token_ids],
        [(token.id, token.logprob) for delta in deltas for token in delta.logprobs],
        deltas[-1].finish_reason,
        deltas[-1].stop_reason,
    )


def singly(ids):
    return [[token] for token in ids]


@given(ids=st.lists(st.integers(0, VOCAB_SIZE + 3), min_size=1, max_size=40), skip=st.booleans())
def test_byte_level_decoding_equals_the_tokenizers(byte_level, ids, skip):
    tokenizer, vocabulary = byte_level
    text, *_ = play(vocabulary, singly(ids), skip_special_tokens=skip)
    assert text == tokenizer.decode(ids, skip_special_tokens=skip)


@given(text=st.text(min_size=1))
def test_no_character_is_shown_in_halves(byte_level, text):
    tokenizer, vocabulary = byte_level
    assert play(vocabulary, singly(tokenizer.encode(text).ids), skip_special_tokens=False)[0] == text


# Whole characters only: after one stray byte the library gives up on the valid bytes around it too.
_CHARACTERS = st.characters(codec="utf-8").map(lambda c: [3 + b for b in c.encode()])
_PIECES = st.sampled_from([0, 1, 2, *range(259, 259 + len(WORDS))]).map(lambda token: [token])


@given(parts=st.lists(_CHARACTERS | _PIECES, min_size=1, max_size=20), skip=st.booleans())
def test_byte_fallback_decoding_equals_the_tokenizers(byte_fallback, parts, skip):
    tokenizer, vocabulary = byte_fallback
    ids = list(itertools.chain(*parts))
    opening, *_ = play(vocabulary, singly(ids), skip_special_tokens=skip)
    assert opening == tokenizer.decode(ids, skip_special_tokens=skip)
    continuing, *_ = play(vocabulary, singly(ids), opens_text=False, skip_special_tokens=skip)
    assert "b" + continuing == tokenizer.decode([tokenizer.token_to_id("b"), *ids], skip_special_tokens=skip)


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=4),
    include=st.booleans(),
    immune=st.integers(0, 4),
)
def test_the_scanner_agrees_with_brute_force(pieces, stops, include, immune):
    scanner, text, shown = StopScanner(tuple(stops), include), "", ""
    for count, piece in enumerate(pieces, 1):
        before, text = len(text), text + piece
        more, stop = scanner.feed(piece, count > immune)
        shown += more
        spans = itertools.product(range(len(text)), range(before + 1, len(text) + 1))
        matches = [(start, end) for start, end in spans if text[start:end] in stops]
        if matches and count > immune:
            start, end = min(matches)
            assert (shown, stop) == (text[: end if include else start], text[start:end])
            return
        prefixes = {stop[:length] for stop in stops for length in range(len(stop))}
        safe = min(start for start in range(len(text) + 1) if text[start:] in prefixes)
        assert (shown, scanner.held, stop) == (text[:safe], text[safe:], None)


@given(
    data=st.data(),
    text=st.text("the é世", min_size=1, max_size=30),
    stops=st.lists(st.text("the é世", min_size=1, max_size=3), max_size=3),
    finish=st.sampled_from(["stop", "length"]),
    min_tokens=st.integers(0, 8),
    include=st.booleans(),
)
def test_grouping_tokens_changes_nothing(byte_level, data, text, stops, finish, min_tokens, include):
    tokenizer, vocabulary = byte_level
    ids = tokenizer.encode(text).ids + data.draw(st.sampled_from([[], [EOS]]))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(ids)))) | {0, len(ids)})
    groups = [ids[start:end] for start, end in itertools.pairwise(cuts)]
    options = {"stop": tuple(stops), "include_stop_str_in_output": include}
    assert play(vocabulary, groups, finish, min_tokens, **options) == play(
        vocabulary, singly(ids), finish, min_tokens, **options
    )


def test_a_stop_string_cuts_the_tokens_and_scores_of_a_group(byte_level):
    tokenizer, vocabulary = byte_level
    a, b, c = map(tokenizer.token_to_id, "abc")
    scores = [(a, 0.0), (b, -1.0), (c, -2.0)]
    assert play(vocabulary, [[a, b, c, a, b, c]], stop=("bc",)) == ("a", [a, b, c], scores, "stop", "bc")
    assert play(vocabulary, [[a, b, c, a, b, c]], min_tokens=3, stop=("bc",))[0] == "abca"


def test_a_held_tail_is_shown_at_the_end_but_a_stop_token_is_not(byte_level):
    tokenizer, vocabulary = byte_level
    a, b, c = map(tokenizer.token_to_id, "abc")
    text, ids, _, finish, reason = play(vocabulary, [[a, b, c]], "stop", stop=("bx",))
    assert (text, ids, finish, reason) == ("ab", [a, b, c], "stop", c)
