"""Starting in any order, mismatches, idle links and small brokers."""

import asyncio
import shutil
import signal
import socket
import threading
import time

import msgspec
import nats
import pytest
import torch
from checkpoints import edit_json, save_tiny
from processes import Services, cluster, eventually, raw_request
from safetensors.torch import load_file, save_file

from midspan import Client, MidspanError
from midspan.shared.protocol.messages import Refusal, Subjects

GREEDY = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0}


@pytest.mark.parametrize("order", [("cloud", "edge", "broker", "scheduler"), ("broker", "scheduler", "edge", "cloud")])
def test_services_start_in_any_order(tiny, order):
    with Services() as services, Client(services.url) as client:
        for name in order:
            with pytest.raises(MidspanError, match=r"NATS|scheduler|waiting for the|loading") as error:
                client.generate(**GREEDY)
            assert error.value.code == "unavailable"
            process = services.broker() if name == "broker" else services.start(name, tiny)
            eventually(client.status if name == "scheduler" else process.log)
        eventually(lambda: client.status()["ready"])
        assert client.generate(**GREEDY).usage.completion_tokens == 8


def test_each_mismatch_is_refused_by_name(tiny, tmp_path):
    with Services() as services, Client(services.url) as client:
        services.broker()
        services.start("scheduler", tiny)
        services.start("edge", tiny)
        eventually(lambda: "edge" in client.status()["workers"])
        for model, flags, cause in [
            (tiny, ["--dtype", "bfloat16"], "its dtype is bfloat16, but the scheduler's is float32"),
            (tiny, ["--edge-layers", "2,1"], "its split is 2,1, but the scheduler's is 1,1"),
            (save_tiny(tmp_path / "deeper", num_hidden_layers=5), [], "its model config is"),
            (save_tiny(tmp_path / "tuned", seed=1), [], "its revision of model.safetensors is"),
        ]:
            cloud = services.start("cloud", model, *flags)
            assert cloud.wait(60) == 2 and cause in cloud.log() and cause in client.status()["problem"]

        async def greet_from_the_future():
            async with await nats.connect(services.url) as connection:
                inbox = await connection.subscribe(Subjects().to("cloud"))
                greeting = msgspec.msgpack.encode({"protocol": 999, "instance": 5, "identity": "changed"})
                await connection.publish(Subjects().heartbeats("cloud"), greeting)
                return msgspec.msgpack.decode((await inbox.next_msg(20)).data, type=Refusal)

        assert "its protocol version is 999" in asyncio.run(greet_from_the_future()).reason
        second = services.start("scheduler", tiny)
        assert second.wait(60) == 2 and "another scheduler" in second.log()
        services.start("cloud", shutil.copytree(tiny, tmp_path / "elsewhere"))
        eventually(lambda: client.status()["ready"])


@pytest.fixture(scope="module")
def running(tiny):
    with cluster(tiny) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gloo", "shared memory"])
def test_a_link_idle_for_longer_than_its_timeout_still_serves(tiny, capfd, way):
    with (
        cluster(tiny, link_timeout=2, shared_memory=way != "gloo") as running,
        Client(running.settings.broker_url) as client,
    ):
        before = client.generate(**GREEDY).text
        time.sleep(6)
        assert client.generate(**GREEDY).text == before
    assert capfd.readouterr().err.count(f"linked over {way}") == 2, "the link was rebuilt"


@pytest.mark.slow
def test_a_client_that_is_back_on_a_restarted_broker_first_waits_for_the_scheduler(tiny):
    def restart_broker():
        broker, scheduler = running.processes["nats-server"], running.processes["scheduler"]
        scheduler.send_signal(signal.SIGSTOP)
        broker.kill()
        eventually(lambda: running.restart_dead() or running.processes["nats-server"] is not broker)
        with socket.socket() as probe:
            eventually(lambda: probe.connect_ex(("127.0.0.1", running.settings.nats_port)) == 0)
        threading.Timer(0.5, scheduler.send_signal, [signal.SIGCONT]).start()

    with cluster(tiny, unsplit=True) as running, Client(running.settings.broker_url) as client:
        before = client.generate(**GREEDY).text
        restart_broker()
        assert client.generate(**GREEDY).text == before
        restart_broker()
        assert client.status()["model"] == str(tiny)


def test_eos_ends_an_answer_and_nan_fails_only_its_own_request(running, tiny, tmp_path, tokenizer):
    with Client(running.settings.broker_url) as client:
        tokens = client.generate(**GREEDY).choices[0].token_ids
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[3]])
    weights = load_file(tiny / "model.safetensors")
    weights["model.embed_tokens.weight"][77] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with cluster(folder) as changed, Client(changed.settings.broker_url) as client:
        with pytest.raises(MidspanError, match="not finite"):
            client.generate(prompt_token_ids=[77] * 20)
        (choice,) = client.generate(**GREEDY).choices
        assert (choice.token_ids, choice.text, choice.finish_reason) == (
            tokens[:4],
            tokenizer.decode(tokens[:3]),
            "stop",
        )
        assert client.generate(**GREEDY, ignore_eos=True).choices[0].token_ids == tokens


@pytest.mark.slow
def test_an_answer_too_large_for_a_small_broker_needs_a_client_or_a_stream(tiny, tmp_path):
    (config := tmp_path / "nats.conf").write_text("max_payload: 2048")
    request = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True}
    with Services() as services:
        services.broker("-c", config)
        with cluster(tiny, nats_url=services.url), Client(services.url) as client:
            assert raw_request(services.url, "midspan.v1.generate", request)["error"]["code"] == "reply_too_large"
            assert len(client.generate(**request).choices[0].token_ids) == 400
            assert sum(len(delta.choices[0].token_ids) for delta in client.stream(**request)) == 400
            with pytest.raises(MidspanError, match="the broker carries 2048"):
                client.generate("word " * 1000)
