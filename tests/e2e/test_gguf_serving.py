"""`greenroom serve model.gguf`, with nothing beside the file."""

from support.gguf_files import Type, convert, tokenizer_metadata
from support.server import Server


def chat(model):
    with Server(model, "--kv-cache-size", "16MB") as server:
        messages = [{"role": "user", "content": "Who may copy the Work?"}]
        body = {"model": server.model, "messages": messages, "max_tokens": 24, "seed": 1, "logprobs": True}
        status, reply = server.post("/v1/chat/completions", body)
    assert status == 200, reply
    return reply["choices"], reply["usage"]


def test_a_file_answers_as_the_folder_it_was_made_from(tiny, tmp_path):
    assert chat(convert(tiny, tmp_path / "model.gguf", Type.BF16)) == chat(tiny)


def test_an_unknown_pre_tokenizer_stops_the_server_with_its_name(tiny, tmp_path):
    path = convert(tiny, tmp_path / "model.gguf", metadata=tokenizer_metadata(tiny, "falcon"))
    with Server(path, wait=False) as server:
        assert server.process.wait(120) != 0
        assert "pre-tokenizer 'falcon'" in server.log()
        assert "Traceback" not in server.log()
