"""How a checkpoint that comes quantised is stored, from its quantization_config. It needs no torch."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from midspan.kernels.primitives import GRID_WEIGHTS, Grid
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.foreign import ORIGINAL
from midspan.shared.protocol.errors import MidspanError

GPTQ_FILE = "quantize_config.json"
AWQ_FILE = "quant_config.json"
MODELOPT_FILE = "hf_quant_config.json"

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Options = dict[str, Any]
T = TypeVar("T", bound=Struct)


class Scheme(Struct, frozen=True):
    """A weight is (level - zero point) x scale, and a block of weights shares the last two."""

    layout: Literal["fp8", "awq", "gptq", "int-quantized", "float-quantized", "pack-quantized", "mxfp4", "gguf"]
    bits: int
    block: tuple[int, int]
    """Outputs and inputs; 0 is all of them."""
    zero_points: bool = False
    zeros_less_one: bool = False
    reordered: bool = False
    """A block's inputs are not neighbours, so a tensor gives each input's block."""
    targets: tuple[str, ...] = ()

    @property
    def grid(self) -> Grid:
        """That a matrix lies on, if its scales have 16 bits."""
        is_int4 = self.layout in ("awq", "gptq", "pack-quantized") and self.bits <= 4
        return "int4" if is_int4 and not self.reordered and self.block[1] % GRID_WEIGHTS == 0 else ""


# These say how it was calibrated, which kernels another server should use, or what its tensors show anyway.
_IDLE = {
    *("quant_method", "method", "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "lm_head"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "module_name_preceding_first_block", "sym", "meta"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "dataset"),
    *("tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "model_name_or_path"),
    *("model_file_base_name", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "dequantize", "run_compressed", "use_optimized_inference"),
    *("global_compression_ratio", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
    # GPTQModel's
    *("pack_impl", "mse"),
    # AutoRound's
    *("provider", "autoround_version", "amp", "iters", "lr", "minmax_lr", "nsamples", "n_samples", "seqlen"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext", "train_bs"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage", "to_quant_block_names", "quant_block_list"),
    # These go with options that are refused: act_bits under 16, static_kv_dtype and static_attention_dtype.
    *("act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    *("static_kv_granularity", "static_attention_granularity"),
}
_OTHER_TOOLS = {
    "bitsandbytes": "bitsandbytes",
    "modelopt": "NVIDIA's ModelOpt",
    "modelopt_fp4": "NVIDIA's ModelOpt",
    "mlx": "Apple's MLX",
}
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
}


class _Fp8(Struct):
    weight_block_size: tuple[Size, Size] = (128, 128)
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"


class _Mxfp4(Struct):
    """It has no options."""


class _Integers(Struct, kw_only=True):
    group_size: int = 128
    desc_act: bool = False
    pack_dtype: Literal["int32"] = "int32"
    backend: str = ""
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    act_bits: Literal[16, 32] = 16
    dynamic: dict[str, Options] = {}
    """Patterns of modules, each with options of its own. One that starts with "-:" leaves them unquantised."""


class _Awq(_Integers):
    bits: Literal[4] = 4
    zero_point: bool = True
    version: Literal["gemm"] = "gemm"
    format: Literal["gemm"] = "gemm"
    checkpoint_format: Literal["gemm"] = "gemm"


class _Gptq(_Integers):
    bits: Literal[2, 4, 8]
    format: Literal["gptq", "gptq_v2"] = "gptq"
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None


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
    if checkpoint.is_quantised_gguf:
        return (Scheme("gguf", 0, (0, 0)),)  # Each of its tensors states its own bits and blocks.
    try:
        if not (options := _options_of(checkpoint)):
            return ()
        method = options.get("quant_method")
        if tool := _OTHER_TOOLS.get(str(method).lower()):
            algorithm = f" as {options['quant_algo']}" if "quant_algo" in options else ""
            raise ValueError(f"its quant_method is {method!r}: it was quantised by {tool}{algorithm}")
        if not (reader := _READERS.get(str(method).lower())):
            raise ValueError(f"its quant_method is {method!r}, not one of {', '.join(_READERS)}")
        return tuple(reader(options))
    except ValueError as error:
        problem = f"the quantization_config of {checkpoint.model} is not supported: {error}"
        raise MidspanError(f"{problem}; use an FP8, AWQ, GPTQ or compressed-tensors release, or {ORIGINAL}") from None


def _options_of(checkpoint: Checkpoint) -> Options:
    """Wherever its tool keeps them."""
    raw = checkpoint.config
    options = raw.get("quantization_config") or raw.get("compression_config") or {}
    if not isinstance(options, dict):
        raise ValueError("it is not a JSON object")
    options = _given(options)
    if options.get("quant_method") == "gptq":
        return _given(checkpoint.json(GPTQ_FILE)) | options
    if "quant_method" in options:
        return options
    if "quant_algo" in options:
        return options | {"quant_method": "modelopt"}
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return {"quant_method": "bitsandbytes"}
    mlx = raw.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:
        return {"quant_method": "mlx"}
    if options:
        return options

    modelopt = checkpoint.rare_json(MODELOPT_FILE).get("quantization")
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        return {"quant_method": "modelopt", "quant_algo": f"{modelopt['quant_algo']}, says its {MODELOPT_FILE}"}
    # AutoGPTQ and early AutoAWQ keep theirs beside a float16 config. Other models are spared a question to the hub.
    if checkpoint.revision and "float16" not in (raw.get("dtype"), raw.get("torch_dtype")):
        return {}
    if gptq := checkpoint.json(GPTQ_FILE):
        return {"quant_method": "gptq"} | _given(gptq)
    awq = checkpoint.rare_json(AWQ_FILE)
    if "w_bit" in awq:
        spellings = {"w_bit": "bits", "q_group_size": "group_size"}
        return {"quant_method": "awq"} | {spellings.get(name, name): value for name, value in _given(awq).items()}
    return {}


def scheme_for(schemes: Sequence[Scheme], module: str) -> Scheme | None:
    """Of several, a module's name decides, then a pattern, then its class."""
    if len(schemes) == 1:
        return schemes[0]
    if schemes and schemes[0].layout in ("awq", "gptq"):  # Here the first pattern decides, and the last has none.
        return next(one for one in schemes if not one.targets or re.match(one.targets[0], module))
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


