"""A checkpoint's files, from a folder or from the Hugging Face hub. Only what is asked for is downloaded."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from midspan.shared.host.text import decode_text
from midspan.shared.loader import foreign
from midspan.shared.protocol.errors import MidspanError

SINGLE_SHARD = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
SAMPLES = 64
MAX_LISTED_FILES = 2000
LFS_POINTER = b"version https://git-lfs."


class Entry(NamedTuple):
    """A tensor in a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


def read_entries(path: Path) -> dict[str, Entry]:
    """Of a file that safetensors has accepted."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        key: Entry(one["dtype"], tuple(one["shape"]), start + one["data_offsets"][0]) for key, one in header.items()
    }


class Checkpoint:
    def __init__(self, model: str, revision: str = "main", config: str = "config.json") -> None:
        self.model = model
        folder = os.path.expanduser(model)  # noqa: PTH111  (Path raises for an unknown user)
        self._folder = Path(folder) if os.path.isdir(folder) else None  # noqa: PTH112  (and for a barred folder)
        if not self._folder:
            if what := foreign.about_name(model):
                raise MidspanError(f"the model {model!r} {what}")
            if not model or model.startswith((".", "/", "~")) or model.count("/") > 1:
                raise MidspanError(f"the model folder {model!r} does not exist")
        self.revision = "" if self._folder else revision
        self._is_new = not self._folder and not _is_cached(model, revision, config)
        self._is_model = config == "config.json"
        self._config_path = self.file(config)
        if not self._folder:
            # Every later file comes from the same commit, even if the branch moves.
            self.revision = self._config_path.parent.name
        self.config = self.json(config)

    def _locate(self, name: str) -> Path | None:
        if not self._folder:
            return _from_hub(self.model, self.revision, name)
        if not (path := self._folder / name).is_file():
            return None
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise MidspanError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")
        return path

    def find(self, name: str) -> Path | None:
        """A file that the checkpoint may not have."""
        path = self._locate(name)
        if not path and not self._folder:
            # The hub's client notes a missing file only when the hub itself answers. Behind a mirror,
            # leave the same note, or every start would need the network.
            note = self._config_path.parents[2] / ".no_exist" / self.revision / name
            with contextlib.suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return path

    def file(self, name: str) -> Path:
        if path := self._locate(name):
            return path
        if name in ("config.json", SINGLE_SHARD):
            self.refuse_other_formats()
        where = "" if self._folder else f" at revision {self.revision} on the Hugging Face hub"
        remedy = "; transformers writes one with AutoTokenizer's save_pretrained" if name == "tokenizer.json" else ""
        raise MidspanError(f"found no {name} for the model {self.model}{where}{remedy}")

    def refuse_other_formats(self) -> None:
        """For a model that has already failed, since it may ask the hub for a list of files."""
        if self._is_model and (what := foreign.about_files(self._file_names())):
            raise MidspanError(f"the model {self.model!r} {what}")

    def _file_names(self) -> list[str]:
        if not self._folder:
            return _names_on_hub(self.model, self.revision)
        paths = (path for pattern in ("*", "*/*", "snapshots/*/*") for path in self._folder.glob(pattern))
        return [path.relative_to(self._folder).as_posix() for path in islice(paths, MAX_LISTED_FILES)]

    def rare_json(self, name: str) -> dict[str, Any]:
        """A file that few models have. The hub is asked only along with the config, so no later start needs it."""
        if self._folder or self._is_new or self._config_path.with_name(name).exists():
            return self.json(name)
        return {}

    def text(self, name: str) -> str | None:
        try:
            return decode_text(path.read_bytes()) if (path := self.find(name)) else None
        except (OSError, ValueError) as error:
            raise MidspanError(f"cannot read {name} of {self.model}: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the file is missing."""
        text = self.text(name)
        hook = _with_one_scaling if name == "config.json" else None
        try:
            content = {} if text is None else json.loads(text, object_pairs_hook=hook)
        except ValueError as error:
            raise MidspanError(f"{name} of {self.model} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise MidspanError(f"{name} of {self.model} is not a JSON object")
        return content

    @cached_property
    def _index(self) -> dict[str, str] | None:
        if not self.find(SHARD_INDEX):
            return None
        index = self.json(SHARD_INDEX).get("weight_map")
        if not isinstance(index, dict) or not all(
            isinstance(shard, str) and PurePosixPath(shard).name == shard for shard in index.values()
        ):
            raise MidspanError(f"{SHARD_INDEX} of {self.model} needs a weight_map of file names in its own folder")
        # Saving a model whole where its shards were leaves their index behind.
        stale = self._folder and SINGLE_SHARD not in index.values() and self.find(SINGLE_SHARD)
        return None if stale else index

    def may_have(self, tensor: str) -> bool:
        return self._index is None or tensor in self._index

    def shard_of(self, tensor: str) -> str:
        if self._index is None:
            return SINGLE_SHARD
        if tensor not in self._index:
            raise MidspanError(f"the model {self.model} has no tensor {tensor}")
        return self._index[tensor]

    def shards(self) -> list[str]:
        return [SINGLE_SHARD] if self._index is None else sorted(set(self._index.values()))

    def digests(self, shards: Iterable[str]) -> dict[str, str]:
        """Samples each file: quick at any size, and enough to tell a fine-tune from its base. Scales are too small
        a part of it to be met by chance, so they are sampled apart."""
        digests = {}
        for shard in shards:
            path = self.file(shard)
            size, digest = path.stat().st_size, hashlib.sha256()
            scales = sorted(entry.offset for name, entry in read_entries(path).items() if "scale" in name)
            places = [size * place // SAMPLES for place in range(SAMPLES)] + scales[:: len(scales) // SAMPLES + 1]
            with path.open("rb", buffering=0) as file:
                for place in places:
                    file.seek(place)
                    digest.update(file.read(1024))
            digests[shard] = digest.hexdigest()[:12]
        return digests


def _with_one_scaling(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Model cards say to add rope_scaling, and a null that the file has further down would undo it."""
    content = dict(pairs)
    for key, value in pairs:
        if key.startswith("rope_") and value and value != content[key]:
            raise ValueError(f"it has {key} twice; keep one")
    return content


def _is_cached(model: str, revision: str, name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(OSError, ValueError):  # The download names the cause.
        return isinstance(try_to_load_from_cache(model, name, revision=revision), str)
    return False


def _names_on_hub(model: str, revision: str) -> list[str]:
    """A mirror may serve files and no lists. Then the telling names are asked for one by one."""
    from huggingface_hub import HfApi

    hub = HfApi()
    with contextlib.suppress(Exception):  # The hub's client lets its HTTP library's own errors through.
        return [file.rfilename for file in hub.model_info(model, revision=revision, timeout=10).siblings or ()]
    if "gguf" in model.lower():
        return ["model.gguf"]
    telling = SINGLE_SHARD, SHARD_INDEX, "adapter_config.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
    with contextlib.suppress(Exception):
        return [
            name.replace(".bin.index.json", ".bin")
            for name in telling
            if hub.file_exists(model, name, revision=revision)
        ]
    return []


def _from_hub(model: str, revision: str, name: str) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        # The cache also remembers which files a commit lacks, so a second start needs no network.
        if (cached := try_to_load_from_cache(model, name, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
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


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
