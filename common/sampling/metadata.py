"""A picture's metadata: all that it was drawn with, kept in its file. Keys that are flags make up its command."""

import json
import os
import re
import shlex
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from PIL import PngImagePlugin

from ..errors import require
from ..files import elided, parse_nested

FORMAT_VERSION = 2  # version 1 has no format_version, holds absolute paths, and has no encoder_hash
PATHS = {"model", "config", "unet", "refiner", "vae", "vae_config", "t5", "clip", "engine"}
PATHS |= {"transformer", "text_encoder"}
PATHS |= {"lora", "linfusion", "embedding", "controlnet", "image", "init_image", "mask", "control_image"}
# The labels in A1111's `parameters` chunk, which its readers know.
LABELS = {"steps": "Steps", "sampler": "Sampler", "guidance": "CFG scale", "seed": "Seed", "size": "Size"}
LABELS |= {"model_hash": "Model hash", "model": "Model", "strength": "Denoising strength"}


def _shared_path(name: str) -> str:
    """Returns an absolute path as one from the working directory if that hides the user, and else only its end."""
    path, here = Path(name), Path.cwd()
    if path.is_relative_to(here) and Path.home().name not in path.relative_to(here).parts:
        return str(path.relative_to(here))
    return elided(name)


def with_paths_as(change: Callable[[str], str], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns metadata from `as_stored` with `change` applied to every path."""
    paths = {key: value for key, value in metadata.items() if key in PATHS}
    return {**metadata} | {k: list(map(change, v)) if isinstance(v, list) else change(v) for k, v in paths.items()}


def as_stored(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata as it comes back from a file: without what was not given, and without absolute paths."""
    given = {key: value for key, value in metadata.items() if value is not None and value != ()}
    return with_paths_as(_shared_path, json.loads(json.dumps(given, default=str)))


def command(script: str, metadata: Mapping[str, Any], flags: Container[str]) -> str:
    """Returns the shell command that draws this one picture. The metadata has `bands` if their number shapes it."""
    words = ["torchrun", "--nproc-per-node", str(metadata["ranks"])] if metadata.get("bands", 1) > 1 else ["python"]
    words += [script, "--out", "redrawn"]
    for key, value in metadata.items():
        flag = f"--{key.replace('_', '-')}"
        if key not in flags or value is False:
            continue
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag)
            else:
                words += [f"{flag}={each}"] if str(each).startswith("-") else [flag, str(each)]
    return shlex.join(words)


def parameters(metadata: Mapping[str, Any]) -> str:
    """Returns A1111's `parameters`: the prompt, the negative prompt, and a last line of `Label: value` pairs."""
    values = {**metadata, "size": f"{metadata['width']}x{metadata['height']}", "model": Path(metadata["model"]).name}
    if not (metadata.get("init_image") or metadata.get("two_pass")):
        values.pop("strength", None)

    def quoted(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if set(str(value)) & set(',:"\n') else str(value)

    # The prompt takes one line, so that no part is read as a label. A no-break space keeps its start from being one.
    lines = [re.sub("^Negative prompt:", "Negative\N{NO-BREAK SPACE}prompt:", " ".join(metadata["prompt"].split()))]
    if metadata.get("negative_prompt"):
        lines.append(f"Negative prompt: {' '.join(metadata['negative_prompt'].split())}")
    lines.append(", ".join(f"{label}: {quoted(values[key])}" for key, label in LABELS.items() if key in values))
    return "\n".join(lines)


def png_chunks(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a chunk for each key, `parameters`, and `settings` with all the metadata as JSON, which keeps types."""
    return {**metadata, "settings": json.dumps(metadata), "parameters": parameters(metadata)}


def is_whole(path: Path) -> bool:
    """Returns False for a PNG that was cut short, whose metadata comes first and survives. An MP4's comes last."""
    with open(path, "rb") as file:
        file.seek(-8, os.SEEK_END)
        return path.suffix != ".png" or file.read(4) == b"IEND"


def is_cut_short(path: Path) -> bool:
    """Returns whether a file without metadata lacks the part that ends every whole PNG, or every MP4 of ours."""
    return (b"IEND" if path.suffix == ".png" else b"moov") not in path.read_bytes()


def read_metadata(path: Path) -> dict[str, Any]:
    """Returns a picture's or a clip's metadata, or {} for a file that is damaged or has none."""
    failures: tuple[type[Exception], ...] = (OSError, ValueError, SyntaxError, KeyError)
    try:
        if path.suffix == ".mp4":
            av = require("av")
            failures += (av.FFmpegError,)
            with av.open(str(path), format="mp4") as clip:
                metadata = parse_nested(clip.metadata["comment"])
        else:
            with open(path, "rb") as file:
                metadata = parse_nested(PngImagePlugin.PngImageFile(file).info["settings"])  # no limit on pixels
    except failures:
        return {}
    return metadata if isinstance(metadata, dict) else {}
