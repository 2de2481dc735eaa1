import sys

import pytest

from greenroom.kernels.choice import choose_backend, open_backend
from greenroom.kernels.cpu.backend import ISA_VARIABLE, instruction_sets
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import may_have_gpu
from greenroom.spec.options import WorkerOptions


def test_the_default_is_the_best_native_instruction_set(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    assert open_backend(None, 1).description.startswith(f"cpu ({instruction_sets()[0]})")
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert open_backend(None, 1).description.startswith("cpu (portable)")


def test_without_native_kernels_the_reference_serves_and_says_what_that_costs(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "greenroom.kernels.cpu._portable", None)
    assert open_backend(None, 1).description.startswith("reference")
    assert "slower" in caplog.text and "compiler" in caplog.text
    with pytest.raises(SetupError, match="compiler"):
        open_backend("cpu", 1)


def test_a_back_end_loads_from_an_entry_point(monkeypatch, tmp_path):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[greenroom.backends]\nmine = builtins:hex\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert open_backend("mine", 16) == "0x10"


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(SetupError, match="Did you mean 'reference'"):
        open_backend("refrence", 1)
    monkeypatch.setenv(ISA_VARIABLE, "mmx")
    with pytest.raises(SetupError, match="portable"):
        open_backend(None, 1)


@pytest.mark.parametrize("driver", ["nvidiactl", "kfd", "null"])
def test_a_gpu_is_looked_for_where_there_is_a_driver_and_it_is_not_hidden(monkeypatch, tmp_path, driver):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / driver).touch()
    assert not may_have_gpu(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert may_have_gpu(tmp_path) == (driver != "null")


def test_a_gpu_is_the_default_and_one_that_cannot_be_used_is_explained(monkeypatch, caplog):
    monkeypatch.setattr("greenroom.kernels.choice.may_have_gpu", lambda: True)
    assert choose_backend(WorkerOptions(), 1).description.startswith("cpu")
    assert "Using the CPU instead" in caplog.text
    monkeypatch.setattr("greenroom.kernels.triton.backend.open_triton", lambda options, threads: "the GPU")
    assert choose_backend(WorkerOptions(), 1) == "the GPU"
    for options in (WorkerOptions(device="cpu"), WorkerOptions(backend="cpu")):
        assert choose_backend(options, 1).description.startswith("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enforce_eager": True}, "--enforce-eager is for a GPU"),
        ({"gpu_memory_utilization": 0.5}, "--gpu-memory-utilization is for a GPU"),
        ({"exact": True, "backend": "reference"}, "cannot keep --exact"),
        ({"device": "cuda:0", "backend": "cpu"}, "cannot run on cuda:0"),
    ],
    ids=str,
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        choose_backend(WorkerOptions(**options), 1)
