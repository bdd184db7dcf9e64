"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it still runs.

Each kernel that is launched so calls `wait_for_inputs` before it writes anything, or reads anything but weights
and the step's tables, which no kernel writes.
"""
# mypy: allow-untyped-decorators

from functools import cache

import torch
import triton
import triton.language as tl

MIN_CAPABILITY = 9


@cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """For the launch of a kernel that has a PDL parameter."""
    has_pdl = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= MIN_CAPABILITY
    return {"PDL": has_pdl, "launch_pdl": has_pdl}


def turn_pdl_off(device: torch.device) -> None:
    """For the rest of the process."""
    pdl_options(device).update(PDL=False, launch_pdl=False)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, and waits until the one before has ended."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
