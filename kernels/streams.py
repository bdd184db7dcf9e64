"""Lets a thread wait on an accelerator without holding up the stages that another thread runs."""

import torch


def take_own_stream(device: torch.device) -> None:
    if device.type != "cpu":
        accelerator = getattr(torch, device.type)
        accelerator.set_device(device)
        accelerator.set_stream(accelerator.Stream(device))
