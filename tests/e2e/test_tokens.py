"""/tokenize, /detokenize and /tokenizer_info, against transformers."""

import pytest
import transformers

TEXT = "The licence, café 世界"
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.PreTrainedTokenizerFast.from_pretrained(tiny)


@pytest.mark.parametrize("text", [TEXT, "", "word " * 5000])
def test_a_text_goes_there_and_back_even_beyond_the_context(server, tokenizer, text):
    ids = tokenizer.encode(text)
    _, reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    strs = tokenizer.convert_ids_to_tokens(ids)
    assert reply == {"count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": strs}
    assert server.post("/detokenize", {"model": "tiny", "tokens": ids}) == (200, {"prompt": text})


@pytest.mark.parametrize("opens_turn", [True, False])
def test_a_chat_goes_through_the_template(server, tokenizer, opens_turn):
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=opens_turn)["input_ids"]
    _, reply = server.post("/tokenize", {"messages": MESSAGES, "add_generation_prompt": opens_turn})
    assert reply["tokens"] == expected


def test_the_special_tokens_and_template_are_described(server, tokenizer):
    _, info = server.get("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)


@pytest.mark.parametrize(
    ("path", "data", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, "prompt"),
        ("/tokenize", {"prompt": "a", "continue_final_message": True}, "continue_final_message"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_mistake_names_its_field(server, path, data, param):
    status, reply = server.post(path, data)
    assert (status, reply["error"]["param"]) == (400, param)
