"""Finds a checkpoint's family among the files of this folder, and reads its config.json."""

import pkgutil
from functools import cache
from importlib import import_module
from types import NoneType
from typing import Any, get_args

import msgspec

from midspan.shared import models
from midspan.shared.loader.checkpoint import SHARD_INDEX, SINGLE_SHARD, Checkpoint
from midspan.shared.loader.quantisation import read_schemes
from midspan.shared.models.config import SYNONYMS, Values
from midspan.shared.models.decoder import Decoder
from midspan.shared.models.multimodal import WRAPPERS, text_config
from midspan.shared.protocol.errors import MidspanError

UNIMPLEMENTED: dict[str, Any] = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": {},
    "index_topk": None,
    "is_causal": True,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "qk_norm": False,
}
"""Options that transformers or vLLM obey in many families, each with the only value that a family without it takes."""


@cache
def families() -> dict[str, type[Decoder]]:
    """By `model_type`."""
    modules = [import_module(f"{models.__name__}.{module.name}") for module in pkgutil.iter_modules(models.__path__)]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {one.model_type: one for one in classes if issubclass(one, Decoder) and "model_type" in vars(one)}


def lacks_family(checkpoint: Checkpoint) -> bool:
    """Whether it names a `model_type` that has no file here."""
    model_type = checkpoint.config.get("model_type")
    return isinstance(model_type, str) and model_type not in families() and model_type not in WRAPPERS


def read_config(checkpoint: Checkpoint) -> Decoder:
    """Its `max_position_embeddings` is the context, after any RoPE scaling."""
    try:
        config = _checked(checkpoint)
    except MidspanError:
        checkpoint.refuse_other_formats()  # A GGUF release may keep a stub of a config.
        raise
    return msgspec.structs.replace(config.with_full_context(), schemes=read_schemes(checkpoint))


def _checked(checkpoint: Checkpoint) -> Decoder:
    try:
        raw = text_config(checkpoint.config)
    except ValueError as error:
        raise _unsupported(checkpoint, str(error)) from None
    family = families().get(str(raw.get("model_type")))
    if not family:
        known = ", ".join(sorted([*families(), *WRAPPERS]))
        raise _unsupported(checkpoint, f"its model_type is {raw.get('model_type')!r}, not one of {known}")
    if reason := _unimplemented(raw, family):
        raise _unsupported(checkpoint, reason)
    try:
        config = msgspec.convert(_own_values(raw, family), family, strict=False)
    except (msgspec.ValidationError, TypeError, ValueError, ArithmeticError) as error:
        raise MidspanError(f"config.json of {checkpoint.model} is wrong: {error}") from None
    if reason := next(config.problems(), None):
        raise _unsupported(checkpoint, reason)
    return config


def _unsupported(checkpoint: Checkpoint, reason: str) -> MidspanError:
    return MidspanError(f"the model {checkpoint.model} is not supported: {reason}")


def _unimplemented(raw: Values, family: type[Decoder]) -> str | None:
    names = raw.get("architectures") or [family.architecture]
    if str(names).lower() != str([family.architecture]).lower():
        return f"its architectures are {names}, and only {family.architecture} is implemented"
    lacking = {option: value for option, value in UNIMPLEMENTED.items() if option not in family.__struct_fields__}
    for option, value in (lacking | dict(family.fixed)).items():
        if raw.get(option) not in (None, value):
            return f"its config.json sets {option} to {raw[option]!r:.80}"
    if raw.get("transformers_weights") not in (None, SINGLE_SHARD, SHARD_INDEX):
        return f"its config.json sets transformers_weights to {raw['transformers_weights']!r:.80}"
    kinds = raw.get("layer_types")
    if isinstance(kinds, list) and "layer_types" not in family.__struct_fields__:
        for kind in kinds:
            if kind != "full_attention":
                return f"its config.json has {kind!r:.80} among its layer_types"
    return None


def _own_values(raw: Values, family: type[Decoder]) -> Values:
    values = dict(raw)
    for synonym, name in SYNONYMS.items():
        if synonym in raw and values.get(name) is None:
            values[name] = raw[synonym]
    values = family.modernise(values)
    own = {}
    fields = [field for field in msgspec.structs.fields(family) if field.name != "schemes"]
    for field in fields:
        if field.name in values and (values[field.name] is not None or NoneType in get_args(field.type)):
            own[field.name] = values[field.name]
    if missing := [field.name for field in fields if field.required and field.name not in own]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return own
