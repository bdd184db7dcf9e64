"""The doctor passes right kernels, and names wrong ones."""

from dataclasses import replace

import pytest
import torch

from midspan.doctor.kernels import compare
from midspan.doctor.trials import every_trial
from midspan.kernels.eager import EagerProgram
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Op, Part
from midspan.kernels.reference import ReferenceBackend

CPU = torch.device("cpu")
RIGHT = ReferenceBackend


@pytest.fixture(scope="module")
def trials():
    return dict(every_trial(torch.bfloat16))


def failures(backend, trials, eight_bits):
    return {one.name: one for one in compare(backend, trials.items(), eight_bits) if one.status != "ok"}


@pytest.mark.parametrize(
    ("dtype", "format", "int8_kv"),
    [(torch.float32, None, False), (torch.float16, None, False), (torch.bfloat16, library.Format.INT4, True)],
)
def test_the_native_kernels_pass(trials, dtype, format, int8_kv):
    assert not failures(NativeBackend(library.Engine(library.load(), 1), dtype, format, int8_kv), trials, int8_kv)


def test_the_trials_meet_every_kind_of_op_and_every_part(trials, monkeypatch):
    kinds, parts, part = set(), set(), EagerProgram.part
    monkeypatch.setattr(EagerProgram, "part", lambda *given: parts.add(given[2]) or part(*given))

    class Watched(ReferenceBackend):
        def compile(self, ops):
            kinds.update(map(type, ops))
            return super().compile(ops)

    for trial in trials.values():
        list(trial(Watched(CPU, torch.float32)))
    assert kinds == set(Op.__args__) and parts == set(Part)


def unturned(self, op, cache, batch, heads):
    rotary = replace(op.rotary, frequencies=(0.0, *op.rotary.frequencies[1:]))
    return RIGHT.turn_and_write(self, replace(op, rotary=rotary), cache, batch, heads)


def wrong_decode(self, op, cache, batch, queries):
    return RIGHT.attend(self, op, cache, batch, queries.roll(1, 0) if len(queries) == len(batch) else queries)


def unbranched(self, op, cache, batch, heads):
    cache[:, 9 * 32 : 10 * 32] = 0
    return RIGHT.turn_and_write(
        self, op, cache, [type(one)(one.start, one.rows, 0, one.blocks) for one in batch], heads
    )


def sums_in_base_two(self, *given):
    heads = RIGHT.attend_partly(self, *given)
    return torch.cat([heads[..., :-1], heads[..., -1:] * 1.4427], 2)


def one_bad_row(self, op, x):
    return RIGHT.mlp(self, op, x) * (torch.arange(len(x)) != 64)[:, None]


def out_of_memory(*_):
    raise RuntimeError("no room\nand a page of detail")


FAULTS = {
    "one frequency lost": ("turn_and_write", unturned, "latent attention", "prefill"),
    "decode rows swapped": ("attend", wrong_decode, "attention", ": decode by"),
    "a window one too long": (
        "attend",
        lambda self, op, *rest: RIGHT.attend(self, replace(op, window=41), *rest),
        "attention, windowed",
        "prefill",
    ),
    "no copy for a branch": ("turn_and_write", unbranched, "block copies", ": a branch by"),
    "log-sum-exp in base 2": ("attend_partly", sums_in_base_two, "attention", ": ATTEND's log-sum-exp by"),
    "one row of 70": ("mlp", one_bad_row, "mlp", ": prefill by"),
    "a tenth too large": ("linear", lambda *given: 1.1 * RIGHT.linear(*given), "logits", "decode"),
    "NaN": ("embed", lambda *given: RIGHT.embed(*given) * torch.nan, "embed", "rows by inf"),
    "the routing bias ignored": (
        "route",
        lambda self, routing, x: RIGHT.route(self, replace(routing, bias=None), x),
        "experts, biased",
        "ROUTE",
    ),
    "a rank's experts misnumbered": (
        "experts",
        lambda self, op, *rest: RIGHT.experts(self, replace(op, first=0), *rest),
        "experts, plain",
        ": ROUTED on a rank by",
    ),
    "top-p ignored": (
        "sample",
        lambda self, logits, draws: RIGHT.sample(self, logits, [one._replace(top_p=1.0) for one in draws]),
        "sampling",
        ": top-p",
    ),
    "an exception": ("norm", out_of_memory, "slices", "RuntimeError: no room"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_fails_even_the_widest_tolerance(trials, fault):
    method, wrong, name, words = FAULTS[fault]
    broken = type("Broken", (ReferenceBackend,), {method: wrong})(CPU, torch.bfloat16)
    chosen = {key: trials[key] for key in {name, "embed"} & set(trials)}
    found = failures(broken, chosen, eight_bits=True)
    assert set(found) == {name} and words in found[name].detail and "--kernels reference" in found[name].remedy


def test_a_replay_of_an_earlier_steps_tables_fails(trials):
    class Stale(EagerProgram):
        def run(self, batch, inputs, out, layers=None, taps=None):
            return super().run(recorded.setdefault((self, len(batch), len(inputs)), batch), inputs, out, layers, taps)

    class Replaying(ReferenceBackend):
        def compile(self, ops):
            super().compile(ops)
            return Stale(self, ops)

    recorded = {}
    found = failures(Replaying(CPU, torch.bfloat16), {"attention": trials["attention"]}, eight_bits=True)
    assert ": a later decode by" in found["attention"].detail


def test_the_exact_mode_does_not_excuse_sixteen_bits(trials):
    rounding = type("Rounding", (ReferenceBackend,), {"linear": lambda *given: RIGHT.linear(*given).bfloat16().float()})
    assert "mlp" in failures(rounding(CPU, torch.float32), {"mlp": trials["mlp"]}, eight_bits=False)
