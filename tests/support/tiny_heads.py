"""Tiny random drafting heads, written by their reference libraries, which also say what each should guess.

A writer takes a folder and the transformers model that the head is for. It returns an oracle: from the known
tokens and the guesses, to each guess's logits over the model's vocabulary, and their chances or None.
"""

import copy
import sys
from unittest.mock import MagicMock, patch

import torch
import transformers
from safetensors.torch import load_file, save_file

# The library's models import a type from this module, which needs its whole training stack.
sys.modules.setdefault("speculators.train.data", MagicMock())

import speculators  # noqa: E402
from speculators.convert.mtp import converter  # noqa: E402
from speculators.models import dflash, dspark, eagle3, peagle  # noqa: E402
from speculators.proposals.greedy import GreedyTokenProposalConfig  # noqa: E402

MASK_TOKEN = 7
LAYERS = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
}


def _randomise(module):
    torch.manual_seed(1)
    for name, parameter in module.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    return module.eval().requires_grad_(False)


def _states(target, tokens, taps):
    """The last is taken before the model's norm."""
    last = []
    with torch.no_grad(), target.model.norm.register_forward_pre_hook(lambda _, x: last.append(x[0])):
        states = [*target(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([states[tap] for tap in taps], -1)


def _layers(target, model_type="llama", **shape):
    sizes = {name: getattr(target.config, name) for name in ("vocab_size", "hidden_size")}
    config = transformers.AutoConfig.for_model(
        model_type, **LAYERS | sizes | {"num_hidden_layers": 1} | shape
    )
    config._attn_implementation = "eager"
    return config


def _write(folder, target, kind, layers, own=(), absent=(), guesses=5, **switches):
    """Its embedding and LM head are copies of the model's, unless they are named as its `own`."""
    proposal = GreedyTokenProposalConfig(speculative_tokens=guesses)
    about = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[proposal],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_config(target.config, None),
    )
    vocab_size, model = target.config.vocab_size, speculators.SpeculatorModel.registry[kind]
    switches = switches if kind == "mtp" else {"draft_vocab_size": vocab_size} | switches
    head = _randomise(
        model(model.config_class(transformer_layer_config=layers, speculators_config=about, **switches))
    )
    if head.use_draft_vocab:
        chosen = torch.randperm(vocab_size)[: head.draft_vocab_size].sort().values
        marks = torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, chosen, True)
        head.load_vocab_mappings(marks, chosen - torch.arange(len(chosen)))
    elif "lm_head" not in own:
        head.lm_head.weight.copy_(target.lm_head.weight.detach())
    if "embed_tokens" not in own:
        head.embed_tokens.weight.copy_(target.model.embed_tokens.weight.detach())
    state = {name: tensor for name, tensor in head.state_dict().items() if name.split(".")[0] not in absent}
    head.save_pretrained(folder, state_dict=state)
    return head


def _widened(head, logits):
    if not head.use_draft_vocab:
        return logits.numpy()
    wide = torch.full((len(logits), len(head.t2d)), -torch.inf)
    wide[:, head.t2d] = logits
    return wide.numpy()


def _shifted(target, tokens, taps):
    """The first arguments of an EAGLE's `forward`, as the library's `shift_batch` makes them."""
    ids = torch.tensor([tokens[1:]])
    return _states(target, tokens, taps)[:, :-1], ids, torch.zeros_like(ids)


def write_eagle3(folder, target, taps=(1, 2), layers=None, **switches):
    layers = _layers(target, **layers or {})
    head = _write(folder, target, "eagle3", layers, eagle_aux_hidden_state_layer_ids=list(taps), **switches)
    extend = eagle3.core.extend_dense_mask_for_draft_tokens

    def extend_and_slide(mask, length):
        """In training a window stays where it is for the first guess. In serving it moves on with each."""
        mask = extend(mask, length)
        is_sliding = head.uses_sliding_window_attn and mask[0, 0, -1, 0].isinf()
        if is_sliding:
            depth = mask.shape[-1] // length - 1
            mask[..., :length] += torch.full((length, length), -torch.inf).tril(depth - head.sliding_window)
        return mask

    def oracle(known, guesses):
        logits = []
        with (
            patch.object(eagle3.core, "extend_dense_mask_for_draft_tokens", extend_and_slide),
            head.lm_head.register_forward_hook(lambda _, x, y: logits.append(y[0, len(known) - 2])),
        ):
            head(*_shifted(target, known + guesses, taps), ttt_steps=len(guesses))
        return _widened(head, torch.stack(logits)), None

    return oracle


def write_peagle(folder, target, taps=(1, 2), layers=None, **switches):
    switches |= {"eagle_aux_hidden_state_layer_ids": list(taps), "mask_token_id": MASK_TOKEN}
    head = _write(folder, target, "peagle", _layers(target, **layers or {}), **switches)

    def oracle(known, guesses):
        rows, later = len(known) - 1, range(1, len(guesses))
        anchors = torch.tensor([*range(rows), *(rows - 1 for _ in later)])
        depths = torch.tensor([*[0] * rows, *later])
        inputs = _shifted(target, known + guesses, taps)
        with (
            patch.object(peagle.core, "generate_cod_sample_indices", return_value=(anchors, depths)),
            patch.object(peagle.core, "compute_metrics", return_value=(0, {})) as metrics,
        ):
            head(*inputs, verifier_last_hidden_states=inputs[0][..., : head.hidden_size])
        return _widened(head, metrics.call_args.kwargs["logits"][0, rows - 1 :]), None

    return oracle


