"""Reading a transformer's weights from any checkpoint, a few rows at a time."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..console import log, warn
from ..errors import UserError, loading
from ..files import ELIDED, header_json
from ..runtime import fsdp
from ..runtime.hashes import hash_tensors, hash_weights
from . import hub
from .adapter_files import LORA_FILE, Adapter, read_adapter, split_expert, split_scale
from .checkpoint_files import CheckpointTensors, checkpoint_record, is_checkpoint
from .experts import EXPERTS, ExpertTensors, expert_of_weights, for_experts, prefixed, split_prefix
from .key_names import OTHER_PARTS, Renamed, Rule, Shapes, rules, shapes_of
from .lora import RECORD_KEY, STEP_FILES, Merger, are_lora_keys, lora_keys, lora_record, names_in, run_folder
from .plain_lora import PlainLora
from .stored import check_config, fetch_weights, model_files, own_record, read_config_file, trained_lora, weights_folder
from .tensor_files import TensorFile, open_tensors

DIGESTED_MATRICES = 64
DIT_NAMES = rules({r"(double_blocks\.\d+)\.((?:img|txt)_attn_\w+)": r"\1.attn.\2"})  # diffusers' spelling


def _dit_shapes(files: Sequence[TensorFile]) -> Shapes:
    """Returns the shapes in a DiT's files, which may be all that tells its config, under our names."""
    shapes = {key: shape for file in files for key, shape in file.shapes.items() if not key.startswith(OTHER_PARTS)}
    wrappers = r"^(module\.|_orig_mod\.|model\.|diffusion_model\.)+|(?<=\.)attn\.(?=(img|txt)_attn_)"
    return {re.sub(wrappers, "", key): shape for key, shape in shapes.items()}


class Lora(NamedTuple):
    adapter: Adapter
    scale: float
    record: dict[str, Any]  # empty for another tool's LoRA
    folder: Path | None  # its run's folder, if it is that run's own file or checkpoint

    def is_of_run(self, other: "Lora") -> bool:
        """Returns whether both come from one run, perhaps from different steps. Older records have no `run`."""
        if self.folder is not None and self.folder == other.folder:
            return True
        if self.record.get("run") and other.record.get("run"):
            return self.record["run"] == other.record["run"]
        return hash_tensors(self.adapter.tensors) == hash_tensors(other.adapter.tensors)


def read_lora(name: str | Path | Mapping[str, Tensor], scale: float = 1.0) -> Lora:
    if isinstance(name, Mapping):
        return Lora(read_adapter(name), scale, {}, None)
    name, expert = split_expert(str(name))
    path = Path(name)
    if not is_checkpoint(path):
        adapter, file = read_adapter(name, ["transformer"]), trained_lora(path)
        adapter.expert = expert
        folder = run_folder(file).resolve() if file.name == LORA_FILE or file.absolute().match(STEP_FILES) else None
        half = {"expert": header_json(file, RECORD_KEY).get("expert")}  # the run's own record is of both
        return Lora(adapter, scale, record | half if (record := lora_record(file)) else {}, folder)
    record = checkpoint_record(path)
    if "base" not in record:
        raise UserError(f"{path} is a checkpoint of a whole model, not of a LoRA: give it as the model")
    if record.get("holds") or record.get("partial"):
        file = path.parent.parent / STEP_FILES.replace("*", path.name.removeprefix("step_"))
        raise UserError(f"{path} lacks the LoRAs or the alphas that its run began with: give {file}")
    checkpoint = CheckpointTensors(path)
    adapter = read_adapter(lora_keys({key: checkpoint.read(key) for key in checkpoint.shapes}))
    adapter.name, adapter.expert = name, expert
    return Lora(adapter, scale, record, path.resolve().parent.parent)


def _check_whole(loras: Sequence[Lora], why: str) -> None:
    """Refuses LoRAs that are together only one expert's half of a run."""
    experts = {split_prefix(name)[0] for each in loras for name in each.adapter.updates} - {""}
    if len(experts) == 1 and any(each.record.get("expert") for each in loras):
        raise UserError(f"'{loras[0].adapter.name}' is one expert's half of {why}: give the other's file too")


