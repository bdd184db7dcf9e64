"""A service that cannot start says why in one line, and a worker's line reaches `midspan status`."""

import asyncio
import errno
import re
import sys

import pytest
import torch
from processes import MIDSPAN, Services, eventually

from midspan import Client, MidspanError
from midspan.cli.failure import fail
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import brief
from midspan.shared.split import footprint
from midspan.shared.split.footprint import MIB, Footprint


def limited(option, kib):
    return "bash", "-c", f'ulimit {option} {kib} && exec "$@"', "-", *MIDSPAN


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps these limits")
def test_a_worker_names_the_memory_that_it_needs_and_runs_with_that_much(tiny):
    with Services() as services, Client(services.url) as client:
        services.broker()
        services.start("scheduler", tiny)
        services.start("edge", tiny)
        eventually(client.status)
        for option in ("-v", "-d"):
            cloud = services.start("cloud", tiny, command=limited(option, 307200))
            assert cloud.wait(60) == 2
            (line,) = cloud.log().splitlines()
            needed = re.search(rf"the cloud .* needs about ([\d,]+) MiB.*`ulimit {option}` allows 300 MiB", line)
            assert needed and client.status()["problem"] == line.partition("error: ")[2]
        if torch.version.cuda:
            return  # The figures are those of torch's CPU build.
        services.start("cloud", tiny, command=limited("-d", int(needed[1].replace(",", "")) * 1024))
        eventually(lambda: client.status()["ready"])
        assert client.generate("Hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def test_weights_count_against_the_host_only_where_they_go_there(monkeypatch):
    monkeypatch.setattr(footprint, "free_memory", lambda: 1024 * MIB)
    needs = Footprint("cloud", Settings())
    needs.weights = 2**20 * MIB
    needs.check()
    needs.on_host = True
    with pytest.raises(MidspanError, match=r"the cloud has too little memory.* 1,048,576 of them for its weights"):
        needs.check()


def wrapped(error):
    outer = MidspanError("cannot load the model")
    outer.__context__ = error
    return outer


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        ImportError("libtorch_cpu.so: failed to map segment from shared object"),
        RuntimeError("can't start new thread"),
        RuntimeError("[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory"),
        wrapped(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    ],
)
def test_every_librarys_way_of_running_out_gives_one_line(error, caplog):
    assert asyncio.run(fail("scheduler", Settings(), Footprint("scheduler", Settings()), error, False)) == 2
    (record,) = caplog.records
    assert re.match(r"error: the scheduler ran out of memory \(.+\): it needs about \d+ MiB", record.message)
    assert not record.exc_info


def test_an_error_with_no_text_is_still_a_fault():
    assert brief(MemoryError()) == "MemoryError"
