"""The reading of a file of requests, with a stand-in for the cluster."""

import contextlib
import functools
import json

import pytest

from midspan import MidspanError
from midspan.cli import answer_file
from midspan.cli.arguments import build_parsers, parse_arguments
from midspan.cli.main import run_command
from midspan.cli.resumable import own_name
from midspan.cli.server import Server
from midspan.shared.protocol.jobs import Reply


@pytest.fixture
def asked(monkeypatch):
    requests = []

    class Client(contextlib.AsyncExitStack):
        async def status(self):
            return {"model": "tiny", "revision": ""}

        async def submit(self, **request):
            requests.append(request)
            if request.get("prompt") == "limited" and len(requests) == 1:
                raise MidspanError("later", "rate_limited", retry_after=0.01)

        async def states(self, ids):
            return ["completed"] * len(ids)

        async def result(self, id):
            return Reply(finished=True)

        async def delete(self, id):
            pass

    monkeypatch.setattr(Server, "async_client", lambda _: Client())
    return requests


def test_a_null_leaves_the_flags_value_and_a_zero_replaces_it(asked, tmp_path, capsys):
    rows = [{"id": None, "prompt": "a", "seed": None}, {"id": 2, "prompt": "b", "seed": 0}]
    (file := tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert answer_file.answer_file(Server(""), file, 1, {"seed": 5}, dict) == 0
    assert [(one["prompt"], one["seed"]) for one in asked] == [("a", 5), ("b", 0)]
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == [None, 2]


@pytest.fixture
def run(asked, tmp_path, capsys):
    def run(text, *flags):
        (file := tmp_path / "requests.json").write_text(text, newline="")
        with pytest.raises(SystemExit):
            run_command(parse_arguments(["generate", "--file", str(file), "--no-stdin", *flags]))
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_keys_limit_is_waited_out(asked, tmp_path, capsys):
    (file := tmp_path / "requests.jsonl").write_text('{"prompt": "limited"}')
    assert answer_file.answer_file(Server(""), file, 1, {}, dict) == 0
    assert json.loads(capsys.readouterr().out) == {"line": 1, "finished": True}
    assert len(asked) == 2


def user(text):
    return {"role": "user", "content": text}


ENTRIES = ["one", {"messages": [user("two")], "stop": ["a", "b"]}, "three"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("\n".join(map(json.dumps, ENTRIES)), [(1, None), (2, None), (3, None)]),
        (json.dumps(ENTRIES), [(1, 1), (1, 2), (1, 3)]),
        (json.dumps(ENTRIES, indent=2), [(2, 1), (3, 2), (15, 3)]),
        ("\ufeff\r\n" + json.dumps(ENTRIES, indent="\t").replace("\n", "\r\n"), [(3, 1), (4, 2), (16, 3)]),
        ("\n".join(json.dumps(entry, indent=2) for entry in ENTRIES), [(1, None), (2, None), (14, None)]),
    ],
    ids=["jsonl", "array", "pretty array", "from windows", "pretty objects"],
)
def test_every_layout_gives_the_same_requests(run, asked, text, labels):
    assert [(one["line"], one.get("item")) for one in run(text)] == labels
    assert [one["messages"] for one in asked] == [[user("one")], [user("two")], [user("three")]]


@pytest.mark.parametrize("text", [json.dumps(ENTRIES, indent=2), json.dumps(ENTRIES[1], indent=2)])
def test_no_line_of_a_cut_off_or_broken_document_goes_out_as_a_prompt(run, asked, text, monkeypatch):
    monkeypatch.setattr("midspan.cli.arguments.build_parsers", functools.cache(build_parsers))
    for broken in [*(text[:end] for end in range(2, len(text))), text.replace(",", "", 1), f"Title\n{text}"]:
        with pytest.raises(MidspanError, match=r"not valid JSON: .* line \d+"):
            run(broken)
    assert not asked


def test_a_whole_float_is_an_integer_but_not_inside_a_schema(run, asked):
    form = {"json": {"const": 1.0}}
    run(json.dumps({"prompt_token_ids": [5.0], "max_tokens": 2.0, "top_p": 0.5, "structured_outputs": form}))
    wanted = {"prompt_token_ids": [5], "max_tokens": 2, "top_p": 0.5, "structured_outputs": form}
    assert json.dumps({name: asked[0][name] for name in wanted}) == json.dumps(wanted)


def test_two_runs_of_one_file_at_once_share_no_job():
    with own_name(b"work") as first, own_name(b"work") as second:
        assert first != second
    with own_name(b"work") as again:
        assert again == first


def test_the_system_flag_is_every_chats_default_and_is_refused_beside_a_raw_prompt(run, asked):
    own = [{"role": "system", "content": "Own"}, user("c")]
    entries = ["a", {"messages": [user("b")]}, {"messages": own}, {"id": 4, "prompt": "d"}, {"prompt_token_ids": [5]}]
    answers = run(json.dumps(entries), "--system", "In French")
    system = {"role": "system", "content": "In French"}
    assert [one["messages"] for one in asked] == [[system, user("a")], [system, user("b")], own]
    assert ["--system" in one.get("error", {}).get("message", "") for one in answers] == [False] * 3 + [True] * 2
    assert answers[3]["id"] == 4
