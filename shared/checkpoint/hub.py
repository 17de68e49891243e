"""Finds a model on disk, or downloads it from Hugging Face."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.files import read_json
from pyrite.shared.sizes import format_size
from pyrite.shared.spec.model import ModelSpec
from pyrite.shared.terminal.spinner import Spinner

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
_TEXT_FILES = [*_TOKENIZER, "generation_config.json", "chat_template.jinja"]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SPARE_BYTES = 500_000_000  # a download must not leave the disk full


def canonical_name(name: str) -> str:
    """The absolute path of a folder, or else a Hugging Face id: the same from any directory."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return os.path.realpath(path)
    if os.path.isfile(path):
        raise PyriteError(f"{name} is a file. Name a folder with {CONFIG} and safetensors weights.")
    if not _HUB_ID.fullmatch(name):
        near = [id for id in downloaded_models() if name and name.lower() in id.lower()]
        raise PyriteError(
            f"There is no folder {name!r}. Name a model's folder or a Hugging Face id, "
            f"as in {near[0] if near else 'owner/name'}."
        )
    return name


def fetch_config(name: str) -> dict[str, Any]:
    """A model's configuration, without its weights."""
    name = canonical_name(name)
    folder = _folder(name) if os.path.isabs(name) else _snapshot(name)
    if folder is None or not (folder / CONFIG).is_file():
        folder = _download_config(name)
    return read_json(folder / CONFIG, dict)


def fetch_model(name: str) -> Path:
    """The folder that holds a model. What is already on disk needs no network."""
    name = canonical_name(name)
    return _folder(name) if os.path.isabs(name) else find_model(name) or _download(name)


def find_model(name: str) -> Path | None:
    """The folder that holds a model, if its weights are on this disk."""
    name = canonical_name(name)
    if os.path.isabs(name):
        return Path(name) if any(Path(name).glob("model*.safetensors")) else None
    folder = _snapshot(name)
    return folder if folder and _is_whole(folder) else None


def downloaded_models() -> list[str]:
    """The ids of the models in Hugging Face's cache that Pyrite can run."""
    ids = []
    for repo in sorted(_cache().glob("models--*--*")):
        id = repo.name.removeprefix("models--").replace("--", "/")
        with suppress(PyriteError):
            if (folder := _snapshot(id)) and _is_whole(folder):
                ModelSpec(read_json(folder / CONFIG, dict))
                ids.append(id)
    return ids


def _folder(name: str) -> Path:
    if not os.path.isfile(os.path.join(name, CONFIG)):
        raise PyriteError(f"{name} has no {CONFIG}. Name the folder of a checkpoint or a pack.")
    return Path(name)


def _cache() -> Path:
    """Hugging Face's cache. It is read directly, since the library would stay in the daemon."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def _snapshot(name: str) -> Path | None:
    repo = _cache() / f"models--{name.replace('/', '--')}"
    try:
        return repo.resolve() / "snapshots" / (repo / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _is_whole(folder: Path) -> bool:
    needed = [CONFIG, *_TOKENIZER, *_shards(_weight_map(folder))]
    return all((folder / file).is_file() for file in needed)


def _weight_map(folder: Path) -> dict[str, str]:
    index = folder / INDEX
    return read_json(index, dict).get("weight_map", {}) if index.is_file() else {}


def _shards(weight_map: dict[str, str]) -> list[str]:
    files = {file for file in weight_map.values() if str(file).endswith(".safetensors")}
    return sorted(files) or ["model.safetensors"]


def _download_config(name: str) -> Path:
    with _asking(name) as hub:
        return Path(hub.hf_hub_download(name, CONFIG)).parent


def _download(name: str) -> Path:
    folder = _download_config(name)
    commit = folder.name  # every file must come from the same one
    with _asking(name) as hub:
        download = partial(hub.snapshot_download, name, revision=commit)
        files = hub.list_repo_files(name, revision=commit)
        if INDEX in files:
            download(allow_patterns=[INDEX])
        weight_map = _weight_map(folder)
        spec = ModelSpec(read_json(folder / CONFIG, dict))
        if weight_map:
            spec.check_experts(weight_map)
        shards = _shards(weight_map)
        for file in (*shards, *_TOKENIZER):
            if file not in files:
                raise PyriteError(f"{name} has no {file}. Choose a copy of the model that has it.")
        planned = download(allow_patterns=list(map(escape, shards)), dry_run=True)
        needed = sum(file.file_size for file in planned if file.will_download)
        free = shutil.disk_usage(folder).free
        if needed and needed + _SPARE_BYTES > free:
            raise PyriteError(
                f"{name} needs {format_size(needed + _SPARE_BYTES)} of disk and "
                f"{folder.parents[2]} has {format_size(free)} free. "
                "Make room, or set HF_HOME to a folder on another disk."
            )
        download(allow_patterns=_TEXT_FILES)
    print(f"Downloading {name} ({format_size(needed)})", file=sys.stderr, flush=True)
    # The weights come last, so that a snapshot with all of them is whole. They come on this
    # thread, since Ctrl-C would have to wait for the library's own threads to finish their files.
    with _explained(name):
        for number, shard in enumerate(shards, 1):
            bar = _bar(f"File {number} of {len(shards)}")
            hub.hf_hub_download(name, shard, revision=commit, tqdm_class=bar)
    return folder


def _bar(label: str) -> type:
    """The library's own label is so long that it leaves no room for the bar in 80 columns."""
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"desc": label, "leave": False})

    return Bar


@contextmanager
def _asking(name: str) -> Iterator[Any]:
    """Hugging Face's library, for requests that are too small to have a bar each."""
    with Spinner(f"Looking up {name}"), _explained(name):
        import huggingface_hub
        from huggingface_hub.utils import disable_progress_bars

        with disable_progress_bars():
            yield huggingface_hub


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns the many ways in which a download fails into one line each."""
    from huggingface_hub import errors

    try:
        yield
    except PyriteError:
        raise
    except errors.GatedRepoError as error:
        raise PyriteError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise PyriteError(
            f"{name} is neither a folder nor a model on Hugging Face. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise PyriteError(
            f"{name} has no {CONFIG}. Choose a copy with safetensors weights, not GGUF."
        ) from error
    except Exception as error:  # the HTTP and Xet clients under the library share no base class
        cause = (
            str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        )
        raise PyriteError(
            f"{name} is not on this disk and could not be downloaded ({cause:.200}). "
            "Check the name, the network and HF_HUB_OFFLINE, then try again."
        ) from error
