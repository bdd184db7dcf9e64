"""Every code block of the README and docs/, as it is written.

Clients run against one small cluster, whose ports stand in for the default ones. A command that would start a cluster
of its own, download a model or need another machine is only checked. A block that no rule here covers fails.
"""

import ast
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import textwrap
import tomllib
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
from checkpoints import edit_json, save_tiny
from processes import cluster, midspan, raw_request
from published import PUBLISHED
from safetensors.torch import load_file, save_file

from midspan import Client, Reply
from midspan.bench.cases import PEERS, parse_cases
from midspan.cli.arguments import parse_arguments
from midspan.cli.main import run_command
from midspan.cli.scope import CLIENTS
from midspan.launcher.nats_server import find_nats_server
from midspan.shared.config.settings import Settings
from midspan.shared.config.sources import read_settings, read_settings_file

ROOT = Path(__file__).parents[2]
GATEWAY = "http://127.0.0.1:8000"
WORD = " harbor"
ANSWER = 12 * WORD
DIAGRAMS = {"architecture.md": 1, "deploying.md": 2, "observing.md": 1}
"""How many blocks with no language each page has."""


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str


def blocks_of(page):
    text = page.read_text("utf-8")
    for found in re.finditer(r"(?ms)^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1$", text):
        yield Block(page.name, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.name != "operations.md"]
"""That one is for a system's root, and has test_operations.py."""
BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def each(language):
    chosen = [block for block in BLOCKS if block.language == language]
    return pytest.mark.parametrize("block", chosen, ids=lambda block: f"{block.page}:{block.line}")


