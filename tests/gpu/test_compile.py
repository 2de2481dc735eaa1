"""Every kernel compiles for NVIDIA's and AMD's cards, which needs neither."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.devices import CARD
from support.tiny_families import EVERY_FAMILY

TARGETS = ["sm_80", "sm_90", "gfx942"]
WITH_FAMILIES = TARGETS if EVERY_FAMILY else ["sm_90"]  # their own kernels take a minute for each card
LARGEST_STACK = 128  # bytes for a thread. More means that registers spill in a loop

pytestmark = pytest.mark.skipif(bool(CARD), reason="the other tests compile them for this card")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-P", Path(__file__).with_name("compile_ahead.py")]
    setups = {name: ["common", "families"] if name in WITH_FAMILIES else ["common"] for name in TARGETS}
    runs = {
        name: subprocess.Popen([*command, name, *own], env=env, stdout=subprocess.PIPE)
        for name, own in setups.items()
    }
    outputs = {name: run.communicate()[0] for name, run in runs.items()}
    return {name: json.loads(output) if output else None for name, output in outputs.items()}


@pytest.fixture(params=TARGETS)
def report(request, reports):
    assert reports[request.param], "a kernel did not compile; see the error in the captured output"
    return reports[request.param]


@pytest.mark.parametrize("report", WITH_FAMILIES, indirect=True)
def test_every_kernel_compiles(report):
    assert {kernel["name"] for kernel in report["kernels"]} == set(report["defined"])


def test_kernels_fit_the_card(report):
    assert not [
        each
        for each in report["kernels"]
        if each["shared"] > report["shared"] or each["stack"] > LARGEST_STACK
    ]


def test_no_step_waits_for_the_compiler(report):
    assert report["late"] == []


def test_attention_and_products_use_tensor_cores_and_16_byte_loads(report):
    hot = [each for each in report["kernels"] if each["name"] in ("_attention_kernel", "_product_kernel")]
    assert hot and all(each["tensor_cores"] and each["wide_loads"] for each in hot)
