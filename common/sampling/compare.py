"""LoRAs that only some of a job's pictures have: those of --compare, and of a prompts file's `lora` column."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from ..cli import Flags
from ..console import log
from ..errors import UserError
from ..models import hub
from ..models.adapter_files import LORA_FILE, path_of, split_expert, split_scale
from ..models.load import Model, with_student
from ..models.lora import STEP_FILES
from ..models.spec import ModelSpec
from ..models.weights import Lora, read_lora
from ..runtime.hashes import combine
from .flow import check_student
from .prompts import Request
from .shortcuts import Shortcuts

MOST_COMPARED = 64


def compared(given: Sequence[str]) -> list[str]:
    """Returns the LoRAs of --compare as PATH[:SCALE], with each saved step in place of a run's folder."""
    found = []
    for text in given:
        name, _ = split_scale(text, "--compare")
        steps = sorted(Path(name).glob(STEP_FILES)) or sorted(Path(name).glob(Path(STEP_FILES).name))
        found += [f"{step}{text.removeprefix(name)}" for step in steps] or [text]
    if len(found) > MOST_COMPARED:
        raise UserError(f"--compare has {len(found)} LoRAs, which is over the limit of {MOST_COMPARED}: name some")
    return found


def label_of(lora: str) -> str:
    """Returns a short name for PATH[:SCALE]. Many runs call their file lora.safetensors."""
    name, _ = split_expert(split_scale(lora, "--compare")[0])
    path = Path(name)
    label = path.absolute().parent.name if path.name == LORA_FILE else path.name.removesuffix(".safetensors")
    return re.sub(r"^step_0*(?=\d)", "step ", label) + lora.removeprefix(name).replace(":", " x")


class OwnLoras:
    """Reads the LoRAs of a job's requests. It keeps only the last few, since a job may name hundreds."""

    def __init__(self, model: Model) -> None:
        self._model, self._read = model, functools.lru_cache(4)(read_lora)
        self.digests: dict[tuple[str, ...], str] = {}
        self.change_text = False

    def __call__(self, names: Sequence[str]) -> list[Lora]:
        return [self._read(name)._replace(scale=scale) for name, scale in map(split_scale, names)]

    def check(self, requests: Sequence[Request], flags: Flags) -> list[Request]:
        """Refuses a LoRA that does not fit. Returns the requests, with the steps and guidance of a distilled one."""
        students: dict[tuple[str, ...], ModelSpec] = {}
        for names in dict.fromkeys(request.loras for request in requests if request.loras):
            loras = self(names)
            weights = self._model.weights.with_loras(loras)
            self.change_text |= weights.merger.changes_text
            self.digests[names] = combine(weights.lora_digests)[:16]
            if (spec := with_student(self._model.spec, [each.record for each in loras])) != self._model.spec:
                students[names] = spec
                label = " with ".join(map(label_of, names))
                log(f"{label} is distilled, and takes its own {spec.steps} steps and guidance")

        def for_student(request: Request, spec: ModelSpec) -> Request:
            """What the flags gave is replaced, and what a row gave must suit the student."""
            steps = spec.usual_steps if request.steps == flags.steps else request.steps
            guidance = spec.usual_guidance if request.guidance == flags.guidance else request.guidance
            shortcuts = Shortcuts("multistep") if flags.fast else Shortcuts(flags.solver, flags.forecast)
            check_student(spec, steps, shortcuts, guidance, request.true_cfg_scale)
            return request._replace(steps=steps, guidance=guidance)

        return [for_student(each, students[each.loras]) if each.loras in students else each for each in requests]


def columns(given: Sequence[str], model: Model) -> dict[tuple[str, ...], str]:
    """Returns the LoRAs and the label of each column of a comparison. The first has none of those that are compared."""
    names = compared(given)
    found: dict[tuple[str, ...], str] = {(name,): label_of(name) for name in names}
    if not (names and model.record.get("base")):
        return {(): "base", **found}
    own = (name for name, _ in map(split_scale, names) if model.weights.has_lora_of(read_lora(name)))
    step = next(own, None)  # at a scale of 0, it takes the place of the model's own LoRA and adds nothing
    return {(f"{step}:0",): "base", **found} if step else {(): label_of(model.name), **found}


def leave_room(model: Model, requests: Sequence[Request], flags: Flags) -> None:
    """Has a file's FP8 widened if LoRAs are to be merged later, unless the flags accept its rounding."""
    names = {path_of(name) for request in requests for name in request.loras}
    for name in names:
        if not (hub.split(name) or Path(name).exists()):
            raise UserError(f"there is no LoRA at '{name}': give a file, a run's folder or a hub name")
    if names and not (flags.quantize or flags.fp8) and model.in_fp8:
        log("the file's FP8 is widened so that LoRAs can be changed exactly: --quantize fp8 takes half the memory")
        model.keeps_fp8 = False
