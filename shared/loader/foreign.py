"""Says what a model is when it is not a checkpoint that we load, and what to use in its place."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

ORIGINAL = "give the Hugging Face id or the folder of the original model, and --quantize int8 or int4 to keep it small"
GGUF = "in llama.cpp's GGUF format, which Midspan loads from a local file; download one, and give its path"
RESAVE = "load it with transformers, and write it again with save_pretrained"

_HUB_URL = re.compile(
    r"(?:hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<id>[^/?#]+/[^/?#]+)(?P<rest>.*)"
)


def has_gguf_magic(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def about_name(model: str) -> str | None:
    """Describes a name that is not a folder. Returns None if it may be an id on the hub."""
    with contextlib.suppress(OSError, RuntimeError):
        path = Path(model).expanduser()
        if path.is_file():
            return _about_file(path)
    if model.lower().endswith(".gguf") and not _HUB_URL.fullmatch(model) and "://" not in model:
        return "names a GGUF file that does not exist on this machine"
    if re.search(r"(?i)\.gguf\b|gguf:", model):
        return f"is {GGUF}"
    if url := _HUB_URL.fullmatch(model):
        if "gguf" in url["id"].lower():
            return f"is {GGUF}"
        revision = re.match(r"/(?:tree|blob|resolve)/([^/?#]+)", url["rest"])
        flag = f", with --revision {revision[1]}" if revision and revision[1] != "main" else ""
        return f"is a URL; give the id alone, {url['id']}{flag}"
    if "://" in model:
        return "is a URL; give a Hugging Face id, as ORG/NAME, or a folder"
    if re.fullmatch(r"\w[\w./-]*:[\w.-]+", model):
        return f"looks like an Ollama name; give the file in the FROM line of `ollama show --modelfile {model}`"
    return None


def _about_file(path: Path) -> str:
    if not os.access(path, os.R_OK):
        return "is a file that this user may not read"
    if has_gguf_magic(path):
        return "is a GGUF file, and an adapter must be in PEFT's format"
    if path.suffix.lower() == ".gguf":
        return f"has {path.stat().st_size:,} bytes, which do not start as a GGUF file does; download it again"
    if any(path.parent.glob("*config.json")):
        return f"is a single file; give its folder, {path.absolute().parent}"
    return "is a single file; give a folder with config.json, tokenizer.json and the weights as safetensors"


def about_files(names: Collection[str]) -> str | None:
    """Describes a folder or a repository that lacks its config or its weights, from the paths in it."""
    top = [name for name in names if "/" not in name]
    safetensors = sorted(name for name in top if name.endswith(".safetensors"))
    if "model.safetensors" in top or "model.safetensors.index.json" in top:
        return None
    if "adapter_config.json" in top:
        return "is a LoRA adapter; give its base model as --model, and this as --edge-adapter, or merge the two"
    if ggufs := sorted(name for name in names if name.lower().endswith(".gguf")):
        return f"is in llama.cpp's GGUF format; give the local path of one file, such as its {ggufs[0]}"
    if "params.json" in top:
        return "is in Meta's or Mistral's own format; use its release for transformers, which has a config.json"
    if len(safetensors) == 1 and "-of-" not in safetensors[0]:
        return f"has its weights in {safetensors[0]}; in a folder of your own, name that file model.safetensors"
    if safetensors:
        return "has shards, but not the model.safetensors.index.json that lists them"
    if any(re.fullmatch(r"(pytorch_)?model.*\.(bin|pth?)", name) for name in top):
        return f"has only pickled PyTorch weights, which can run code when they are read; {RESAVE}"
    if any(name.endswith(".onnx") for name in names):
        return f"is in the ONNX format, and Midspan loads safetensors; {ORIGINAL}"
    inner = sorted(name.removesuffix("/config.json") for name in names if name.endswith("/config.json"))
    if inner and "config.json" not in top:
        return f"has no config.json of its own, but its subfolder {inner[0]} has; give that folder"
    return None
