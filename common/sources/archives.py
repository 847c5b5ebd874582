"""The files within a tar or a zip, which may be compressed, joined to others, cut off or made to do harm."""

import bz2
import contextlib
import errno
import gzip
import lzma
import posixpath
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import UserError, one_line
from ..files import NotText, decode_text
from ..media.images import Unusable
from .captions import CaptionRules
from .members import Member, Skip, plain_name

OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
MAX_EXPANSION = 100  # pictures hardly compress
FREE_UNPACKED_BYTES = 256 << 20  # whatever the expansion
MAX_HEADER_BYTES = 1 << 20
BLOCK = 512
EXTENDED = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
RECORDS = (
    tarfile.RECORDSIZE,
    126 * BLOCK,
    *(1 << n for n in range(14, 21)),
)  # to which writers pad an archive with zeros

LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, and the lengths of the name and the extra field
ENCRYPTED = 0x1
UTF8_NAME = 0x800


def opener(path: Path) -> Callable[..., Any] | None:
    """What decompresses the tar; None for a plain one, whose first name may begin like a signature."""
    with open(path, "rb") as file:
        head = file.read(262)
    if head[257:] == b"ustar":
        return None
    return next((found for magic, found in OPENERS.items() if head.startswith(magic)), None)


def unpack(source: Path, decompress: Callable[..., Any], name: str, path: Path) -> Exception | None:
    """Writes all that can be read. Returns the damage that ended it early."""
    with open(source, "rb") as raw, decompress(raw) as packed, open(path, "wb") as plain:
        while plain.tell() <= FREE_UNPACKED_BYTES + MAX_EXPANSION * raw.tell():
            try:
                chunk = packed.read1(1 << 20)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None):  # the disk's fault, which may pass
                    raise
                return error
            if not plain.write(chunk):
                return None
    raise UserError(f"{name} unpacks to over the limit of {MAX_EXPANSION} times its size: if it is sound, unpack it")


class _HeaderTooLarge(Exception):
    pass


class _BoundedInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in EXTENDED and self.size > MAX_HEADER_BYTES):  # it would be read whole
            raise _HeaderTooLarge(f"a header of {self.size:,} bytes is outside the limit of {MAX_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


def _read_archive(file: IO[bytes], start: int) -> tuple[list[tarfile.TarInfo], int, str]:
    """-> the entries of the archive at `start`, where they end, and any limit that ended them."""
    infos = []
    file.seek(start)
    try:
        with tarfile.open(fileobj=file, mode="r:", tarinfo=_BoundedInfo) as archive:
            for info in archive:
                if info.size < 0 or archive.offset <= start:
                    break
                infos.append(info)
                start = archive.offset
    except _HeaderTooLarge as error:
        return infos, start, f": {error}"
    except (tarfile.TarError, RecursionError):  # the second, from a chain of extended headers
        pass
    return infos, start, ""


def _zeros_at(file: IO[bytes], start: int) -> int:
    """How many bytes of whole zero blocks follow."""
    file.seek(start)
    count = 0
    while chunk := file.read(1 << 16):
        zeros = len(chunk) - len(chunk.lstrip(b"\0"))
        count += zeros
        if zeros < len(chunk):
            break
    return count // BLOCK * BLOCK


def _is_padding(zeros: int, length: int) -> bool:
    """Whether an archive of `length` bytes can end in so many. A download makes room first, and then fills it."""
    most = max([tarfile.RECORDSIZE, *(record for record in RECORDS if length % record == 0)])
    return 0 < zeros <= 2 * BLOCK + most


def _members(infos: list[tarfile.TarInfo], path: Path, size: int, skips: list[Skip]) -> Iterator[Member]:
    """Those that lie within `size` bytes. Links are followed inside the archive, never out of it."""
    by_name = {plain_name(info.name): info for info in infos}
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
    size = path.stat().st_size
    archives: list[list[Member]] = []
    skips: list[Skip] = []
    start = 0
    with open(path, "rb") as file:
        # tarfile ends quietly at a bad header or a cut, so the zeros that close each archive are checked here.
        while start < size or not start:
            infos, end, cause = _read_archive(file, start)
            zeros = _zeros_at(file, end)
            closed = _is_padding(zeros, end + zeros - start)
            sound = size
            if zeros and not closed and infos:  # the zeros may begin inside the last file
                last = infos[-1].offset_data + infos[-1].size - 1
                file.seek(last)
                sound = last if file.read(1) == b"\0" else size
            if infos:
                archives.append(list(_members(infos, path, sound, skips)))
            if not closed:
                lost = (
                    f"{zeros:,} zeros, as in an unfinished download, follow" if zeros else "nothing can be read after"
                )
                skips.append(Skip(name, "cut-off tar", f"{lost} byte {min(end, size):,}{cause}"))
            if not zeros:
                break
            start = end + zeros
    return archives, skips


class ZipMember(Member):
    """`offset` is that of its header, and `modified` its CRC, which stays the same when a folder is zipped again.

    So a sound copy of a damaged zip has its fingerprint, and the damage counts as `unreadable`, which is tried again.
    """

    __slots__ = ()

    @contextlib.contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            signature, method, name, extra = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size).ljust(LOCAL_HEADER.size))
            if signature != b"PK\x03\x04":
                raise Unusable("unreadable", "its header in the zip is damaged")
            file.seek(name + extra, 1)
            info = zipfile.ZipInfo(self.name)
            info.compress_type = method
            info.file_size = self.size
            info.CRC = self.modified
            info.compress_size = 2 * self.size + 1024  # a bound: the reader ends at the file's own size
            try:
                yield zipfile.ZipExtFile(file, "r", info)  # type: ignore[misc]
            except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
                raise Unusable("unreadable", f"{one_line(error)}: unpack the zip, or make it again") from error

    def head(self, size: int) -> bytes:
        with self._stream() as stream:
            return stream.read(size)

    def read(self) -> bytes:
        return self.head(self.size)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """An unpacked copy, since a step back in a compressed stream reads it again from its start."""
        with tempfile.TemporaryFile() as copy:
            with self._stream() as stream:
                shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _name(path: Path, info: zipfile.ZipInfo, rules: CaptionRules) -> str:
    """macOS writes UTF-8 without saying so, and Windows its own code page, which the zip does not name."""
    if info.flag_bits & UTF8_NAME:
        return info.filename
    try:
        return decode_text(info.filename.encode("cp437"), rules.encoding)
    except NotText as error:
        if rules.reads_name(info.filename):
            cure = "give the --encoding of the machine that made the zip, such as cp850, cp866 or gbk"
            raise UserError(f"a name in {path} would be part of a caption, and {error}: {cure}") from error
        return info.filename


def walk_zip(path: Path, rules: CaptionRules) -> Iterator[Member]:
    """As `walk` gives a folder's files."""
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise UserError(f"cannot read {path} ({one_line(error)}): it may be cut off, so fetch it again") from error
    if sum(info.file_size for info in infos) > FREE_UNPACKED_BYTES + MAX_EXPANSION * path.stat().st_size:
        raise UserError(
            f"{path} unpacks to over the limit of {MAX_EXPANSION} times its size: if it is sound, unpack it"
        )
    for info in infos:
        name = _name(path, info, rules).replace("\\", "/")
        *folders, base = name.split("/")
        if not base or any(folder.startswith(".") and folder.strip(".") for folder in folders):
            continue
        if info.flag_bits & ENCRYPTED:
            raise UserError(f"{path} has a password: unpack it")
        yield ZipMember(name, str(path), info.header_offset, info.file_size, info.CRC)
