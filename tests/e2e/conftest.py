import pytest

from support.brake import BrakedWorker
from support.server import Server
from support.stand_ins import with_actors


@pytest.fixture(scope="module", params=["default", "split"])
def server(request, tiny, tmp_path_factory):
    """The tiny model in float32, so that it compares with transformers, in steps of 64 tokens."""
    names = ("--served-model-name", "tiny", "org/alias")
    sizes = ("--max-num-batched-tokens", 64, "--kv-cache-size", "128MB", "--threads", 1)
    env = with_actors(tmp_path_factory.mktemp("actors"), worker=BrakedWorker)
    with Server(tiny, "--topology", request.param, "--dtype", "float32", *names, *sizes, env=env) as running:
        yield running
        assert {row["restarts"] for row in running.actors()} == {0}
        assert "Traceback" not in running.log()
