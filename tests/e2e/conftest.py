import pytest

from support.brake import Brake
from support.server import Server


@pytest.fixture(scope="module", params=["default", "split"])
def server(request, tiny, tmp_path_factory):
    """The tiny model in float32, so that it compares with transformers, in steps of 64 tokens."""
    names = ("--served-model-name", "tiny", "org/alias")
    sizes = ("--max-num-batched-tokens", 64, "--kv-cache-size", "128MB", "--threads", 1)
    brake = Brake(tmp_path_factory.mktemp("brake"))
    flags = ("--topology", request.param, "--dtype", "float32", *names, *sizes)
    with Server(tiny, *flags, env=brake.env) as running:
        running.brake = brake
        yield running
        assert {row["restarts"] for row in running.actors()} == {0}
        assert "Traceback" not in running.log()
