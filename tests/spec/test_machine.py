from types import SimpleNamespace

import psutil
import pytest

from greenroom.spec import machine
from greenroom.spec.machine import free_memory, usable_cores

AVAILABLE = 1_000_000
V2 = "0::/pod/app\n"
V1 = "5:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/other\n"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Makes the files of a machine with 8 logical CPUs on 4 cores."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=AVAILABLE))
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(8)))

    def make(membership, cgroup_files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
        for cpu in range(8):
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = (
                f"{cpu % 4},{cpu % 4 + 4}"
            )
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        if membership:
            (tmp_path / "proc/self").mkdir(parents=True)
            (tmp_path / "proc/self/cgroup").write_text(membership)
        return tmp_path

    return make


def v2(folder, limit, usage, stat="anon 1"):
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


def v1(folder, limit, usage, stat="rss 1"):
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, AVAILABLE, id="no cgroups"),
        pytest.param(V2, v2("pod/app", "max", 500), AVAILABLE, id="no limit"),
        pytest.param(V2, v2("pod/app", 9000, 5000, "active_file 30\ninactive_file 4"), 4034, id="page cache"),
        pytest.param(V2, v2("pod/app", 9000, 100) | v2("pod", 8000, 7000), 1000, id="a parent's limit"),
        pytest.param(V2, v2("pod/app", "max", 100) | {"pod/app/memory.high": 700}, 600, id="a soft limit"),
        pytest.param(V2, v2("pod/app", 100, 150), 0, id="over the limit"),
        pytest.param("0::/\n", {"memory.max": 900, "memory.current": 200}, 700, id="no statistics"),
        pytest.param(V1, v1("pod/app", 9223372036854771712, 500), AVAILABLE, id="v1, no limit"),
        pytest.param(V1, v1("pod/app", 9000, 5000, "total_inactive_file 7"), 4007, id="v1"),
        pytest.param(V1, v1(".", 9000, 5000), 4000, id="v1, mounted at the container's own group"),
    ],
)
def test_free_memory(root, membership, files, expected):
    assert free_memory(root(membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 4),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "10000 100000"}, 1),
        (V1, {"cpu/pod/app/cpu.cfs_quota_us": -1, "cpu/pod/app/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/pod/app/cpu.cfs_quota_us": 300000, "cpu/pod/app/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_usable_cores(root, membership, files, expected):
    assert usable_cores(root(membership, files)) == expected
