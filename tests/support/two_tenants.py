"""A server with two tenants, whose keys are "unused", as the tests' own clients send, and "other"."""

from support.server import Server


def serve_two_tenants(tiny, tmp_path_factory, *flags):
    """For a fixture to yield from."""
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text('version = 1\n[tenants.own]\nkeys = "unused"\n[tenants.other]\nkeys = "other"\n')
    keys.chmod(0o600)
    sizes = ("--kv-cache-size", "64MB", "--threads", 1)
    with Server(tiny, "--api-key-file", keys, "--served-model-name", "tiny", *sizes, *flags) as running:
        yield running
        assert "Traceback" not in running.log()
