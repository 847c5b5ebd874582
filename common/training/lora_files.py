"""A run's LoRA as files that other tools load: one for each saved step, and the last once more.

A LoRA of two experts also gets a file for each.
"""

import collections
import json
import re
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError
from ..files import elided, header_json, not_ours, write_json
from ..models.adapter_files import LOCAL_RECORD
from ..models.experts import EXPERTS, of_expert
from ..models.lora import RECORD_KEY, STEP_FILES, expert_file, names_in, save_lora
from ..runtime import fsdp, ranks
from .config import some_samples
from .lora import LoraLinear
from .objective import DENOISER
from .run import Run, count_pictures

COMMONEST = 50  # words or tags of the captions, in the header
FILLERS = "a an and are as at by for from in is it its of on or the to with"  # managers would offer them as triggers


def step_file(out: Path, step: int) -> Path:
    return out / STEP_FILES.replace("*", f"{step:09d}")


def check_step_files(out: Path, steps: range, run_id: str) -> None:
    """Refuses, before any step, a file that these steps might replace and that is not this run's."""
    patterns = [STEP_FILES, *(str(expert_file(Path(STEP_FILES), each)) for each in EXPERTS)]
    for path in (path for pattern in patterns for path in out.glob(pattern)):
        number = path.stem.partition("step_")[2]
        if (
            number.isdecimal()
            and int(number) in steps
            and (found := header_json(path, RECORD_KEY).get("run")) != run_id
        ):
            raise UserError(f"{path} is from another run: move it, or use another --out") if found else not_ours(path)


def _commonest(run: Run) -> dict[str, int]:
    """Counts tags in captions that are lists of them, and words in the others."""
    dataset, counts = run.texts.dataset, collections.Counter[str]()
    for caption in dataset.captions(some_samples(dataset)) if dataset.captioned else ():
        tags = [tag.strip() for tag in caption.split(",")]
        is_list = len(tags) > 2 and all(len(tag.split()) <= 4 for tag in tags)
        counts.update(dict.fromkeys(filter(None, tags if is_list else re.findall(r"\w[\w'-]*", caption)), 1))
    return dict([each for each in counts.most_common() if each[0].lower() not in FILLERS.split()][:COMMONEST])


def _for_managers(run: Run, record: dict[str, Any], step: int, rank: int) -> dict[str, str]:
    """Returns the recipe under kohya's keys and those of Stability's ModelSpec, which LoRA managers read."""
    flags, (_, height, width) = run.flags, run.flow.spec.shape
    version, architecture = run.flow.family.lora_labels or [run.flow.family.name] * 2
    base = ", ".join(map(elided, names_in(record["base"])))
    kohya: dict[str, Any] = {"output_name": Path(flags.out).resolve().name, "sd_model_name": base}
    kohya |= {"base_model_version": version, "network_module": "networks.lora", "seed": flags.seed}
    kohya |= {"network_dim": rank, "network_alpha": rank, "steps": step, "max_train_steps": flags.steps}
    kohya |= {"epoch": step // run.order.steps_per_epoch, "total_batch_size": flags.batch, "optimizer": flags.optimizer}
    kohya |= {"learning_rate": run.plan.lr, "lr_warmup_steps": run.plan.warmup_steps, "resolution": (width, height)}
    kohya |= {"num_train_images": count_pictures(run, run.order.buckets), "caption_dropout_rate": flags.caption_dropout}
    if flags.lora_alpha:
        kohya["training_comment"] = f"trained with an alpha of {flags.lora_alpha:g}, which is folded into the matrices"
    kohya["tag_frequency"] = json.dumps({"captions": _commonest(run)}, ensure_ascii=False)
    spec = {"sai_model_spec": "1.0.0", "architecture": f"{architecture}/lora", "title": kohya["output_name"]}
    spec |= {"implementation": "diffusion-stages", "resolution": f"{width}x{height}"}
    return {f"{prefix}{k}": str(v) for prefix, keys in (("ss_", kohya), ("modelspec.", spec)) for k, v in keys.items()}


def write_lora(run: Run, path: Path, record: dict[str, Any], step: int) -> None:
    """Writes the EMA, with its alphas folded in and with any LoRAs that were merged into the base. All ranks call."""
    trained = {name: fsdp.gather(each).cpu() for name, each in run.optimizer.average(f"{DENOISER}.").items()}
    record = record | {"pipeline": record["pipeline"] | {"step": step}}

    def write() -> None:
        assert run.init
        plain, family = run.init.weights.as_plain_lora(), run.flow.family
        for name, layer in run.model[DENOISER].named_modules():
            if isinstance(layer, LoraLinear):
                up, down = (trained[f"{name}.lora_{half}.default.weight"] for half in "BA")
                plain.add(name, layer.scale * up, down)
        dtype = torch.float32 if run.flags.dtype == "fp32" else torch.bfloat16
        tensors = {key: each.to(dtype) for key, each in plain.tensors(family.lora_name, family.encoders).items()}
        rank = max(len(each) for key, each in tensors.items() if ".lora_A." in key)
        notes = _for_managers(run, record, step, rank)
        write_json(Path(run.flags.out) / LOCAL_RECORD, record)
        for expert in EXPERTS if family.has_experts else ():  # before the whole, whose presence says that all is saved
            save_lora(expert_file(path, expert), of_expert(tensors, expert), record | {"expert": expert}, notes)
        save_lora(path, tensors, record, notes)

    ranks.on_rank_zero(write)
