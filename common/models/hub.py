"""Names of models and their parts, on the disk or on the Hugging Face hub.

A job asks the hub about each repository once, for its commit and its files. All else is fetched by that commit, for
which a cached file needs no request.
"""

import contextlib
import posixpath
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..console import warn_from_any_rank
from ..errors import UserError, one_line
from ..files import atomic, read_json, write_json
from ..runtime import devices, ranks

T = TypeVar("T")

REPOSITORY = r"[\w-][\w.-]*/[\w.-]+"
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin")
CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja")  # of configs and tokenizers
STEM = r"(diffusion_pytorch_|pytorch_)?model"
SHARD = r"(-\d+-of-\d+)?"
# A folder's weights are the files that match the first of these that any matches.
FP16_WEIGHTS = rf"{STEM}{SHARD}\.fp16{SHARD}\.safetensors"
WEIGHTS = (rf"{STEM}{SHARD}\.safetensors", FP16_WEIGHTS, rf"{STEM}{SHARD}\.bin", r"[^.].*\.safetensors", r".+\.pth?")
TIME_LIMIT = 10  # seconds for the hub's answer, if the cache can do without it
PAUSES = (1, 2, 4)  # seconds between requests to a busy hub, after which the cache is used
PAUSES_WITHOUT_CACHE = (*PAUSES, 8, 16, 32, 64, 64, 64, 64)  # the hub's quota starts anew every five minutes
FETCH_AHEAD = "run fetch_models.py where the hub can be reached"


def is_weights_file(name: str) -> bool:
    return name.lower().endswith(WEIGHT_SUFFIXES)


def is_repository(name: str) -> bool:
    """Returns whether `name` is OWNER/NAME, and not a local path."""
    return bool(re.fullmatch(REPOSITORY, name)) and not is_weights_file(name) and not Path(name).exists()


def split(name: str) -> tuple[str, str] | None:
    """Splits OWNER/NAME or OWNER/NAME/PART into the repository and the part. Returns None for a local path."""
    match = re.fullmatch(f"({REPOSITORY})(?:/(.*?))?/?", name)
    return (match[1], match[2] or "") if match and is_repository(match[1]) else None


def is_gone(name: str) -> bool:
    """Returns whether `name` is a recorded path, which is absolute, with nothing there."""
    return Path(name).is_absolute() and not Path(name).exists()


def check_exists(file: str) -> None:
    """Refuses a file that is neither on the disk nor in its repository."""
    if remote := split(file):
        if remote[1] not in repository(remote[0]).files:
            raise repository(remote[0]).lacks(remote[1])
    elif not Path(file).exists():
        raise UserError(f"'{file}' does not exist: check the path, or write a file on the hub as OWNER/NAME/FILE")


