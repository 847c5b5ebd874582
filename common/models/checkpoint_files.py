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
from .migrations import upgrade_checkpoint

STATE = "state.json"
AVERAGE = "ema.dit."
PLACES = "DCP_SHARDING_INFO"  # in a file's header, where torch.distributed.checkpoint looks for each tensor's offsets


def is_checkpoint(path: Path) -> bool:
    return (path / STATE).is_file()


def read_state(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's state.json, in today's format."""
    return upgrade_checkpoint(read_json(path / STATE), path)


def checkpoint_record(path: Path) -> dict[str, Any]:
    """Returns what config.json would hold, had the run ended at this checkpoint."""
    state = read_state(path)
    pipeline = state["model"]["pipeline"] | {"step": state["step"]}
    return state["model"] | {"format_version": state.get("format_version", 1), "pipeline": pipeline}


def write_rows(file: Path, pieces: Mapping[str, tuple[int, Tensor]]) -> None:
    """Writes some rows of each tensor, given with the number of the first. Host tensors are written without a copy."""
    places = {name: {"saved_offsets": [first, *[0] * (rows.ndim - 1)]} for name, (first, rows) in pieces.items()}
    tensors = {name: rows.cpu() for name, (_, rows) in pieces.items()}
    save_file(tensors, file, {"format": "pt", PLACES: json.dumps(places)})
    sync(file)


class CheckpointTensors:
    """The EMA weights of a checkpoint. Its files stay mapped, so a run that goes on may delete them."""

    def __init__(self, path: Path) -> None:
        self.checksum = str(read_json(path / STATE)["checksum"])
        self._pieces: dict[str, list[tuple[int, Any]]] = collections.defaultdict(list)  # (first row, the rows)
        for file in sorted(path.glob("shard-*.safetensors")):
            opened = safe_open(file, "pt")
            places = json.loads(opened.metadata()[PLACES])
            for key in opened.keys():  # noqa: SIM118
                if key.startswith(AVERAGE):
                    first = places[key]["saved_offsets"][0]
                    self._pieces[key.removeprefix(AVERAGE)].append((first, opened.get_slice(key)))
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
