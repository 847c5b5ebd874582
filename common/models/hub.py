"""Names of models and their parts, on the disk or on the hub."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

REPOSITORY = r"[\w-][\w.-]*/[\w.-]+"
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def is_weights_file(name: str) -> bool:
    return name.lower().endswith(WEIGHT_SUFFIXES)


def is_repository(name: str) -> bool:
    """Returns whether `name` is OWNER/NAME, and not a local path."""
    return bool(re.fullmatch(REPOSITORY, name)) and not is_weights_file(name) and not Path(name).exists()


def is_gone(name: str) -> bool:
    """Returns whether `name` is a recorded path, which is absolute, with nothing there."""
    return Path(name).is_absolute() and not Path(name).exists()


def _in_repository(name: str, file: str) -> bool:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    known = try_to_load_from_cache(name, file)  # without a network, each request would wait long
    if known is not None:
        return isinstance(known, str)
    try:
        hf_hub_download(name, file)
    except Exception:  # loading the model will report a cause other than a missing file
        return False
    return True


def has_part(name: str, part: str) -> bool:
    """Returns whether the folder or repository `name` is a pipeline with a model in `part`."""
    if not is_repository(name):
        return Path(name, part).is_dir()
    return not _in_repository(name, "config.json") and _in_repository(name, f"{part}/config.json")


def list_files(repository: str) -> list[str]:
    """Lists a repository's files or, without a network, those that have been fetched."""
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        return list_repo_files(repository)
    except Exception as error:
        with contextlib.suppress(Exception):
            folder = Path(snapshot_download(repository, local_files_only=True))
            return [str(path.relative_to(folder)) for path in folder.rglob("*")]
        raise error from None


def locate(name: str, weights: bool = True) -> str:
    """Fetches OWNER/NAME/PART, a folder or a file of a repository, and returns its path. Other names pass through.

    Without `weights`, only a folder's configs and tokenizers are fetched.
    """
    from huggingface_hub import snapshot_download

    match = re.fullmatch(f"({REPOSITORY})/(.+)", name)
    if not match or Path(match[1]).exists():
        return name
    repository, part = match.groups()
    unwanted = [] if weights else [f"{part}/*{suffix}" for suffix in WEIGHT_SUFFIXES]
    return str(Path(snapshot_download(repository, allow_patterns=[part, f"{part}/*"], ignore_patterns=unwanted), part))


def either_variant(load: Callable[[str | None], T], prefer_fp16: bool = False) -> T:
    """Returns `load(variant)` for the first variant that loads. A folder has plain weights, `.fp16.` ones, or both."""
    errors = {}
    for variant in ("fp16", None) if prefer_fp16 else (None, "fp16"):
        try:
            return load(variant)
        except (OSError, ValueError) as error:
            errors[variant] = error
    raise errors[None]
