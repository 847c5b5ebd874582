"""The files of a folder or a tar, listed without reading them."""

import contextlib
import io
import os
import posixpath
import tarfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Skip(NamedTuple):
    name: str
    reason: str
    detail: str = ""


class Member(NamedTuple):
    """A file of a folder or of a plain tar: `size` bytes at `offset` of `path`."""

    name: str
    path: str
    offset: int
    size: int
    modified: int = 0

    def read(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)


class MemberFile(io.RawIOBase):
    """A member as a seekable file, for videos, which may be too large to hold in memory."""

    def __init__(self, member: Member) -> None:
        self._member, self._position = member, 0

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._member.size - self._position), 0)
        data = self._member._replace(offset=self._member.offset + self._position, size=size).read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._member.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1][1:].lower()


def plain_name(name: str) -> str:
    # macOS stores accents decomposed, and Windows writes backslashes.
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/")))


def is_litter(name: str) -> bool:
    """What macOS and Windows leave beside the real files."""
    base = posixpath.basename(name)
    return base.startswith("._") or base in (".DS_Store", "Thumbs.db") or "__MACOSX/" in name


def list_folder(root: Path, ignore: Path) -> tuple[list[Member], list[Skip]]:
    """The files under `root` by name, following links, without hidden folders and `ignore`."""
    members, skips = [], []

    def walk(folder: Path, above: frozenset[Path]) -> None:
        if (real := folder.resolve()) in above:
            return
        for path in sorted(folder.iterdir()):
            name = path.relative_to(root).as_posix()
            try:
                if not path.is_dir():
                    stat = path.stat()
                    members.append(Member(name, str(path), 0, stat.st_size, stat.st_mtime_ns))
                elif not path.name.startswith("."):
                    walk(path, above | {real})
            except OSError as error:
                skips.append(Skip(name, "broken link" if path.is_symlink() else "unreadable", error.strerror or ""))

    walk(root, frozenset([ignore.resolve()]) - {root.resolve()})
    return members, skips


def _archive_members(infos: list[tarfile.TarInfo], path: Path, skips: list[Skip]) -> Iterator[Member]:
    """Links are followed inside the archive, never out of it."""
    size, by_name = path.stat().st_size, {plain_name(info.name): info for info in infos}
    for info in infos:
        target: tarfile.TarInfo | None = info
        for _ in range(8):
            if target and (target.issym() or target.islnk()):
                folder = posixpath.dirname(target.name) if target.issym() else ""
                target = by_name.get(plain_name(posixpath.join(folder, target.linkname)))
        if target and target.isfile() and not target.issparse() and target.offset_data + target.size <= size:
            yield Member(info.name, str(path), target.offset_data, target.size)
        elif not info.isdir():
            skips.append(Skip(info.name, "corrupt" if info.isfile() else "broken link"))


def list_tar(path: Path, name: str) -> tuple[list[list[Member]], list[Skip]]:
    """The files of each archive in a plain tar, which may be several joined end to end."""
    size, archives, skips = path.stat().st_size, list[list[Member]](), list[Skip]()
    start, closed = 0, False
    with open(path, "rb") as file:
        # tarfile ends quietly at a bad header or a cut, so the zeros that close each archive are checked here.
        while start < size:
            file.seek(start)
            block = file.read(512)
            if closed := not any(block):
                closed, start = len(block) == 512, start + 512
                continue
            infos = []
            file.seek(start)
            with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as archive:
                for info in archive:
                    infos.append(info)
                    start = archive.offset
            if not infos:
                break
            archives.append(list(_archive_members(infos, path, skips)))
    if not closed:
        skips.append(Skip(name, "cut-off tar", f"nothing can be read after byte {min(start, size):,}"))
    return archives, skips
