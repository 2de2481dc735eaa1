"""In a process of its own, since it adopts every orphan below it."""

import subprocess
import sys

import pytest

from support.server import PATIENCE_S

LAUNCHER = """
import asyncio, os, psutil, subprocess, sys
from greenroom.actors import orphans

def orphan(script, **options):
    shell = subprocess.Popen(["sh", "-c", f"({script}) & echo $!"], stdout=subprocess.PIPE, **options)
    pid = int(shell.stdout.readline())
    shell.wait()
    return psutil.Process(pid)

earlier = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
adopted = orphans.Orphans()

host = subprocess.Popen(["sh", "-c", "exit 3"])
os.waitid(os.P_PID, host.pid, os.WEXITED | os.WNOWAIT)
adopted.reap({host.pid})
assert host.wait() == 3

orphans._GRACE_S = 1000
own, tidy = orphan("sleep 1000 & sleep 1000"), orphan('sleep 0.2; touch tidied', start_new_session=True)
asyncio.run(adopted.end())
assert os.path.exists("tidied") and not own.is_running() and not tidy.is_running()

orphans._GRACE_S = 0.05
orphan("sleep 1000 & sleep 1000", start_new_session=True)
asyncio.run(adopted.end())
assert [child.pid for child in psutil.Process().children()] == [earlier.pid] and earlier.poll() is None
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_orphans_end_and_other_children_are_left_alone(tmp_path):
    subprocess.run([sys.executable, "-P", "-c", LAUNCHER], cwd=tmp_path, timeout=PATIENCE_S, check=True)
