"""Shards that another script wrote, with only `latents`, `t5_ids`, `t5_mask` and `clip_ids`."""

from pathlib import Path
from typing import Any

from ..data.shards import Shard
from ..errors import UserError, differences

NEVER_PLAIN = ("buckets", "dino", "template")


def count_plain_rows(path: Path, settings: dict[str, Any], channels: int | None) -> int:
    """Refuses a shard whose shapes show that these settings did not make it."""
    arrays = Shard(path).groups.get("", {})
    found = {name: array.shape[1:] for name, array in arrays.items() if name in ("latents", "t5_ids", "clip_ids")}
    side = settings["size"] // settings["spatial"]
    wanted = {"latents": (channels or found["latents"][0], side, side), "t5_ids": (settings["t5_len"],)}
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
