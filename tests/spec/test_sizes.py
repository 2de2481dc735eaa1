import pytest

from greenroom.spec.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MB", 256_000_000),
        (" 4 gib ", 4_294_967_296),
        ("1.5G", 1_500_000_000),
        ("1.001kB", 1001),
        ("4096", 4096),
    ],
)
def test_parsing(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1GB", "1,5GB", "50%", "12 parsecs", "99999999TB", "9" * 400])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"), [(256, "256 bytes"), (1_234_000, "1,234 kB"), (256e6, "256 MB"), (4.26e9, "4.3 GB")]
)
def test_formatting(size, text):
    assert format_size(size) == text
