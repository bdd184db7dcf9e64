"""How a checkpoint that comes quantised is stored, from its quantization_config. It needs no torch."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from midspan.shared.checkpoint import Checkpoint
from midspan.shared.errors import MidspanError

GPTQ_FILE = "quantize_config.json"

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Options = dict[str, Any]
T = TypeVar("T", bound=Struct)


class Scheme(Struct, frozen=True):
    """A weight is (level - zero point) x scale, and a block of weights shares the last two."""

    layout: Literal["fp8", "awq", "gptq", "int-quantized", "float-quantized", "pack-quantized"]
    bits: int
    block: tuple[int, int]
    """Outputs and inputs; 0 is all of them."""
    zero_points: bool = False
    zeros_less_one: bool = False
    reordered: bool = False
    """A block's inputs are not neighbours, so a tensor gives each input's block."""
    targets: tuple[str, ...] = ()


# These say how it was calibrated, which kernels another server should use, or what its tensors show anyway.
_IDLE = {
    *("quant_method", "method", "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "lm_head"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "module_name_preceding_first_block", "sym", "meta"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "dataset"),
    *("tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "model_name_or_path"),
    *("model_file_base_name", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "dequantize", "run_compressed", "use_optimized_inference"),
    *("global_compression_ratio", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
}


class _Fp8(Struct):
    weight_block_size: tuple[Size, Size] = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"


class _Awq(Struct):
    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: bool = True
    desc_act: bool = False
    version: Literal["gemm"] = "gemm"
    format: Literal["gemm"] = "gemm"
    checkpoint_format: Literal["gemm"] = "gemm"
    pack_dtype: Literal["int32"] = "int32"
    backend: str = ""


class _Gptq(Struct):
    bits: Literal[2, 4, 8]
    group_size: int = 128
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] = "gptq"
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    dynamic: Options = {}
    backend: str = ""


class _Compressed(Struct):
    config_groups: dict[str, Options]
    format: str
    quantization_status: Literal["compressed", "frozen"] = "compressed"
    sparsity_config: Options = {}
    version: str = ""


class _Group(Struct):
    weights: Options
    format: Literal["int-quantized", "float-quantized", "naive-quantized", "pack-quantized"]
    targets: tuple[str, ...]
    input_activations: Options = {}


class _Numbers(Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token"] | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: bool = False
    actorder: Literal["group", "dynamic", "weight", "static"] | bool = False


def read_schemes(checkpoint: Checkpoint) -> tuple[Scheme, ...]:
    """Empty unless the checkpoint comes quantised."""
    raw = checkpoint.config
    options = raw.get("quantization_config") or raw.get("compression_config") or {}
    try:
        if not isinstance(options, dict):
            raise ValueError("it is not a JSON object")
        options = _given(options)
        # AutoGPTQ keeps its options beside a float16 config. Other models are spared a question to the hub.
        beside = not options and (not checkpoint.revision or "float16" in (raw.get("dtype"), raw.get("torch_dtype")))
        if (beside or options.get("quant_method") == "gptq") and (older := checkpoint.json(GPTQ_FILE)):
            options = {"quant_method": "gptq"} | _given(older) | options
        if not options:
            return ()
        if not (reader := _READERS.get(str(method := options.get("quant_method")).lower())):
            raise ValueError(f"its quant_method is {method!r}, not one of {', '.join(_READERS)}")
        return tuple(reader(options))
    except ValueError as error:
        raise MidspanError(f"the quantization_config of {checkpoint.model} is not supported: {error}") from None


def scheme_for(schemes: Sequence[Scheme], module: str) -> Scheme | None:
    """Of several, a module's name decides, then a pattern, then its class."""
    if len(schemes) == 1:
        return schemes[0]
    targets = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = sorted(one for one in targets if one.startswith("re:") and re.match(one[3:], module))
    kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
    return next((targets[one] for one in (module, *patterns, kind) if one in targets), None)


def _given(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not None}


