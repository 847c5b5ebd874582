"""Reading some rows of a tensor from a safetensors, PyTorch or GGUF file, with its quantisation undone."""

import contextlib
import functools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import UserError, require
from ..runtime.ranks import own_cores

ALL = slice(None)
MAPPED_BYTES = 256 << 20  # this much is read from a .pt file before it is mapped anew
GGUF_CHUNK = 1 << 18  # values that a thread dequantises at once, which then stay in its core's cache
FP8 = ("float8_e4m3fn", "float8_e5m2")
FP8_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
SCALES = ("scale_weight", "weight_scale")  # the two spellings of scaled FP8
# These keys only describe the quantisation. An input's scale is for programs that also multiply in FP8.
NOT_WEIGHTS = (*SCALES, "scale_input", "input_scale", "comfy_quant", "scaled_fp8")
OTHER_QUANTISATIONS = {
    "bitsandbytes": r"\.(quant_state\.bitsandbytes\w+|absmax|SCB)$",
    "SVDQuant (Nunchaku)": r"\.(wscales|smooth_orig)$",
    "GPTQ or AWQ": r"\.qzeros$",
    "quanto": r"\.weight\._data$",
    "NVFP4": r"\.weight_scale_2$",
    "FP8 in blocks": r"\.weight_scale_inv$",
}


def _stamp(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class TensorFile:
    """A file's tensors, of which none is read before it is asked for."""

    shapes: dict[str, tuple[int, ...]]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.in_fp8: dict[str, torch.dtype] = {}
        self._stamp = _stamp(path)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuses what the block has read if the file was replaced since it was opened, as when training saves."""
        try:
            yield
        finally:
            if _stamp(self.path) != self._stamp:
                raise UserError(f"{self.path} was replaced while it was being read: run the command again")

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        with self.unchanged():
            return self._read(key, rows)

    def _read(self, key: str, rows: slice) -> Tensor:
        raise NotImplementedError

    def read_fp8(self, key: str, rows: slice) -> tuple[Tensor, Tensor]:
        """Returns some rows of a matrix in `in_fp8` as they are stored, and their scales (rows, 1)."""
        raise NotImplementedError

    def _refusal(self, quantisation: str) -> UserError:
        cure = "use a file in bf16, fp16, FP8, scaled FP8 or GGUF"
        return UserError(f"{self.path} is quantised as {quantisation}, which can't be read: {cure}")


class _ScaledFile(TensorFile):
    """A file of PyTorch's tensors. A weight is its stored value times the scale that may lie beside it."""

    def _take_stock(self, shapes: dict[str, tuple[int, ...]], metadata: dict[str, str]) -> None:
        described = list(json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {}).values())
        described += [json.loads(bytes(self._stored(key, ALL))) for key in shapes if key.endswith(".comfy_quant")]
        for layer in described:
            kind = layer.get("format", FP8[0]) if isinstance(layer, dict) else layer
            if kind not in FP8 or (layer.get("convrot")):
                raise self._refusal(kind if kind not in FP8 else "rotated FP8")
        for kind, pattern in OTHER_QUANTISATIONS.items():
            if any(re.search(pattern, key) for key in shapes):
                raise self._refusal(kind)
        self.shapes = {key: shape for key, shape in shapes.items() if key.rpartition(".")[2] not in NOT_WEIGHTS}
        self._scales = {f"{key.rpartition('.')[0]}.weight": key for key in shapes if key.rpartition(".")[2] in SCALES}
        scaled = [key for key in self._scales if key in shapes]
        for key in scaled:
            scale, rows = shapes[self._scales[key]], shapes[key][0]
            if math.prod(scale) != 1 and scale not in ((rows,), (rows, 1)):
                raise self._refusal("FP8 in blocks")
        for key in scaled[:1]:
            self._read(key, slice(1))  # this refuses integers at once

    def _stored(self, key: str, rows: slice) -> Tensor:
        raise NotImplementedError

    def _read(self, key: str, rows: slice) -> Tensor:
        values = self._stored(key, rows)
        if values.dtype in (torch.int8, torch.uint8):
            raise self._refusal(str(values.dtype).removeprefix("torch."))
        if key not in self._scales:
            return values.bfloat16() if values.itemsize == 1 else values  # bf16 holds every FP8 value exactly
        return values.to(torch.float32, copy=True).mul_(self._scale(key, rows).view(-1, *[1] * (values.ndim - 1)))

    def _scale(self, key: str, rows: slice) -> Tensor:
        scale = self._stored(self._scales[key], ALL).float() if key in self._scales else torch.ones(())
        return scale.reshape(-1, 1).expand(self.shapes[key][0], 1)[rows].contiguous()

    def read_fp8(self, key: str, rows: slice) -> tuple[Tensor, Tensor]:
        with self.unchanged():
            return self._stored(key, rows), self._scale(key, rows)


