from pathlib import Path

import pytest
from hypothesis import settings

from greenroom.cli.hub import find_checkpoint
from support.checkpoints import SMOL, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama in bfloat16. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder, dtype="bfloat16")
    return folder


@pytest.fixture(scope="session")
def smol():
    return Path(find_checkpoint(SMOL).path)
