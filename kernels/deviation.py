"""How far a kernel's rows are from the reference's, and how far rounding alone can take them."""

import torch

ROUNDING = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 4e-2}
"""A float16 back end may still multiply a bfloat16 checkpoint in bfloat16."""


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Of each row, beside its own length or a usual row's, whichever is more."""
    finite = expected.isfinite()
    if actual.shape != expected.shape or not torch.equal(actual[~finite], expected[~finite]):
        return torch.tensor([torch.inf])
    lengths = expected.where(finite, 0).norm(dim=1)
    misses = (actual - expected).where(finite, 0).norm(dim=1)
    errors: torch.Tensor = misses / lengths.clamp(min=float(lengths.mean()) + 1e-12)
    return errors.nan_to_num(torch.inf, torch.inf)
