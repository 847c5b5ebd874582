"""Reading a latent shard: an .npz that describes itself. docs/formats.md has the format."""

import collections
import errno
import math
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..errors import UserError, one_line
from ..files import check_version, parse_nested
from ..models.migrations import upgrade_shard_meta
from .open_files import KeptFile, OpenFile, stamp

FORMAT_VERSION = 2
SHARDS = "[!.]*.npz"
CAPTION_RULES = 2  # the caption reader's version, in a shard's meta. Earlier ones guessed encodings and misread tables.
FROM_TEMPLATE, ROW_USED_TWICE = "from the template", "row used twice"  # prep's notes that training looks for
REQUIRED = ("latents", "t5_ids", "t5_mask")
# What training reads by rows, in the order of a shard's checksums.
CHECKED: tuple[str, ...] = (*REQUIRED, "clip_ids", "dino", "captions", "caption_spans", "repeats")
CHECKED += ("reference_latents", "references", "masks")
MAY_BE_COMPRESSED = ("captions", "keys")
REMAKE = "run prep_latents.py again with --verify if that made it, or else restore it"
SCAN_BYTES = 1 << 24
_PARSING = threading.Lock()  # NumPy parses a header with `ast`, which in Python 3.11 can fail on two threads at once


def shard_path(out: Path, index: int) -> Path:
    return out / f"shard_{index:04d}.npz"


def original_key(key: str) -> str:
    """Returns the key of the picture of which this is a mirrored copy or another size: 'a#@2' -> 'a'."""
    return re.sub(r"#@\d+$", "", key)


def report_path(out: Path, index: int) -> Path:
    return out / "reports" / f"shard_{index:04d}.json"


def shard_number(path: Path) -> int | None:
    match = re.fullmatch(r"shard_([0-9]{4,7})", path.stem)
    return int(match[1]) if match else None


class DamagedShard(UserError):
    pass


def _is_damage(error: Exception) -> bool:
    """Returns whether an error means a damaged shard, and not a disk or memory error, which may be temporary.

    zipfile and NumPy raise all kinds of exceptions on damaged headers.
    """
    if isinstance(error, OSError):
        return error.errno in (None, errno.EINVAL)  # EINVAL comes from a seek to a damaged offset
    return isinstance(error, DamagedShard) or not isinstance(error, UserError | MemoryError)


class Array(NamedTuple):
    """The position and layout of one array within a shard."""

    offset: int  # of the first element, in the .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    crc: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _seek_to_data(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    """Seeks to the start of a zip member's data, and returns where the data ends."""
    file.seek(info.header_offset + 26)  # the lengths of the name and the extra field
    return file.seek(sum(struct.unpack("<HH", file.read(4))), 1) + info.file_size


def _parse_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    with _PARSING:
        return read(file)


def _read_array_header(file: IO[bytes], info: zipfile.ZipInfo) -> list[Any] | None:
    """Returns the fields of an `Array` as JSON values, or None for an array that can't be read by rows."""
    if info.compress_type != zipfile.ZIP_STORED:
        if info.filename.removesuffix(".npy").rpartition("/")[2] in MAY_BE_COMPRESSED:
            return None
        raise ValueError("it is compressed, so it can't be read by rows: use np.savez")
    end = _seek_to_data(file, info)
    shape, fortran, dtype = _parse_header(file)
    if dtype.hasobject:
        return None
    if file.tell() + math.prod(shape) * dtype.itemsize != end:
        raise ValueError(f"{info.filename} is not as long as its header says")
    return [file.tell(), shape, dtype.str, fortran, info.CRC]


