import re
from pathlib import Path

import pytest

from greenroom.spec.errors import SetupError
from greenroom.spec.keys import Tenant, key_digest, load_key_file

TEXT = '[tenants.a]\nkeys = ["secret-1", "secret-2"]\nshare = 0.2\n[tenants.b]\nkeys = "secret-3"\n'


def load(folder, text, encoding="utf-8"):
    (folder / "keys.toml").write_bytes(text.encode(encoding))
    return load_key_file(folder / "keys.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_map_to_tenants(tmp_path, encoding):
    a, b = Tenant("a", 0.2, 0), Tenant("b", 0.5, 0)
    expected = dict(zip(map(key_digest, ("secret-1", "secret-2", "secret-3")), (a, a, b), strict=True))
    assert load(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == expected


def test_a_sole_tenant_has_the_whole_queue(tmp_path):
    assert list(load(tmp_path, '[tenants.a]\nkeys = "k"').values()) == [Tenant("a", 1.0, 0)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (TEXT, "", "there are no tenants"),
        (TEXT, "secret-1\nsecret-2\n", "not valid TOML"),
        (TEXT, 'secret-1 = "a"', "may hold only"),
        ("share = 0.2", 'secret-4 = "a"', "may hold only"),
        (TEXT, "version = 2\n" + TEXT, "upgrade"),
        ('"secret-3"', '"secret-3', "line 5"),
        ('"secret-3"', '"secret-1"', r"\[tenants.b\] has a key that \[tenants.a\] has too"),
        ('"secret-3"', '""', "empty"),
        ('"secret-3"', '"secret-3 "', "without spaces"),
        ('"secret-3"', '"secret-3\u200b"', "printable ASCII"),
        ('"secret-3"', '"sha256:secret"', "64 hexadecimal digits"),
        ('keys = "secret-3"', "", "`keys`"),
        ("0.2", "20", "share"),
        ("tenants.b", 'tenants."(admin)"', "cannot be a name"),
    ],
)
def test_a_mistake_is_named_and_shows_no_key(tmp_path, old, new, expected):
    with pytest.raises(SetupError, match=expected) as caught:
        load(tmp_path, TEXT.replace(old, new))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_the_manuals_example_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/security.md").read_text()
    tenants = load(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert {tenant.name for tenant in tenants.values()} == {"search", "batch"}
