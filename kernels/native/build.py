"""Compiles the native library: the kernels once for each instruction set, and the code that picks one.

It needs only a C++17 compiler. setup.py runs this file before the package is importable, so it imports
nothing but the standard library.
"""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"

# Without contraction, the compiler cannot round one tile shape differently from another.
COMMON = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni", "-DMIDSPAN_BYTE_DOT"]

# name: (architecture, file in simd/, lanes, flags)
INSTRUCTION_SETS: dict[str, tuple[str, str, int, list[str]]] = {
    "portable": ("", "portable", 4, []),
    "avx2": ("x86_64", "avx2", 8, AVX2),
    "avx512": ("x86_64", "avx512", 16, AVX512),
    "avx512vnni": ("x86_64", "avx512", 16, VNNI),
    "avx512bf16": ("x86_64", "avx512", 16, [*VNNI, "-mavx512bf16", "-DMIDSPAN_BFLOAT16_DOT"]),
    "neon": ("aarch64", "neon", 4, ["-march=armv8.2-a+dotprod", "-DMIDSPAN_BYTE_DOT"]),
}


def build(target: Path, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
    """Write the shared library to `target`. Raises OSError or CalledProcessError if it cannot be built."""
    machine = subprocess.run([*compiler, "-dumpmachine"], check=True, capture_output=True, text=True).stdout
    machine = machine.replace("arm64", "aarch64")
    units = {name: [str(SOURCES / f"{name}.cpp")] for name in ("engine", "pool", "rings")}
    for name, (architecture, simd, lanes, own) in INSTRUCTION_SETS.items():
        if machine.startswith(architecture):
            defines = [
                f'-DMIDSPAN_SIMD="simd/{simd}.h"',
                f"-DMIDSPAN_LANES={lanes}",
                f"-DMIDSPAN_KERNELS={name}_kernels",
            ]
            units[name] = [*own, *defines, str(SOURCES / "kernels.cpp")]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:

        def compile_unit(name: str) -> str:
            output = f"{folder}/{name}.o"
            subprocess.run([*compiler, *COMMON, *flags, "-c", *units[name], "-o", output], check=True)
            return output

        objects = list(threads.map(compile_unit, units))
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*compiler, *COMMON, *flags, "-shared", *objects, "-o", str(target)], check=True)