class _Safetensors(_ScaledFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with safe_open(path, "pt") as opened:
            shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118
            self._take_stock(shapes, opened.metadata() or {})
            kinds = {key: opened.get_slice(key).get_dtype() for key in self.shapes}
        self.in_fp8 = {key: FP8_DTYPES[kind] for key, kind in kinds.items() if kind in FP8_DTYPES}

    def _stored(self, key: str, rows: slice) -> Tensor:
        """Maps the file anew each time, so that pages already read leave this process's memory."""
        with safe_open(self.path, "pt") as opened:
            return opened.get_tensor(key) if rows == ALL else opened.get_slice(key)[rows]


class _Pickle(_ScaledFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._map()
        self._take_stock({key: tuple(tensor.shape) for key, tensor in self._tensors.items()}, {})

    def _map(self) -> None:
        state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        state = next((state[key] for key in ("model", "state_dict") if isinstance(state.get(key), dict)), state)
        self._tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        self._mapped_bytes = 0

    def _stored(self, key: str, rows: slice) -> Tensor:
        if self._mapped_bytes > MAPPED_BYTES:  # mapping unpickles the whole index, so it is not done for every tensor
            self._map()
        part = self._tensors[key] if rows == ALL else self._tensors[key][rows]
        self._mapped_bytes += part.nbytes
        return part


@functools.lru_cache(8)
def _gguf_index(path: Path, stamp: object) -> dict[str, tuple[tuple[int, ...], Any, int]]:
    """Returns each tensor's shape, type and offset. It is kept, since a header with a vocabulary takes seconds."""
    reader = require("gguf").GGUFReader(path)
    index = {}
    for tensor in reader.tensors:
        reshaped = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = reshaped.contents() if reshaped else tensor.shape.tolist()[::-1]
        index[tensor.name] = (tuple(shape), tensor.tensor_type, tensor.data_offset)
    return index


class _GGUF(TensorFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = _gguf_index(path, self._stamp)
        self.shapes = {key: shape for key, (shape, _, _) in self._index.items()}

    def _read(self, key: str, rows: slice) -> Tensor:
        """Dequantises the blocks that hold these rows. A block may span two rows."""
        gguf = require("gguf")
        shape, kind, offset = self._index[key]
        values, size = gguf.GGML_QUANT_SIZES[kind]  # of one block
        width = math.prod(shape[1:])
        start, stop = (row * width for row in rows.indices(shape[0])[:2])
        first, last = start // values, -(-stop // values)
        blocks = np.memmap(self.path, np.uint8, "r", offset + first * size, (last - first, size))
        result = np.empty((len(blocks), values), np.float32)
        step = GGUF_CHUNK // values

        def dequantise(place: int) -> None:
            chunk = np.asarray(blocks[place : place + step]).reshape(1, -1)
            result[place : place + step] = gguf.dequantize(chunk, kind).reshape(-1, values)

        try:
            with ThreadPoolExecutor(own_cores()) as pool:
                list(pool.map(dequantise, range(0, len(blocks), step)))
        except NotImplementedError as error:
            raise self._refusal(f"GGUF's {kind.name}") from error
        return torch.from_numpy(result).flatten()[start - first * values : stop - first * values].view(-1, *shape[1:])


def is_gguf(name: object) -> bool:
    return str(name).lower().endswith(".gguf")


def open_tensors(path: Path) -> TensorFile:
    """Opens a file of the kind that its suffix names."""
    if is_gguf(path):
        return _GGUF(path)
    return _Safetensors(path) if path.suffix.lower() in (".safetensors", ".sft") else _Pickle(path)
