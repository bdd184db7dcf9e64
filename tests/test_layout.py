"""Who may import what."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "kernels": ["kernels"],
    "audit": ["audit", "shared", "kernels"],
    "doctor": ["doctor", "simulator.roofline", "simulator.forecast", "shared", "kernels"],
    "shared": ["shared", "kernels"],
    "services/edge": ["services.edge", "shared", "kernels"],
    "services/cloud": ["services.cloud", "shared", "kernels"],
    "services/gateway": ["services.gateway", "shared"],
    "services/scheduler": ["services.scheduler", "shared", "kernels.batch"],
    "simulator": ["simulator", "services", "shared", "kernels"],
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    imported = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    own, allowed = {name for name in imported if name.startswith("midspan")}, MAY_IMPORT[folder]
    assert own and not {name for name in own if not name.startswith(tuple(f"midspan.{part}." for part in allowed))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("midspan", ["torch", "numpy", "tokenizers", "pydantic"]),
        ("midspan.doctor.examination", ["torch"]),
        ("midspan.services.scheduler.service", ["torch", "transformers"]),
        ("midspan.services.cloud.service", ["tokenizers", "transformers", "starlette", "opentelemetry"]),
        ("midspan.services.gateway.service", ["torch", "tokenizers"]),
        ("midspan.services.edge.service", ["transformers"]),
    ],
)
def test_a_part_loads_no_more_than_it_needs(module, absent):
    code = f"import sys, {module}; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "[]\n"


def test_nothing_is_installed_under_a_bare_name():
    names = ["shared", "services", "kernels", "cli", "audit", "bench", "doctor", "simulator", "midspan"]
    code = f"from importlib.util import find_spec; [print(s.origin) for s in map(find_spec, {names}) if s]"
    found = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()
    # transformers brings a package of its own called kernels.
    assert [Path(file).parent.name for file in found if Path(file).parent.parent == ROOT] == ["midspan"]


def test_a_user_cannot_get_a_major_version_that_the_tests_never_met():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [need for name, needs in project["optional-dependencies"].items() if name != "dev" for need in needs]
    assert not [need for need in project["dependencies"] + extras if "<" not in need and "midspan" not in need]
