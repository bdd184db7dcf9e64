"""A PEFT LoRA adapter, merged into weights as they are read. What cannot be merged is refused by name."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
import torch
from msgspec import Struct

from midspan.kernels.primitives import Weight
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.safetensors_file import SafetensorsFile
from midspan.shared.loader.tensor_names import text_name
from midspan.shared.models.config import Size
from midspan.shared.protocol.errors import MidspanError

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"

# What follows a module's name in the file: which of its parameters that changes, and as what.
_ENDINGS = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "embedding down"),
    "lora_embedding_B": ("weight", "embedding up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_B.bias": ("bias", "shift"),
    "base_layer.weight": ("weight", "saved"),
    "base_layer.bias": ("bias", "saved"),
    "weight": ("weight", "saved"),
    "bias": ("bias", "saved"),
}
_KEY = re.compile(rf"base_model\.model\.(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")

# These say how it was trained, or what its tensors show anyway.
_IDLE_OPTIONS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "ensure_weight_tying", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The others, such as PiSSA and LoftQ, rewrite the base, and the adapter fits only what they leave.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class _Options(Struct, frozen=True):
    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, float] = {}
    init_lora_weights: bool | str = True


@dataclass(frozen=True)
class Merged:
    """base + scale * (up @ down, or a bias's shift), in float32. DoRA then gives each row its magnitude."""

    name: str
    base: Weight
    parts: dict[str, Weight]
    scale: float = 0
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def origin(self) -> str:
        return " + ".join(weight.origin for weight in (self.base, *self.parts.values()))

    @property
    def version(self) -> str:
        return " ".join([str(self.scale), *(weight.version for weight in (self.base, *self.parts.values()))])

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        rows = self.base.read(first, end).to(self.dtype)
        parts = self.parts
        if "up" in parts:
            rows = rows.addmm(parts["up"].read(first, end).float(), parts["down"].read().float(), alpha=self.scale)
        if "embedding up" in parts:
            down = parts["embedding down"].read()[:, first:end]
            up = parts["embedding up"].read()
            rows = rows.addmm(down.T.float(), up.T.float(), alpha=self.scale)
        if "magnitude" in parts:
            rows = rows * (parts["magnitude"].read(first, end).float() / rows.norm(dim=1))[:, None]
        if "shift" in parts:
            rows = rows + self.scale * parts["shift"].read(first, end).float()
        return rows


class Adapter:
    def __init__(self, source: str) -> None:
        checkpoint = Checkpoint(source, config=CONFIG)
        self._options = _read_options(checkpoint)
        if not checkpoint.find(TENSORS):
            raise MidspanError(f"{source} has no {TENSORS}; pickled adapters are not read, so save it as safetensors")
        self._shard = SafetensorsFile(checkpoint, TENSORS)
        self._keys: dict[str, dict[str, str]] = {}
        """By the name of the weight that they change, then by their part in it."""
        self._modules: dict[str, str] = {}
        """By the same name, the module as the adapter's patterns spell it."""
        for key in self._shard.tensors:
            if not (found := _KEY.fullmatch(key)):
                raise MidspanError(f"its tensor {key} is of a kind that cannot be merged")
            parameter, part = _ENDINGS[found[2]]
            name = f"{text_name(found[1])}.{parameter}"
            self._modules[name] = found[1]
            other = self._keys.setdefault(name, {}).setdefault(part, key)
            if other != key:
                raise MidspanError(f"it has both {other} and {key}")
        if not self._keys:
            raise MidspanError(f"its {TENSORS} holds no tensors")
        matrices = {key for key, entry in self._shard.tensors.items() if len(entry.shape) == 2}
        changed = (name for name, keys in self._keys.items() if matrices.intersection(keys.values()))
        self._ops = {_op_of(name) for name in changed if name.startswith("model.layers.")}

    @property
    def layers(self) -> set[int]:
        return {int(found[1]) for name in self._keys if (found := re.match(r"model\.layers\.([0-9]+)\.", name))}

    def changes(self, name: str) -> bool:
        return name in self._keys

    def require_within(self, names: Iterable[str]) -> None:
        if strays := sorted(self._keys.keys() - set(names)):
            key = min(self._keys[strays[0]].values())
            raise MidspanError(f"its tensor {key} is for {strays[0]}, which the model does not have")

    def merge(self, base: Weight, name: str) -> Weight:
        """`name` is the weight's own, or the one that it is tied to."""
        keys = dict(self._keys.get(name, {}))
        if "saved" in keys:
            base = self._tensor(keys.pop("saved"), base.shape)
        if not keys:
            # The kernels want an op's matrices in one dtype, so a changed one's neighbours are widened with it.
            if len(base.shape) == 2 and _op_of(name) in self._ops:
                return Merged(name, base, {})
            return Merged(name, base, {}, dtype=base.dtype) if name in self._keys else base
        module = self._modules[name]
        options = self._options
        rank = int(_for_module(options.rank_pattern, module, options.r))
        alpha = _for_module(options.alpha_pattern, module, options.lora_alpha)
        shapes = self._shapes(name, base.shape, rank)
        if keys.keys() != shapes.keys():
            raise MidspanError(f"for {name} it has {', '.join(keys.values())}, which do not make up a LoRA update")
        parts = {part: self._tensor(keys[part], shape) for part, shape in shapes.items()}
        return Merged(name, base, parts, alpha / (math.sqrt(rank) if options.use_rslora else rank))

    def _shapes(self, name: str, shape: tuple[int, ...], rank: int) -> dict[str, tuple[int, ...]]:
        if len(shape) == 1:
            return {"shift": shape}
        rows, columns = shape
        if not name.endswith("embed_tokens.weight"):
            magnitude = {"magnitude": shape[:1]} if self._options.use_dora else {}
            return {"down": (rank, columns), "up": (rows, rank), **magnitude}
        if self._options.use_dora:
            raise MidspanError("use_dora on embed_tokens is not supported; merge it, and give that as --edge-model")
        return {"embedding down": (rank, rows), "embedding up": (columns, rank)}

    def _tensor(self, key: str, shape: tuple[int, ...]) -> Weight:
        stored = self._shard.tensors[key].shape
        if stored != shape:
            raise MidspanError(f"its tensor {key} is {list(stored)}, but the model and {CONFIG} imply {list(shape)}")
        return self._shard.weight(key, *shape)


def _read_options(checkpoint: Checkpoint) -> _Options:
    raw = {option: value for option, value in checkpoint.config.items() if value is not None}
    if raw.get("peft_type") != "LORA":
        raise MidspanError(f"its peft_type is {raw.get('peft_type')!r}, and only 'LORA' is implemented")
    for option, value in raw.items():
        if value and option not in _IDLE_OPTIONS and option not in _Options.__struct_fields__:
            raise MidspanError(f"its {CONFIG} sets {option}, which is not implemented")
    try:
        options = msgspec.convert(raw, _Options, strict=False)
        for pattern in (*options.rank_pattern, *options.alpha_pattern):
            _matches(pattern, "")
    except (msgspec.ValidationError, re.error) as error:
        raise MidspanError(f"its {CONFIG} is wrong: {error}") from None
    if not all(map(math.isfinite, (options.lora_alpha, *options.alpha_pattern.values()))):
        raise MidspanError(f"its {CONFIG} has an alpha that is not a finite number")
    if options.init_lora_weights not in _PLAIN_STARTS:
        raise MidspanError(
            f"its init_lora_weights, {options.init_lora_weights!r}, rewrites the base; save it as a plain LoRA, "
            "with PEFT's path_initial_model_for_weight_conversion"
        )
    return options


def _matches(pattern: str, module: str) -> bool:
    return bool(re.match(rf"(.*\.)?({pattern})$", module))


def _for_module(patterns: Mapping[str, float], module: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if _matches(pattern, module)), default)


def _op_of(name: str) -> str:
    return ".".join(name.split(".")[:4])
