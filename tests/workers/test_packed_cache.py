import shutil
import threading

import numpy as np
import pytest

from greenroom.kernels.cpu.backend import CpuBackend
from greenroom.workers.loading.packed_cache import FOLDER_VARIABLE, cache_folder
from support.checkpoints import write_checkpoint
from support.engine import Engine

TOKENS = list(range(40))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))


def start(model, mode="map", **options):
    engine = Engine(model, weight_cache=mode, **options)
    for thread in threading.enumerate():
        if thread.name == "packed-cache":
            thread.join()
    return engine


def files():
    return sorted(cache_folder().glob("*"))


@pytest.mark.parametrize("mode", ["map", "copy"])
@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_a_restart_packs_nothing_and_changes_no_bit(family, mode, tmp_path, monkeypatch):
    write_checkpoint(model := tmp_path / "model", family)
    first = start(model, mode, quantization="q8_0")
    monkeypatch.setattr(CpuBackend, "pack", lambda *_: pytest.fail("packed again"))
    second = start(model, mode, quantization="q8_0")
    shutil.rmtree(cache_folder())  # safe even while it is in use
    assert np.array_equal(second.logits(TOKENS), first.logits(TOKENS))
    assert second.cache.model_key == first.cache.model_key


def test_other_weights_at_the_same_path_are_not_mistaken(tiny, tmp_path):
    shutil.copytree(tiny, model := tmp_path / "model")
    before = start(model).logits(TOKENS)
    weights = model / "model.safetensors"
    with weights.open("r+b") as file:
        file.seek(-20_000, 2)
        file.write(bytes(10_000))
    after = start(model).logits(TOKENS)
    assert np.array_equal(after, start(model, "off").logits(TOKENS)) and not np.array_equal(after, before)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:5], lambda data: b"x" + data[1:]]
)
def test_a_damaged_file_is_replaced(tiny, damage, caplog):
    expected = start(tiny).logits(TOKENS)
    (file,) = files()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert np.array_equal(start(tiny).logits(TOKENS), expected)
    assert "Ignoring the packed weights" in caplog.text and file.read_bytes() == whole


def test_the_least_recently_used_file_makes_room(tiny):
    start(tiny)
    (oldest,) = files()
    start(tiny, quantization="q8_0")
    limit = sum(file.stat().st_size for file in files())
    start(tiny)
    start(tiny, quantization="q4_0", weight_cache_bytes=limit)
    assert len(files()) == 2 and oldest in files()


def test_it_serves_where_nothing_can_be_kept(tiny, tmp_path, monkeypatch, caplog):
    expected = start(tiny, weight_cache_bytes=1000).logits(TOKENS)
    assert files() == []
    monkeypatch.setenv(FOLDER_VARIABLE, str(tiny / "config.json"))
    assert np.array_equal(start(tiny).logits(TOKENS), expected)
    assert "Could not keep" in caplog.text
