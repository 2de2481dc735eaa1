import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from greenroom.cli.hub import find_checkpoint
from support.checkpoints import SMOL, write_checkpoint

# Unless a card is named, no test uses one: Triton's interpreter stands in. This must precede its import.
if not os.environ.get("GREENROOM_TEST_DEVICE"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

# Hundreds of processes start, and each would compile every module anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The libraries' idle threads would spin on the core that the other half of the tests needs.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules are imported, so examples would follow test order.
providers.is_local_module_file = lambda path: False


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the servers that tests start out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GREENROOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama in bfloat16. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder, dtype="bfloat16")
    return folder


@pytest.fixture(scope="session")
def smol():
    return Path(find_checkpoint(SMOL).path)
