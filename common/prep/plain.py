"""Shards that another script wrote, with only `latents`, `t5_ids`, `t5_mask` and `clip_ids`."""

from pathlib import Path
from typing import Any

from ..console import warn
from ..data.shards import Shard
from ..data.sources import FolderPart, SourceShard
from ..errors import UserError, differences

NEVER_PLAIN = ("buckets", "dino", "template")


def count_plain_rows(path: Path, settings: dict[str, Any], channels: int) -> int:
    """Refuses a shard whose shapes show that these settings did not make it."""
    arrays = Shard(path).groups.get("", {})
    found = {name: array.shape[1:] for name, array in arrays.items() if name in ("latents", "t5_ids", "clip_ids")}
    side = settings["size"] // settings["spatial"]
    wanted = {"latents": (channels, side, side), "t5_ids": (settings["t5_len"],)}
    if settings["clip"]:
        wanted["clip_ids"] = (settings["clip_len"],)
    unfit = [f"it has no {name}" for name in NEVER_PLAIN if settings[name]] + ["it has no clips"] * (
        settings["frames"] > 1
    )
    if problem := "; ".join(filter(None, [differences(found, wanted), *unfit])):
        raise UserError(
            f"{path} was made with other settings ({problem}): give the flags that match it, or another --out"
        )
    return arrays["latents"].shape[0]


def check_plain_rows(path: Path, rows: int, source: SourceShard) -> None:
    """Another script may have cut a folder into other parts. A tar is one shard to both."""
    if not isinstance(source, FolderPart):
        return
    files = len(source.listing[0])
    problem = f"{path} has {rows} samples, and source shard {source.name} has {files}"
    if rows > files:
        raise UserError(f"{problem}: give the --shard-size that it was made with")
    if rows < files:
        warn(f"{problem}: unless the others were unusable, delete reports/ and give the --shard-size that made it")