def _cache(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


class Repository(NamedTuple):
    name: str
    commit: str
    files: list[str]
    absence: str = ""  # why the hub gave no list. `files` are then those in the cache.

    @property
    def root(self) -> Path:
        """Returns the folder in the cache that holds the files that have been fetched."""
        return _cache(self.name) / "snapshots" / self.commit

    def within(self, folder: str) -> list[str]:
        return [file for file in self.files if posixpath.dirname(file) == folder]

    def weights(self, folder: str, prefer_fp16: bool = False) -> list[str]:
        """Returns one copy of a folder's weights, of which repositories often hold several."""
        for pattern in (FP16_WEIGHTS, *WEIGHTS) if prefer_fp16 else WEIGHTS:
            if found := [file for file in self.within(folder) if re.fullmatch(pattern, posixpath.basename(file))]:
                return found
        return []

    def lacks(self, what: str) -> UserError:
        if self.absence:
            return UserError(f"the cache of '{self.name}' lacks {what}, and {self.absence}: {FETCH_AHEAD}")
        return UserError(f"'{self.name}' has no {what}: check the name{self.suggestion()}")

    def suggestion(self) -> str:
        single = [file for file in self.files if is_weights_file(file)]
        return f". Its files of weights are {', '.join(single[:12])}" + ", ..." * (len(single) > 12) if single else ""

    def fetch(self, files: Iterable[str]) -> Path:
        """Downloads those of the files that the repository has and the cache lacks, and returns `root`."""
        missing = [file for file in files if file in self.files and not (self.root / file).exists()]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._download, missing))
        # The libraries look here for the commit when they are offline, so it must not leave weights for mere configs.
        latest = _cache(self.name) / "refs/main"
        if missing and (not latest.exists() or (any(map(is_weights_file, missing)) and self.name not in _pinned)):
            with contextlib.suppress(OSError), atomic(latest) as draft:
                draft.write_text(self.commit)
        return self.root

    def _download(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        with self._reporting(file):
            _patiently(lambda: hf_hub_download(self.name, file, revision=self.commit), PAUSES_WITHOUT_CACHE)

    def keys_in(self, file: str) -> list[str]:
        """Returns the keys of a safetensors file on the hub, from its header alone."""
        from huggingface_hub import parse_safetensors_file_metadata

        with self._reporting(file):
            return list(parse_safetensors_file_metadata(self.name, file, revision=self.commit).tensors)

    @contextlib.contextmanager
    def _reporting(self, file: str) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError

        try:
            yield
        except GatedRepoError as error:
            cure = f"accept its licence at https://huggingface.co/{self.name}, then run `hf auth login`"
            raise UserError(f"'{self.name}' is gated: {cure}") from error
        except Exception as error:
            cure = "check the network and the disk, and run the command again"
            raise UserError(f"cannot download {file} of '{self.name}': {cure} [{one_line(error, 200)}]") from error


_pinned: dict[str, str] = {}
_known: dict[str, Repository] = {}


def pin(commits: Mapping[str, str] | None) -> None:
    """Makes this process take repositories at the commits that stored work has recorded. An earlier choice stays."""
    for name, commit in (commits or {}).items():
        if re.fullmatch("[0-9a-f]{40}", str(commit)):
            _pinned.setdefault(name, commit)


def commits() -> dict[str, str] | None:
    """Returns the commit of each repository that this process has used, for stored work to record."""
    return {name: _known[name].commit for name in sorted(_known)} or None


def _from_cache(name: str, commit: str | None) -> Repository | None:
    """Returns the snapshot of `commit` or of the last download, unless another has all its weights and more.

    A dry run or prep leaves a snapshot that has only some files.
    """
    snapshots = {}
    for root in sorted(_cache(name).glob("snapshots/*"), key=lambda root: -root.stat().st_mtime):
        if files := sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()):
            snapshots[root.name] = files
    with contextlib.suppress(OSError):
        commit = commit or (_cache(name) / "refs/main").read_text().strip()
    weights = {each: set(filter(is_weights_file, files)) for each, files in snapshots.items()}
    enough = [each for each in snapshots if weights[each] >= weights.get(str(commit), set())]
    best = max(enough, key=lambda each: (len(weights[each]), each == commit), default=None)
    return Repository(name, best, snapshots[best]) if best else None


def _is_busy(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) in (429, 500, 502, 503, 504)


def _patiently(request: Callable[[], T], pauses: Iterable[float]) -> T:
    for pause in pauses:
        try:
            return request()
        except Exception as error:
            if not (_is_busy(error) or _is_busy(error.__cause__)):
                raise
        time.sleep(pause)
    return request()


def _saved_list(name: str, commit: str) -> Path:
    return devices.cache_folder() / "hub" / name / f"{commit}.json"


def _from_hub(name: str, commit: str | None, cached: Repository | None) -> Repository:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info

    seconds, pauses = (TIME_LIMIT, PAUSES) if cached else (6 * TIME_LIMIT, PAUSES_WITHOUT_CACHE)
    info = _patiently(lambda: model_info(name, revision=commit, timeout=seconds, expand=["sha", "siblings"]), pauses)
    found = Repository(name, str(info.sha), sorted(file.rfilename for file in info.siblings or ()))
    if cached and not found.root.exists():  # the cache is left for a new commit only if its files can be had
        for file in [file for file in found.files if file.endswith((".json", *WEIGHT_SUFFIXES))][:1]:
            get_hf_file_metadata(hf_hub_url(name, file, revision=found.commit), timeout=TIME_LIMIT)
    with contextlib.suppress(OSError):
        write_json(_saved_list(name, found.commit), {"files": found.files})
    return found


