"""Times a cluster across a link of real packets, which shows the slow start and loss that a TCP relay hides.

Run as root, with iproute2 and vde2: .venv/bin/python tools/packet_level.py RTT_MS LOSS_PERCENT [SETTINGS...]
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

from midspan import Client, MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.main import settings_from
from midspan.launcher.nats_server import find_nats_server
from midspan.launcher.processes import MIDSPAN
from midspan.shared.config.sources import read_settings

ADDRESSES = {"edge": "10.77.0.1", "cloud": "10.77.0.2"}
RUNS = 5
IDLE_SECONDS = 3


def measure() -> None:
    with Client() as client:
        for _ in range(600):
            with contextlib.suppress(MidspanError):
                if client.status()["ready"]:
                    break
            time.sleep(0.5)
        waits = []
        for _ in range(RUNS):
            time.sleep(IDLE_SECONDS)
            stats = client.generate(prompt_token_ids=[5] * 256, max_tokens=1).stats
            assert stats
            waits.append(stats.link_ms)
        print(f"256 tokens after a pause: {statistics.median(waits):.0f} ms on the link", [round(ms) for ms in waits])
        times = [time.perf_counter() for _ in client.stream("Hello", max_tokens=201, ignore_eos=True)]
        gaps = sorted(1000 * (later - earlier) for earlier, later in pairwise(times))
        print(f"between tokens: p50 {gaps[99]:.0f} ms, p99 {gaps[197]:.0f} ms, mean {statistics.mean(gaps):.0f} ms")


def main(rtt_ms: str, loss_percent: str, *flags: str) -> None:
    names = {place: f"midspan-{os.getpid()}-{place}" for place in ("wire", *ADDRESSES)}
    with contextlib.ExitStack() as stack:

        def ip(*arguments: str) -> None:
            subprocess.run(["ip", *arguments], check=True)

        def start(place: str, *command: object) -> "subprocess.Popen[bytes]":
            whole = ["ip", "netns", "exec", names[place], *map(str, command)]
            process = stack.enter_context(subprocess.Popen(whole, stdin=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        for name in names.values():
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        hub = stack.enter_context(tempfile.TemporaryDirectory()) + "/hub"
        start("wire", "vde_switch", "--hub", "--tap", "edge", "--sock", hub)
        time.sleep(1)
        start("wire", "wirefilter", "-v", f"{hub}:tap://cloud", "-d", float(rtt_ms) / 2, "-l", loss_percent)
        time.sleep(1)
        for site, address in ADDRESSES.items():
            ip("-n", names["wire"], "link", "set", site, "netns", names[site])
            ip("-n", names[site], "address", "add", f"{address}/24", "dev", site)
            ip("-n", names[site], "link", "set", site, "up")
            ip("-n", names[site], "link", "set", "lo", "up")
            # Linux's usual default, whatever this machine's is.
            ip("-n", names[site], "route", "change", "10.77.0.0/24", "dev", site, "congctl", "cubic")
        start("edge", find_nats_server(read_settings({}).cache_dir), "-l", os.devnull)
        # As variables, each setting may reach the services that do not read it. As a flag it would be refused.
        settings = settings_from(parse_arguments(["up", *flags, "--no-prefix-cache", "--chunk-tokens", "256"]))
        os.environ.update(settings.as_environment())
        start("edge", *MIDSPAN, "scheduler")
        start("edge", *MIDSPAN, "edge")
        start("cloud", *MIDSPAN, "cloud", "--nats-url", ADDRESSES["edge"])
        start("edge", sys.executable, __file__, "measure").wait()


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        measure()
    else:
        main(*sys.argv[1:])
