"""Measure a model's perplexity on a text, and its divergence from another model."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.cli.results import result_path, show, write_json
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import WorkerOptions
from greenroom.spec.text_files import read_text

# Every command loads this module for its flags, so the functions import what is slow.
if TYPE_CHECKING:
    from greenroom.kernels.weights import Array

USAGE = "MODEL --text FILE [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("evaluation").add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="the text to predict")
    add("--against", metavar="MODEL", help="a model with the same vocabulary, loaded as stored")
    add("--context", type=integer(8), default=512, metavar="N", help="tokens in a chunk (default: 512)")
    add("--chunks", type=integer(1), metavar="N", help="the most chunks to score (default: all)")
    add("--json", type=result_path, metavar="FILE", help="write the figures")
    add_model_argument(parser)
    add_loading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from greenroom.workers.scoring import Scorer, score_chunk

    text, context = read_text(arguments.text).removesuffix("\n"), arguments.context
    checkpoint = language_model(arguments.model, arguments.revision, arguments.backend)
    chunks = split_chunks(checkpoint, text, context)[: arguments.chunks]
    base = None
    if arguments.against:
        other = language_model(arguments.against, backend=arguments.backend)
        same_size = other.config.vocab_size == checkpoint.config.vocab_size
        if not same_size or split_chunks(other, text, context)[: arguments.chunks] != chunks:
            raise SetupError(
                f"{arguments.model} and {arguments.against} have different vocabularies, or split the text "
                "differently.",
                "Compare two forms of one model, or evaluate each without --against.",
            )
        as_stored = WorkerOptions(
            device=arguments.device,
            backend=arguments.backend,
            threads=arguments.threads,
            max_model_len=context,
        )
        base = Scorer(other, as_stored, context)
    model = Scorer(checkpoint, worker_options(arguments), context)

    progress = tqdm(chunks, unit="chunk", leave=False, disable=None)
    result = summarize([score_chunk(chunk, model, base) for chunk in progress])
    show(_render(result, context))
    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name != "json"}
        write_json(arguments.json, {"settings": settings, **result})


def language_model(model: str, revision: str | None = None, backend: str | None = None) -> Checkpoint:
    checkpoint = find_checkpoint(model, revision, backend)
    if checkpoint.task != "generate":
        raise SetupError(
            f"{model} is an encoder: it predicts no next token, so it has no perplexity.",
            "Name a model that generates text.",
        )
    return checkpoint


def split_chunks(checkpoint: Checkpoint, text: str, context: int) -> list[list[int]]:
    """Whole chunks, cut as llama-perplexity cuts them: a start token takes the place of each one's first."""
    from greenroom.spec.vocabulary import load_vocabulary

    config = checkpoint.config
    if context > config.max_position_embeddings:
        raise SetupError(
            f"--context {context} is more than the model's limit, {config.max_position_embeddings}.",
            "Lower it.",
        )
    vocabulary = load_vocabulary(Path(checkpoint.path))
    marked, plain = (vocabulary.encode("a", add_special_tokens) for add_special_tokens in (True, False))
    opening = marked[:1] if marked[:1] != plain[:1] else []
    tokens = opening + vocabulary.encode(text, add_special_tokens=False)
    if len(tokens) < context:
        raise SetupError(
            f"The text has {len(tokens)} tokens, and one chunk needs {context}.",
            "Give a longer text, or lower --context.",
        )
    if max(tokens) >= config.vocab_size:
        raise SetupError(
            f"The tokenizer gives the id {max(tokens)}, but the model has {config.vocab_size} tokens.",
            "Use the tokenizer that belongs to the model.",
        )
    starts = range(0, len(tokens) - context + 1, context)
    return [opening + tokens[start + len(opening) : start + context] for start in starts]


def _mean(values: "Array") -> dict[str, float]:
    return {"value": float(values.mean()), "error": float(values.std(ddof=1)) / math.sqrt(len(values))}


def _exp_mean(values: "Array") -> dict[str, float]:
    """To first order, the error of exp(x) is exp(x) times the error of x."""
    mean = _mean(values)
    value = math.exp(mean["value"])
    return {"value": value, "error": value * mean["error"]}


def summarize(chunks: "list[dict[str, Array]]") -> dict[str, Any]:
    import numpy as np

    scores = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    if not all(np.isfinite(values).all() for values in scores.values()):
        raise SetupError(
            "A model gave logits that are not finite.", "Check its weights, or try --dtype float32."
        )
    result: dict[str, Any] = {"tokens": len(scores["loss"]), "perplexity": _exp_mean(scores["loss"])}
    if "divergence" in scores:
        result |= {
            "base_perplexity": _exp_mean(scores["base_loss"]),
            "perplexity_ratio": _exp_mean(scores["loss"] - scores["base_loss"]),
            "kl_divergence": _mean(scores["divergence"]),
            "kl_divergence_p99": {"value": float(np.percentile(scores["divergence"], 99))},
            "top_token_agreement": _mean(scores["same_top"]),
        }
    return result | {"chunk_losses": [float(chunk["loss"].mean()) for chunk in chunks]}


def _render(result: dict[str, Any], context: int) -> str:
    lines = [f"Scored {result['tokens']:,} tokens in {len(result['chunk_losses']):,} chunks of {context}"]
    for name, label, style in (
        ("perplexity", "Perplexity", ".4f"),
        ("base_perplexity", "Base perplexity", ".4f"),
        ("perplexity_ratio", "Perplexity ratio", ".5f"),
        ("kl_divergence", "KL divergence", ".6f"),
        ("kl_divergence_p99", "KL divergence, p99", ".6f"),
        ("top_token_agreement", "Same top token", ".2%"),
    ):
        if name in result:
            lines.append(f"{label:<20}" + " +/- ".join(format(part, style) for part in result[name].values()))
    return "\n".join(lines)
