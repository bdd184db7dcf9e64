"""The prefix cache, the second tier, the emulated link and the memory watcher, through real processes."""

import contextlib
import mmap
from pathlib import Path

import psutil
import pytest
from checkpoints import SMOL, save_tiny
from processes import cluster, eventually, forked, generate_together, own_cache

from midspan import Client, MidspanError
from midspan.shared.host.machine import free_memory

STEM = list(range(1000, 1100))
REQUESTS = [
    {"prompt_token_ids": STEM[:length] + [7] * extra, "max_tokens": 40, "seed": length, "n": n, "priority": extra % 2}
    for length, extra, n in [(100, 0, 2), (64, 0, 1), (0, 1, 3), (70, 9, 1), (0, 90, 1), (96, 1, 1)]
]
PLAIN = {"unsplit": True, "speculate": "off", "prefix_cache": False, "overlap": False}
FEATURES = {
    "defaults": {},
    "no-overlap": {"overlap": False, "prefix_cache": False},
    "pinned": {"chunk_tokens": 9, "cloud_slices": 2, "prefill_batches": 32, "decode_batches": 4, "edge_layers": "1,0"},
    "far": {"rtt_ms": 10, "jitter_ms": 8, "bandwidth_mbit": 20, "edge_layers": "0,1"},
    "preempting": {"kv_cache_tokens": 160, "rtt_ms": 2},
    "preempting-uncached": {"kv_cache_tokens": 160, "prefix_cache": False},
    "spilling": {"kv_cache_tokens": 160, "kv_spill_tokens": 128},
}


def answers(model, **settings):
    with cluster(model, dtype="float32", **settings) as running, Client(running.settings.broker_url) as client:
        replies = generate_together(running.settings.broker_url, [r | {"ignore_eos": True} for r in REQUESTS])
        return [reply.choices for reply in replies], client.status()


