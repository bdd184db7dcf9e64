"""The reference's primitives as torch_npu's fused ops. What is outside an op's documented limits stays as it was."""

from collections.abc import Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Literal

import torch

from midspan.kernels.ascend.attention import FusedAttention, as_reference, columns, excerpt, is_apart
from midspan.kernels.ascend.matrices import MAX_EXPERTS, Matrices, fits, shape_of
from midspan.kernels.ascend.step import AscendInputs, key_of
from midspan.kernels.batch import BLOCK_TOKENS, Batch
from midspan.kernels.eager import EagerProgram
from midspan.kernels.ops import Attending, Experts, GatedMlp, Linear, Norm, Op, Routing
from midspan.kernels.reference import ReferenceBackend

OPS = (
    "npu_convert_weight_to_int4pack",
    "npu_fused_infer_attention_score",
    "npu_grouped_matmul",
    "npu_moe_gating_top_k",
    "npu_moe_init_routing_v2",
    "npu_moe_token_unpermute",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_swiglu",
    "npu_weight_quant_batchmatmul",
)
KEPT_STEPS = 8
"""Decode steps come between the slices of a prefill."""
MAX_PICKS = 512
MAX_ROUTED = 2048


class AscendBackend(ReferenceBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype, quantize: Literal["none", "int8", "int4"]) -> None:
        if quantize != "none" and dtype == torch.float32:
            raise ValueError(f"on Ascend, --quantize {quantize} needs --dtype bfloat16 or float16, not float32")
        try:
            self._npu: Any = import_module("torch_npu")
        except ImportError as error:
            raise ValueError(f"the Ascend kernels need torch_npu and CANN: {error}") from None
        if missing := [name for name in OPS if not hasattr(self._npu, name)]:
            raise ValueError(f"this torch_npu has no {', '.join(missing)}; upgrade it, or give --kernels reference")
        super().__init__(device, dtype)
        self.name, self._quantize = "ascend", quantize
        self._attention = FusedAttention(self._npu, device)
        self._step = lru_cache(KEPT_STEPS)(partial(AscendInputs, device=device, dtype=dtype))
        self._matrices: dict[str, Matrices] = {}
        """By the name of the first matrix in each."""
        self._joined: set[str] = set()
        """The gates that have their `up` beside them."""
        self._sizes: dict[str, int] = {}
        self._biases: dict[str, torch.Tensor] = {}
        self._zeros: dict[torch.Size, torch.Tensor] = {}

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes + sum(self._sizes.values()) + sum(one.nbytes for one in self._zeros.values())

    def size(self, linear: Linear) -> int:
        return self._sizes.get(linear.weight.name) or super().size(linear)

    def compile(self, ops: Sequence[Op]) -> EagerProgram:
        for op in ops:
            self._take(op)
            self._load(op)
        return _Program(self, ops)

    def _take(self, op: Op) -> None:
        """Loads the matrices that fused ops multiply. The reference then loads those that it does not find."""
        if isinstance(op, GatedMlp) and fits([op.gate, op.up]) and not (op.gate.bias or op.up.bias):
            self._hold([[op.gate, op.up]])
            self._joined.add(op.gate.weight.name)
        if isinstance(op, Experts):
            if op.shared:
                self._take(op.shared)
            biased = any(linear.bias for linear in (*op.gates, *op.ups, *op.downs))
            few = len(op.gates) <= MAX_EXPERTS and op.routing.chosen <= MAX_PICKS
            if few and not biased and fits([op.gates[0], op.ups[0]]) and fits(op.downs[:1]):
                self._hold(list(zip(op.gates, op.ups, strict=True)))
                self._hold([[down] for down in op.downs])
                for stack in (op.gates, op.ups, op.downs):
                    self._stacks[stack[0].weight.name] = torch.empty(0)
                for stack in (op.gates, op.downs):
                    # The grouped product wants offsets too, and these levels have none.
                    scales = self._matrices[stack[0].weight.name].scales
                    if scales is not None and scales.shape not in self._zeros:
                        self._zeros[scales.shape] = torch.zeros_like(scales)
        if self._quantize != "none" and isinstance(op, Attending | GatedMlp):
            for linear in (value for value in vars(op).values() if isinstance(value, Linear) and fits([value])):
                self._hold([[linear]])
                if linear.bias:
                    wanted = torch.float32 if self.dtype == torch.bfloat16 else self.dtype
                    self._biases[linear.bias.name] = linear.bias.read().to(self.device, wanted, copy=True)

    def _hold(self, experts: Sequence[Sequence[Linear]]) -> None:
        if (first := experts[0][0].weight.name) in self.tensors:
            return
        self._matrices[first] = matrices = Matrices.load(self._npu, experts, self._quantize, self.device, self.dtype)
        each = sum(part[0].nbytes for part in matrices if part is not None)
        for linears in experts:
            for linear in linears:
                self.tensors[linear.weight.name] = torch.empty(0)
                self._sizes[linear.weight.name] = each * linear.weight.shape[0] // shape_of(linears)[1]

    def norm(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        weight = self.tensors[norm.weight.name]
        if not x.numel() or x.dtype != weight.dtype:
            return super().norm(norm, x)
        normed: torch.Tensor = self._npu.npu_rms_norm(x.contiguous(), weight, norm.epsilon)[0]
        return normed

    def linear(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        if (matrices := self._matrices.get(linear.weight.name)) is None:
            return super().linear(linear, x)
        x = x.to(self.dtype)
        if matrices.scales is None:
            return x @ matrices.levels[0]
        if not len(x):
            return x.new_empty(0, matrices.outputs)
        product: torch.Tensor = self._npu.npu_weight_quant_batchmatmul(
            x.contiguous(),
            matrices.levels[0],
            matrices.scales[0],
            bias=self._biases[linear.bias.name] if linear.bias else None,
            antiquant_group_size=matrices.group,
        )
        return product

    def mlp(self, op: GatedMlp, x: torch.Tensor) -> torch.Tensor:
        if op.gate.weight.name not in self._joined:
            return super().mlp(op, x)
        return self.linear(op.down, self._npu.npu_swiglu(self.linear(op.gate, x)))

    def route(self, routing: Routing, logits: torch.Tensor) -> torch.Tensor:
        groups, kept = (routing.groups, routing.kept_groups) if routing.kept_groups < routing.groups else (1, 1)
        members = logits.shape[1] // groups
        if members <= 2 or -(-members // 32) * 32 * groups > MAX_ROUTED or routing.chosen > members * kept:
            return super().route(routing, logits)
        logits = logits.float()
        weights, numbers, _ = self._npu.npu_moe_gating_top_k(
            logits,
            routing.chosen,
            bias=self.tensors[routing.bias.name] if routing.bias else None,
            k_group=kept,
            group_count=groups,
            group_select_mode=routing.group_best - 1,
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale,
        )
        # Its manual is clear about the weights only for normalised sigmoids, so for the rest it just picks.
        if not (routing.sigmoid and routing.normalise):
            weights = (logits.sigmoid() if routing.sigmoid else logits.softmax(1)).gather(1, numbers.long())
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if routing.normalise else weights
            weights = weights * routing.scale
        return torch.cat([numbers.float(), weights], 1)

    def experts(self, op: Experts, x: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        if op.gates[0].weight.name not in self._matrices:
            return super().experts(op, x, picks)
        (numbers, weights), held = picks.chunk(2, 1), len(op.gates)
        numbers = numbers.to(torch.int32)
        if spread := held < op.router.weight.shape[0]:
            # Picks of other ranks' experts go to one that does not exist, and so are sorted last.
            numbers = numbers - op.first
            numbers = numbers.masked_fill((numbers < 0) | (numbers >= held), held)
        rows, places, counts, _ = self._npu.npu_moe_init_routing_v2(
            x.contiguous(),
            numbers.contiguous(),
            active_num=numbers.numel(),
            expert_num=held + spread,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, held + spread],
        )
        # The groups must cover the rows exactly, which costs a wait for the device when experts are spread.
        if not (own := len(rows) - int(counts[held]) if spread else len(rows)):
            return torch.zeros_like(x)
        inner = self._npu.npu_swiglu(self._grouped(op.gates, rows[:own], counts[:held]))
        added = self._grouped(op.downs, inner, counts[:held])
        if own < len(rows):
            added = torch.cat([added, torch.zeros_like(rows[own:])])
        total: torch.Tensor = self._npu.npu_moe_token_unpermute(added, places, weights.contiguous())
        return total

    def _grouped(self, stack: Sequence[Linear], rows: torch.Tensor, counts: torch.Tensor) -> Any:
        levels, scales = self._matrices[stack[0].weight.name]
        return self._npu.npu_grouped_matmul(
            [rows],
            [levels],
            antiquant_scale=None if scales is None else [scales],
            antiquant_offset=None if scales is None else [self._zeros[scales.shape]],
            group_list=counts,
            # A list of counts may not have just one, and one count is its own running sum.
            group_list_type=int(len(counts) > 1),
            group_type=0,
            split_item=2,
        )[0]

    def turn_and_write(self, op: Attending, cache: torch.Tensor, batch: Batch, heads: torch.Tensor) -> torch.Tensor:
        count, dims = op.heads + op.kv_heads, 2 * len(op.rotary.frequencies)
        if not 0 < count < 1000 or dims >= 896:
            return super().turn_and_write(op, cache, batch, heads)
        step, held, plain = self._step(key_of(batch)), columns(op, cache), op.head_dim - dims
        turned = self._npu.npu_rotary_mul(heads[None, :, :count, plain:].contiguous(), *step.turns(op.rotary))[0]
        turned = turned if op.rotary.scale == 1 else turned * op.rotary.scale
        both: torch.Tensor = torch.cat([heads[:, :count, :plain], turned], 2) if plain else turned
        keys = both[:, op.heads :].flatten(1)
        new = [keys, heads[:, count:].flatten(1)] if len(cache) == 2 else keys.split([one.shape[1] for one in held], 1)
        for write in step.writes:
            for column, values in zip(held, new, strict=True):
                for source, target in write.copies:
                    _block(column, target).copy_(_block(column, source).clone())
                self._npu.npu_scatter_nd_update_(column, write.slots, values[write.rows])
        return both[:, : op.heads]

    def attend(self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor) -> torch.Tensor:
        return self._attend(op, cache, batch, queries, partly=False)

    def attend_partly(self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor) -> torch.Tensor:
        return self._attend(op, cache, batch, queries, partly=True)

    def _attend(
        self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor, partly: bool
    ) -> torch.Tensor:
        heads = self._attention(op, cache, step := self._step(key_of(batch)), queries, partly)
        if heads is None and is_apart(op, cache):
            # The op cannot reach the far blocks of a large cache, and there is no room to copy the whole of one.
            blocks, batch = step.renumbered
            cache = excerpt(op, cache, blocks)
            heads = self._attention(op, cache, self._step(key_of(batch)), queries, partly)
        if heads is None:
            return (super().attend_partly if partly else super().attend)(op, as_reference(op, cache), batch, queries)
        return heads


class _Program(EagerProgram):
    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        # The op is given whole pages, and may weigh an unwritten slot by zero, which a NaN there would survive.
        for cache in self._caches.values():
            cache.zero_()

    def block(self, number: int) -> list[torch.Tensor]:
        held = (column for index, op in self._layers.items() for column in columns(op, self._caches[index]))
        return [_block(column, number).view(-1).view(torch.uint8) for column in held]


def _block(column: torch.Tensor, number: int) -> torch.Tensor:
    return column[number * BLOCK_TOKENS : (number + 1) * BLOCK_TOKENS]
