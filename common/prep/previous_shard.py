"""The previous version of a shard that is made again, from which the rows of unchanged files are kept."""

import collections
import contextlib
import hashlib
import io
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..data.shards import Shard, is_sound, original_key, read_texts
from ..errors import UserError
from ..media.images import Unusable
from ..sources.captions import Sample
from ..sources.history import BY_KEY, is_of_clips, sample_key
from ..sources.members import Skip

ENCODED = ("latents", "dino", "reference_latents", "references", "masks")
AFTER_SOME_CLIPS = ("cut-off video", "gaps in video", "corrupt")
DIGEST_CHARS = 16
PROBES = 3
SAME_VAE = 0.1  # the relative difference that precision and decoders may explain


def digest_of(content: bytes | IO[bytes]) -> str:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_CHARS]  # type: ignore[call-overload]


class Place(NamedTuple):
    group: str
    row: int


@dataclass
class EncodedFile:
    """One file's rows and skips in a shard. Names hold only what follows its key, like '#2', as the key may change."""

    digest: str
    rate: float | None
    rows: list[tuple[str, Place]] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)  # of a video's later clips, or of the whole file if unnamed


class PreviousShard:
    """A shard's rows, looked up by file digest. It finds nothing if the shard is missing, damaged or has no digests."""

    def __init__(self, path: Path, skipped: list[Skip]) -> None:
        """Indexes the shard at `path`. skipped: the skips in its report."""
        self._by_digest: dict[str, EncodedFile] = {}
        self._probes: dict[str, EncodedFile] = {}
        if not (path.exists() and is_sound(path)):
            return
        self._shard = Shard(path)
        keys = read_texts(path, "keys")
        by_key: dict[str, EncodedFile] = {}
        for group, digests in read_texts(path, "digests").items():
            clips = is_of_clips(group)
            for row, (key, digest) in enumerate(zip(keys[group], digests)):
                owner = sample_key(key) if clips else original_key(key)
                encoded = by_key.setdefault(owner, EncodedFile(digest, self._shard.meta.get("rate") if clips else None))
                encoded.rows.append((key.removeprefix(owner), Place(group, row)))
        skips = collections.defaultdict(list)
        for name, reason, detail in skipped:
            if reason in BY_KEY:
                skips[sample_key(name)].append(Skip(name.removeprefix(sample_key(name)), reason, detail))
            elif reason in AFTER_SOME_CLIPS:
                skips[posixpath.splitext(name)[0]].append(Skip("", reason, detail))
        for key, encoded in by_key.items():
            encoded.skips = skips[key] if encoded.rate else []
            self._by_digest[encoded.digest] = encoded
        # A shard without a VAE digest is about to get this VAE's, so a few of its files are encoded again to compare.
        settings = self._shard.meta.get("settings", {})
        if not settings.get("vae_digest") and settings.get("vae") != "pixels":
            spread = list(self._by_digest)[:: len(self._by_digest) // PROBES + 1]
            self._probes = {digest: self._by_digest.pop(digest) for digest in spread}

    def check(self, digest: str, key: str, latents: np.ndarray) -> None:
        """Refuses fresh latents of a file that differ from those which the shard has of it."""
        probe = self._probes.get(digest)
        for ending, place in probe.rows if probe else ():
            if key.endswith(ending):
                stored = self.read(place)["latents"].astype(np.float32)
                if np.linalg.norm(stored - latents) > SAME_VAE * np.linalg.norm(stored):
                    cure = "give the VAE that made it, or use another --out"
                    raise UserError(f"--vae gives other latents than {self._shard.path} holds: {cure}")

    def find(self, sample: Sample) -> EncodedFile | None:
        """Returns what the shard has of a file with the same bytes as this sample's, if anything."""
        if not self._by_digest:
            return None
        with contextlib.suppress(OSError, Unusable), sample.media.open() as file:  # decoding will meet the error too
            digest = digest_of(file) + (digest_of(sample.reference.read()) if sample.reference else "")
            return self._by_digest.get(digest)
        return None

    def read(self, place: Place) -> dict[str, np.ndarray]:
        """Returns one row of each array that the models made."""
        names = [name for name in ENCODED if name in self._shard.groups[place.group]]
        return {name: rows[0] for name, rows in self._shard.read(place.group, names, [place.row]).items()}
