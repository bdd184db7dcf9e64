"""`midspan generate`, `chat` and `status` against a running cluster."""

import json
import os
import pty
import shlex
import signal
import subprocess

import pytest
from checkpoints import save_reciter
from processes import MIDSPAN, Services, cluster, eventually, midspan

from midspan import Client

OPTIONS = {"max_tokens": 6, "temperature": 0}
FLAGS = "--max-tokens", 6, "--temperature", 0


@pytest.fixture(scope="module")
def url(tiny):
    with cluster(tiny, rtt_ms=2, speculate="off") as running:
        yield running.settings.broker_url


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


def turns(*texts):
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), *(pytest.param("utf-8", end, marks=pytest.mark.slow) for end in "\n\r")],
)
def test_a_file_is_answered_in_order_and_a_bad_line_fails_alone(url, client, tmp_path, encoding, newline):
    lines = [
        '{"id": 7, "prompt": "a\u2028b", "max_tokens": 60}',
        "",
        '"Grüße"',
        '{"prompt": "cut',
        '{"id": 7, "prompt": "a", "colour": "red"}',
        "[1]",
        '{"prompt_token_ids": [5], "logprobs": 0, "stream": true}',
        '{"prompt": "a", "traceparent": 5, "self": 1}',
        '{"prompt": "a", "traceparent": 5}',
    ]
    (file := tmp_path / "prompts.jsonl").write_bytes(newline.join(lines).encode(encoding))
    done = midspan("generate", "--file", file, "--nats-url", url, *FLAGS)
    answers = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
    assert [(one["line"], one.get("id"), "error" in one) for one in answers] == [
        *((1, 7, False), (3, None, False), (4, None, True), (5, 7, True)),
        *((6, None, True), (7, None, False), (8, None, True), (9, None, False)),
    ]
    assert answers[0]["choices"][0]["text"] == client.generate("a\u2028b", max_tokens=60, temperature=0).text
    assert answers[1]["choices"][0]["text"] == client.generate(messages=turns("Grüße"), **OPTIONS).text
    assert len(answers[5]["choices"][0]["logprobs"]) == 6
    assert done.returncode == 1 and all(text in done.stderr for text in ("8/8", "line 5: ", "colour", "4 of 8"))


def test_many_lines_from_standard_input_all_come_back(url):
    done = midspan(
        "generate", "--file", "-", "--raw", "--concurrency", 3, "--nats-url", url, *FLAGS, input='"a"\n' * 60
    )
    assert done.returncode == 0 and [json.loads(line)["line"] for line in done.stdout.splitlines()] == [*range(1, 61)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a prompt or --file"),
        (["--file", "/no/such"], "cannot read /no/such"),
        (["--file", "-"], "has no requests"),
        (["--file", "-", "--concurrency", 0], "--concurrency must be"),
        (["a", "--min-p", 2], "min_p"),
        (["a", "--concurrency", 32], "--concurrency has no effect without --file"),
    ],
)
def test_generate_names_what_is_wrong(url, arguments, cause):
    done = midspan("generate", *arguments, "--nats-url", url)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("cat text | GENERATE Summarise", "One\nTwo\n\nSummarise"),
        ("(sleep 3; cat text) | GENERATE Summarise", "One\nTwo\n\nSummarise"),
        ("GENERATE < text", "One\nTwo"),
        ("cat text | GENERATE Summarise --no-stdin", "Summarise"),
        ("{ read line; GENERATE Summarise; } < text", "Summarise"),
    ],
)
def test_piped_text_is_part_of_the_prompt(url, client, tmp_path, script, message):
    (tmp_path / "text").write_bytes("One\r\nTwo\r\n".encode("utf-8-sig"))
    command = shlex.join(map(str, [*MIDSPAN, "generate", "--nats-url", url, *FLAGS]))
    output = subprocess.check_output(["bash", "-c", script.replace("GENERATE", command)], cwd=tmp_path, timeout=60)
    assert output.decode() == client.generate(messages=turns(message), **OPTIONS).text + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("late_text", [b"", b"The contract"])
def test_an_idle_standard_input_is_not_waited_for_and_late_text_is_an_error(url, late_text):
    command = [*MIDSPAN, "generate", "Hi", "--nats-url", url, "--min-tokens", "100", "--max-tokens", "100"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, bufsize=0) as process:
        assert b"open but silent" in process.stderr.readline()
        process.stdin.write(late_text)
        assert process.wait(60) == (2 if late_text else 0)


def test_no_error_carries_a_terminals_escapes(url):
    done = midspan("generate", "--file", "-", "--nats-url", url, input='{"prompt": "a", "\\u001b[2J\\n\\u009b": 1}')
    assert r"\x1b[2J\n\x9b" in done.stderr and not {"\x1b", "\x9b"} & set(done.stderr + done.stdout)
    assert "\x1b[2J\n\x9b" in json.loads(done.stdout)["error"]["message"]


def test_generate_runs_a_beam_search(url, client):
    done = midspan("generate", "a", "--raw", "--beam-width", 3, "--max-tokens", 1, "--nats-url", url)
    assert done.stdout == client.generate("a", beam_width=3, max_tokens=1).text + "\n"


def test_chat_keeps_the_conversation_until_it_is_told_not_to(url, client):
    def answer(*texts):
        return client.generate(messages=[{"role": "system", "content": "Hm"}, *turns(*texts)], **OPTIONS).text

    typed = f"one\n{'word ' * 40000}\ntwo\n/stats\n/new\n\ntwo\n/exit\nthree\n"
    done = midspan("chat", "--system", "Hm", "--nats-url", url, *FLAGS, input=typed)
    assert done.stdout == f"{answer('one')}\n\n{answer('one', answer('one'), 'two')}\n{answer('two')}\n"
    assert done.returncode == 0 and "leaves no room" in done.stderr and "6 tokens" in done.stderr


def test_an_interrupt_stops_the_answer_and_not_the_chat(url, client):
    command = [*MIDSPAN, "chat", "--nats-url", url, "--min-tokens", "30000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell's background job ignores the signal, and so would its children.
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as chat:
        chat.stdin.write(b"Hello\n")
        chat.stdin.flush()
        assert chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        eventually(lambda: not client.status()["running"], 10)
        _, errors = chat.communicate(b"/stats\n", timeout=30)
    assert chat.returncode == 0 and b"no answer has finished" in errors


@pytest.mark.slow
def test_a_terminal_gets_no_control_characters_from_the_model(tmp_path):
    with cluster(save_reciter(tmp_path, {"\n": ["a\x1b[2J\x07b"]}), unsplit=True) as running:
        arguments = "generate", "Hi", "--nats-url", running.settings.broker_url
        screen, terminal = pty.openpty()
        subprocess.run([*MIDSPAN, *arguments], stdout=terminal, stderr=subprocess.DEVNULL, check=True)
        assert os.read(screen, 100) == b"a[2Jb\r\n" and midspan(*arguments).stdout == "a\x1b[2J\x07b\n"


@pytest.mark.slow
def test_status_describes_a_cluster_and_says_when_it_is_not_ready(url, tiny):
    done = midspan("status", "--nats-url", url)
    assert done.returncode == 0 and all(word in done.stdout for word in ("ready", str(tiny), "round trip", "cloud"))
    assert json.loads(midspan("status", "--json", "--nats-url", url).stdout)["edge_layers"] == [1, 1]
    with Services() as services, Client(services.url) as client:
        services.broker()
        services.start("scheduler", tiny)
        eventually(client.status)
        done = midspan("status", "--nats-url", services.url)
    assert done.returncode == 1 and "not ready: waiting for the edge" in done.stdout
