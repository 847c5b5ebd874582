"""Writing a model folder."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ..console import is_main
from ..files import atomic_folder
from ..runtime import fsdp, ranks
from .spec import ModelSpec
from .stored import FORMAT_VERSION, config_header

FILE_BYTES = 2 << 30
MODEL_FILES = r"config\.json|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"  # all that `save_weights` writes


def group_into_files(sizes: Mapping[str, int]) -> list[list[str]]:
    """Returns the names of each file's tensors, in the order of `sizes`."""
    parts: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled + size > FILE_BYTES and parts[-1]:
            parts.append([])
            filled = 0
        parts[-1].append(name)
        filled += size
    return parts


def write_tensors(
    folder: Path,
    stem: str,
    sizes: Mapping[str, int],
    read: Callable[[str], Tensor],
    header: dict[str, str] | None = None,
) -> None:
    """Writes safetensors files of a bounded size, with an index if there are several. It reads in `sizes`' order."""
    parts = group_into_files(sizes)
    files: dict[str, str] = {}
    for i, names in enumerate(parts, start=1):
        file = f"{stem}-{i:05d}-of-{len(parts):05d}.safetensors" if parts[1:] else f"{stem}.safetensors"
        save_file({name: read(name).cpu().contiguous() for name in names}, folder / file, header)
        files |= dict.fromkeys(names, file)
    if parts[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def model_record(fields: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **fields, "pipeline": spec.stored()}


def save_weights(folder: Path, fields: Mapping[str, Any], tensors: Mapping[str, Tensor], spec: ModelSpec) -> None:
    """Writes a model's files into `folder`, holding one file's tensors at a time. All ranks call; rank 0 writes."""
    if not is_main():
        for tensor in tensors.values():
            fsdp.gather(tensor)
    else:
        with atomic_folder(folder, "config.json", MODEL_FILES) as draft:
            sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
            write_tensors(draft, "model", sizes, lambda name: fsdp.gather(tensors[name]), config_header(fields))
            (draft / "config.json").write_text(json.dumps(model_record(fields, spec), indent=1) + "\n")
    ranks.barrier()
