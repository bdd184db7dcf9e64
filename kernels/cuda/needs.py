"""What the kernels need of a machine. It can be imported without Triton."""

import subprocess

import torch

LEAST_CAPABILITY = 8
"""Ampere's, the first with bfloat16 and asynchronous copies."""


def cuda_obstacle(device: torch.device) -> str | None:
    """Why they cannot run, if they cannot."""
    if torch.version.hip:
        return "they are for NVIDIA cards, and this torch is for AMD's"
    major, minor = torch.cuda.get_device_capability(device)
    if major < LEAST_CAPABILITY:
        return f"they need compute capability {LEAST_CAPABILITY}.0, and this card has {major}.{minor}"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        return f"Triton cannot build its launcher, for which it needs a C compiler and Python's headers ({error})"
    return None
