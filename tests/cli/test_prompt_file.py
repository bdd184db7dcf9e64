"""The reading of a file of requests, with a stand-in for the cluster."""

import json

import pytest

from midspan.cli import prompt_file
from midspan.shared.jobs import Reply


@pytest.fixture
def asked(monkeypatch):
    requests = []

    class Client:
        def __init__(self, url):
            pass

        async def __aenter__(self):
            pass

        async def __aexit__(self, *_):
            pass

        async def status(self):
            return {"ready": True}

        async def generate(self, **request):
            requests.append(request)
            return Reply(finished=True)

    monkeypatch.setattr(prompt_file, "AsyncClient", Client)
    return requests


def test_a_null_leaves_the_flags_value_and_a_zero_replaces_it(asked, tmp_path, capsys):
    rows = [{"id": None, "prompt": "a", "seed": None}, {"id": 2, "prompt": "b", "seed": 0}]
    (file := tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert prompt_file.answer_file("", file, 1, {"seed": 5}, dict) == 0
    assert [(one["prompt"], one["seed"]) for one in asked] == [("a", 5), ("b", 0)]
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == [None, 2]