@pytest.fixture(scope="module")
def plain(tiny):
    return answers(tiny, **PLAIN, max_running=1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_no_feature_changes_a_token(tiny, plain, feature):
    choices, status = answers(tiny, **FEATURES[feature])
    assert choices == plain
    assert (status["preemptions"] > 0) == ("kv_cache_tokens" in FEATURES[feature])


@pytest.mark.slow
def test_all_features_together_change_no_token_of_a_real_model(tmp_path):
    together = FEATURES["spilling"] | {"kv_spill_dir": tmp_path, "rtt_ms": 4, "chunk_tokens": 20, "cloud_slices": 5}
    choices, status = answers(SMOL, **together)
    assert choices == answers(SMOL, **PLAIN)[0]
    assert status["preemptions"] and status["restored_tokens"] and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_prefix_is_reused_within_its_salt_and_comes_back_from_the_second_tier():
    with cluster(SMOL, kv_cache_tokens=128, kv_spill_tokens=1024) as running, Client(running.settings.broker_url) as c:
        salts = [None, None, "a", "b", "a", None]
        replies = [c.generate(prompt_token_ids=STEM, max_tokens=8, temperature=0, cache_salt=salt) for salt in salts]
        assert [reply.usage.cached_tokens for reply in replies] == [0, 96, 0, 0, 96, 96]
        assert all(reply.choices == replies[0].choices for reply in replies)
        status = c.status()
        assert (status["restored_tokens"], status["kv_spilled_tokens"]) == (192, 192)


def test_choices_share_their_prompt_and_end_on_their_own(tiny):
    request = {"prompt_token_ids": STEM, "max_tokens": 20, "seed": 1, "n": 4}
    with cluster(tiny, prefix_cache=False) as running, Client(running.settings.broker_url) as client:
        whole = client.generate(**request)
        assert client.status()["kv_touched_tokens"] == 96 + 4 * 32
        assert len({choice.text for choice in whole.choices}) == 4 and whole.usage.completion_tokens == 80
        assert client.generate(**request | {"n": 1}).choices == whole.choices[:1]
        request["stop"] = whole.choices[2].text[20:35]
        stopped, deltas = client.generate(**request), list(client.stream(**request))
        assert [choice.finish_reason for choice in stopped.choices] == ["length", "length", "stop", "length"]
        for choice in stopped.choices:
            own = [part for delta in deltas for part in delta.choices if part.index == choice.index]
            assert "".join(part.text for part in own) == choice.text
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [delta.finished for delta in deltas].count(True) == 1 and deltas[-1].usage == stopped.usage
        stream = client.stream("Hello", id="many", n=100, ignore_eos=True)
        next(stream)
        assert (client.status()["running"], client.status()["waiting"]) == (64, 36) and client.cancel("many")
        assert [choice.finish_reason for choice in list(stream)[-1].choices] == ["cancelled"] * 100
        eventually(lambda: (s := client.status())["kv_free_tokens"] == s["kv_cache_tokens"] and not s["waiting"])


@pytest.mark.slow
def test_all_of_the_clouds_sockets_cross_the_relay_and_status_shows_the_link(tiny):
    with (
        cluster(tiny, rtt_ms=60, bandwidth_mbit=2, speculate="off") as running,
        Client(running.settings.broker_url) as client,
    ):
        stats = client.generate("Hello", max_tokens=10, ignore_eos=True).stats
        measured = client.status()["pipeline"]["measured"]
        assert stats.link_ms >= 600 and measured["rtt_ms"] >= 55 and measured["bandwidth_mbit"] <= 2.5
        assert set(measured["stages"]) == {"head", "middle", "tail"}
        cloud, relay = (psutil.Process(running.processes[name].pid).net_connections() for name in ("cloud", "relay"))
        far_ends = {one.raddr for one in cloud if one.raddr}
        assert len(far_ends) >= 2 and far_ends <= {one.laddr for one in relay}
        running.processes["relay"].kill()
        eventually(lambda: running.restart_dead() or client.status()["recoveries"])
        assert client.generate("Hello", max_tokens=2).stats.link_ms >= 120


@pytest.mark.slow
def test_a_long_prompts_shares_add_up_and_waiting_for_the_cloud_is_not_the_links():
    with cluster(SMOL) as running, Client(running.settings.broker_url) as client:
        stats = client.generate(prompt_token_ids=list(range(1000, 2100)), max_tokens=1).stats
        rtt_ms = client.status()["pipeline"]["measured"]["rtt_ms"]
    assert stats.edge_ms + stats.link_ms + stats.cloud_ms + stats.waiting_ms == pytest.approx(stats.total_ms, abs=0.01)
    assert stats.link_ms < stats.cloud_ms / 5 and rtt_ms < stats.cloud_ms / 50


@pytest.mark.slow
def test_the_cost_model_is_fitted_once(tiny, tmp_path, capfd):
    cache, fits = own_cache(tmp_path), []
    for threads in (1, 1, 2):
        with cluster(tiny, cache_dir=cache, threads=threads, unsplit=True):
            fits.append(capfd.readouterr().err.count("timing the stages"))
    assert fits == [1, 0, 1]


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_memory_depends_on_the_chunk_and_not_on_the_prompt(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 64}
    model = save_tiny(tmp_path, **sizes, num_hidden_layers=2, max_position_embeddings=70_000)

    def peaks():
        files = [Path(f"/proc/{worker['pid']}/status").read_text() for worker in client.status()["workers"].values()]
        return [1024 * int(text.partition("VmHWM:")[2].split()[0]) for text in files]

    with cluster(model, edge_layers="0,1") as running, Client(running.settings.broker_url) as client:
        client.generate(prompt_token_ids=[3] * 2000, max_tokens=2)
        before = peaks()
        reply = client.generate(prompt_token_ids=[5] * 65_536, max_tokens=2, ignore_eos=True)
        assert reply.usage.completion_tokens == 2
        for old, new, worker in zip(before, peaks(), client.status()["workers"].values(), strict=True):
            # The prompt's hidden states alone are 67 MB.
            assert new - old - 65_536 * worker["kv_bytes_per_token"] < 25e6


@pytest.mark.slow
def test_nothing_is_admitted_while_memory_is_short(tiny):
    """Other tests take and free memory meanwhile, so the hog grows until it is noticed."""
    room, bite = 3 << 30, 256 << 20
    reserve = (free_memory() - room) >> 20
    if reserve <= 2048:
        pytest.skip("needs more than 5 GiB of free memory")
    with cluster(tiny, unsplit=True, memory_reserve_mb=reserve) as running, Client(running.settings.broker_url) as c:
        eventually(lambda: not c.status()["workers"]["edge"]["short_of_memory"])
        stream = c.stream("Hello", ignore_eos=True, max_tokens=400)
        first = next(stream)
        with contextlib.ExitStack() as hog:

            def refusal():
                while free_memory() > (reserve << 20) - 2 * bite:
                    hog.enter_context(mmap.mmap(-1, bite))[::4096] = b"x" * (bite // 4096)
                try:
                    c.generate("Hello", max_tokens=2)
                except MidspanError as error:
                    return error

            error = eventually(refusal)
            assert error.code == "overloaded" and "the edge is short of memory" in str(error)
            assert [first, *stream][-1].usage.completion_tokens == 400
        assert eventually(lambda: c.generate("Hello", max_tokens=2)).usage.completion_tokens == 2
        worker = c.status()["workers"]["edge"]
        assert sum(stage["weight_bytes"] for stage in worker["stages"].values()) == worker["weight_bytes"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cloud", "--rtt-ms", 10], "for a local cluster"),
        (["up", "--rtt-ms", 10, "--unsplit"], "cannot be used with --unsplit"),
        (["up", "--chunk-tokens", 300], "must not exceed --step-tokens"),
        (["up", "--rtt-ms", "nan"], "--rtt-ms cannot be"),
        (["demo", "--unsplit", "--kv-spill-tokens", 64, "--kv-spill-dir", "/no/such"], "in /no/such"),
        (["demo", "--unsplit", "--kv-spill-tokens", 2**30], "give --kv-spill-dir"),
    ],
)
def test_a_bad_setting_is_named(tiny, arguments, cause):
    done = forked(*arguments, "--model", tiny)
    assert done.returncode == 2 and cause in done.stdout and "Traceback" not in done.stdout
