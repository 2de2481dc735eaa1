import msgspec
import pytest
from tokenizers import Tokenizer, processors

from greenroom.actors.tokenizer.encoder import Encoder
from greenroom.gateway.openai.requests import ChatBody, CompletionBody
from greenroom.gateway.openai.translate import chat_request, completion_request
from greenroom.spec.checkpoint import GenerationDefaults, read_checkpoint
from greenroom.spec.errors import RequestError
from greenroom.spec.options import ChatOptions
from greenroom.spec.vocabulary import Vocabulary

LIMIT = 64


@pytest.fixture(scope="module")
def tokenizer(tiny):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(scope="module")
def encoder(tiny, tokenizer):
    return Encoder(Vocabulary(tokenizer, {}, None), read_checkpoint(tiny), ChatOptions())


def encode(encoder, **fields):
    request = completion_request(msgspec.convert(fields, CompletionBody), GenerationDefaults())
    return encoder.encode(request, LIMIT)[0]


def test_special_tokens_are_added_unless_declined(encoder):
    bare = encode(encoder, prompt="the work", add_special_tokens=False).token_ids
    assert encode(encoder, prompt="the work").token_ids == [1, *bare]


def test_the_default_length_shrinks_to_the_room_left(encoder):
    assert [encode(encoder, prompt=[5] * length).max_tokens for length in (1, 60)] == [16, 4]


@pytest.mark.parametrize(("fields", "kept"), [({}, 63), ({"max_tokens": 10}, 54), ({"min_tokens": 20}, 44)])
def test_truncating_to_fit_leaves_room_for_the_answer(encoder, fields, kept):
    encoded = encode(encoder, prompt=list(range(100)), truncate_prompt_tokens=-1, **fields)
    assert (encoded.token_ids, encoded.max_tokens) == (list(range(100 - kept, 100)), LIMIT - kept)


def test_a_huge_text_is_truncated_to_its_last_tokens(encoder, tokenizer):
    text = " ".join(f"the work {number}" for number in range(5000))
    encoded = encode(encoder, prompt=text, truncate_prompt_tokens=40, echo=True)
    assert encoded.token_ids == tokenizer.encode(text).ids[-40:]
    assert encoded.text == tokenizer.decode(encoded.token_ids)


def test_chat_without_a_template_names_the_flag(encoder):
    body = msgspec.convert({"messages": [{"role": "user", "content": "Hi"}]}, ChatBody)
    with pytest.raises(RequestError, match="--chat-template"):
        encoder.encode(chat_request(body, GenerationDefaults()), LIMIT)
