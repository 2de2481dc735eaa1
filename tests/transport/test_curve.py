import re
import stat

import pytest
import zmq

from greenroom.spec.errors import SetupError
from greenroom.transport.curve import read_link_key, write_link_key


@pytest.fixture
def path(tmp_path):
    write_link_key(tmp_path / "link.key")
    return tmp_path / "link.key"


def test_a_new_key_is_private_versioned_and_unlike_any_other(path, tmp_path):
    key = read_link_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "\nversion = 1\n" in path.read_text()
    assert key.public == zmq.curve_public(key.secret)
    assert key.secret.decode() not in repr(key)
    write_link_key(tmp_path / "other")
    assert read_link_key(tmp_path / "other") != key


def test_nothing_is_overwritten_or_written_through_a_link(path, tmp_path):
    before = path.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for taken in (path, tmp_path / "link", tmp_path):
        with pytest.raises(SetupError, match="already exists"):
            write_link_key(taken)
    assert path.read_bytes() == before
    assert not (tmp_path / "elsewhere").exists()
    with pytest.raises(SetupError, match=r"Cannot write .*No such file"):
        write_link_key(tmp_path / "missing" / "key")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_survives_a_windows_editor(path, encoding):
    key = read_link_key(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_link_key(path) == key


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("version = 1", "version = 2", "version 2 is not one that this release reads"),
        ("secret =", "private =", "has no `secret`"),
        ('secret = ".', 'secret = "', "not 40 characters of Z85"),
        ('secret = ".', 'secret = "é', "not 40 characters of Z85"),
        ('secret = ".', 'secret = " ', "not 40 characters of Z85"),
        ('secret = ".....', 'secret = "#####', "not 40 characters of Z85"),
        ("secret = .*", "secret = 7", "not 40 characters of Z85"),
        ('secret = ".....', 'secret = "00000', "`public` does not match"),
        ('(secret = ".*)"', r"\1", "not valid TOML"),
    ],
)
def test_a_bad_file_is_explained_without_showing_the_secret(path, old, new, error):
    secret = read_link_key(path).secret.decode()
    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(SetupError, match=error) as raised:
        read_link_key(path)
    assert str(path) in str(raised.value)
    assert secret[10:20] not in str(raised.value)
