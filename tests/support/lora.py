"""Adapters that PEFT itself writes, and the means to run one on an engine."""

import numpy as np

from greenroom.workers.lone_sequence import LoneSequence

UNSUPPORTED = ("lm_head", "kv_b_proj", "o_a_proj")


def peft_adapter(folder, model, dtype="float32", **config):
    """Returns the model with the adapter in it. By default it has every linear layer that may have one."""
    import peft
    import torch

    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    config.setdefault("target_modules", [name for name in linear if not name.endswith(UNSUPPORTED)])
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config)).eval()
    own = [each for name, each in adapted.named_parameters() if "lora_" in name]
    torch.manual_seed(1)
    for each in own:
        each.data = torch.normal(0, 0.1, each.shape).to(getattr(torch, dtype))
    adapted.save_pretrained(folder)
    for each in own:
        each.data = each.data.float()
    return adapted


def install(engine, folder):
    """On each of its ranks. Returns the adapter's id."""
    for runner in getattr(engine, "runners", [engine.runner]):
        runner.adapters.install(prepared := runner.adapters.prepare(folder))
    return prepared.id


def logits_with(engine, id, tokens, chunk=100):
    def compute(runner):
        sequence, rows = LoneSequence(runner, engine.cache, tokens), []
        sequence.state.adapter = runner.adapters.slot(id)
        for span in sequence.spans(0, len(tokens), chunk, has_outputs=True):
            if count := len(runner.executor.run([span])[0]):
                rows.append(runner.executor.logits(count).copy())
        return rows

    if hasattr(engine, "runners"):
        return np.concatenate(engine.on_all(lambda rank: compute(engine.runners[rank]))[0])
    return np.concatenate(compute(engine.runner))
