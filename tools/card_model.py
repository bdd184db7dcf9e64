"""Writes a Llama checkpoint with made-up weights and a made-up tokenizer, so that a card can be tried offline."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from card_roofline import Shape
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from midspan.kernels.cuda.rounding import GROUP

WRITERS = 8


def write_model(folder: Path, shape: Shape, device: torch.device) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shards = _shards(shape)

    def write(number: int) -> dict[str, str]:
        file = f"model-{number:05}.safetensors"
        random = torch.Generator(device).manual_seed(number)
        tensors = {name: _weight(sizes, random).cpu() for name, sizes in shards[number].items()}
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(WRITERS) as writers:
        files = {name: file for part in writers.map(write, range(len(shards))) for name, file in part.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(_config(shape)))
    _tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))


def _shards(shape: Shape) -> list[dict[str, tuple[int, ...]]]:
    width = shape.width
    keys = shape.kv_heads * shape.width // shape.heads
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (shape.inner, width),
        "mlp.up_proj": (shape.inner, width),
        "mlp.down_proj": (width, shape.inner),
    }
    return [
        {"model.embed_tokens.weight": (shape.vocabulary, width)},
        {"model.norm.weight": (width,), "lm_head.weight": (shape.vocabulary, width)},
        *({f"model.layers.{at}.{name}.weight": sizes for name, sizes in layer.items()} for at in range(shape.layers)),
    ]


def _weight(sizes: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    """A matrix lies on a grid that int4 and bfloat16 both hold exactly, so one reference serves every format."""
    noise = torch.randn(sizes, generator=random, device=random.device)
    if len(sizes) == 1:
        return (1 + 0.1 * noise).bfloat16()
    levels = noise.mul_(3).round_().clamp_(-7, 7).view(sizes[0], -1, GROUP)
    levels[..., 0] = torch.where(levels[..., 0] < 0, -7, 7)
    scales = torch.randint(16, 32, (*levels.shape[:2], 1), generator=random, device=random.device)
    # The outputs come out about as large as the inputs.
    unit = 2.0 ** -(6 + sizes[1].bit_length() // 2)
    return levels.mul_(scales * unit).view(sizes).bfloat16()


def _config(shape: Shape) -> dict[str, object]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }


def _tokenizer(size: int) -> Tokenizer:
    """The bytes, and then a word for each number."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"w{number}" for number in range(len(words), size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
