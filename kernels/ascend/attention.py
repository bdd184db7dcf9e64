"""The KV cache's layout, and attention over it with npu_fused_infer_attention_score."""

from typing import Any

import torch
from torch.nn import functional

from midspan.kernels.ascend.step import LATENT_PAGE, AscendInputs, Gathered, Paged
from midspan.kernels.batch import BLOCK_TOKENS
from midspan.kernels.ops import Attending, Attention

LATENT_DIMS = 512, 64
LATENT_HEADS = 32, 64, 128
MAX_ELEMENTS = 2**31 - 1
"""Of a cache that is read in place."""
MASK_SIDE = 2048
GIVEN_MASK, CAUSAL = 0, 3
"""The op's sparse modes."""


def is_fused(op: Attending, dtype: torch.dtype) -> bool:
    if dtype == torch.float32 or not op.heads:
        return False
    if not isinstance(op, Attention):
        return (op.value_dim, op.head_dim - op.value_dim) == LATENT_DIMS and op.heads <= LATENT_HEADS[-1]
    heads_fit = op.heads <= min(256, 64 * op.kv_heads) and op.heads * op.head_dim < 65535
    return heads_fit and op.head_dim <= 512 and op.head_dim % 16 == 0


def is_apart(op: Attending, cache: torch.Tensor) -> bool:
    """The op wants latents apart from their turned dimensions, so this cache has all of one, then the other."""
    return not isinstance(op, Attention) and is_fused(op, cache.dtype)


def columns(op: Attending, cache: torch.Tensor) -> list[torch.Tensor]:
    """The cache as contiguous [slots, dimensions] tensors, which side by side hold a token."""
    if not is_apart(op, cache):
        return list(cache.flatten(2))
    slots = cache.shape[1]
    parts = cache.view(-1).split([slots * dims for dims in LATENT_DIMS])
    return [part.view(slots, dims) for part, dims in zip(parts, LATENT_DIMS, strict=True)]


def excerpt(op: Attending, cache: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Some blocks of a cache that is apart, as a cache of their own."""
    taken = (column.unflatten(0, (-1, BLOCK_TOKENS)).index_select(0, blocks) for column in columns(op, cache))
    return torch.cat([part.flatten() for part in taken]).view(1, -1, *cache.shape[2:])


def as_reference(op: Attending, cache: torch.Tensor) -> torch.Tensor:
    return torch.cat(columns(op, cache), 1).view_as(cache) if is_apart(op, cache) else cache


class FusedAttention:
    def __init__(self, npu: Any, device: torch.device) -> None:
        self._npu = npu
        self._causal = torch.ones(MASK_SIDE, MASK_SIDE, dtype=torch.bool).triu(1).to(device)

    def __call__(
        self, op: Attending, cache: torch.Tensor, step: AscendInputs, queries: torch.Tensor, partly: bool
    ) -> torch.Tensor | None:
        """As the back end's `attend` or `attend_partly`, or None for what is outside the op's limits."""
        if not is_fused(op, cache.dtype):
            return None
        latent, held = not isinstance(op, Attention), columns(op, cache)
        page = LATENT_PAGE if latent else BLOCK_TOKENS
        pages = min(len(held[0]), MAX_ELEMENTS // held[0].shape[1]) // page
        if (calls := step.calls(op.window, pages, latent)) is None:
            return None
        paged = [column[: pages * page].unflatten(0, (pages, page)) for column in held]
        results: list[torch.Tensor] = []
        for call in calls:
            own = queries[call.rows]
            if isinstance(call, Gathered):
                heads, totals = self._gathered(op, held, call, own, partly)
            else:
                heads, totals = (self._latent if latent else self._paged)(op, paged, call, own, partly)
            heads = heads.reshape(len(own), -1, op.value_dim)
            if partly:
                heads = torch.cat([heads.float(), totals.transpose(1, 2).flatten(0, 1)], 2)
            results.append(heads[:, : op.heads])
        if not partly and len(calls) == 1:
            return results[0]
        out = queries.new_zeros(*queries.shape[:2], op.value_dim + partly, dtype=torch.float32 if partly else None)
        if partly:
            out[..., -1] = -torch.inf
        for call, result in zip(calls, results, strict=True):
            if isinstance(call, Gathered) and call.blind is not None:
                result = torch.where(call.blind[:, None, None], out[call.rows], result)
            out[call.rows] = result
        return out

    def _paged(self, op: Attending, kv: list[torch.Tensor], call: Paged, queries: torch.Tensor, partly: bool) -> Any:
        return self._npu.npu_fused_infer_attention_score(
            queries.flatten(1)[:, None].contiguous(),
            *kv,
            atten_mask=call.hidden,
            block_table=call.table,
            block_size=BLOCK_TOKENS,
            actual_seq_lengths_kv=call.lengths,
            input_layout="BSH",
            **_shared_arguments(op, op.heads, partly),
        )

    def _latent(self, op: Attending, kv: list[torch.Tensor], call: Paged, queries: torch.Tensor, partly: bool) -> Any:
        heads = next(count for count in LATENT_HEADS if count >= op.heads)
        if heads > op.heads:
            queries = functional.pad(queries, (0, 0, 0, heads - op.heads))
        plain, turned = queries.unflatten(0, (len(call.lengths), -1)).split(list(LATENT_DIMS), 3)
        several = plain.shape[1] > 1
        return self._npu.npu_fused_infer_attention_score(
            plain.contiguous(),
            kv[0],
            kv[0],
            query_rope=turned.contiguous(),
            key_rope=kv[1],
            atten_mask=self._causal if several else None,
            sparse_mode=CAUSAL if several else GIVEN_MASK,
            block_table=call.table,
            block_size=LATENT_PAGE,
            actual_seq_lengths_kv=call.lengths,
            input_layout="BSND",
            **_shared_arguments(op, heads, partly),
        )

    def _gathered(
        self, op: Attending, kv: list[torch.Tensor], call: Gathered, queries: torch.Tensor, partly: bool
    ) -> Any:
        """Several rows can read a cache in place only if its blocks have 128 tokens or more."""
        causal = call.hidden is None and len(queries) > 1
        return self._npu.npu_fused_infer_attention_score(
            queries.flatten(1)[None].contiguous(),
            *(column.index_select(0, call.slots)[None] for column in kv),
            atten_mask=self._causal if causal else call.hidden,
            sparse_mode=CAUSAL if causal else GIVEN_MASK,
            inner_precise=0 if call.blind is None else 2,  # 2 allows for rows that are masked whole.
            input_layout="BSH",
            **_shared_arguments(op, op.heads, partly),
        )


def _shared_arguments(op: Attending, heads: int, partly: bool) -> dict[str, Any]:
    return {"num_heads": heads, "num_key_value_heads": op.kv_heads, "scale": op.scale, "softmax_lse_flag": partly}
