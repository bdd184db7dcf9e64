"""The interpreter accepts code that the compiler refuses, so every kernel is also compiled for an H100."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
H100_SHARED_BYTES = 227 << 10


def test_every_kernel_compiles_for_sm_90_and_fits_its_shared_memory():
    pytest.importorskip("triton")
    output = subprocess.check_output([sys.executable, ROOT / "tests/support/compile_for_h100.py"], text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    source = "".join(file.read_text() for file in (ROOT / "kernels/cuda").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert max(kernel["shared"] for kernel in kernels) <= H100_SHARED_BYTES
    assert {kernel["name"] for kernel in kernels if kernel["tensor_cores"]} == {"_attend", "_product"}
    assert not any(kernel["rough"] for kernel in kernels), "the quick cosine is wrong at a long context's angles"