def _mxfp4(options: Options) -> list[Scheme]:
    _checked(options, _Mxfp4)
    return [Scheme("mxfp4", 4, (1, 32))]


def _awq(options: Options) -> list[Scheme]:
    """Symmetric weights, with `zero_point` false, store their zero points too. `desc_act` moves nothing in it."""
    options = _with_overrides(options, "regex_config")
    awq = _checked(options, _Awq)
    if awq.backend == "llm-awq":  # The others only name kernels; this one packs otherwise.
        raise ValueError("its backend is 'llm-awq'")
    usual = Scheme("awq", awq.bits, _groups_of(awq.group_size), zero_points=True)
    return [*_exceptions(options, awq, _awq), usual]


def _gptq(options: Options) -> list[Scheme]:
    gptq = _checked(options, _Gptq)
    first_version = (gptq.checkpoint_format or gptq.format) == "gptq"
    usual = Scheme("gptq", gptq.bits, _groups_of(gptq.group_size), True, first_version, gptq.desc_act)
    return [*_exceptions(options, gptq, _gptq), usual]


def _exceptions(options: Options, read: _Integers, reader: Callable[[Options], list[Scheme]]) -> Iterator[Scheme]:
    for key, own in read.dynamic.items():
        if not key.startswith("-:"):
            pattern = key.removeprefix("+:")
            _check_pattern(pattern, key)
            (scheme,) = reader(options | _given(own) | {"dynamic": {}})
            yield msgspec.structs.replace(scheme, targets=(pattern,))


def _auto_round(options: Options) -> list[Scheme]:
    """Its own format is GPTQ's or AWQ's packing under another name."""
    options = _with_overrides(options, "extra_config")
    packing = options.pop("packing_format", None)
    if not (layout := _AUTO_ROUND_PACKINGS.get(str(packing))):
        raise ValueError(f"its packing_format is {packing!r}")
    return (_awq if layout == "gemm" else _gptq)(options | {"format": layout})


def _with_overrides(options: Options, key: str) -> Options:
    """Moves AutoRound's options for single modules, each by its name or a pattern, to `dynamic`."""
    overrides = options.get(key) or {}
    if not isinstance(overrides, dict) or not all(isinstance(own, dict) for own in overrides.values()):
        raise ValueError(f"its {key} is {overrides!r:.80}")
    rest = {name: value for name, value in options.items() if name != key}
    quantised = {f"(?:{name})$": own for name, own in overrides.items() if own.get("bits") not in (16, 32)}
    return rest | {"dynamic": quantised} if quantised else rest


def _check_pattern(pattern: str, target: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"its target {target!r} is no pattern: {error}") from None


def _compressed(options: Options) -> list[Scheme]:
    whole = _checked(options, _Compressed)
    sparse = whole.sparsity_config.get("format", "dense")
    if sparse != "dense":
        raise ValueError(f"its sparsity_config has the format {sparse!r}")
    if not whole.config_groups:
        raise ValueError("its config_groups are empty")
    groups = ({"format": whole.format} | _given(group) for _, group in sorted(whole.config_groups.items()))
    return [_group(_checked(group, _Group)) for group in groups]


def _group(group: _Group) -> Scheme:
    weights = _checked(group.weights, _Numbers)
    inputs = _checked(group.input_activations, _Numbers)
    packed = group.format == "pack-quantized"
    floating = weights.type == "float"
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
        if target.startswith("re:"):
            _check_pattern(target[3:], target)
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
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed,
}