def _checked(options: Options, kind: type[T]) -> T:
    options = _given(options)
    for name, value in options.items():
        if value and name not in _IDLE and name not in kind.__struct_fields__:
            raise ValueError(f"it sets {name}, which is not implemented")
    folded: Options = {name: value.lower() for name, value in options.items() if isinstance(value, str)}
    folded |= {name: int(value) for name, value in options.items() if isinstance(value, float) and value.is_integer()}
    try:
        return msgspec.convert(options | folded, kind, strict=False)
    except msgspec.ValidationError as error:
        at = re.search(r"`\$\.(\w+)", str(error))
        raise ValueError(f"its {at[1]} is {options[at[1]]!r:.80}" if at else str(error)) from None


def _groups_of(size: int | None) -> tuple[int, int]:
    if size is None or not (size == -1 or 0 < size < 2**31):
        raise ValueError(f"its group_size is {size}")
    return 1, max(size, 0)


def _fp8(options: Options) -> list[Scheme]:
    return [Scheme("fp8", 8, _checked(options, _Fp8).weight_block_size)]


def _awq(options: Options) -> list[Scheme]:
    awq = _checked(options, _Awq)
    if not awq.zero_point or awq.desc_act:
        raise ValueError("it sets desc_act" if awq.desc_act else "its zero_point is false")
    if awq.backend == "llm-awq":  # The others only name kernels; this one packs otherwise.
        raise ValueError("its backend is 'llm-awq'")
    return [Scheme("awq", awq.bits, _groups_of(awq.group_size), zero_points=True)]


def _gptq(options: Options) -> list[Scheme]:
    gptq = _checked(options, _Gptq)
    if overridden := [pattern for pattern in gptq.dynamic if not pattern.startswith("-:")]:
        raise ValueError(f"its dynamic gives {overridden[0]} options of its own, and may only leave modules out")
    first_version = (gptq.checkpoint_format or gptq.format) == "gptq"
    return [Scheme("gptq", gptq.bits, _groups_of(gptq.group_size), True, first_version, gptq.desc_act)]


def _compressed(options: Options) -> list[Scheme]:
    whole = _checked(options, _Compressed)
    if (sparse := whole.sparsity_config.get("format", "dense")) != "dense":
        raise ValueError(f"its sparsity_config has the format {sparse!r}")
    if not whole.config_groups:
        raise ValueError("its config_groups are empty")
    groups = ({"format": whole.format} | _given(group) for _, group in sorted(whole.config_groups.items()))
    return [_group(_checked(group, _Group)) for group in groups]


def _group(group: _Group) -> Scheme:
    weights, inputs = _checked(group.weights, _Numbers), _checked(group.input_activations, _Numbers)
    packed, floating = group.format == "pack-quantized", weights.type == "float"
    if inputs.num_bits != 8:
        raise ValueError(f"its input_activations have num_bits {inputs.num_bits}")
    if weights.num_bits not in ((2, 4, 8) if packed else (8,) if floating else range(2, 9)):
        raise ValueError(f"its {group.format} weights have num_bits {weights.num_bits}")
    if weights.dynamic:
        raise ValueError("its weights are dynamic")
    if floating and (packed or not weights.symmetric):
        raise ValueError(f"its weights are of type float, and {'packed' if packed else 'not symmetric'}")
    match weights.strategy or ("group" if weights.group_size else "tensor"):
        case "tensor":
            block = 0, 0
        case "channel":
            block = 1, 0
        case "group":
            block = _groups_of(weights.group_size)
        case "block" if weights.block_structure:
            block = weights.block_structure
        case other:
            raise ValueError(f"its weights have the strategy {other!r}{' and no block_structure' * (other == 'block')}")
    for target in group.targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"its target {target!r} is no pattern: {error}") from None
    return Scheme(
        "pack-quantized" if packed else "float-quantized" if floating else "int-quantized",
        weights.num_bits,
        block,
        zero_points=not weights.symmetric,
        reordered=weights.actorder in (True, "group", "dynamic"),
        targets=tuple(sorted(group.targets)),
    )


_READERS: dict[str, Callable[[Options], list[Scheme]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
}
