import argparse

import pytest

from greenroom.cli import serve
from greenroom.cli.kv_flags import check_tiers
from greenroom.cli.main import main
from greenroom.spec.errors import SetupError


def parse(*words):
    serve.add_arguments(parser := argparse.ArgumentParser(exit_on_error=False))
    return parser.parse_args(words)


@pytest.mark.parametrize("flag", ["--kv-ram-size", "--kv-disk-size"])
@pytest.mark.parametrize("value", ["0", "20", "1024"])
def test_a_size_whose_unit_was_forgotten_is_refused(flag, value):
    with pytest.raises(argparse.ArgumentError, match="such as 8GB"):
        parse(flag, value)


def test_a_quota_is_from_0_to_1():
    for value in ("0", "0.00", "1"):
        assert parse("--kv-session-quota", value).kv_session_quota == float(value)
    for value in ("25", "nan", "half"):
        with pytest.raises(argparse.ArgumentError, match="from 0 to 1"):
            parse("--kv-session-quota", value)


def test_a_mistyped_flag_does_not_print_the_password(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["greenroom", "serve", "m", "--kv-remote-url", "valkey://:secret@cache"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.endswith("unrecognized arguments: --kv-remote-url valkey://...\n")


def test_nobody_is_told_to_close_a_folder_like_tmp(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(SetupError, match="Name a subfolder") as refusal:
        check_tiers(parse("--kv-disk-dir", str(tmp_path)))
    assert "chmod" not in str(refusal.value)
