"""Makes .venv for ./run and ./test, once. It uses only the standard library, since nothing is installed yet."""

import fcntl
import hashlib
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
TORCH = "2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"
BUILDS = {580: "cu130", 570: "cu129", 525: "cu126", 0: "cpu"}
"""Of torch, by the oldest NVIDIA driver that gets it. PyPI's needs the first."""


def say(message: str) -> None:
    print(f"midspan set-up: {message}", file=sys.stderr, flush=True)


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    # Standard output belongs to the command that follows the set-up.
    output = subprocess.DEVNULL if quiet else sys.stderr
    return subprocess.run(command, cwd=ROOT, stdout=output, stderr=output).returncode == 0


def pip(*arguments: str, quiet: bool = False) -> bool:
    return succeeds(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments, quiet=quiet)


def torch_build() -> str:
    """The one for this machine's driver."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        driver = int(subprocess.check_output(command, text=True, timeout=30).split(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        driver = 0
    return next(build for oldest, build in BUILDS.items() if driver >= oldest)


def fingerprint(build: str) -> str:
    """Changes with whatever the install depends on, a compiler that has turned up included."""
    digest = hashlib.sha256(f"{ROOT} {shutil.which('c++')} {build}".encode())
    native = ROOT / "kernels" / "native"
    for file in [ROOT / "pyproject.toml", ROOT / "setup.py", native / "build.py", *sorted(native.glob("src/**/*.*"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def install_torch(build: str) -> None:
    """On Linux, PyPI's torch cannot use an older driver, and brings gigabytes of CUDA even where there is no GPU."""
    if platform.system() != "Linux":
        return
    if succeeds(PYTHON, "-m", "pip", "show", "torch", quiet=True):
        if build == "cpu" or succeeds(PYTHON, "-c", "import torch; assert torch.cuda.is_available()", quiet=True):
            return
    elif build == BUILDS[max(BUILDS)]:
        return
    say(f"installing the {build} build of torch, which suits this machine")
    wanted = ["--no-deps", f"torch=={TORCH}+{build}"]
    if not (pip(*wanted, quiet=True) or pip(*wanted, "--index-url", f"{TORCH_INDEX}/{build}", "--retries", "1")):
        say(f"the {build} build is out of reach, so another will be used")


def install(extra: str, build: str) -> bool:
    if not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
        say("making .venv")
        if not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
            sys.exit("midspan set-up: Python's venv module failed; on Debian and Ubuntu, install python3-venv")
    install_torch(build)
    say("installing Midspan and building its kernels")
    # If the build fails, the reference must run, not a library from older sources.
    for library in (ROOT / "kernels" / "native").glob("_library.*"):
        library.unlink()
    return pip("--editable", f".[{extra}]")


def requirements(extra: str) -> list[str]:
    """With those of the extras that it names, so that pip keeps them all within their bounds."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    found = set(project["dependencies"])
    waiting = [extra]
    while waiting:
        for one in project["optional-dependencies"][waiting.pop().strip()]:
            if one.startswith("midspan["):
                waiting += one.removeprefix("midspan[").removesuffix("]").split(",")
            else:
                found.add(one)
    return sorted(found)


def add_test_tools() -> bool:
    """To what ./run installed, without building the kernels again."""
    say("installing what the tests need")
    return pip(*requirements("dev"))


def set_up(extra: str) -> None:
    build = torch_build()
    stamp = VENV / "midspan-installed"
    wanted = fingerprint(build)
    installed = stamp.read_text() if PYTHON.exists() and stamp.exists() else ""
    if installed in (f"{wanted} {extra}", f"{wanted} dev"):
        return
    succeeded = add_test_tools() if installed == f"{wanted} all" else install(extra, build)
    if not succeeded:
        sys.exit("midspan set-up: pip failed; its output above says why")
    stamp.write_text(f"{wanted} {extra}")


if __name__ == "__main__":
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        set_up(sys.argv[1])
