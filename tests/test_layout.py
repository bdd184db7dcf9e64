"""Who may import what."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["audit", "bench", "cli", "doctor", "kernels", "launcher", "services", "shared", "simulator"]
MAY_IMPORT = {
    "kernels": ["kernels"],
    "audit": ["audit", "shared", "kernels"],
    "doctor": ["doctor", "simulator.roofline", "simulator.forecast", "shared", "kernels"],
    "shared": ["shared", "kernels"],
    "services/edge": ["services.edge", "shared", "kernels"],
    "services/cloud": ["services.cloud", "shared", "kernels"],
    "services/encoder": ["services.encoder", "shared", "kernels.native.library"],
    "services/gateway": ["services.gateway", "shared"],
    "services/scheduler": ["services.scheduler", "shared", "kernels.batch", "kernels.whole_file"],
    "simulator": ["simulator", "services", "shared", "kernels"],
    "launcher": ["launcher", "shared", "kernels.whole_file"],
    "bench": ["bench", "launcher", "simulator", "services", "shared", "kernels"],
}
# A room may import only those before it.
ROOMS = {
    "shared": [
        *("protocol", "host", "config", "access", "json_schema", "tracing", "transport", "clients", "documents"),
        *("loader", "models", "transformers_backend", "split", "cost_model", "link", "runner", "distributed", "worker"),
    ],
    "services/scheduler": ["core", "pseudonyms", "text", "store", "jobs", "cluster"],
    "services/scheduler/pseudonyms": ["reading", "finding", "replacing"],
    "services/scheduler/text": ["scanning", "formats", "tokens", "grammar", "template", "output"],
    "services/edge": ["core", "sampling", "spec_decode"],
}


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def imports():
    """For each of our modules, those of ours that it imports: also in a function, or under TYPE_CHECKING."""
    files = {module_of(file): file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    graph = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        own = {name.removeprefix("midspan.") for name in names if name.startswith("midspan.")}
        graph[module] = {name if name in files else name.rpartition(".")[0] for name in own}
    return graph


def within(module, package):
    return f"{module}.".startswith(package.replace("/", ".") + ".")


def imported_by(package):
    return {name for module, names in imports().items() if within(module, package) for name in names}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    imported = imported_by(folder)
    assert imported
    assert not {name for name in imported if not any(within(name, allowed) for allowed in MAY_IMPORT[folder])}


@pytest.mark.parametrize("folder", ROOMS)
def test_a_room_imports_only_the_rooms_before_it(folder):
    rooms = ROOMS[folder]
    assert sorted(rooms) == sorted(file.parent.name for file in (ROOT / folder).glob("*/__init__.py"))
    for place, room in enumerate(rooms):
        allowed = [f"{folder}/{earlier}" for earlier in rooms[: place + 1]]
        near = {name for name in imported_by(f"{folder}/{room}") if within(name, folder)}
        assert not {name for name in near if not any(within(name, one) for one in allowed)}, room


def test_the_ascend_back_end_reaches_nothing_of_cudas_and_so_needs_no_triton():
    reached = {"kernels.ascend.backend"}
    while more := {name for module in reached for name in imports()[module]} - reached:
        reached |= more
    assert "kernels.verdicts" in reached
    assert not {name for name in reached if within(name, "kernels.cuda")}


def test_shared_has_no_module_outside_its_rooms():
    assert [file.name for file in (ROOT / "shared").glob("*.py")] == ["__init__.py"]


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) >= len(imports())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("midspan", ["torch", "numpy", "tokenizers", "pydantic"]),
        ("midspan.doctor.examination", ["torch"]),
        ("midspan.services.scheduler.service", ["torch", "transformers", "faker", "wordfreq"]),
        ("midspan.services.cloud.service", ["tokenizers", "transformers", "starlette", "opentelemetry"]),
        ("midspan.services.gateway.service", ["torch", "tokenizers", "pypdfium2"]),
        ("midspan.services.edge.service", ["transformers"]),
    ],
)
def test_a_part_loads_no_more_than_it_needs(module, absent):
    code = f"import sys, {module}; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "[]\n"


def test_nothing_is_installed_under_a_bare_name():
    names = [*FOLDERS, "midspan"]
    code = f"from importlib.util import find_spec; [print(s.origin) for s in map(find_spec, {names}) if s]"
    found = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()
    # transformers brings a package of its own called kernels.
    assert [Path(file).parent.name for file in found if Path(file).parent.parent == ROOT] == ["midspan"]


def test_a_user_cannot_get_a_major_version_that_the_tests_never_met():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [need for name, needs in project["optional-dependencies"].items() if name != "dev" for need in needs]
    assert not [need for need in project["dependencies"] + extras if "<" not in need and "midspan" not in need]
