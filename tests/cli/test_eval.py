import json
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, processors

from greenroom.cli.main import main
from support.checkpoints import write_checkpoint
from support.gguf_files import convert

TEXT = Path(__file__).parents[2] / "LICENSE"


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    def run(model, *flags, text=TEXT):
        out = tmp_path / "result.json"
        arguments = ["eval", model, "--text", text, "--json", out, "--threads", 1, *flags]
        monkeypatch.setattr(sys, "argv", ["greenroom", *map(str, arguments)])
        main()
        return json.loads(out.read_text())

    return run


def oracle(model, folder, context, count):
    """The scored tokens, and their rows of log-probabilities."""
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text()).ids
    chunks = torch.tensor(tokens[: context * count]).view(count, context)
    if tokens[0] == 1:
        chunks[:, 0] = 1
    with torch.no_grad():
        rows = model(chunks).logits[:, context // 2 : -1].double().log_softmax(-1)
    return chunks[:, context // 2 + 1 :].flatten(), rows.flatten(0, 1)


@pytest.mark.parametrize(("context", "start_token"), [(600, False), (33, False), (8, True)])
def test_perplexity_matches_transformers(evaluate, tmp_path, capsys, context, start_token):
    model = write_checkpoint(tmp_path)
    if start_token:
        tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    targets, rows = oracle(model, tmp_path, context, 3)
    losses = torch.nn.functional.nll_loss(rows, targets, reduction="none")
    perplexity = losses.mean().exp().item()
    error = perplexity * (losses.var(correction=0) / (len(losses) - 1)).sqrt().item()

    result = evaluate(tmp_path, "--context", context, "--chunks", 3)
    assert result["tokens"] == len(targets)
    assert result["perplexity"] == pytest.approx({"value": perplexity, "error": error}, rel=1e-4)
    assert result["chunk_losses"] == pytest.approx(losses.view(3, -1).mean(1).tolist(), rel=1e-4)
    assert f"{result['perplexity']['value']:.4f} +/- " in capsys.readouterr().out


def test_divergence_matches_transformers(evaluate, tmp_path):
    folders = tmp_path / "model", tmp_path / "base"
    models = write_checkpoint(folders[0], rms_norm_eps=0.02), write_checkpoint(folders[1])
    (_, rows), (_, base) = (oracle(*each, 512, 2) for each in zip(models, folders, strict=True))
    divergence = torch.nn.functional.kl_div(rows, base, log_target=True, reduction="batchmean").item()
    agreement = (rows.argmax(1) == base.argmax(1)).double().mean().item()
    assert 0.05 < agreement < 0.95

    result = evaluate(folders[0], "--against", folders[1], "--chunks", 2)
    assert result["kl_divergence"]["value"] == pytest.approx(divergence, rel=1e-4)
    assert result["top_token_agreement"]["value"] == pytest.approx(agreement, abs=0.003)
    ratio = result["perplexity"]["value"] / result["base_perplexity"]["value"]
    assert result["perplexity_ratio"]["value"] == pytest.approx(ratio)


def test_the_base_is_loaded_as_stored(evaluate, tiny):
    same, fine, coarse = (
        evaluate(tiny, "--against", tiny, "--chunks", 1, *flags)["kl_divergence"]["value"]
        for flags in ([], ["--quantization", "q8_0"], ["--quantization", "q4_0"])
    )
    assert 0 == same < fine < coarse


def test_mistakes_are_explained(evaluate, tiny, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    write_checkpoint(tmp_path / "wider", vocab_size=500)
    for flags, text, message in (
        ([], tmp_path / "short.txt", "one chunk needs 512"),
        ([], tmp_path / "absent.txt", "Cannot read"),
        (["--context", 5000], TEXT, "the model's limit, 4096"),
        (["--max-model-len", 100], TEXT, "raise --max-model-len"),
        (["--against", tmp_path / "wider"], TEXT, "different vocabularies"),
    ):
        with pytest.raises(SystemExit, match=message):
            evaluate(tiny, *flags, text=text)


def test_a_gguf_file_against_its_source(evaluate, tmp_path):
    write_checkpoint(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "model.gguf")
    result = evaluate(tmp_path / "model.gguf", "--against", tmp_path / "source", "--chunks", 1)
    assert abs(result["kl_divergence"]["value"]) < 1e-6