def write_dflash(folder, target, kind="dflash", taps=(1, 2), layers=None, **switches):
    """Also DSpark."""
    switches = (
        {"block_size": 6} | switches | {"aux_hidden_state_layer_ids": list(taps), "mask_token_id": MASK_TOKEN}
    )
    layers = _layers(target, **{"model_type": "qwen3", "num_hidden_layers": 2} | (layers or {}))
    head, core = (
        _write(folder, target, kind, layers, **switches),
        {"dflash": dflash, "dspark": dspark}[kind].core,
    )

    def oracle(known, guesses):
        tokens = known + guesses + [0] * head.block_size
        states, ids = _states(target, tokens, taps), torch.tensor([tokens])
        is_anchor = torch.arange(len(tokens))[None] == len(known) - 1
        with patch.object(core, "compute_metrics", return_value=(0, {})) as metrics:
            head(
                states, ids, is_anchor, states[..., : head.hidden_size], torch.zeros_like(ids), max_anchors=1
            )
        first = 0 if head.config.sample_from_anchor else 1
        rows, (logits, _, log_odds, *_) = slice(first, first + len(guesses)), metrics.call_args.args
        is_confident = kind == "dspark" and log_odds is not None
        return _widened(head, logits[0, rows]), log_odds[0, rows].sigmoid().tolist() if is_confident else None

    return oracle


def write_transformers_dflash(folder, target):
    shape = LAYERS | {"hidden_size": target.config.hidden_size, "num_hidden_layers": 2, "block_size": 6}
    windows = {name: SLIDING[name] for name in ("sliding_window", "layer_types")}
    config = transformers.MuseGlimmerAssistantConfig(
        **shape | windows, mask_token_id=MASK_TOKEN, target_layer_ids=[0, 1], attn_implementation="eager"
    )
    head = _randomise(transformers.MuseGlimmerAssistantModel(config))
    head.save_pretrained(folder)

    @torch.no_grad()
    def oracle(known, guesses):
        drafter = transformers.generation.candidate_generator.DFlashTokenCandidateGenerator(
            head, target.model.embed_tokens, target.lm_head, transformers.GenerationConfig(max_length=4096)
        )
        ids = torch.tensor([known])
        given = {"position_ids": torch.arange(len(known))[None], "attention_mask": torch.ones_like(ids)}
        _, logits = drafter.get_candidates(
            ids, given, target(ids[:, :-1], output_hidden_states=True), False, 0
        )
        return logits[0, : len(guesses)].numpy(), None

    return oracle


def _stepping_oracle(target, layer, is_normed):
    """`layer` maps states and the tokens after them to outputs. Its last output is the next state."""

    @torch.no_grad()
    def oracle(known, guesses):
        states = _states(target, known[:-1], [-1])
        states = target.model.norm(states) if is_normed else states
        for count in range(len(guesses)):
            output = layer(states, torch.tensor([known[1:] + guesses[:count]]))
            states = torch.cat([states, output[:, -1:]], 1)
        return target.lm_head(states[0, -len(guesses) :]).numpy(), None

    return oracle


def _add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    save_file(
        {name: each.clone() for name, each in (load_file(file) | tensors).items()}, file, {"format": "pt"}
    )


def write_qwen_mtp(folder, target, is_own=False):
    """With `is_own`, it is added to the model in the folder, under the names that Qwen publishes."""
    head = _write(
        folder / "head" if is_own else folder, target, "mtp", copy.deepcopy(target.config), guesses=1
    )
    if is_own:
        renames = [*converter.MTP_EXACT_REMAP.items(), *converter.MTP_PREFIX_REMAP]
        state = head.mtp_layers.state_dict(prefix="mtp_layers.")
        published = (next(n.replace(new, old) for old, new in renames if n.startswith(new)) for n in state)
        _add_tensors(folder, dict(zip(published, state.values(), strict=True)))

    def layer(states, ids):
        outputs, padded = [], torch.nn.functional.pad(ids, (1, 1))  # it skips the first and the last
        with head.mtp_layers[0].register_forward_hook(lambda _, x, y: outputs.append(y)):
            head(padded, states)
        return outputs[0]

    return _stepping_oracle(target, layer, is_normed=is_own)


def write_deepseek_mtp(folder, target):
    """It is added to the model in the folder, from where transformers reads it back by its own names."""
    from transformers.modeling_layers import MtpModel

    config, name = target.config, f"model.layers.{target.config.num_hidden_layers}."
    config.name_or_path, config.num_mtp_layers, config.mtp_mlp_layer_types = str(folder), 1, ["sparse"]
    config.dtype = torch.float32  # saving left its name
    config.mtp_layer_types = (getattr(config, "layer_types", None) or [None])[:1]
    layer = _randomise(MtpModel(target, 1).layers[0])
    layer.mtp_block.mlp.gate.e_score_correction_bias.normal_(0, 0.2)
    own = {part.removeprefix("mtp_block."): tensor for part, tensor in layer.state_dict().items()}
    _add_tensors(folder, {name + part.replace("post_norm", "shared_head.norm"): own[part] for part in own})
    target._keys_to_ignore_on_load_unexpected = [name]
    head = MtpModel.from_pretrained(target).eval()
    # GLM's layer also returns its indexer's choice, which transformers' MTP layer does not expect.
    head.layers[0].mtp_block.register_forward_hook(lambda _, x, y: y[0] if isinstance(y, tuple) else y)

    def forward(states, ids):
        return head.forward_layer(0, states, torch.arange(1, ids.shape[1] + 1)[None], None, input_ids=ids)

    return _stepping_oracle(target, forward, is_normed=True)
