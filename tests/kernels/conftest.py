import platform

import pytest
from filelock import FileLock

from midspan.kernels.native import library
from midspan.kernels.native.build import INSTRUCTION_SETS, build, build_emulated_amx

RUNNABLE = library.instruction_sets(library.load())
# With AVX-512 but not these, their kernels run with the one missing instruction spelt out.
EMULATED = [name for name in ("avx512vnni", "avx512bf16") if "avx512" in RUNNABLE and name not in RUNNABLE]
if platform.machine() == "x86_64" and "amx" not in RUNNABLE:
    EMULATED.append("amx")


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, worker_id):
    """Builds a library once for all of pytest's workers, whose folders lie side by side."""
    own = tmp_path_factory.getbasetemp()

    def built_once(name, write):
        path = (own if worker_id == "master" else own.parent) / name
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write(path)
        return path

    return built_once


@pytest.fixture(scope="session")
def emulated_dots(built_once):
    sets = {name: own for name, own in INSTRUCTION_SETS.items() if name != "amx"}
    return built_once("dots.so", lambda path: build(path, ["c++"], ["-DMIDSPAN_EMULATE_DOTS", "-O1"], sets))


@pytest.fixture(scope="session")
def emulated_amx(built_once):
    simd = "avx2" if "avx2" in RUNNABLE else "portable"
    return built_once("amx.so", lambda path: build_emulated_amx(path, ["c++"], simd))


@pytest.fixture(
    scope="session", params=RUNNABLE + [pytest.param(f"{name}-emulated", marks=pytest.mark.slow) for name in EMULATED]
)
def engine(request):
    name, _, emulated = request.param.partition("-")
    path = request.getfixturevalue("emulated_amx" if name == "amx" else "emulated_dots") if emulated else library.PATH
    return library.Engine(library.load(path), 3, name)


@pytest.fixture(scope="session")
def downloads_at_hand():
    """In place of the suite's own: a rented card's machine may have no network, and kernels need no download."""
