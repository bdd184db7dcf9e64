"""Builds transformers' model without its weights, and finds its layers."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig


def build(config: PreTrainedConfig, attention: str, dtype: torch.dtype = torch.float32) -> Any:
    """Its parameters are on the meta device. Its buffers, such as RoPE's frequencies, have their values."""
    choices = {"attn_implementation": attention, "experts_implementation": "eager", "trust_remote_code": False}
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, **choices)
    return model.eval()


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """With the start of their tensors' names."""
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return f"{name}.", module
    raise ValueError("it has no list of num_hidden_layers layers")


def put(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """In place of a parameter or a buffer."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
