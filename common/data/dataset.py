"""The sets of latent shards that --data names, as one training set."""

import collections
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..console import log, warn
from ..defaults import DEFAULT_T5, DEFAULT_VAE
from ..errors import UserError
from ..models.spec import ModelSpec, made_differently
from .index import list_shards
from .open_files import READERS, readers
from .shards import SHARDS, Array, Shard, original_key, read_texts

Piece = tuple[list[int], dict[str, np.ndarray]]  # places in a batch, and their rows

# The settings that are assumed for a plain shard, which has arrays but no metadata.
BARE = ModelSpec(vae=DEFAULT_VAE, t5=DEFAULT_T5, spatial=8, temporal=1, patch=2)
LATENTS = ("vae", "vae_config", "vae_digest", "channels", "spatial", "temporal", "patch")
TEXT = ("t5", "t5_len", "template", "clip", "clip_len")
STORED_NAMES = dict(zip(BARE.stored(), vars(BARE)))  # a key in a shard's settings -> the field of the spec


class WeightedFolders(NamedTuple):
    """One argument of --data, before its shards are opened."""

    name: str
    folders: list[Path]  # those that hold shards: itself, or the ones below it
    weight: float | None  # None if it was given none


def _shard_folders(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Returns `folder` if it holds shards, and otherwise the folders below it that do."""
    if not folder.is_dir() or folder.resolve() in above:
        return []
    if any(folder.glob(SHARDS)):
        if hidden := next(folder.glob(f"[!.]*/{SHARDS}"), None):
            warn(f"{hidden.parent} is not used, since {folder} has shards of its own: name it in --data to have it")
        return [folder]
    return [
        found for inner in sorted(folder.glob("[!.]*")) for found in _shard_folders(inner, above | {folder.resolve()})
    ]


def _read_set(given: Path) -> WeightedFolders:
    name, colon, number = str(given).rpartition(":")
    weight = None
    if colon and not given.exists() and Path(name).exists():
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UserError(f"--data {given}: a weight is a number above 0, as in {name}:3")
        given = Path(name)
    folders = _shard_folders(given)
    if not given.exists():
        raise UserError(f"--data {given} is not a folder: it does not exist")
    if not folders:
        raise UserError(f"--data {given} is not a folder with .npz shards: make them with prep_latents.py")
    return WeightedFolders(str(given), folders, weight)


def read_sets(given: Sequence[Path]) -> list[WeightedFolders]:
    """Parses the arguments of --data, each DIR or DIR:WEIGHT, and refuses a folder that is given twice."""
    sets = [_read_set(Path(each)) for each in given]
    if len(sets) == 1 and sets[0].weight:
        warn(f"the weight of {sets[0].name} is not applied: there is no other set to weigh it against")
    seen = set()
    for folder in (folder for each in sets for folder in each.folders):
        if folder.resolve() in seen:
            raise UserError(f"--data has {folder} twice: name it once, with a weight such as {folder}:2")
        seen.add(folder.resolve())
    return sets


def _spec(recorded: dict[str, Any], arrays: dict[str, Array]) -> ModelSpec:
    spec = BARE.replace(**{name: recorded[key] for key, name in STORED_NAMES.items() if key in recorded})
    return spec.replace(
        channels=arrays["latents"].shape[1],
        t5_len=spec.t5_len if spec.text_family else arrays["t5_ids"].shape[1],  # a template's rows are unpadded
        clip_len=arrays["clip_ids"].shape[1] if "clip_ids" in arrays else 0,
        dino_dim=arrays["dino"].shape[-1] if "dino" in arrays else 0,
    )


def _folder_spec(shards: Sequence[Shard]) -> ModelSpec:
    """Returns the settings that a folder's shards must share. Plain shards take those of shards prep added to them."""
    continued: dict[str, Any] = next((shard.meta["settings"] for shard in shards if shard.meta.get("beside_plain")), {})
    first = None
    for shard in shards:
        for arrays in shard.groups.values():
            spec = _spec(shard.meta.get("settings", continued), arrays)
            first = first or spec
            if changed := made_differently(first.stored(), spec.stored()):
                raise UserError(f"{shard.path} was not made like {shards[0].path.name} ({changed}): keep them apart")
            first = first if first.vae_digest else spec
    assert first
    return first


def _joint_spec(folders: dict[Path, ModelSpec], captioned: bool) -> ModelSpec:
    """Returns the first folder's settings, and refuses folders that conflict with them.

    Captions are tokenised anew, so the text settings must agree only if some shards have just token ids.
    """
    (first_folder, first), *others = folders.items()
    needed = LATENTS if captioned else LATENTS + TEXT
    for folder, spec in others:
        ours, theirs = ({key: each.stored()[key] for key in needed} for each in (first, spec))
        if changed := made_differently(ours, theirs):
            raise UserError(f"{folder} was not made like {first_folder} ({changed}): make it again with those flags")
        first = first.replace(vae_digest=first.vae_digest or spec.vae_digest)
    if any((spec.dino, spec.dino_dim) != (first.dino, first.dino_dim) for _, spec in others):
        warn("the sets don't all have the same --dino features, so none are used")
        first = first.replace(dino=None, dino_dim=0)
    if any(spec.stored()[key] != first.stored()[key] for _, spec in others for key in TEXT):
        log(f"the sets' tokenizers or text lengths differ: those of {first_folder} are the default")
    return first


def _usual_rate(shards: Sequence[Shard]) -> float | None:
    """Returns the frame rate that most clips have."""
    rates = collections.Counter[float]()
    for shard in shards:
        rate = shard.meta.get("settings", {}).get("fps") or shard.meta.get("rate")
        if rate:
            rates[rate] += sum(arrays["latents"].shape[0] for arrays in shard.groups.values())
    return rates.most_common(1)[0][0] if rates else None


def _count_samples(shards: Sequence[Shard]) -> int:
    return sum(arrays["latents"].shape[0] for shard in shards for arrays in shard.groups.values())


class Part(NamedTuple):
    """One of the sets that --data names."""

    name: str
    weight: float | None
    samples: range
    folders: dict[Path, int]  # folder -> its number of samples


class Dataset:
    """The shards of one or more sets. Samples are numbered in file order; a bucket holds those of one latent shape."""

    def __init__(
        self,
        folder: Path | Sequence[WeightedFolders],
        shards: Sequence[Shard] | None = None,
        first_frames: bool = False,
    ) -> None:
        """Opens the shards of all the folders, unless they are given as `shards`.

        first_frames: the references that prep has made of clips' first frames are read, and every shard needs them.
        """
        sets = read_sets([folder]) if isinstance(folder, Path | str) else folder
        by_folder: dict[Path, list[Shard]] = {inner: [] for each in sets for inner in each.folders}
        for shard in shards or [Shard(path) for inner in by_folder for path in list_shards(inner)]:
            by_folder[shard.path.parent].append(shard)
        shards = [shard for own in by_folder.values() for shard in own]
        self._groups = [(shard, group) for shard in shards for group in shard.groups]
        arrays = [shard.groups[group] for shard, group in self._groups]
        self._starts = np.cumsum([0, *(each["latents"].shape[0] for each in arrays)])

        self.parts: list[Part] = []
        for name, folders, weight in sets:
            counts = {inner: _count_samples(by_folder[inner]) for inner in folders}
            start = self.parts[-1].samples.stop if self.parts else 0
            self.parts.append(Part(name, weight, range(start, start + sum(counts.values())), counts))
            if not self.parts[-1].samples:
                raise UserError(f"the shards in {name} are empty")
        self.weighted = len(sets) > 1 and any(each.weight for each in sets)
        self.bare = not any(shard.meta for shard in shards)  # no shard says how it was made
        of_clips = [bool(shard.meta.get("settings", {}).get("first_frame")) for shard, _ in self._groups]
        if first_frames and not all(of_clips):
            cure = "make them with this model as prep_latents.py's --model"
            raise UserError(
                f"--init starts from a first frame, which {self._groups[of_clips.index(False)][0].path} lacks: {cure}"
            )
        paired = {"references" in each and (first_frames or not made) for each, made in zip(arrays, of_clips)}
        if len(paired) > 1:
            raise UserError("--data has editing pairs beside plain pictures: train on them one after the other")
        self.edits = paired.pop()  # each sample has a reference: the picture before an edit, or a first frame
        self.masked = any("masks" in each for each in arrays)
        self.captioned = all(shard.has_captions(group) for shard, group in self._groups)
        spec = _joint_spec({inner: _folder_spec(own) for inner, own in by_folder.items()}, self.captioned)
        self.spec: ModelSpec = spec.replace(fps=_usual_rate(shards))
        self.buckets = self._find_buckets()
        self._repeats = self._read_repeats()
        self.fingerprint = self._fingerprint()
        # `fingerprint` covers token ids only up to prep's --t5-len, and training may read more of a caption.
        texts = [each[name].crc for each in arrays for name in ("captions", "caption_spans") if name in each]
        self.captions_fingerprint = hashlib.sha256(repr(texts).encode()).hexdigest()[:12]

    def _find_buckets(self) -> dict[tuple[int, ...], np.ndarray]:
        ranges = collections.defaultdict(list)
        for (shard, group), start, end in zip(self._groups, self._starts, self._starts[1:]):
            if end > start:
                ranges[(1, *shard.groups[group]["latents"].shape[2:])[-3:]].append((start, end))
        return {extent: np.concatenate([np.arange(*ends) for ends in ranges[extent]]) for extent in sorted(ranges)}

    def _read_repeats(self) -> np.ndarray | None:
        repeats = None
        for (shard, group), start, end in zip(self._groups, self._starts, self._starts[1:]):
            if "repeats" in shard.groups[group]:
                repeats = np.ones(len(self), np.int32) if repeats is None else repeats
                repeats[start:end] = shard.read(group, ["repeats"], range(end - start))["repeats"]
        return repeats

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for shard, group in self._groups:
            arrays = shard.groups[group]
            names = [name for name in ("latents", "t5_ids", "repeats", "references", "masks") if name in arrays]
            digest.update(repr([(arrays[name].shape, arrays[name].crc) for name in names]).encode())
        weights = ":".join(f"{(part.weight or 1) / (self.parts[0].weight or 1):g}" for part in self.parts)
        return f"{len(self)} samples, {digest.hexdigest()[:12]}" + (f", mixed {weights}" if self.weighted else "")

    @functools.cached_property
    def pictures(self) -> np.ndarray | None:
        """Returns the number of each sample's picture, or None if prep made no mirrored copies or other sizes."""
        shards = list(dict.fromkeys(shard for shard, _ in self._groups))
        if not any(shard.meta.get("settings", {}).keys() & {"sizes", "mirror"} for shard in shards):
            return None
        keys = {shard: read_texts(shard.path, "keys") for shard in shards}
        numbers: dict[tuple[Shard, str], int] = {}
        owners = ((shard, original_key(key)) for shard, group in self._groups for key in keys[shard][group])
        return np.array([numbers.setdefault(owner, len(numbers)) for owner in owners])

    @property
    def latent_names(self) -> list[str]:
        """Returns the arrays that hold a sample's latents, and those of any reference."""
        return ["latents", "reference_latents"] if self.edits else ["latents"]

    def repeated(self, ids: np.ndarray) -> np.ndarray:
        """Repeats each id as often as its shard asks."""
        return ids if self._repeats is None else ids.repeat(self._repeats[ids])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read_pieces(self, ids: np.ndarray, names: Sequence[str]) -> Iterator[Piece]:
        """Reads the rows of `ids` on several threads, and returns them in pieces, each with its places in the batch."""
        ids = ids % len(self)  # a sample's copies in one batch have ids of their own
        order = np.argsort(ids, kind="stable")  # neighbours in a file are read at once
        groups = np.searchsorted(self._starts, ids[order], side="right") - 1
        wanted = list(zip(groups.tolist(), order.tolist(), (ids[order] - self._starts[groups]).tolist()))
        size = max(math.ceil(len(ids) / READERS), 1)

        def read_share(start: int) -> list[Piece]:
            pieces = []
            for number, run in itertools.groupby(wanted[start : start + size], key=operator.itemgetter(0)):
                shard, group = self._groups[number]
                _, places, rows = zip(*run)
                arrays = shard.groups[group]
                found = shard.read(group, [name for name in names if name != "masks" or name in arrays], rows)
                if "masks" in names and "masks" not in arrays:  # another set has some
                    found["masks"] = np.full((len(rows), *arrays["latents"].shape[-2:]), 255, np.uint8)
                pieces.append((list(places), found))
            return pieces

        return itertools.chain.from_iterable(readers().map(read_share, range(0, len(ids), size)))

    def _read(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        out = {"captions": np.empty(len(ids), object)} if "captions" in names else {}
        for places, arrays in self._read_pieces(ids, names):
            for name, rows in arrays.items():
                rows = rows[:, :, None] if name.endswith("latents") and rows.ndim == 4 else rows
                if name not in out:
                    out[name] = np.empty((len(ids), *rows.shape[1:]), rows.dtype)
                out[name][places] = rows
        return out

    def captions(self, ids: np.ndarray) -> list[str]:
        return self._read(ids, ["captions"])["captions"].tolist()

    def read(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns the named arrays of samples from one bucket. Latents are (B, C, T, H, W)."""
        return {name: torch.from_numpy(array) for name, array in self._read(ids, names).items()}

    def read_with_captions(self, ids: np.ndarray, names: Sequence[str]) -> tuple[dict[str, Tensor], list[str]]:
        """Returns the results of `read` and `captions`, in one visit to each file."""
        arrays = self._read(ids, [*names, "captions"])
        captions = arrays.pop("captions").tolist()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}, captions
