"""Listing and downloading the files of a dataset on the Hugging Face hub."""

import contextlib
import re
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..console import warn
from ..errors import UserError, one_line
from .members import ARCHIVE_KINDS, archive_kind
from .pairing import is_table
from .patterns import expand_braces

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


@contextlib.contextmanager
def _reporting_failure(repo: str, doing: str, cure: str) -> Iterator[None]:
    """Reports a request that has failed, after huggingface_hub's own retries, in one line."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        cure = "ask for access on its page at the hub, then run `hf auth login`"
        raise UserError(f"the dataset {repo} is gated: {cure}") from error
    except Exception as error:
        raise UserError(f"cannot {doing} {repo}: {cure} [{one_line(error, 200)}]") from error


def download(hub: HubFile, scratch: Path) -> Path:
    """Fetches a file. huggingface_hub retries a busy hub and a broken connection, but no error of its file servers."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    place: dict[str, Any] = {"repo_type": "dataset", "revision": hub.commit, "local_dir": scratch}
    with _reporting_failure(hub.repository, f"download {hub.file} of", "run the command again to continue"):
        for pause in (1, 2, 4, 8):
            try:
                return Path(hf_hub_download(hub.repository, hub.file, **place))
            except HfHubHTTPError as error:
                if error.response.status_code not in (403, 500, 502, 503, 504):  # 403: a signed link has expired
                    raise
            time.sleep(pause)
        return Path(hf_hub_download(hub.repository, hub.file, **place))


def _list_files(repo: str, revision: str | None, folder: str) -> tuple[str, dict[str, Any]]:
    """Returns the commit, and its files below `folder`."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    api = HfApi()
    cure = "check the name, the revision, the network and `hf auth login`, or give local data with --src"
    with _reporting_failure(repo, "list the dataset", cure):
        # This is HfApi.dataset_info with retries, since an array job's many starts can hit the hub's rate limit.
        url = f"{api.endpoint}/api/datasets/{repo}/revision/{urllib.parse.quote(revision or 'main', safe='')}"
        response = http_backoff("GET", url, params={"expand": ["sha", "gated"]}, headers=build_hf_headers(), timeout=60)
        hf_raise_for_status(response)
        commit = response.json()["sha"]
        if response.json().get("gated"):  # anyone may list a gated dataset, so check access before the first download
            api.auth_check(repo, repo_type="dataset")
        entries = api.list_repo_tree(repo, folder or None, recursive=True, revision=commit, repo_type="dataset")
        try:
            return commit, {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}
        except EntryNotFoundError:
            return commit, {}


def _matching(pattern: str, files: dict[str, Any]) -> list[str]:
    """Returns the files that `pattern` selects, as a file's name, a glob or a folder."""
    from fsspec.utils import glob_translate

    if pattern in files:
        return [pattern]
    pattern = re.sub(r"\*{2,}(?=[^/*])", "**/*", pattern)  # **.tar
    pattern = re.sub(r"(?<=[^/*])\*{2,}", "*/**", pattern)
    regex = re.compile(glob_translate(pattern)) if re.search(r"[*?[]", pattern) else None
    if regex and (found := sorted(filter(regex.match, files))):
        return found
    if regex and pattern.rpartition("/")[2].strip("*"):  # it may match folders, unless it ends in bare stars
        return sorted(filter(re.compile(glob_translate(f"{pattern}/**")).match, files))
    return [] if regex else sorted(name for name in files if name.startswith(f"{pattern}/".lstrip("/")))


def _choose_archives(names: list[str], repo: str, pattern: str) -> list[str]:
    """Returns archives of one kind only: a repository often has its pictures twice, or parquet metadata for tars."""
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
    """Lists the archives that an hf://datasets/... URL names, pinned to one commit."""
    match = URL.fullmatch(url)
    if not match:
        raise UserError(f"{url}: write a hub dataset as hf://datasets/OWNER/NAME[@REVISION][/FOLDER or PATTERN]")
    repo = match[1]
    revision = match[2] and urllib.parse.unquote(match[2]).replace("~parquet", "refs/convert/parquet")
    whole = (match[3] or "").strip("/")
    patterns = expand_braces(whole)
    commit, files = _list_files(repo, revision, re.split(r"[*?[{]", whole)[0].rpartition("/")[0])
    names = [name for pattern in patterns for name in _choose_archives(_matching(pattern, files), repo, pattern)]
    held_out = [name for name in names if HELD_OUT_SPLIT.search(name)]
    if 0 < len(held_out) < len(names):
        warn(f"{url} includes a held-out split, such as {held_out[0]}: narrow it with a pattern to leave that out")
    return [Listed(HubFile(repo, name, commit), str(files[name].blob_id), files[name].size or 0) for name in names]
