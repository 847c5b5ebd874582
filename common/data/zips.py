"""The files of a zip, each of which can be read without the zip's directory."""

import contextlib
import errno
import lzma
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import UserError, one_line
from ..files import NotText, decode_text
from ..media.pictures import Unusable
from .captions import CaptionRules
from .members import Member
from .tars import FREE_UNPACKED_BYTES, MAX_EXPANSION

LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, and the lengths of the name and the extra field
ENCRYPTED = 0x1
UTF8_NAME = 0x800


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
