"""The files of a dataset on the Hugging Face hub: which of them a pattern means, and fetching one."""

import re
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..console import warn
from ..errors import UserError, one_line
from .members import ARCHIVE_KINDS, archive_kind
from .pairing import is_table
from .patterns import expand_braces

T = TypeVar("T")

TRIES = 5
MAX_WAIT_SECONDS = 300  # the hub counts requests in windows of five minutes
URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
HELD_OUT_SPLIT = re.compile(r"(^|[/_.-])(test|val|valid|validation)([/_.-]|$)")


class HubFile(NamedTuple):
    repository: str
    file: str
    commit: str


class Listed(NamedTuple):
    hub: HubFile
    blob: str
    size: int


def _with_retries(call: Callable[[], T], repo: str, doing: str, passes: Callable[[int | None], bool]) -> T:
    """passes: whether a failure with this HTTP status may pass."""
    from huggingface_hub.errors import GatedRepoError

    attempt = 0
    while True:
        try:
            return call()
        except GatedRepoError as error:
            cure = "ask for access on its page at the hub, then run `hf auth login`"
            raise UserError(f"the dataset {repo} is gated: {cure}") from error
        except Exception as error:
            response: Any = getattr(error, "response", None)
            attempt += 1
            if attempt == TRIES or not passes(getattr(response, "status_code", None)):
                raise
            headers = getattr(response, "headers", {})
            asked = re.search(r"(?:^|t=)(\d+)", headers.get("Retry-After") or headers.get("RateLimit", ""))
            seconds = min(int(asked[1]), MAX_WAIT_SECONDS) if asked else 2 ** (attempt - 1)
            warn(f"{doing} failed, trying again in {seconds} s [{one_line(error)}]")
            time.sleep(seconds)


def download(hub: HubFile, scratch: Path) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch() -> str:
        return hf_hub_download(hub.repository, hub.file, repo_type="dataset", revision=hub.commit, local_dir=scratch)

    try:
        return Path(_with_retries(fetch, hub.repository, f"downloading {hub.file}", lambda status: status != 404))
    except UserError:
        raise
    except Exception as error:
        cure = "run the command again to continue"
        raise UserError(f"cannot download {hub.file} of {hub.repository}: {cure} [{one_line(error)}]") from error


def _tree(repo: str, revision: str | None, folder: str) -> tuple[str, dict[str, Any]]:
    """The commit, and its files below `folder`. `dataset_info` has them too, but may cut a long list short."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError

    def ask() -> tuple[str, dict[str, Any]]:
        api = HfApi()
        info = api.dataset_info(repo, revision=revision, expand=["sha", "gated"], timeout=60)
        if info.gated:  # anyone may list it, so this would otherwise come out at the first download
            api.auth_check(repo, repo_type="dataset")
        entries = api.list_repo_tree(repo, folder or None, recursive=True, revision=info.sha, repo_type="dataset")
        try:
            return str(info.sha), {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}
        except EntryNotFoundError:
            return str(info.sha), {}

    try:
        return _with_retries(ask, repo, f"listing {repo}", lambda status: status == 429 or (status or 0) >= 500)
    except UserError:
        raise
    except Exception as error:
        cure = "check the name, the revision, the network and `hf auth login`, or give local data with --src"
        raise UserError(f"cannot list the dataset {repo}: {cure} [{one_line(error, 200)}]") from error


def _matching(pattern: str, files: dict[str, Any]) -> list[str]:
    from fsspec.utils import glob_translate

    if pattern in files:
        return [pattern]
    pattern = re.sub(r"\*{2,}(?=[^/*])", "**/*", pattern)  # **.tar
    pattern = re.sub(r"(?<=[^/*])\*{2,}", "*/**", pattern)
    wanted = re.compile(glob_translate(pattern)) if re.search(r"[*?[]", pattern) else None
    if wanted and (found := sorted(filter(wanted.match, files))):
        return found
    if wanted and pattern.rpartition("/")[2].strip("*"):  # folders, by a pattern that is more than stars
        return sorted(filter(re.compile(glob_translate(f"{pattern}/**")).match, files))
    return [] if wanted else sorted(name for name in files if name.startswith(f"{pattern}/".lstrip("/")))


def _archives(names: list[str], repo: str, pattern: str) -> list[str]:
    """Those of one kind: a repository often has the same pictures twice, or tars with their metadata as parquet."""
    kinds = {kind: [n for n in names if archive_kind(n) == kind and not is_table(n)] for kind in ARCHIVE_KINDS}
    found = next(filter(None, kinds.values()), None)
    if not found:
        cure = "`*` stays within a folder, and `**` crosses folders" if "*" in pattern else "check the path"
        cure = "fetch loose pictures with `hf download`, and give their folder" if names else cure
        raise UserError(f"the dataset {repo} has no tar, parquet or zip file that matches {pattern or '**'}: {cure}")
    if others := [name for each in kinds.values() if each is not found for name in each]:
        warn(f"{len(others)} files of {repo} such as {others[0]} are not read: name them in --src to have them")
    if tables := [name for name in names if is_table(name)]:
        warn(f"{tables[0]} of {repo} is not read: download it, and give it as --captions")
    return found


def list_hub(url: str) -> list[Listed]:
    match = URL.fullmatch(url)
    if not match:
        raise UserError(f"{url}: write a hub dataset as hf://datasets/OWNER/NAME[@REVISION][/FOLDER or PATTERN]")
    repo = match[1]
    revision = match[2] and urllib.parse.unquote(match[2]).replace("~parquet", "refs/convert/parquet")
    whole = (match[3] or "").strip("/")
    patterns = expand_braces(whole)
    commit, files = _tree(repo, revision, re.split(r"[*?[{]", whole)[0].rpartition("/")[0])
    names = [name for pattern in patterns for name in _archives(_matching(pattern, files), repo, pattern)]
    held_out = [name for name in names if HELD_OUT_SPLIT.search(name)]
    if 0 < len(held_out) < len(names):
        warn(f"{url} includes a held-out split, such as {held_out[0]}: narrow it with a pattern to leave that out")
    return [Listed(HubFile(repo, name, commit), str(files[name].blob_id), files[name].size or 0) for name in names]
