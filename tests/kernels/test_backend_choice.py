import sys

import pytest

from greenroom.kernels.backend import open_backend
from greenroom.kernels.cpu.backend import ISA_VARIABLE, instruction_sets
from greenroom.spec.errors import SetupError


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
