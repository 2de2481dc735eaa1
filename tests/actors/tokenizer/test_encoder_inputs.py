import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from greenroom.actors.tokenizer.encoder import Encoder
from greenroom.actors.tokenizer.encoder_inputs import encoder_input
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.errors import RequestError
from greenroom.spec.options import ChatOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import (
    ChatPrompt,
    Generate,
    PairPrompt,
    TextOptions,
    TextPrompt,
    TokenPrompt,
)

TOKENS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "play", "##ing"]
LIMIT = 16
texts = st.lists(st.sampled_from(["a", "b", "playing", "?"]), min_size=1, max_size=20).map(" ".join)


def word_pieces():
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(TOKENS[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    return tokenizer


VOCABULARY = Vocabulary(word_pieces(), {}, None)


@given(texts, st.none() | texts, st.sampled_from([-1, 5, 6, 11]))
def test_truncation_equals_the_tokenizers_own(first, second, keep):
    oracle = word_pieces()
    oracle.enable_truncation(LIMIT if keep == -1 else keep)
    expected = oracle.encode(first, second)
    prompt = TextPrompt(first) if second is None else PairPrompt(first, second)
    assert encoder_input(VOCABULARY, prompt, TextOptions(truncate_prompt_tokens=keep), LIMIT) == (
        expected.ids,
        None if second is None else expected.type_ids.index(1),
    )


def test_truncated_token_ids_keep_their_closing_token():
    options = TextOptions(truncate_prompt_tokens=3)
    assert encoder_input(VOCABULARY, TokenPrompt([1, 3, 4, 5, 2]), options, LIMIT) == ([1, 3, 2], None)


def test_word_pieces_decode():
    assert VOCABULARY.decode([3, 5, 6]) == "a playing"


@pytest.fixture(scope="module")
def encode(tiny):
    encoder = Encoder(VOCABULARY, replace(read_checkpoint(tiny), task="embed"), ChatOptions())

    def encode(prompt):
        return encoder.encode(Generate("r", [prompt], 1, SamplingParams(), TextOptions(), 0, None), LIMIT)[0]

    return encode


def test_an_input_may_fill_the_context(encode):
    encoded = encode(TextPrompt("a " * (LIMIT - 2)))
    assert (len(encoded.token_ids), encoded.max_tokens, encoded.sampling.stop_token_ids) == (LIMIT, 0, ())


@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        (TextPrompt("a " * (LIMIT - 1)), "prompt"),
        (PairPrompt("a", "b " * 10**6), "prompt"),
        (TokenPrompt([]), "prompt"),
        (ChatPrompt(b"{}"), "messages"),
    ],
)
def test_what_an_encoder_cannot_read_is_refused(encode, prompt, field):
    with pytest.raises(RequestError) as caught:
        encode(prompt)
    assert caught.value.param == field
