"""The files within a source (members), the records of those skipped, and helpers for file names and folder walks."""

import contextlib
import errno
import io
import os
import posixpath
import re
import stat
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..data.shards import FROM_TEMPLATE, ROW_USED_TWICE
from ..media import images, video

TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2|txz)$", re.IGNORECASE)
ARCHIVE_KINDS = ("tar", "parquet", "zip")
MEDIA_SUFFIXES = images.SUFFIXES | video.SUFFIXES
FIELD = re.compile(r"[^\W\d][\w-]*|3gp")  # a word after a dot; a number there is part of the name

OTHER_ENCODING = "caption in another encoding"
CONTACT_SHEET = "contact sheet"

# A Skip with one of these reasons is only a note: nothing was left out.
LACKS_FIELD = "lacks the field"
FROM_FOLDER = "from the folder"
OTHER_PICTURES = "other pictures"
NO_MASK = "no mask"
OTHER_ASPECT = "reference of another aspect"
FROM_CLASS = "from the class"
SECOND_CAPTION = "second caption file"
REFERENCE = "reference"
NOTES = (
    REFERENCE,
    SECOND_CAPTION,
    FROM_CLASS,
    ROW_USED_TWICE,
    LACKS_FIELD,
    FROM_TEMPLATE,
    FROM_FOLDER,
    OTHER_PICTURES,
    OTHER_ASPECT,
    NO_MASK,
)


class Skip(NamedTuple):
    """A file or row that was left out, and why. With a reason in NOTES it is only a note."""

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
            data = os.pread(file.fileno(), self.size, self.offset)
        if len(data) < self.size:  # an OSError, so that it ends the job and is not recorded against the sample
            raise OSError(errno.EIO, "it has become shorter since it was listed: run the command again", self.path)
        return data

    def head(self, size: int) -> bytes:
        return self._replace(size=min(size, self.size)).read()

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return io.BufferedReader(MemberFile(self))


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


def archive_kind(name: str) -> str | None:
    return "tar" if TAR.search(name) else suffix(name) if suffix(name) in ARCHIVE_KINDS else None


def without_fields(name: str) -> str:
    """Strips WebDataset's field suffixes: a/0.image.jpg -> a/0; frame.0001.jpg -> frame.0001."""
    while True:
        stem, extension = posixpath.splitext(name)
        if not FIELD.fullmatch(extension[1:].lower()) and extension != ".":
            return name
        name = stem


def as_blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # a file's name need not be text


def pairing_key(name: str) -> bytes:
    """Returns a key that is equal for all the files and table rows that could belong to one sample."""
    return as_blob(without_fields(posixpath.basename(name)).lower())


def plain_name(name: str) -> str:
    # macOS stores accents decomposed, and Windows writes backslashes.
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/")))


def is_litter(name: str) -> bool:
    """Returns whether this is one of the files that macOS and Windows leave beside the real ones."""
    base = posixpath.basename(name)
    return base.startswith("._") or base in (".DS_Store", "Thumbs.db") or "__MACOSX/" in name


def walk(root: Path, ignore: Path, on_folder: Callable[[str], object] = lambda _: None) -> Iterator[Member | Skip]:
    """Yields the files under `root` in any order. It follows links, and leaves out hidden folders and `ignore`."""
    ignored = {os.path.realpath(ignore)} - {os.path.realpath(root)}
    stack = [(str(root), "", frozenset(ignored))]  # a folder, its name, and the folders that it must not lead to
    while stack:
        folder, prefix, ancestors = stack.pop()
        real = os.path.realpath(folder)
        if real in ancestors:
            continue
        on_folder(folder)
        try:
            entries = os.scandir(folder)
        except OSError as error:
            if not prefix:
                raise
            yield Skip(prefix[:-1], "unreadable", error.strerror or "")
            continue
        with entries:
            for entry in entries:
                name = prefix + entry.name
                try:
                    found = entry.stat()
                except OSError as error:
                    yield Skip(name, "broken link" if entry.is_symlink() else "unreadable", error.strerror or "")
                    continue
                if stat.S_ISREG(found.st_mode):
                    yield Member(name, entry.path, 0, found.st_size, found.st_mtime_ns)
                elif not stat.S_ISDIR(found.st_mode):  # reading a pipe would wait for ever
                    yield Skip(name, "not a regular file")
                elif not entry.name.startswith("."):
                    stack.append((entry.path, f"{name}/", ancestors | {real}))
