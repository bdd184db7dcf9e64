"""The served model's image processor, vision tower and connector, all from transformers."""

from typing import Any

import torch
import transformers
from PIL.Image import Image
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.weights import Weights
from midspan.shared.protocol.errors import MidspanError, brief, is_out_of_memory

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "tokenizer_config.json", "tokenizer.json"


class VisionTower:
    """It runs on the CPU, in float32, and loads none of the text model's weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        transformers.logging.set_verbosity_error()
        try:
            config = transformers.Idefics3Config.from_dict(checkpoint.config)
            rows_a_tile = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
            self._processor = _load_processor(checkpoint, rows_a_tile // config.scale_factor**2)
            with torch.device("meta"):
                self._vision_model = Idefics3VisionTransformer(config.vision_config)
                self._connector = Idefics3Connector(config)
        except Exception as error:  # The library raises nothing narrower.
            if isinstance(error, MidspanError) or is_out_of_memory(error):
                raise
            raise MidspanError(f"cannot load the vision tower of {checkpoint.model}: {brief(error)}") from None
        weights = Weights(checkpoint)
        _load_weights(self._vision_model, weights, "model.vision_model.")
        _load_weights(self._connector, weights, "model.connector.")

    def layout(self, picture: Image, tiled: bool) -> str:
        """The text that stands for the picture in a prompt: an image token for each row, and the tiles' labels."""
        tokens = self._process(picture, tiled)["input_ids"][0]
        return str(self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def rows(self, picture: Image, tiled: bool) -> torch.Tensor:
        """[image tokens, hidden size]. Tiles run one at a time, which bounds the memory for attention."""
        tiles = self._process(picture, tiled)["pixel_values"][0].float()
        with torch.inference_mode():
            states = (self._vision_model(pixel_values=tile[None]).last_hidden_state for tile in tiles)
            return torch.cat([self._connector(one)[0] for one in states])

    def _process(self, picture: Image, tiled: bool) -> Any:
        options = {} if tiled else {"do_image_splitting": False}
        return self._processor(
            images=[[picture]],
            text=[self._processor.image_token],
            add_special_tokens=False,
            return_tensors="pt",
            **options,
        )


def _load_processor(checkpoint: Checkpoint, rows_a_tile: int) -> Any:
    """With the image processor that works on Pillow, which needs no torchvision."""
    for name in PROCESSOR_FILES:
        checkpoint.find(name)
    folder = checkpoint.file("config.json").parent
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=rows_a_tile)


def _load_weights(module: torch.nn.Module, weights: Weights, prefix: str) -> None:
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    tensors = {name: weights.stored(prefix + name, *shape).read().float() for name, shape in shapes.items()}
    module.load_state_dict(tensors, assign=True)
    module.eval()
