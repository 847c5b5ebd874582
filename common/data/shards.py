"""The latent shard: an uncompressed .npz that describes itself. docs/prep.md has the format."""

import collections
import json
import math
import mmap
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..errors import UserError, one_line
from ..files import atomic, check_version

FORMAT_VERSION = 2
SINCE_VERSION_2 = ("template", "vae_config")  # a shard without these settings is written as version 1
REQUIRED = ("latents", "t5_ids", "t5_mask")


def _stack(rows: Any) -> np.ndarray:
    if not (rows and isinstance(rows[0], np.ndarray)):
        return np.array(rows, dtype=str)
    longest = max(map(len, rows))
    return np.stack([np.pad(row, (0, longest - len(row))) for row in rows])


class ShardWriter:
    """Collects rows in unnamed temporary files, so that memory does not grow with the shard."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spools: dict[str, tuple[IO[bytes], np.ndarray]] = {}  # the bytes so far, and an empty example
        self._lists: dict[str, list[Any]] = collections.defaultdict(list)

    def append(self, group: str, arrays: Mapping[str, np.ndarray | Sequence[Any]]) -> None:
        """Adds rows to a group. The group "" has the plain array names, any other has `group/name`.

        Rows given as a list are strings, or arrays of any lengths, which are padded with zeros to the longest.
        """
        for name, rows in arrays.items():
            name = f"{group}/{name}" if group else name
            if not isinstance(rows, np.ndarray):
                self._lists[name] += rows
                continue
            if name not in self._spools:
                self._spools[name] = tempfile.TemporaryFile(dir=self.path.parent), rows[:0].copy()  # noqa: SIM115
            self._spools[name][0].write(rows.tobytes())

    def close(self, meta: Mapping[str, Any]) -> None:
        with atomic(self.path) as draft, zipfile.ZipFile(draft, "w") as archive:

            def member(name: str) -> IO[bytes]:
                return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)

            for name, (spool, like) in self._spools.items():
                shape = (spool.tell() // (math.prod(like.shape[1:]) * like.itemsize), *like.shape[1:])
                with spool, member(name) as file:
                    npy.write_array_header_1_0(file, {"descr": like.dtype.str, "fortran_order": False, "shape": shape})
                    spool.seek(0)
                    shutil.copyfileobj(spool, file, 1 << 22)
            version = FORMAT_VERSION if any(map(meta.get("settings", {}).get, SINCE_VERSION_2)) else 1
            for name, rows in {**self._lists, "meta": json.dumps({"format_version": version, **meta})}.items():
                with member(name) as file:
                    npy.write_array(file, _stack(rows), allow_pickle=False)


class Array(NamedTuple):
    offset: int  # of the first element, in the .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    crc: int


class Shard:
    """A shard's table of contents. Opening one reads only headers, and keeps no file open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.groups: dict[str, dict[str, Array]] = collections.defaultdict(dict)
        self.meta: dict[str, Any] = {}  # empty for a bare shard
        try:
            with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
                for info in archive.infolist():
                    if info.compress_type != zipfile.ZIP_STORED:
                        raise ValueError("it is compressed, so it can't be mapped: use np.savez")
                    file.seek(info.header_offset + 26)  # the lengths of the name and the extra field
                    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                    if info.filename == "meta.npy":
                        self.meta = json.loads(npy.read_array(file, allow_pickle=False).item())
                        continue
                    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                    shape, fortran, dtype = read(file)
                    group, _, name = info.filename.removesuffix(".npy").rpartition("/")
                    if not dtype.hasobject:
                        self.groups[group][name] = Array(file.tell(), shape, dtype, fortran, info.CRC)
        except (ValueError, zipfile.BadZipFile, struct.error) as error:
            raise UserError(f"cannot read the shard {path} ({one_line(error)}): delete it and make it again") from error
        check_version(self.meta, FORMAT_VERSION, path)
        for arrays in self.groups.values() or [{}]:
            if missing := [name for name in REQUIRED if name not in arrays]:
                raise UserError(f"{path} is not a latent shard: it has no {', '.join(missing)}")
            lengths = {arrays[name].shape[:1] for name in (*REQUIRED, "clip_ids", "dino") if name in arrays}
            if len(lengths) > 1 or len(arrays["latents"].shape) not in (4, 5):
                raise UserError(f"{path} is not a latent shard: { {k: a.shape for k, a in arrays.items()} }")

    def read(self, group: str, names: Sequence[str], rows: np.ndarray) -> dict[str, np.ndarray]:
        """Copies rows out of a mapping that ends with the call, so resident memory stays at one batch."""
        with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            arrays = {name: self.groups[group][name] for name in names}
            # Ask for exactly these rows at once: faults would fetch a page at a time, or megabytes around each.
            mapped.madvise(mmap.MADV_RANDOM)
            for a in arrays.values():
                size = math.prod(a.shape[1:]) * a.dtype.itemsize
                for start in (a.offset + rows * size).tolist() if size > mmap.PAGESIZE else ():
                    mapped.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)
            return {
                name: np.ndarray(a.shape, a.dtype, mapped, a.offset, order="F" if a.fortran else "C")[rows]
                for name, a in arrays.items()
            }
