"""A training checkpoint's tensors: writing a rank's rows, and reading the averaged weights on any ranks or none."""

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..files import read_json, sync

STATE = "state.json"
AVERAGE = "ema.dit."
PLACES = "DCP_SHARDING_INFO"  # in a file's header, where torch.distributed.checkpoint looks for each tensor's offsets


def is_checkpoint(path: Path) -> bool:
    return (path / STATE).is_file()


def checkpoint_record(path: Path) -> dict[str, Any]:
    """What config.json would hold, had the run ended there."""
    state = read_json(path / STATE)
    if "model" in state:
        record = state["model"]
        return record | {
            "format_version": state["format_version"],
            "pipeline": record["pipeline"] | {"step": state["step"]},
        }
    # Older checkpoints have only the DiT's shape, among what identifies the run.
    finished = path.parent.parent / "model/config.json"
    if finished.exists():
        record = read_json(finished)
        return record | {"pipeline": record["pipeline"] | {"step": state["step"]}}
    pipeline = {
        "shift": state["identity"].get("shift"),
        "least_shift": state.get("least_shift", 1.0),
        "step": state["step"],
    }
    return state["identity"] | {"pipeline": pipeline}


def write_rows(file: Path, pieces: Mapping[str, tuple[int, Tensor]]) -> None:
    """Writes some rows of each tensor, given with the number of the first. Host tensors are written without a copy."""
    places = {name: {"saved_offsets": [first, *[0] * (rows.ndim - 1)]} for name, (first, rows) in pieces.items()}
    tensors = {name: rows.cpu() for name, (_, rows) in pieces.items()}
    save_file(tensors, file, {"format": "pt", PLACES: json.dumps(places)})
    sync(file)


class CheckpointTensors:
    """Its files stay mapped, so a run that goes on may delete them."""

    def __init__(self, path: Path) -> None:
        self.checksum = str(read_json(path / STATE)["checksum"])
        self._pieces: dict[str, list[tuple[int, Any]]] = collections.defaultdict(list)  # first row, and the rows
        for file in sorted(path.glob("shard-*.safetensors")):
            opened = safe_open(file, "pt")
            places = json.loads(opened.metadata()[PLACES])
            for key in opened.keys():  # noqa: SIM118
                if key.startswith(AVERAGE):
                    self._pieces[key.removeprefix(AVERAGE)].append(
                        (places[key]["saved_offsets"][0], opened.get_slice(key))
                    )
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, pieces in self._pieces.items():
            rows = 0
            pieces.sort(key=lambda piece: (piece[0], piece[1].get_shape()[0]))
            for first, piece in pieces:
                if first != rows and piece.get_shape()[0]:
                    raise UserError(f"{path} lacks rows of {name}: copy all of its files")
                rows += piece.get_shape()[0]
            self.shapes[name] = (rows, *pieces[0][1].get_shape()[1:])
        if not self.shapes:
            raise UserError(f"{path} holds no weights: copy all of its files")

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(self.shapes[name][0])
        parts = []
        for first, piece in self._pieces[name]:
            low, high = max(start - first, 0), min(stop - first, piece.get_shape()[0])
            if low < high:
                parts.append(piece[low:high])
        return torch.cat(parts)
