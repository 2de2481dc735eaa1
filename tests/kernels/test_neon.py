"""The Arm kernels give the same bits as the x86 ones. They are cross-compiled and run under qemu."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from greenroom.kernels.cpu.backend import instruction_sets
from greenroom.kernels.weights import CODE_FORMATS, NUMPY_TYPES
from greenroom.spec.machine import usable_cores

NATIVE = Path(__file__).parents[2] / "kernels/cpu/native"
SOURCES = [Path(__file__).with_name("kernel_hashes.cpp")] + [
    source for source in NATIVE.glob("*.cpp") if not source.name.startswith("bindings")
]
FORMATS = [*NUMPY_TYPES, *CODE_FORMATS]
# The flags that decide results are those of CMakeLists.txt. Less optimisation compiles sooner.
FLAGS = ["-std=c++20", "-O1", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", f"-I{NATIVE}"]
COMPILERS = {
    "avx2": ["g++", "-mavx2", "-mfma", "-mf16c"],
    "neon": ["aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-static"],
}
EMULATOR = "qemu-aarch64"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["g++", COMPILERS["neon"][0], EMULATOR])),
    reason="needs the packages g++, g++-aarch64-linux-gnu and qemu-user",
)


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def common_header(folder):
    """The library's headers and the intrinsics. Parsing them takes longer than most sources' own code."""
    text = "".join(path.read_text() for path in NATIVE.iterdir())
    includes = sorted(set(re.findall(r"#include <\w+>\n", text)))
    (header := folder / "common.h").write_text("".join(['#include "simd.h"\n', *includes]))
    return header


def build(isa, folder):
    compiler = [*COMPILERS[isa], *FLAGS, f"-DISA={isa}", f"-DGREENROOM_{isa.upper()}"]
    output_of(*compiler, header := common_header(folder))  # precompiles it
    compile = [*compiler, "-include", header, "-c"]
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda source, to: output_of(*compile, source, "-o", to), SOURCES, objects))
    output_of(*compiler, *objects, "-pthread", "-o", folder / isa)
    return folder / isa


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    return build("neon", tmp_path_factory.mktemp("neon"))


def test_neon_and_avx2_give_the_same_bits(neon, tmp_path):
    if "avx2" not in instruction_sets():
        pytest.skip("needs a processor with AVX2 to compare with")
    expected = dict(map(str.split, output_of(build("avx2", tmp_path), *FORMATS)))
    assert {f"product/{format}/13" for format in FORMATS} | {"adapted/gated"} < set(expected)
    assert len(set(expected.values())) == len(expected), "results that are all alike prove nothing"
    assert dict(map(str.split, output_of(EMULATOR, "-cpu", "neoverse-n1", neon, *FORMATS))) == expected


@pytest.mark.parametrize(
    ("processor", "expected"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])]
)
def test_neon_is_offered_only_with_the_dot_product(neon, processor, expected):
    assert output_of(EMULATOR, "-cpu", processor, neon) == expected
