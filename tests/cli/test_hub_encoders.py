"""Downloading an encoder from the mock hub."""

import shutil
from pathlib import Path

from cli.test_hub import hub  # noqa: F401 (a fixture)

from greenroom.spec.checkpoint import read_checkpoint
from support.encoders import write_encoder, write_modules


def test_the_pooling_is_fetched_once_and_never_guessed(hub):  # noqa: F811
    write_encoder(repo := hub.repo("me/embedder"))
    write_modules(repo, {"pooling_mode": "max"})
    folder = Path(hub.find("me/embedder"))
    assert read_checkpoint(folder).encoder.pooling == "max"
    assert hub.find("me/embedder") == str(folder) and hub.requests == []
    # What transformers alone would have left in the cache.
    (folder / "modules.json").unlink()
    shutil.rmtree(folder / "1_Pooling")
    assert read_checkpoint(Path(hub.find("me/embedder"))).encoder.pooling == "max"


def test_other_modules_are_refused_before_the_weights(hub):  # noqa: F811
    write_encoder(repo := hub.repo("me/dense"))
    write_modules(repo, {}, "Dense")
    assert "modules Transformer, Pooling, Dense" in hub.find("me/dense")
    assert "model.safetensors" not in hub.fetched()