def _without_held(loras: Sequence[Lora]) -> list[Lora]:
    """Leaves out the LoRAs that a distilled one among them holds, since they would count twice."""
    students = [each for each in loras if each.record.get("student")]
    _check_whole(students, "a distilled LoRA")
    halves = sorted(str(each.record.get("expert")) for each in students)
    if students[1:] and not (halves == list(EXPERTS) and students[0].is_of_run(students[1])):
        raise UserError("two of the LoRAs are distilled, and their changes would add up: leave out one")
    digests, runs = zip(*marks) if students and (marks := students[0].record["holds"]) else ((), ())
    kept = []
    for each in loras:
        if digests and hash_tensors(each.adapter.tensors) in digests:
            warn(f"'{each.adapter.name}' and its scale are not applied: the distilled LoRA holds it already")
        elif each.record.get("run") in set(runs) - {None}:
            raise UserError(
                f"the distilled LoRA holds another step of '{each.adapter.name}': leave one out, or distil again"
            )
        else:
            kept.append(each)
    return kept


class Weights:
    """The tensors of a folder, a file, a checkpoint or a hub repository, under the model's own names.

    Nothing is read whole. lora: PATH[:SCALE] of those to merge. transformers: weights to read in place of the model's.
    rename: finds a transformer's tensors in its files, whose names are otherwise our DiT's.
    names, denoisers: as the family's.
    """

    def __init__(
        self,
        name: str | Path,
        lora: Sequence[str | Path] = (),
        transformers: Sequence[str] = (),
        rename: Callable[..., Renamed] | None = None,
        names: Sequence[Rule] = DIT_NAMES,
        denoisers: Sequence[str] = ("transformer",),
    ) -> None:
        self.name = str(name)
        self.files: list[TensorFile] = []
        self._rename = rename or (lambda files, **_: Renamed(files, _dit_shapes(files), DIT_NAMES))
        self._loras: list[Lora] = []
        self._source, self._denoisers = " and ".join(transformers) or name, denoisers
        given = [read_lora(*split_scale(str(each))) for each in lora]  # before the far larger weights are fetched
        with loading("transformer" if transformers else "DiT", self._source):
            self.record = self._open_replaced(Path(name), transformers) if transformers else self._open([str(name)])
        self._names, self._log_once = prefixed(names) if denoisers[1:] else names, functools.cache(log)
        self._add(given, checked=[*self._loras, *given] if transformers else given)

    def _assigned(self, lora: Lora) -> Lora:
        """Gives a LoRA to its expert, in a model of two."""
        if self._denoisers[1:]:
            return lora._replace(adapter=for_experts(lora.adapter, lora.record.get("expert")))
        if lora.adapter.expert:
            raise UserError(f"this model has no experts: leave out @{lora.adapter.expert} after '{lora.adapter.name}'")
        return lora

    def _add(self, given: Sequence[Lora], checked: Sequence[Lora]) -> None:
        """Adds LoRAs, and warns of those among `checked` that were trained on other weights."""
        # A LoRA of the model's own run takes the place of the model's, on which it would otherwise be stacked.
        own, given = (list(map(self._assigned, each)) for each in (self._loras, given))
        if same := list(filter(self.has_lora_of, given)):
            _check_whole(same, f"the run '{self.name}', whose LoRA it replaces")
            self._log_once(f"a LoRA is of the same run as '{self.name}', so it takes the place of that run's LoRA")
            own = own[1:]
        self._loras = _without_held([*own, *given])
        if given and own and self.record.get("base") and self._loras[1:] and self._loras[0] is own[0]:
            self._log_once(f"'{self.name}' is a LoRA itself, and --lora is added to it")
        digests = [hash_tensors(each.adapter.tensors) for each in self._loras] if self._loras[1:] else []
        if len(set(digests)) < len(digests):
            warn("one LoRA is given twice, so its scales add up")
        self.merger = Merger([(each.adapter, each.scale) for each in self._loras], self.shapes, self._names)
        for each in checked:
            if "base_digest" in each.record and each.record["base_digest"] != self.base_digest():
                warn(f"the LoRA '{each.adapter.name}' was trained on '{each.record['base']}', which has other weights")

    def has_lora_of(self, other: Lora) -> bool:
        """Returns whether the model is a LoRA's run, and `other` is of that run."""
        return bool(self._loras and self.record.get("base")) and self._loras[0].is_of_run(other)

    def with_loras(self, loras: Sequence[Lora]) -> "Weights":
        """Returns these weights with some more LoRAs. They share their files."""
        other = copy.copy(self)
        other._add(loras, checked=loras)
        return other

    def _open_files(self, name: str, is_base: bool) -> list[TensorFile]:
        path = fetch_weights(name)
        files = list(map(open_tensors, self._find_files(path) if path.is_dir() else [path]))
        if is_base and are_lora_keys(files[0].shapes):
            raise UserError(f"'{name}' is a LoRA, and no transformer: give it as --lora")
        self.files += files
        return files

    def _checked(self, name: str, files: Sequence[TensorFile], **options: str) -> Renamed:
        tensors = self._rename(files, **options)
        tensors.check(name, "model")
        return tensors

    def _open_experts(self, names: Sequence[str], first: Sequence[TensorFile], is_base: bool) -> ExpertTensors:
        """Reads a model of ours, whose files hold both, a pipeline's two folders, or a file for each."""
        if not names[1:] and all(split_prefix(key)[0] for file in first for key in file.shapes):
            return ExpertTensors([self._checked(names[0], first, prefix=f"{each}.") for each in EXPERTS])
        if not names[1:] and (hub.is_weights_file(names[0]) or Path(names[0]).name == self._denoisers[1]):
            raise UserError("this model has two experts: give --transformer twice, the high noise's file first")
        is_reversed = any(expert_of_weights(name) == other for name, other in zip(names, reversed(EXPERTS)))
        if names[1:] and (is_reversed or names[0] == names[1]):
            raise UserError("give the high noise's file as the first --transformer, and the low noise's as the second")
        if names[1:]:
            log(f"the high noise's expert is '{names[0]}', and the low noise's '{names[1]}'")
        whole = names[0] if hub.split(names[0]) else os.path.abspath(names[0])
        second = names[1] if names[1:] else f"{re.sub('(/transformer)?/*$', '', whole)}/{self._denoisers[1]}"
        return ExpertTensors([self._checked(names[0], first), self._checked(second, self._open_files(second, is_base))])

    def _open(self, names: Sequence[str], is_base: bool = False) -> dict[str, Any]:
        if len(names) > len(self._denoisers):
            raise UserError(f"--transformer is given {len(names)} times, and this model has {len(self._denoisers)}")
        name, path = names[0], fetch_weights(names[0])
        record = own_record(path)
        if record is None:
            files = self._open_files(name, is_base)
            self._tensors: Renamed | ExpertTensors | CheckpointTensors = (
                self._open_experts(names, files, is_base) if self._denoisers[1:] else self._checked(name, files)
            )
            check_config(config := files[0].path.with_name("config.json"), files[0].path)
            return read_config_file(config)
        if not record.get("base"):
            self._tensors = CheckpointTensors(path)
            return record
        bases, cure = names_in(record["base"]), "give the model as --model, and this as --lora"
        if hub.is_weights_file(bases[0]):
            cure = "give that file's place as --transformer"
        if is_base:
            raise UserError(f"'{self.name}' needs a whole model, and '{name}' is a LoRA itself: {cure}")
        for base in (base for base in bases if hub.is_gone(base) or base.startswith(ELIDED)):
            raise UserError(f"'{name}' is a LoRA of '{base}', which has gone: {cure}")
        self._open(bases, is_base=True)
        if self.base_digest() != record["base_digest"]:
            raise UserError(f"'{' or '.join(bases)}' has changed since the LoRA '{name}' was trained on it: {cure}")
        self._loras = [read_lora(path)]
        return record

    def _open_replaced(self, model: Path, transformers: Sequence[str]) -> dict[str, Any]:
        """Opens `transformers`. A LoRA's run keeps its LoRA, and only its base is replaced."""
        self._open(transformers, is_base=True)
        record = own_record(model) or {}
        self._loras = [read_lora(model)] if record.get("base") else []
        return record

    @property
    def shapes(self) -> Shapes:
        return self._tensors.shapes

    def base_digest(self) -> str:
        """Returns a hash of some rows from all through the model, before any LoRA. A copy in bf16 has the same."""
        matrices = sorted(name for name, shape in self.shapes.items() if len(shape) == 2)
        chosen = matrices[:: len(matrices) // DIGESTED_MATRICES + 1]
        return hash_tensors({name: self._tensors.read(name, slice(1)).bfloat16() for name in chosen})[:12]

    @property
    def lora_digests(self) -> list[str]:
        return [hash_tensors(each.adapter.tensors, [each.scale, each.adapter.factors]) for each in self._loras]

    @property
    def lora_marks(self) -> list[list[str | None]]:
        """Returns what tells each LoRA, whatever its scale: a hash of its tensors, and its run if it is ours."""
        return [[hash_tensors(each.adapter.tensors), each.record.get("run")] for each in self._loras]

    def as_plain_lora(self) -> PlainLora:
        return self.merger.as_plain_lora(self._tensors.read, self.shapes)

    @staticmethod
    def _find_files(folder: Path) -> list[Path]:
        files = model_files(weights_folder(folder))
        if not files:
            saved = sorted(path.parent for path in folder.glob("**/step_*[0-9]/state.json"))
            cure = f"give one of its checkpoints, such as {saved[-1]}" if saved else "check the path"
            raise UserError(f"{folder} holds no finished model: {cure}")
        return files

    def read(self, name: str, rows: slice, device: torch.device | str = "cpu") -> Tensor:
        """Returns some rows of a tensor with the LoRAs merged, which is done on `device`."""
        return self.merger.read(self._tensors.read, name, rows, device)

    def digest(self, config: Any) -> str:
        """Returns the hash of the weights, LoRAs and config that identifies this model to an engine."""
        checksums = [self._tensors.checksum] if isinstance(self._tensors, CheckpointTensors) else []
        others, fields = [*self.lora_digests, *checksums], dataclasses.asdict(config)
        with contextlib.ExitStack() as stack:
            for file in self.files:
                stack.enter_context(file.unchanged())
            return hash_weights([file.path for file in self.files], [fields, others] if others else fields)

    def check_fits(self, wanted: Shapes) -> int:
        """Refuses a model of other shapes, except that it may have more input channels. Returns how many more."""
        have, want = self.shapes.get("img_in.weight", ()), wanted.get("img_in.weight", ())
        extra = want[1] - have[1] if len(want) == 5 and have[:1] + have[2:] == want[:1] + want[2:] else 0
        found = dict(self.shapes) | ({"img_in.weight": want} if extra > 0 else {})
        problems = [
            f"{key} is {found.get(key, 'absent')} in the checkpoint and {wanted.get(key, 'absent')} in the model"
            for key in {**wanted, **found}
            if found.get(key) != wanted.get(key)
        ]
        if problems:
            raise UserError(
                f"'{self._source}' does not fit the model in {len(problems)} tensors: {'; '.join(problems[:6])}"
            )
        return extra

    @property
    def in_fp8(self) -> dict[str, torch.dtype]:
        """Returns the type of each tensor that a file has in FP8, and that no LoRA changes."""
        stored = {} if isinstance(self._tensors, CheckpointTensors) else self._tensors.in_fp8
        return {name: dtype for name, dtype in stored.items() if not self.merger.changes(name)}

    def read_fp8(self, name: str, rows: slice) -> tuple[Tensor, Tensor]:
        assert not isinstance(self._tensors, CheckpointTensors)
        return self._tensors.read_fp8(name, rows)

    @contextlib.contextmanager
    def source(self, wanted: Shapes, device: torch.device) -> Iterator[fsdp.Source]:
        """Yields what fills a model of these shapes, and merges on `device`. Extra input channels start at zero."""
        extra = self.check_fits(wanted)

        def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
            part = self.read(name, rows, device)
            return torch.nn.functional.pad(part, (0, 0) * 3 + (0, extra)) if extra and name == "img_in.weight" else part

        yield source
        if extra:
            own = self.shapes["img_in.weight"][1]
            log(f"img_in.weight inflated with zeros from {own} to {own + extra} input channels")
        log(f"loaded {sum(map(math.prod, wanted.values())):,} parameters from {self._source}")

    def load_into(self, model: torch.nn.Module) -> None:
        with self.source(shapes_of(model), fsdp.local(next(model.parameters())).device) as source:
            fsdp.fill(model, source)
