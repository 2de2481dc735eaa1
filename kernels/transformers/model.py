"""Loads transformers' model of a checkpoint, and runs it on rows that each have their own position."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from greenroom.kernels.backend import Span
from greenroom.kernels.transformers.interface import IMPLEMENTATION, Attend, attending
from greenroom.kernels.transformers.vetting import UnservableError, check_rope, find_model_class


class Model:
    def __init__(self, folder: Path, dtype: str, device: torch.device, max_length: int) -> None:
        model_class, config = find_model_class(folder)
        check_rope(config, max_length)
        module, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are reported, and we can name them
            output_loading_info=True,
        )
        # transformers would go on with random numbers in their place.
        if missing := report["missing_keys"]:
            raise UnservableError(f"its weights lack the tensor {min(missing)}")
        if misshapen := report["mismatched_keys"]:
            raise UnservableError(f"its tensor {min(misshapen)[0]} has another shape than config.json gives")
        self.device = device
        self.dtype = dtype
        self._module = module.to(device).eval()
        self._module.set_attn_implementation(IMPLEMENTATION)
        self._picks_rows = "logits_to_keep" in inspect.signature(module.forward).parameters

    @torch.inference_mode()
    def forward(self, spans: list[Span], attend: Attend, **extra: Any) -> Tensor:
        """The logits of the spans' output rows, on the host."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for state, start, count, outputs in spans:
            tokens += state.tokens[start : start + count]
            positions += range(start, start + count)
            wanted += range(len(tokens) - outputs, len(tokens))
        ids, rows = self._send([tokens]), self._send(wanted or [0])
        with attending(attend):
            logits: Tensor = self._module(
                input_ids=ids,
                position_ids=self._send([positions]),
                # Without one, transformers would rewrite a mask's rule for the rows of packed sequences.
                attention_mask=torch.ones_like(ids),
                use_cache=False,
                **({"logits_to_keep": rows} if self._picks_rows else {}),
                **extra,
            ).logits[0]
        return (logits if self._picks_rows else logits[rows])[: len(wanted)].float().cpu()

    def own_forward(self, sequences: list[list[int]], prompt_length: int, **extra: Any) -> Tensor:
        """What transformers computes with no part of ours: the prompts, then token by token on its cache."""
        logits = self._own_forward("eager", self._send(sequences), prompt_length, extra)
        # Eager attention alone has every feature, but its scores can overflow float16, unlike ours.
        if not logits.isfinite().all() and self._module._supports_sdpa:
            return self._own_forward("sdpa", self._send(sequences), prompt_length, extra)
        return logits

    @torch.inference_mode()
    def _own_forward(self, attention: str, ids: Tensor, prompt_length: int, extra: dict[str, Any]) -> Tensor:
        self._module.set_attn_implementation(attention)
        outputs = [self._module(input_ids=ids[:, :prompt_length], use_cache=True, **extra)]
        for token in ids[:, prompt_length:].T:
            outputs.append(self._module(input_ids=token[:, None], cache=outputs[-1].cache, use_cache=True))
        self._module.set_attn_implementation(IMPLEMENTATION)
        return torch.cat([output.logits for output in outputs], dim=1).float().cpu()

    def _send(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, device=self.device)
