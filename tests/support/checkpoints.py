"""Tiny random checkpoints, written by transformers so that their layout is the real one."""

import json
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCAB_SIZE = 403  # not a whole number of vectors
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
FAMILY_EXTRAS = {
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {"head_dim": 32, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "granitemoe": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}


def write_tokenizer(folder: Path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((Path(__file__).parents[2] / "LICENSE").read_text().split("\n"), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": SPECIALS[1], "eos_token": SPECIALS[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(
    folder: Path, family="llama", dtype="float32", shard_size="1GB", adjust=None, **overrides
):
    """Returns the transformers model that was saved. `adjust` may change its weights and buffers first."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **(SHAPE | FAMILY_EXTRAS.get(family, {}) | overrides))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # The default leaves biases at zero and norms at one, which would hide their being ignored.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
        if adjust:
            adjust(model)
        state = model.state_dict()
        for name, tensor in state.items():
            if tensor.is_floating_point():
                state[name] = tensor.to(getattr(torch, dtype))
                tensor.copy_(state[name])
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    model.save_pretrained(folder, state_dict=state, max_shard_size=shard_size)
    write_tokenizer(folder)
    return model
