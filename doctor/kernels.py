"""Runs each trial on the chosen back end and on the reference, and judges the difference."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from midspan.doctor import trials
from midspan.doctor.finding import Finding, cause_of
from midspan.doctor.trials import Trial
from midspan.kernels.backend import Backend
from midspan.kernels.deviation import ROUNDING, row_errors
from midspan.kernels.graph import ops_of
from midspan.kernels.primitives import Attend
from midspan.kernels.reference.backend import ReferenceBackend
from midspan.kernels.sampling import SamplingParams, sampling_key
from midspan.shared.config.settings import Settings
from midspan.shared.runner.backends import open_backend
from midspan.shared.split.deployment import Deployment
from midspan.simulator.roofline import made_up_model

EIGHT_BITS = 5e-2
"""The trials' weights lose next to nothing by quantising. This is for inputs, or KV, rounded to 8 bits."""
REMEDY = "do not serve with this back end: use --kernels reference, and report this line"


def check_kernels(settings: Settings, deployment: Deployment | None) -> Iterator[Finding]:
    name = deployment.dtype if deployment else "bfloat16" if settings.dtype == "auto" else settings.dtype
    backend = open_backend(settings, getattr(torch, name), cached=False)
    summary = f"{backend.name} on {backend.device}, {name}, quantize {settings.quantize}, torch {torch.__version__}"
    yield Finding("back end", "ok", summary)
    layer = made_up_model(deployment).layers(range(1)) if deployment else []
    own = next((op for op in ops_of(layer, Attend) if not op.cache.latent_dim), None)
    stored = getattr(torch, deployment.config.dtype if deployment else name)
    eight_bits = settings.quantize != "none" or settings.kv_cache_dtype == "int8"
    yield from compare(backend, trials.every_trial(stored, own), eight_bits)


def compare(backend: Backend, every_trial: Iterable[tuple[str, Trial]], eight_bits: bool) -> Iterator[Finding]:
    limit = (ROUNDING[backend.dtype] ** 2 + eight_bits * EIGHT_BITS**2) ** 0.5
    checks = ((name, partial(_judge, name, trial, backend, limit)) for name, trial in every_trial)
    for name, check in (*checks, ("sampling", partial(_sampling, backend))):
        try:
            yield check()
        except Exception as error:
            yield Finding(name, "failed", f"{type(error).__name__}: {cause_of(error)}", REMEDY)


def _judge(name: str, trial: Trial, backend: Backend, limit: float) -> Finding:
    results = []
    for one in (backend, ReferenceBackend(torch.device("cpu"), torch.float32)):
        torch.manual_seed(0)
        results.append(dict(trial(one)))
    errors = {what: float(row_errors(results[0][what], expected).max()) for what, expected in results[1].items()}
    if wrong := [f"{what} by {error:.2g}" for what, error in errors.items() if error > limit]:
        return Finding(name, "failed", f"off the reference: {', '.join(wrong)}; the limit is {limit:.2g}", REMEDY)
    return Finding(name, "ok", f"{len(errors)} compared, off by {max(errors.values()):.2g} at most (limit {limit:.2g})")


def _sampling(backend: Backend) -> Finding:
    torch.manual_seed(0)
    kinds = {
        "greedy": SamplingParams(),
        "temperature": SamplingParams(temperature=1.3),
        "top-k": SamplingParams(temperature=2.0, top_k=5),
        "top-p": SamplingParams(temperature=1.0, top_p=0.4),
        "min-p": SamplingParams(temperature=1.5, min_p=0.3),
        "all at once": SamplingParams(0, 0.9, 0.8, 40, 0.02),
    }
    names = [name for name in kinds for _ in range(12)]
    params = [kinds[name]._replace(key=sampling_key(1, 0, position)) for position, name in enumerate(names)]
    logits = 2 * torch.randn(len(params), 4099)
    logits[0, 7] = torch.nan
    logits[1, 100:] = -torch.inf
    logits[-1, :4000] = -torch.inf
    expected = ReferenceBackend(torch.device("cpu"), torch.float32).sample(logits, params)
    actual = backend.sample(logits.to(backend.device), params)
    if wrong := dict.fromkeys(name for name, one, other in zip(names, actual, expected, strict=True) if one != other):
        return Finding("sampling", "failed", f"other tokens than the reference's: {', '.join(wrong)}", REMEDY)
    return Finding("sampling", "ok", f"{len(params)} draws equal the reference's")