def _resolve(name: str, commit: str | None) -> Repository:
    from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError

    cached = _from_cache(name, commit)
    try:
        return _from_hub(name, commit, cached)
    except Exception as error:
        if commit and isinstance(error, RevisionNotFoundError) and not (cached and cached.commit == commit):
            warn_from_any_rank(f"the recorded commit {commit:.12} of '{name}' has gone, so its latest is taken")
            return _resolve(name, None)
        is_offline = isinstance(error, OfflineModeIsEnabled)
        absence = "HF_HUB_OFFLINE is set" if is_offline else f"the hub does not serve it [{one_line(error, 120)}]"
        if cached and (not is_offline or commit not in (None, cached.commit)):
            warn_from_any_rank(f"'{name}' is taken from the cache, at commit {cached.commit:.12}, since {absence}")
        if cached and _is_busy(error) and _saved_list(name, cached.commit).exists():  # files have a quota of their own
            return cached._replace(files=read_json(_saved_list(name, cached.commit))["files"])
        if cached:
            return cached._replace(absence=absence)
        if isinstance(error, RepositoryNotFoundError):
            cure = "check the name, and run `hf auth login` if it is private"
            raise UserError(f"'{name}' is neither a local path nor a repository on the hub: {cure}") from error
        cure = f"check the name and the network, or {FETCH_AHEAD}"
        raise UserError(f"'{name}' is neither a local path nor in the cache, and {absence}: {cure}") from error


def repository(name: str) -> Repository:
    """Returns a repository's commit and files, which the first rank that needs them finds for all."""
    if name not in _known:
        _known[name] = Repository(*ranks.once(f"hub/{name}", lambda: _resolve(name, _pinned.get(name))))
    return _known[name]


def has_part(name: str, part: str) -> bool:
    """Returns whether the folder or repository `name` is a pipeline with a model in `part`."""
    if not is_repository(name):
        return Path(name, part).is_dir()
    files = repository(name).files
    return "config.json" not in files and f"{part}/config.json" in files


def has_weights_here(name: str) -> bool:
    """Returns whether a model's folder or file has its weights on this machine, so that reading them fetches none."""
    remote = split(name)
    path = repository(remote[0]).root / remote[1] if remote else Path(name)
    return path.is_file() or any(is_weights_file(file.name) for file in path.rglob("*"))


def _folder_files(source: Repository, folder: str, weights: bool, prefer_fp16: bool) -> list[str]:
    configs = [file for file in source.within(folder) if file.endswith(CONFIG_SUFFIXES)]
    is_model = posixpath.join(folder, "config.json") in configs
    chosen = source.weights(folder, prefer_fp16) if weights and is_model else []
    if weights and is_model and not chosen:
        raise source.lacks(f"weights in {folder or 'its top folder'}")
    return configs + chosen


def locate(name: str, weights: bool = True, prefer_fp16: bool = False) -> str:
    """Fetches OWNER/NAME's top folder, or the folder or file OWNER/NAME/PART, and returns its path.

    A folder's weights come only if it has a config.json, and `weights` is true. Local names pass through.
    """
    if not (remote := split(name)):
        return name
    source, part = repository(remote[0]), remote[1]
    files = [part] if part in source.files else _folder_files(source, part, weights, prefer_fp16)
    if not files:
        raise source.lacks(part or "config.json")
    return str(source.fetch(files) / part)


def locate_pipeline(name: str, weights: bool = True, prefer_fp16: bool = False, given: Container[str] = ()) -> str:
    """Fetches a pipeline as `locate` does its parts, without the weights of those that are `given` otherwise."""
    if not is_repository(name):
        return name
    source = repository(name)
    if "model_index.json" not in source.files:
        raise source.lacks("model_index.json")
    index = read_json(source.fetch(["model_index.json"]) / "model_index.json")
    files = []
    for part in (part for part, kind in index.items() if isinstance(kind, list) and kind[0]):
        files += _folder_files(source, part, weights and part not in given, prefer_fp16)
    return str(source.fetch(files))


def either_variant(load: Callable[[str | None], T], prefer_fp16: bool = False) -> T:
    """Returns `load(variant)` for the first variant that loads. A folder has plain weights, `.fp16.` ones, or both."""
    errors = {}
    for variant in ("fp16", None) if prefer_fp16 else (None, "fp16"):
        try:
            return load(variant)
        except (OSError, ValueError) as error:
            errors[variant] = error
    raise errors[None]
