"""Reading a transformer's weights from any checkpoint, a few rows at a time."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..console import log, warn
from ..errors import UserError, loading
from ..files import ELIDED
from ..runtime import fsdp
from ..runtime.hashes import hash_tensors, hash_weights
from . import hub
from .adapter_files import Adapter, read_adapter, split_scale
from .checkpoint_files import CheckpointTensors, checkpoint_record, is_checkpoint
from .lora import LORA_FILE, Merger, OriginalNames, lora_keys, lora_record
from .stored import check_config, fetch, model_files, own_record, read_config_file, trained_lora, weights_folder
from .tokens import ENCODER_FOLDERS

MAPPED_BYTES = 256 << 20  # this much is read from a .pt file before it is mapped anew
DIGESTED_MATRICES = 64


def _original_name(key: str) -> str:
    key = re.sub(r"^(module\.|_orig_mod\.)+", "", key)  # left by DDP and torch.compile
    return re.sub(r"\.attn\.(img|txt)_attn_", r".\1_attn_", key)  # diffusers' spelling


class _Lora(NamedTuple):
    adapter: Adapter
    scale: float
    record: dict[str, Any]  # empty for another tool's LoRA
    folder: Path | None  # its run's folder, if it is that run's own file or checkpoint

    def is_of_run(self, other: "_Lora") -> bool:
        """Returns whether both come from one run, perhaps from different steps. Older records have no `run`."""
        if self.folder is not None and self.folder == other.folder:
            return True
        if self.record.get("run") and other.record.get("run"):
            return self.record["run"] == other.record["run"]
        return hash_tensors(self.adapter.tensors) == hash_tensors(other.adapter.tensors)


def _read_lora(name: str | Path, scale: float = 1.0) -> _Lora:
    path = Path(name)
    if not is_checkpoint(path):
        adapter, file = read_adapter(name, ["transformer"]), trained_lora(path)
        return _Lora(adapter, scale, lora_record(file) or {}, file.parent.resolve() if file.name == LORA_FILE else None)
    record = checkpoint_record(path)
    if "base" not in record:
        raise UserError(f"{path} is a checkpoint of a whole model, not of a LoRA: give it as the model")
    checkpoint = CheckpointTensors(path)
    adapter = read_adapter(lora_keys({key: checkpoint.read(key) for key in checkpoint.shapes}, "transformer.{}".format))
    adapter.name = str(name)
    return _Lora(adapter, scale, record, path.resolve().parent.parent)


def _stamp(file: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(FileNotFoundError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class Weights:
    """The tensors of a folder, a file, a checkpoint or a hub repository, under their original names.

    Nothing is read whole. lora: PATH[:SCALE] of those to merge. names: the other spellings that they may use.
    """

    def __init__(self, name: str | Path, lora: Sequence[str | Path] = (), names: OriginalNames = ()) -> None:
        self.name = str(name)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.files: list[Path] = []
        self._places: dict[str, tuple[Path, str]] = {}
        self._mapping: tuple[Path, dict[str, Tensor]] | None = None
        self._mapped_bytes = 0
        self._checkpoint: CheckpointTensors | None = None
        self._stamps: dict[Path, object] = {}
        self._loras: list[_Lora] = []
        with loading("DiT", name):
            self.record = self._open(name)
        given = [_read_lora(*split_scale(str(each))) for each in lora]
        # A LoRA of the model's own run takes the place of the model's, on which it would otherwise be stacked.
        if self._loras and any(map(self._loras[0].is_of_run, given)):
            log(f"a --lora is of the same run as '{name}', so it takes the place of that run's LoRA")
            self._loras = []
        elif self._loras and given:
            log(f"'{name}' is a LoRA itself, and --lora is added to it")
        self._loras += given
        self.merger = Merger([(each.adapter, each.scale) for each in self._loras], self.shapes, names)
        for each in given:
            if "base_digest" in each.record and each.record["base_digest"] != self.base_digest():
                warn(f"the LoRA '{each.adapter.name}' was trained on '{each.record['base']}', which has other weights")

    def _open(self, name: str | Path, is_base: bool = False) -> dict[str, Any]:
        # A pipeline's repository also holds a VAE, text encoders and often the same weights as one file.
        unwanted = ["vae/*", *(f"{folder}*/*" for folder in ENCODER_FOLDERS), "*.bin"]
        wanted = ["transformer/*"] if hub.is_repository(str(name)) and hub.has_part(str(name), "transformer") else ["*"]
        path = fetch(name, allow_patterns=wanted, ignore_patterns=unwanted)
        record = own_record(path)
        if record is None:
            self._open_files(self._find_files(path) if path.is_dir() else [path])
            check_config(config := self.files[0].with_name("config.json"), self.files[0])
            return read_config_file(config)
        if not record.get("base"):
            self._checkpoint = CheckpointTensors(path)
            self.shapes = self._checkpoint.shapes
            return record
        base, cure = record["base"], "give the model as --model, and this as --lora"
        if is_base:
            raise UserError(f"'{self.name}' is a LoRA of '{name}', which is now a LoRA itself: {cure}")
        if hub.is_gone(base) or base.startswith(ELIDED):
            raise UserError(f"'{name}' is a LoRA of '{base}', which has gone: {cure}")
        self._open(base, is_base=True)
        if self.base_digest() != record["base_digest"]:
            raise UserError(f"'{base}' has changed since the LoRA '{name}' was trained on it: {cure}")
        self._loras = [_read_lora(path)]
        return record

    def base_digest(self) -> str:
        """Returns a hash of some rows from all through the model, before any LoRA. A copy in bf16 has the same."""
        matrices = sorted(name for name, shape in self.shapes.items() if len(shape) == 2)
        read = self._checkpoint.read if self._checkpoint else self._read_file
        chosen = matrices[:: len(matrices) // DIGESTED_MATRICES + 1]
        return hash_tensors({name: read(name, slice(1)).bfloat16() for name in chosen})[:12]

    def _open_files(self, files: list[Path]) -> None:
        self.files = files
        self._stamps = {file: _stamp(file) for file in files}
        for file in files:
            for key, shape in self._shapes_in(file).items():
                if (original := _original_name(key)) in self.shapes:
                    raise UserError(f"{key} is in {file} and in {self._places[original][0]}: give one file")
                self.shapes[original], self._places[original] = shape, (file, key)

    @property
    def lora_digests(self) -> list[str]:
        return [hash_tensors(each.adapter.tensors, [each.scale, each.adapter.factors]) for each in self._loras]

    @staticmethod
    def _find_files(folder: Path) -> list[Path]:
        files = model_files(weights_folder(folder))
        if not files:
            saved = sorted(path.parent for path in folder.glob("**/step_*[0-9]/state.json"))
            cure = f"give one of its checkpoints, such as {saved[-1]}" if saved else "check the path"
            raise UserError(f"{folder} holds no finished model: {cure}")
        return files

    @staticmethod
    def _mapped(file: Path) -> dict[str, Tensor]:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return state["model"] if isinstance(state.get("model"), dict) else state

    def _shapes_in(self, file: Path) -> dict[str, tuple[int, ...]]:
        if file.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in self._mapped(file).items()}
        with safe_open(file, "pt") as opened:
            return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118

    def read(self, name: str, rows: slice, device: torch.device | str = "cpu") -> Tensor:
        """Returns some rows of a tensor with the LoRAs merged, which is done on `device`."""
        return self.merger.read(self._checkpoint.read if self._checkpoint else self._read_file, name, rows, device)

    @contextlib.contextmanager
    def _unchanged(self, *files: Path) -> Iterator[None]:
        """Refuses what the block has read if a file was replaced since it was opened, as when training saves."""
        try:
            yield
        finally:
            for file in files:
                if _stamp(file) != self._stamps[file]:
                    raise UserError(f"{file} was replaced while it was being read: run the command again")

    def _read_file(self, name: str, rows: slice) -> Tensor:
        """Maps the file anew as it goes, so that pages already read leave this process's memory."""
        file, key = self._places[name]
        with self._unchanged(file):
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as opened:
                    return opened.get_slice(key)[rows]
            # Mapping a .pt file unpickles its whole index, so that is not done for every tensor.
            if not self._mapping or self._mapping[0] != file or self._mapped_bytes > MAPPED_BYTES:
                self._mapping, self._mapped_bytes = (file, self._mapped(file)), 0
            part = self._mapping[1][key][rows]
            self._mapped_bytes += part.nbytes
            return part

    def digest(self, config: Any) -> str:
        """Returns the hash of the weights, LoRAs and config that identifies this model to an engine."""
        others = [*self.lora_digests, *([self._checkpoint.checksum] if self._checkpoint else [])]
        fields = dataclasses.asdict(config)
        with self._unchanged(*self.files):
            return hash_weights(self.files, [fields, others] if others else fields)

    def check_fits(self, model: torch.nn.Module) -> int:
        """Refuses a model of other shapes, except that it may have more input channels. Returns how many more."""
        wanted = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        have, want = self.shapes.get("img_in.weight", ()), wanted.get("img_in.weight", ())
        extra = want[1] - have[1] if len(want) == 5 and have[:1] + have[2:] == want[:1] + want[2:] else 0
        found = self.shapes | ({"img_in.weight": want} if extra > 0 else {})
        problems = [
            f"{key} is {found.get(key, 'absent')} in the checkpoint and {wanted.get(key, 'absent')} in the model"
            for key in {**wanted, **found}
            if found.get(key) != wanted.get(key)
        ]
        if problems:
            raise UserError(
                f"'{self.name}' does not fit the model in {len(problems)} tensors: {'; '.join(problems[:6])}"
            )
        return extra

    def load_into(self, model: torch.nn.Module) -> None:
        """Fills the model with these weights. Extra input channels start at zero."""
        extra = self.check_fits(model)
        device = fsdp.local(next(model.parameters())).device

        def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
            part = self.read(name, rows, device)
            return torch.nn.functional.pad(part, (0, 0) * 3 + (0, extra)) if extra and name == "img_in.weight" else part

        fsdp.fill(model, source)
        if extra:
            own = self.shapes["img_in.weight"][1]
            log(f"img_in.weight inflated with zeros from {own} to {own + extra} input channels")
        log(f"loaded {sum(p.numel() for p in model.parameters()):,} parameters from {self.name}")
