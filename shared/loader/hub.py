"""A model's files on the Hugging Face hub. What is in the cache, or is known to be missing, needs no network.

Importing the hub's client is slow, so each function does it, and a model in a folder never pays for it.
"""

import contextlib
from pathlib import Path
from urllib.parse import quote

from midspan.shared.loader import foreign
from midspan.shared.protocol.errors import MidspanError

_TELLING_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The files that show a repository's format."""


def is_cached(model: str, revision: str, name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(OSError, ValueError):  # The download names the cause.
        return isinstance(try_to_load_from_cache(model, name, revision=revision), str)
    return False


def download(model: str, revision: str, name: str) -> Path | None:
    """Returns None if that revision has no such file."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, name, revision=revision)
        if cached is not None:  # It is a path, or the client's mark for a file that the hub said is missing.
            return Path(cached) if isinstance(cached, str) else None
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if response is not None and response.status_code == 404:
            return None
        reason = f"it is not in the cache, and the hub did not serve it ({_first_line(error.__cause__ or error)})"
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such folder, and no such model on the Hugging Face hub"
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        reason = _first_line(error)
    if name == "config.json" and "gguf" in model.lower():
        reason += f". By its name it is {foreign.GGUF}"
    elif name == "config.json" and "/" not in model:
        reason += ". An id on the hub looks like ORG/NAME; Ollama's names are not ids"
    raise MidspanError(f"cannot get {name} of the model {model!r}: {reason}")


def download_optional(model: str, commit: str, name: str) -> Path | None:
    """As `download`, and it remembers a missing file.

    The client does so only when the hub itself answers. Behind a mirror, every start would need the network.
    """
    if is_cached(model, commit, name):
        return download(model, commit, name)
    with contextlib.suppress(OSError):
        if _absence_note(model, commit, name).exists():
            return None
    path = download(model, commit, name)
    if not path:
        with contextlib.suppress(OSError):
            _absence_note(model, commit, name).touch()
    return path


def _absence_note(model: str, commit: str, name: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("midspan", model, f"missing-at-{commit}") / quote(name, safe="")


def file_names(model: str, revision: str) -> list[str]:
    """A mirror may serve files and no lists. The files that show the format are then asked for one by one."""
    from huggingface_hub import HfApi

    api = HfApi()
    with contextlib.suppress(Exception):  # The hub's client lets its HTTP library's own errors through.
        files = api.model_info(model, revision=revision, timeout=10).siblings or []
        return [file.rfilename for file in files]
    if "gguf" in model.lower():
        return ["*.gguf"]
    with contextlib.suppress(Exception):
        found = [name for name in _TELLING_FILES if api.file_exists(model, name, revision=revision)]
        return [name.replace(".bin.index.json", ".bin") for name in found]
    return []


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
