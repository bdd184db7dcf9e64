import pytest

from midspan.kernels.native import library
from midspan.kernels.native.build import build

RUNNABLE = library.instruction_sets(library.load())
# With AVX-512 but not these, their kernels run with the one missing instruction spelt out.
EMULATED = [name for name in ("avx512vnni", "avx512bf16") if "avx512" in RUNNABLE and name not in RUNNABLE]


@pytest.fixture(scope="session")
def emulating_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulated") / "library.so"
    build(path, ["c++"], ["-DMIDSPAN_EMULATE_DOTS", "-O1"])
    return library.load(path)


@pytest.fixture(scope="session", params=RUNNABLE + [f"{name}-emulated" for name in EMULATED])
def engine(request):
    name, _, emulated = request.param.partition("-")
    return library.Engine(request.getfixturevalue("emulating_library") if emulated else library.load(), 3, name)
