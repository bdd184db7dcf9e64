import gc
import os

import forks
import pytest
import torch
from checkpoints import SMOL, save_tiny
from hypothesis import HealthCheck, settings
from tokenizers import Tokenizer

from midspan.launcher.nats_server import find_nats_server
from midspan.shared.config.settings import Settings
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.name_model_files import name_model_folder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A developer's own settings must not point a test at a real cluster.
for name in [name for name in os.environ if name.startswith(("MIDSPAN_", "OTEL_", "OPENAI_", "ANTHROPIC_"))]:
    del os.environ[name]
# Several files run at a time, and compute threads spin. The kernels' own tests ask for several.
os.environ["MIDSPAN_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=0, help="random faults in test_chaos.py (a few)")
    parser.addoption("--seeds", type=int, default=75, help="runs of the simulator in test_seeds.py")
    parser.addoption("--soak-minutes", type=float, default=0, help="of test_soak.py and test_generated_requests.py")
    parser.addoption("--fuzz-runs", type=int, default=20_000, help="inputs in test_parser.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never die, and each full collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no core is left to finish one of them alone."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session", autouse=True)
def own_job_stores(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def downloads_at_hand():
    """A test in a network of its own could not fetch them."""
    find_nats_server(Settings().cache_dir)
    name_model_folder(Checkpoint(Settings().name_model))


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    forks.begin()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.from_file(str(Checkpoint(SMOL).file("tokenizer.json")))