def read_contents(path: Path, arrays: bool = True) -> dict[str, Any]:
    """Reads a shard's headers as plain JSON: `stamp`, `meta`, the span of its `checksums`, and `arrays` if wanted."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file: move it away")
    contents: dict[str, Any] = {"stamp": stamp(path), "meta": {}, "checksums": None, "arrays": {}}
    try:
        with open(path, "rb", buffering=512) as file, zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.filename == "meta.npy" and info.compress_type == zipfile.ZIP_STORED:
                    end = _seek_to_data(file, info)
                    *_, dtype = _parse_header(file)
                    text = np.frombuffer(file.read(dtype.itemsize), dtype).item()
                    contents["meta"] = upgrade_shard_meta(parse_nested(text))
                    contents["checksums"] = [file.tell(), end]
                    if contents["meta"].get("format_version") not in range(FORMAT_VERSION + 1):
                        archive.read(info)  # which checks it: a flipped bit must not pass for a newer version
                elif arrays and (header := _read_array_header(file, info)):
                    contents["arrays"][info.filename.removesuffix(".npy")] = header
    except Exception as error:
        if not _is_damage(error):
            raise
        raise DamagedShard(f"cannot read the shard {path} ({one_line(error)}): {REMAKE}") from error
    check_version(contents["meta"], FORMAT_VERSION, path)
    return contents


def read_texts(path: Path, name: str) -> dict[str, list[str]]:
    """Reads a whole array of strings from each group that has it."""
    try:
        with _PARSING, np.load(path, allow_pickle=False) as arrays:
            places = (full_name.rpartition("/") for full_name in arrays.files)
            return {group: arrays[f"{group}{slash}{name}"].tolist() for group, slash, found in places if found == name}
    except Exception as error:
        if not _is_damage(error):
            raise
        raise DamagedShard(f"cannot read the shard {path} ({one_line(error)}): {REMAKE}") from error


def is_sound(path: Path) -> bool:
    """Reads the whole shard against the zip's own checksums, which shards of every origin have."""
    try:
        read_contents(path)
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception as error:
        if not _is_damage(error):
            raise
        return False


def check_shapes(shard: "Shard") -> None:
    for arrays in shard.groups.values() or [{}]:
        if missing := [name for name in REQUIRED if name not in arrays]:
            raise UserError(f"{shard.path} is not a latent shard: it has no {', '.join(missing)}")
        lengths = {arrays[name].shape[:1] for name in (*REQUIRED, "clip_ids", "dino") if name in arrays}
        if len(lengths) > 1 or len(arrays["latents"].shape) not in (4, 5):
            raise UserError(f"{shard.path} is not a latent shard: { {k: a.shape for k, a in arrays.items()} }")


