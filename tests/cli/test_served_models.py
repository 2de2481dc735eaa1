import argparse

import pytest

from greenroom.cli import serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.kernels.choice import choose_backend
from greenroom.spec import options
from greenroom.spec.errors import SetupError


def deploy(tiny, folder, *tables):
    path = folder / "models.toml"
    path.write_text("".join(f'[models.m{i}]\npath = "{tiny}"\n{table}\n' for i, table in enumerate(tables)))
    serve.add_arguments(parser := argparse.ArgumentParser())
    return DeploymentPlan(parser.parse_args(["--topology", str(path)])).build()


def models_of(tiny, folder, *tables):
    return list(deploy(tiny, folder, *tables).models.values())


@pytest.mark.parametrize(("gpu", "shares"), [(True, [1, 1, 1 / 2, 1 / 2]), (False, [1 / 3, 1, 1 / 3, 1 / 3])])
def test_only_the_models_of_one_device_divide_its_memory(tiny, tmp_path, monkeypatch, gpu, shares):
    monkeypatch.setattr(options, "may_have_gpu", lambda: gpu)
    deployment = deploy(tiny, tmp_path, "", 'device = "cuda:1"', 'device = "cpu"', 'backend = "reference"')
    assert [worker.memory_share for worker in deployment.workers.values()] == shares


def test_a_table_takes_the_kv_flags_and_its_folder_is_beside_the_file(tiny, tmp_path):
    (model,) = models_of(tiny, tmp_path, 'kv_disk_dir = "kv"\nkv_disk_size = "1GB"\nkv_session_quota = 0')
    assert (model.tiers.disk_dir, model.tiers.disk_bytes) == (str(tmp_path / "kv"), 10**9)
    assert model.sessions.quota == 0 and (tmp_path / "kv").is_dir()


def test_a_folder_in_an_unknown_home_is_refused(tiny, tmp_path):
    with pytest.raises(SetupError, match=r"models\.m0.*no home folder"):
        models_of(tiny, tmp_path, 'kv_disk_dir = "~no-such-user/kv"')


def test_the_gpu_flags_reach_the_back_end(tiny, tmp_path):
    table = (
        'device = "cpu"\nbackend = "triton"\nexact = true\nenforce_eager = true\ngpu_memory_utilization = 0.5'
    )
    (model,) = models_of(tiny, tmp_path, table)
    assert choose_backend(model.worker, 1).description.endswith("exact, eager")
    assert model.worker.gpu_memory_utilization == 0.5
