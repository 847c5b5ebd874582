"""The files within a tar or a zip, which may be compressed, concatenated, truncated or malicious."""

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
MAX_EXPANSION = 100  # the limit on unpacked over packed size; pictures hardly compress
FREE_UNPACKED_BYTES = 256 << 20  # allowed on top of that limit
MAX_HEADER_BYTES = 1 << 20
BLOCK = 512
EXTENDED = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
# Writers pad an archive with zeros to a multiple of one of these sizes.
RECORDS = (tarfile.RECORDSIZE, 126 * BLOCK, *(1 << n for n in range(14, 21)))

LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, and the lengths of the name and the extra field
ENCRYPTED = 0x1
UTF8_NAME = 0x800


def opener(path: Path) -> Callable[..., Any] | None:
    """Returns the tar's decompressor, or None for a plain tar, whose first name may begin like a magic number."""
    with open(path, "rb") as file:
        head = file.read(262)
    if head[257:] == b"ustar":
        return None
    return next((found for magic, found in OPENERS.items() if head.startswith(magic)), None)


def unpack(source: Path, decompress: Callable[..., Any], name: str, path: Path) -> Exception | None:
    """Decompresses as much of `source` as can be read to `path`. Returns the error that ended it early, if any."""
    with open(source, "rb") as raw, decompress(raw) as packed, open(path, "wb") as plain:
        while plain.tell() <= FREE_UNPACKED_BYTES + MAX_EXPANSION * raw.tell():
            try:
                chunk = packed.read1(1 << 20)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None):  # a disk error may be temporary, so it is not damage
                    raise
                return error
            if not plain.write(chunk):
                return None
    raise UserError(f"{name} unpacks to over the limit of {MAX_EXPANSION} times its size: if it is sound, unpack it")


class _HeaderTooLarge(Exception):
    pass


class _BoundedInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in EXTENDED and self.size > MAX_HEADER_BYTES):  # tarfile reads it whole
            raise _HeaderTooLarge(f"a header of {self.size:,} bytes is outside the limit of {MAX_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


def _read_archive(file: IO[bytes], start: int) -> tuple[list[tarfile.TarInfo], int, str]:
    """Returns the entries of the archive at `start`, where they end, and the message of any limit that ended them."""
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
    except (tarfile.TarError, RecursionError):  # a long chain of extended headers causes the second
        pass
    return infos, start, ""


def _zeros_at(file: IO[bytes], start: int) -> int:
    """Counts the bytes in the whole blocks of zeros that begin at `start`."""
    file.seek(start)
    count = 0
    while chunk := file.read(1 << 16):
        zeros = len(chunk) - len(chunk.lstrip(b"\0"))
        count += zeros
        if zeros < len(chunk):
            break
    return count // BLOCK * BLOCK


def _is_padding(zeros: int, length: int) -> bool:
    """Returns whether `zeros` bytes are normal padding for a tar of `length`, and not a preallocated download's gap."""
    most = max([tarfile.RECORDSIZE, *(record for record in RECORDS if length % record == 0)])
    return 0 < zeros <= 2 * BLOCK + most


def _members(infos: list[tarfile.TarInfo], path: Path, size: int, skips: list[Skip]) -> Iterator[Member]:
    """Yields the files that lie within the first `size` bytes. Links are followed inside the archive, never out."""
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
    """Lists the files of each archive in an uncompressed tar, which may be several archives joined end to end."""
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
            intact_size = size
            if zeros and not closed and infos:  # the zeros may begin inside the last file
                last = infos[-1].offset_data + infos[-1].size - 1
                file.seek(last)
                intact_size = last if file.read(1) == b"\0" else size
            if infos:
                archives.append(list(_members(infos, path, intact_size, skips)))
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
    """A file in a zip: `offset` is that of its header, and `modified` is its CRC, which survives zipping again.

    A sound copy of a damaged zip thus has the same fingerprint, so damage counts as `unreadable`, which is retried.
    """

    __slots__ = ()

    @contextlib.contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            signature, method, name_length, extra_length = LOCAL_HEADER.unpack(
                file.read(LOCAL_HEADER.size).ljust(LOCAL_HEADER.size)
            )
            if signature != b"PK\x03\x04":
                raise Unusable("unreadable", "its header in the zip is damaged")
            file.seek(name_length + extra_length, 1)
            info = zipfile.ZipInfo(self.name)
            info.compress_type = method
            info.file_size = self.size
            info.CRC = self.modified
            info.compress_size = 2 * self.size + 1024  # an upper bound: the reader stops at file_size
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
        """Yields an unpacked copy, since seeking back in a compressed stream reads it again from its start."""
        with tempfile.TemporaryFile() as copy:
            with self._stream() as stream:
                shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _decode_name(path: Path, info: zipfile.ZipInfo, rules: CaptionRules) -> str:
    """Decodes a member's name. macOS writes UTF-8 without flagging it, and Windows a code page that it doesn't name."""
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
    """Yields the files of a zip, as `walk` does those of a folder."""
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
        name = _decode_name(path, info, rules).replace("\\", "/")
        *folders, base = name.split("/")
        if not base or any(folder.startswith(".") and folder.strip(".") for folder in folders):
            continue
        if info.flag_bits & ENCRYPTED:
            raise UserError(f"{path} has a password: unpack it")
        yield ZipMember(name, str(path), info.header_offset, info.file_size, info.CRC)
