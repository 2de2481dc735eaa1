"""A real model, from the SDK's request to its answer."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.server import Server

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def test_greedy_chat_equals_transformers(smol):
    with Server(smol, "--kv-cache-dtype", "float32", "--kv-cache-size", "64MB") as server:
        reply = server.client.chat.completions.create(
            model=server.model, messages=MESSAGES, temperature=0, max_tokens=24
        )
    tokenizer = AutoTokenizer.from_pretrained(smol)
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=24)[0, length:]
    [choice] = reply.choices
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert choice.finish_reason == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))
