"""What a finished run leaves in --out: its model or its LoRA, beside whatever the user keeps there."""

import re
from pathlib import Path
from typing import Any

from ..cli import Flags, model_name
from ..console import log
from ..errors import UserError
from ..files import check_own_json, header_json, not_ours, read_json
from ..models.adapter_files import LOCAL_RECORD, LORA_FILE
from ..models.experts import EXPERTS
from ..models.load import open_model
from ..models.lora import RECORD_KEY, as_base, expert_file
from ..models.save import MODEL_FILES, model_record, save_weights
from ..runtime.hashes import combine
from .checkpoints import has_checkpoints
from .lora_files import write_lora
from .objective import DENOISER
from .reporting import METRICS_FILE, check_metrics_file
from .run import Run


def check_out(flags: Flags) -> None:
    """Refuses, before any work, an --out in which the run would replace what it did not write."""
    out = Path(flags.out)
    check_metrics_file(out / METRICS_FILE)
    model, lora = out / "model", out / LORA_FILE
    check_own_json(out / LOCAL_RECORD, "base_digest")
    if model.is_file():
        raise not_ours(model)
    loras = [lora, *(expert_file(lora, each) for each in EXPERTS)]
    results = loras if flags.lora_rank else [path for path in model.glob("*") if re.fullmatch(MODEL_FILES, path.name)]
    for result in filter(Path.exists, results):
        if not has_checkpoints(out / "checkpoints"):
            raise UserError(f"{result} exists and has no checkpoint to resume from: use another --out")
        if result in loras and not header_json(result, RECORD_KEY):
            raise not_ours(result)
        if result.name == "config.json" and "format_version" not in read_json(result):
            raise not_ours(result)


def describe_model(run: Run) -> dict[str, Any]:
    """Returns the record that makes a model of a checkpoint, or of a LoRA."""
    fields = run.flow.family.store_config(run.flow.config)
    if run.flags.lora_rank and run.init:
        run_id = run.defaults.run_id or combine([], [run.identity, run.adjustable_flags()])[:12]
        fields |= {
            "base": as_base(str(model_name(each)) for each in run.init.bases),
            "base_digest": run.identity["the LoRA's base"],
            "run": run_id,
        }
        fields |= {"student": True, "holds": run.init.weights.lora_marks} if run.teacher else {}
        fields |= {"partial": True} if run.flags.init_lora or run.flags.lora_alpha else {}  # of its checkpoints
    return model_record(fields, run.flow.spec.replace(step=run.flags.steps))


def describe_run(run: Run) -> dict[str, Any]:
    """Returns what a checkpoint's state.json says about the run."""
    record = run.defaults.to_record(run.flow.spec, run.flow.config.hidden_size)
    return record | {"model": describe_model(run), "recipe": run.adjustable_flags(), "updates": run.optimizer.updates}


def is_saved(run: Run) -> bool:
    """Returns whether --out holds the model or the LoRA of the run's last step already."""
    out = Path(run.flags.out)
    try:
        record = open_model(out / LORA_FILE if run.flags.lora_rank else out / "model").weights.record
    except UserError:  # it is missing or damaged, or does not know where its base is
        return False
    is_placed = record.get("base") == describe_model(run).get("base")
    halves = EXPERTS if run.flags.lora_rank and run.flow.family.has_experts else ()
    is_placed &= all(expert_file(out / LORA_FILE, each).exists() for each in halves)
    return is_placed and record.get("pipeline", {}).get("step") == run.flags.steps


def save_model(run: Run) -> None:
    """Saves the EMA, with the spec that sampling needs."""
    out = Path(run.flags.out)
    if not run.flags.lora_rank:
        average = run.optimizer.average(f"{DENOISER}.")
        fields = run.flow.family.store_config(run.flow.config)
        save_weights(out / "model", fields, average, run.flow.spec.replace(step=run.flags.steps))
        log(f"the model is in {out / 'model'}")
        return
    write_lora(run, out / LORA_FILE, describe_model(run), run.flags.steps)
    log(f"the LoRA is in {out / LORA_FILE}")
    if run.flow.family.has_experts:
        log(f"for other tools, its halves are {' and '.join(str(expert_file(out / LORA_FILE, x)) for x in EXPERTS)}")
