"""A tiny random Idefics3 with SmolVLM's way of writing images, and pictures for it."""

import io

import numpy as np
import torch
import transformers
from checkpoints import SMOL, TINY
from PIL import Image

from midspan.shared.loader.checkpoint import Checkpoint

# Like the first SmolVLM templates, it reads only lists of parts.
TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 48, "patch_size": 8}


def save_tiny_idefics3(folder):
    """Returns transformers' processor and model. A tile has 9 rows, and a picture up to 5 tiles."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(Checkpoint(SMOL).file("tokenizer.json")))
    labels = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *labels], special_tokens=True)
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=9, chat_template=TEMPLATE)
    config = transformers.Idefics3Config(
        text_config=TINY | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=VISION,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    for part in (processor, pixels, model):
        part.save_pretrained(folder)
    return processor, model


def noise(seed, width=60, height=50):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()
