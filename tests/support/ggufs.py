"""Tiny GGUF files, written by the gguf package under its own names for transformers' tensors."""

import re
from collections import defaultdict

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from safetensors.numpy import load_file
from tokenizers.pre_tokenizers import ByteLevel

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["h e", "l l", "he ll", "Ġ hell", "1 2", "12 3", "123 4", "Ġ Ġ", "Ã ©"]
WORDS = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES), "xyz"]
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": [*WORDS, *CONTROLS, "<think>", f"[PAD{len(WORDS) + 4}]"],
    "tokenizer.ggml.token_type": [1] * len(WORDS) + [3, 3, 3, int(TokenType.USER_DEFINED), int(TokenType.UNUSED)],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": len(WORDS) + 1,
    "tokenizer.ggml.eos_token_id": len(WORDS),
}
VOCAB_SIZE = len(BYTE_LEVEL["tokenizer.ggml.tokens"])
SHAPE = {
    "block_count": 4,
    "context_length": 128,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
}


def write_gguf(path, architecture, values, tensors, kind=GGMLQuantizationType.F32, **options):
    """Matrices are stored as `kind`. A value of None leaves its key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        stored = kind if tensor.ndim > 1 else GGMLQuantizationType.F32
        content = tensor if tensor.dtype != np.float32 else gguf.quantize(tensor, stored)
        writer.add_tensor(name, content, raw_dtype=stored if tensor.dtype in (np.float32, np.uint8) else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata(architecture, keys=()):
    return BYTE_LEVEL | {f"{architecture}.{key}": value for key, value in (SHAPE | dict(keys)).items()}


def converted(folder, architecture, head_dim=16):
    """A checkpoint's tensors as llama.cpp stores them."""
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, SHAPE["block_count"])
    tensors = {}
    experts = defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            order = [half * head_dim // 2 + pair for pair in range(head_dim // 2) for half in (0, 1)]
            tensor = tensor[[head + row for head in range(0, len(tensor), head_dim) for row in order]]
        if architecture == "gemma3" and "norm" in name:
            tensor = tensor + 1
        if "shared_expert_gate" in name:
            tensor = tensor[0]
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stack = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", expert[1]) + expert[3]
            experts[stack][int(expert[2])] = tensor
        else:
            tensors[name] = tensor
    tensors |= {name: np.stack([each[place] for place in sorted(each)]) for name, each in experts.items()}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}
