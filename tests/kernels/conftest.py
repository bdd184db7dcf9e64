import pytest
from filelock import FileLock

from midspan.kernels.native import library
from midspan.kernels.native.build import build

RUNNABLE = library.instruction_sets(library.load())
# With AVX-512 but not these, their kernels run with the one missing instruction spelt out.
EMULATED = [name for name in ("avx512vnni", "avx512bf16") if "avx512" in RUNNABLE and name not in RUNNABLE]


@pytest.fixture(scope="session")
def emulating_library(tmp_path_factory, worker_id):
    """Built once for all of pytest's workers, whose folders lie side by side."""
    own = tmp_path_factory.getbasetemp()
    path = (own if worker_id == "master" else own.parent) / "emulating.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            build(path, ["c++"], ["-DMIDSPAN_EMULATE_DOTS", "-O1"])
    return library.load(path)


@pytest.fixture(
    scope="session", params=RUNNABLE + [pytest.param(f"{name}-emulated", marks=pytest.mark.slow) for name in EMULATED]
)
def engine(request):
    name, _, emulated = request.param.partition("-")
    return library.Engine(request.getfixturevalue("emulating_library") if emulated else library.load(), 3, name)