def _runs(rows: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields (first, count) for each stretch of consecutive rows."""
    start = 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or rows[end] != rows[end - 1] + 1:
            yield rows[start], end - start
            start = end


def _checksums(data: bytes, count: int, array: Array) -> list[int]:
    """Returns each row's CRC, mixed with the whole array's so that another shard in this one's place fails them."""
    size = len(data) // count
    return [zlib.crc32(data[i * size : (i + 1) * size]) ^ array.crc for i in range(count)]


def _checked_arrays(arrays: dict[str, Array]) -> tuple[str, ...]:
    """Returns the names of a group's arrays that have row checksums: the columns of its checksum table."""
    count = arrays["latents"].shape[:1] if "latents" in arrays else None
    return tuple(name for name in CHECKED if name in arrays and count and arrays[name].shape[:1] == count)


class Shard:
    """A shard's table of contents, and its rows. Opening one reads only headers, or nothing if given `contents`."""

    def __init__(self, path: Path, contents: dict[str, Any] | None = None) -> None:
        found = contents or read_contents(path)
        self.path = path
        self.meta: dict[str, Any] = found["meta"]  # empty for a plain shard, which another script wrote
        self.groups: dict[str, dict[str, Array]] = collections.defaultdict(dict)
        for full_name, (offset, shape, dtype, fortran, crc) in found["arrays"].items():
            group, _, name = full_name.rpartition("/")
            self.groups[group][name] = Array(offset, tuple(shape), np.dtype(dtype), fortran, crc)
        if not contents:
            check_shapes(self)
        self._file = KeptFile(path)
        self._stamp = found["stamp"]

        self._tables: dict[str, tuple[int, tuple[str, ...]]] = {}  # each group's checksums: their start and columns
        size = 0
        for group, arrays in self.groups.items():
            columns = _checked_arrays(arrays)
            self._tables[group] = size, columns
            size += 4 * sum(arrays[name].shape[0] for name in columns)
        start, end = found["checksums"] or (0, -1)
        self._checksums = (self._file, start) if end - start == size else None

    @property
    def has_checksums(self) -> bool:
        return self._checksums is not None

    def use_checksums(self, path: Path) -> None:
        """Takes the checksums from a file that holds the result of `compute_checksums`, for a shard without its own."""
        self._checksums = (KeptFile(path), 0)

    def _damaged(self, cause: str) -> DamagedShard:
        cure = f"unless prep is at work on it, {REMAKE}"
        return DamagedShard(f"{self.path} is damaged, or has changed since it was opened ({cause}): {cure}")

    def _bytes(self, file: OpenFile, offset: int, size: int) -> bytes:
        data = file.read(offset, size)
        if len(data) != size:
            raise self._damaged("it ends early")
        return data

    def _rows(self, file: OpenFile, array: Array, first: int, count: int) -> bytes:
        if not 0 <= first <= array.shape[0] - count:
            raise IndexError(f"{self.path} has no row {first + count - 1}")
        if array.fortran:  # a row is spread over the whole array
            mapped = np.memmap(self.path, array.dtype, "r", array.offset, array.shape, "F")
            return mapped[first : first + count].tobytes()
        size = array.row_bytes
        return self._bytes(file, array.offset + first * size, count * size)

    def compute_checksums(self) -> bytes:
        """Returns the checksum tables: for each group, little-endian uint32 of shape (rows, checked arrays)."""
        file = OpenFile(self.path)
        tables = []
        for group, arrays in self.groups.items():
            columns = []
            for array in (arrays[name] for name in self._tables[group][1]):
                at_once = SCAN_BYTES // max(array.row_bytes, 1) + 1
                column: list[int] = []
                for first in range(0, array.shape[0], at_once):
                    count = min(at_once, array.shape[0] - first)
                    column += _checksums(self._rows(file, array, first, count), count, array)
                columns.append(column)
            tables.append(np.array(columns, "<u4").T.tobytes())
        return b"".join(tables)

    def _stored_checksums(self, file: OpenFile, group: str, first: int, count: int) -> dict[str, list[int]]:
        """Returns the rows' stored checksums. If the shard has none, it checks the file's size and mtime instead."""
        if not self._checksums:
            if stamp(self.path)[:2] != self._stamp[:2]:
                raise self._damaged("its size or time differs")
            return {}
        holder, start = self._checksums
        offset, columns = self._tables[group]
        width = len(columns)
        file = file if holder is self._file else holder.open()
        data = self._bytes(file, start + offset + 4 * first * width, 4 * count * width)
        values = struct.unpack(f"<{count * width}I", data)
        return {name: list(values[i::width]) for i, name in enumerate(columns)}

    def _read(self, file: OpenFile, group: str, names: Sequence[str], rows: Sequence[int]) -> dict[str, np.ndarray]:
        arrays = self.groups[group]
        found = {name: bytearray() for name in names}
        for first, count in _runs(rows):
            expected = self._stored_checksums(file, group, first, count)
            for name, buffer in found.items():
                data = self._rows(file, arrays[name], first, count)
                if name in expected and _checksums(data, count, arrays[name]) != expected[name]:
                    raise self._damaged(f"a checksum of {name} differs")
                buffer += data
        return {
            name: np.ndarray((len(rows), *arrays[name].shape[1:]), arrays[name].dtype, found[name]) for name in names
        }

    def _unpack_captions(self, file: OpenFile, group: str, spans: np.ndarray) -> np.ndarray:
        captions = []
        for start, size, crc in spans.tolist():
            data = self._bytes(file, self.groups[group]["caption_bytes"].offset + start, size)
            if zlib.crc32(data) != crc:
                raise self._damaged("a checksum of captions differs")
            captions.append(data.decode())
        return np.array(captions, str)

    def read(self, group: str, names: Sequence[str], rows: np.ndarray | Sequence[int]) -> dict[str, np.ndarray]:
        """Returns copies of the rows, verified against their checksums. Any thread may call it."""
        file = self._file.open()
        packed = "captions" in names and "captions" not in self.groups[group]
        stored = ["caption_spans" if packed and name == "captions" else name for name in names]
        found = self._read(file, group, stored, [int(row) for row in rows])
        if packed:
            found["captions"] = self._unpack_captions(file, group, found.pop("caption_spans"))
        return found

    def has_captions(self, group: str) -> bool:
        _, columns = self._tables[group]
        return "caption_spans" in columns or (
            "captions" in columns and self.groups[group]["captions"].dtype.kind == "U"
        )
