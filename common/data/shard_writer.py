"""Writing a latent shard. docs/formats.md has the format."""

import collections
import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..files import atomic
from .shards import FORMAT_VERSION, Shard, is_sound, read_contents, read_texts

# Texts are compressed if they need over PACK_ABOVE characters of padding and the longest is PACK_RATIO times the mean.
PACK_ABOVE = 1 << 18
PACK_RATIO = 8


def _open_member(archive: zipfile.ZipFile, name: str, compression: int = zipfile.ZIP_STORED) -> IO[bytes]:
    info = zipfile.ZipInfo(f"{name}.npy")
    info.compress_type = compression
    return archive.open(info, "w", force_zip64=True)


def _write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with _open_member(archive, name) as file:
        npy.write_array(file, array, allow_pickle=False)


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    longest = max(map(len, rows))
    return np.stack([np.pad(row, (0, longest - len(row))) for row in rows])


def _is_mostly_padding(texts: Sequence[str]) -> bool:
    """Returns whether an array of these texts would be mostly padding, as NumPy gives each the longest one's room."""
    room = len(texts) * max(map(len, texts), default=0)
    used = sum(map(len, texts))
    return room - used > PACK_ABOVE and room > PACK_RATIO * used


def _write_compressed(archive: zipfile.ZipFile, name: str, texts: Sequence[str]) -> None:
    """Writes texts as a compressed array that np.load reads as usual, without ever holding it whole in memory."""
    dtype = np.dtype(f"<U{max(map(len, texts))}")
    with _open_member(archive, name, zipfile.ZIP_DEFLATED) as file:
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (len(texts),)})
        for text in texts:
            file.write(np.array(text, dtype).tobytes())


def _write_caption_spans(archive: zipfile.ZipFile, prefix: str, captions: Sequence[str]) -> None:
    """Writes the captions again as bytes and spans: training reads by rows, which a compressed array doesn't allow."""
    encoded = [caption.encode() for caption in captions]
    sizes = np.array([len(data) for data in encoded], np.int64)
    spans = np.stack([sizes.cumsum() - sizes, sizes, [zlib.crc32(data) for data in encoded]], axis=1)
    _write_array(archive, f"{prefix}caption_spans", spans)
    _write_array(archive, f"{prefix}caption_bytes", np.frombuffer(b"".join(encoded), np.uint8))


class ShardWriter:
    """A shard in the making. Its rows wait in unnamed temporary files, so that memory does not grow with it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spools: dict[str, tuple[IO[bytes], np.ndarray]] = {}  # the bytes so far, and an empty example
        self._lists: dict[str, list[Any]] = collections.defaultdict(list)

    def append(self, group: str, arrays: Mapping[str, np.ndarray | Sequence[str] | Sequence[np.ndarray]]) -> None:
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

    def _write_arrays(self, archive: zipfile.ZipFile) -> None:
        for name, (spool, like) in self._spools.items():
            shape = (spool.tell() // (math.prod(like.shape[1:]) * like.itemsize), *like.shape[1:])
            with spool, _open_member(archive, name) as file:
                npy.write_array_header_1_0(file, {"descr": like.dtype.str, "fortran_order": False, "shape": shape})
                spool.seek(0)
                shutil.copyfileobj(spool, file, 1 << 22)
        for name, rows in self._lists.items():
            if rows and isinstance(rows[0], np.ndarray):
                _write_array(archive, name, _padded(rows))
            elif _is_mostly_padding(rows):
                _write_compressed(archive, name, rows)
                if name.rpartition("/")[2] == "captions":
                    _write_caption_spans(archive, name.removesuffix("captions"), rows)
            else:
                _write_array(archive, name, np.array(rows, dtype=str))

    def is_written(self, meta: Mapping[str, Any]) -> bool:
        """Returns whether the path has a sound shard of these very files and captions already."""
        if not (self.path.exists() and is_sound(self.path)):
            return False
        stored = {
            f"{group}/{name}".lstrip("/"): texts
            for name in ("keys", "captions", "digests")
            for group, texts in read_texts(self.path, name).items()
        }
        texts = {name: rows for name, rows in self._lists.items() if isinstance(rows[0], str)}
        found = read_contents(self.path, arrays=False)["meta"]
        return stored == texts and all(found.get(key) == value for key, value in json.loads(json.dumps(meta)).items())

    def close(self, meta: Mapping[str, Any]) -> None:
        """Writes the shard atomically, with its metadata and its row checksums."""
        with atomic(self.path) as draft:
            with zipfile.ZipFile(draft, "w") as archive:
                self._write_arrays(archive)
            checksums = Shard(draft, read_contents(draft)).compute_checksums()
            record = json.dumps({"format_version": FORMAT_VERSION, **meta})
            with zipfile.ZipFile(draft, "a") as archive, _open_member(archive, "meta") as file:
                npy.write_array(file, np.array(record), allow_pickle=False)
                # The checksums go where np.load does not look, so a shard that is edited and saved has no stale ones.
                file.write(checksums)