def test_every_block_has_a_rule():
    others = [
        block for block in BLOCKS if block.language not in ("python", "sh", "json", "json schema", "jsonl", "toml")
    ]
    assert sorted((block.page, block.language) for block in others) == sorted(
        (page, "") for page, count in DIAGRAMS.items() for _ in range(count)
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory, tokenizer):
    """Its layers add nothing to an embedding that is the same for all tokens, so it can be made to say only WORD."""
    model = save_tiny(tmp_path_factory.mktemp("model"))
    edit_json(model / "generation_config.json", max_new_tokens=ANSWER.count(WORD))
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        weight.fill_("norm" in name or "embed" in name)
    (token,) = tokenizer.encode(WORD).ids
    weights["lm_head.weight"][token] = 1
    save_file(weights, model / "model.safetensors")
    with cluster(model, gateway=True) as running:
        yield running.settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the commands run. It has the files that they name."""
    root = tmp_path_factory.mktemp("manual")
    run_command(parse_arguments(["init", str(root), "--cloud", "127.0.0.1"]))
    (root / "requests.jsonl").write_text("".join(block.text for block in BLOCKS if block.language == "jsonl"))
    (root / "schema.json").write_text("".join(block.text for block in BLOCKS if block.language == "json schema"))
    (root / "contracts").mkdir()
    (root / "contracts" / "lease.txt").write_text("The rent is 900 a month.")
    return root


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, folder):
    def guarded(original, host_of):
        def call(*arguments, **options):
            assert host_of(*arguments) == "127.0.0.1", "an example may reach loopback alone"
            return original(*arguments, **options)

        return call

    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: os.fsdecode(host)))
    monkeypatch.setattr(socket.socket, "connect", guarded(socket.socket.connect, lambda _, address: address[0]))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(folder)


def aimed_at(settings, text):
    assert set(re.findall(r"\w+://[^/\s\"',]+", text)) <= {GATEWAY}, "an example that runs may name no other address"
    return text.replace(GATEWAY, settings.http_url)


@each("python")
def test_python_runs_and_shows_or_returns_an_answer(block, served, monkeypatch, capsys):
    monkeypatch.setenv("MIDSPAN_NATS_URL", served.broker_url)
    code, results = ast.parse(aimed_at(served, block.text)), []
    with Client() as client:
        names = {"client": client}  # For a fragment that follows on from the job API's example.
        for statement in code.body:
            is_value = isinstance(statement, ast.Expr)
            tree = ast.Expression(statement.value) if is_value else ast.Module([statement], [])
            results.append(eval(compile(tree, block.page, "eval" if is_value else "exec"), names))
    if "structured_outputs" in block.text:
        assert results[-1].text.lstrip().startswith("{")
    else:
        assert capsys.readouterr().out.count(ANSWER) >= block.text.count("print(") > 0


@each("json")
def test_json_is_a_reply_with_the_fields_of_a_real_one(block, served):
    shown = json.loads(block.text)
    real = raw_request(served.broker_url, "midspan.v1.generate", {"prompt": "Once upon a time", "max_tokens": 2})
    assert msgspec.to_builtins(msgspec.convert(shown, Reply)) == shown
    assert (shown.keys(), shown["stats"].keys()) == (real.keys(), real["stats"].keys())


@each("jsonl")
def test_each_line_of_jsonl_is_answered(block, served):
    done = midspan("generate", "--file", "-", "--nats-url", served.broker_url, input=aimed_at(served, block.text))
    assert done.returncode == 0, done.stderr
    answers = [json.loads(line)["choices"][0]["text"] for line in done.stdout.splitlines()]
    assert [set(answer.split()) for answer in answers] == [{WORD.strip()}] * block.text.count("\n")


@each("toml")
def test_toml_is_a_file_of_settings(block, tmp_path):
    (file := tmp_path / "midspan.toml").write_text(block.text)
    assert read_settings_file(file).model_fields_set == tomllib.loads(block.text).keys()


class Scene(NamedTuple):
    served: Settings
    scratch: Path
    output: pytest.CaptureFixture


@each("sh")
def test_each_command_runs_or_would_be_accepted(block, served, tmp_path, capsys):
    scene = Scene(served, tmp_path, capsys)
    lines = [shlex.split(line, comments=True) for line in block.text.replace("\\\n", " ").splitlines()]
    for words in filter(None, lines):
        program, *arguments = words[:-1] if words[-1] == "&" else words
        assert program in PROGRAMS and not {"|", "&&", ";", ">"} & set(arguments), f"no rule covers {words}"
        PROGRAMS[program](arguments, scene)


def own_command(words, scene):
    flags = parse_arguments(words or ["demo"])
    given = {name: value for name, value in flags.items() if name in Settings.model_fields}
    assert read_settings(given, flags.get("config")).model_fields_set >= given.keys()
    match flags["command"]:
        case "preview":
            done = midspan("preview", ROOT / flags["file"], "--nats-url", scene.served.broker_url)
            assert json.loads(done.stdout)["text"] == (ROOT / flags["file"]).read_text()
        case "extract":
            done = midspan(*words, "--nats-url", scene.served.broker_url)
            assert "wrote 1 row" in done.stderr and "monthly_rent" in flags["out"].read_text("utf-8-sig"), done.stderr
        case name if name in CLIENTS:
            done = midspan(*words, "--nats-url", scene.served.broker_url, input="Hello\n/stats\n/exit\n")
            assert done.returncode == 0 and "error" not in done.stderr, done.stderr
            assert (scene.served.model if name == "status" else WORD) in done.stdout
        case "init":
            with contextlib.chdir(scene.scratch):
                if flags["renew"]:
                    run_command(parse_arguments(["init", str(flags["folder"]), "--cloud", "127.0.0.1"]))
                    scene.output.readouterr()
                run_command(flags)
            expected = "midspan up --config cloud/midspan.toml" if flags["cloud"] else ".pem"
            assert expected in scene.output.readouterr().out
        case "plan":
            run_command(flags | stand_ins(flags, scene.scratch))
            assert "tokens/s a stream" in scene.output.readouterr().out
        case "audit":
            assert (ROOT / flags["file"]).is_file()
        case "bench":
            assert parse_cases(flags["cases"], flags["new_tokens"])
            assert set(flags["peers"].replace(",", " ").split()) <= set(PEERS)


def stand_ins(flags, folder):
    """A published config in place of a download, and given hardware in place of a measurement of this machine."""
    _, config = PUBLISHED.get(flags.get("model", "").rpartition("/")[2], PUBLISHED["Llama-3.2-1B"])
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder)} | {name: flags[name] or "100,1" for name in ("edge_hardware", "cloud_hardware")}


def nats_request(words, scene):
    *command, subject, body = words
    assert command in (["request"], ["request", "--timeout", "60s"])
    reply = raw_request(scene.served.broker_url, subject, body.encode())
    assert "error" not in reply
    if subject.endswith(".generate"):
        assert reply["choices"][0]["text"] == WORD * json.loads(body)["max_tokens"]
    elif subject.endswith(".status"):
        assert reply["ready"]
    else:
        assert reply["id"] == json.loads(body)["id"]


def curl(words, scene):
    assert any(word.startswith(GATEWAY) for word in words)
    served = scene.served
    # Whatever else it is told, it connects to the gateway.
    safe = "--connect-to", f"::127.0.0.1:{served.http_port}", "--fail-with-body", "--silent"
    body = subprocess.check_output(["curl", "-q", *safe, *(aimed_at(served, word) for word in words)], timeout=60)
    assert (b"# TYPE midspan_" if words[-1].endswith("/metrics") else WORD.encode()) in body


def export(words, _):
    variables = dict(word.split("=", 1) for word in words)
    values = {name.lower().removeprefix("midspan_"): value for name, value in variables.items()}
    assert read_settings(values).model_fields_set >= values.keys()


def from_the_checkout(words, _):
    assert all(list(ROOT.glob(word.partition("::")[0])) for word in words if "/" in word)


def pip(words, _):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert words[0] == "install"
    assert set(",".join(re.findall(r"\[(.*?)\]", " ".join(words))).split(",")) <= extras.keys()


def docker(words, _):
    """tests/test_compose.py runs what is in the files."""
    assert words[0] == "compose" and all((ROOT / word).is_file() for word in words if word.endswith(".yaml"))


def nats_server(words, _):
    usage = subprocess.check_output([find_nats_server(Settings().cache_dir), "--help"], text=True)
    assert {word for word in words if word.startswith("-")} <= set(re.findall(r"-[\w-]+", usage))


def torchrun(words, scene):
    own_command(words[words.index("midspan") + 1 :], scene)


def another_client(words, _):
    """It is not installed here, so only where it points is checked."""
    (url,) = re.findall(r"http://[^\s,]+", " ".join(words))
    assert url in (GATEWAY, f"{GATEWAY}/v1/completions")


PROGRAMS = {
    **dict.fromkeys(("./run", "midspan"), own_command),
    **dict.fromkeys(("./test", "tools/set-up", ".venv/bin/pytest", ".venv/bin/python"), from_the_checkout),
    **dict.fromkeys(("guidellm", "lm_eval", "caddy"), another_client),
    "nats": nats_request,
    "curl": curl,
    "export": export,
    "pip": pip,
    "docker": docker,
    "nats-server": nats_server,
    "torchrun": torchrun,
}
