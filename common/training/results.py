"""What a finished run leaves in --out: its model or its LoRA, beside whatever the user keeps there."""

import re
from pathlib import Path
from typing import Any

from ..cli import model_name
from ..console import log
from ..errors import UserError
from ..files import header_json, not_ours, read_json
from ..models.descriptions import model_files
from ..models.dit_files import Weights
from ..models.known import family_of
from ..models.lora_weights import LORA_FILE, RECORD_KEY, lora_keys, save_lora
from ..models.model_writer import MODEL_FILES, model_record
from ..models.settings import Settings
from ..runtime import fsdp, ranks
from ..runtime.hashes import combine
from .checkpoints import has_checkpoints
from .flags import Flags
from .metrics import METRICS_FILE, check_metrics_file
from .objective import DENOISER
from .run import Run


def check_out(flags: Flags) -> None:
    """Refuses, before any work, an --out in which the run would replace what it did not write."""
    out = Path(flags.out)
    check_metrics_file(out / METRICS_FILE)
    model, lora = out / "model", out / LORA_FILE
    if model.is_file():
        raise not_ours(model)
    results = [lora] if flags.lora_rank else [path for path in model.glob("*") if re.fullmatch(MODEL_FILES, path.name)]
    for result in filter(Path.exists, results):
        if not has_checkpoints(out / "checkpoints"):
            raise UserError(f"{result} exists and has no checkpoint to resume from: use another --out")
        if result == lora and not header_json(lora, RECORD_KEY):
            raise not_ours(lora)
        if result.name == "config.json" and "format_version" not in read_json(result):
            raise not_ours(result)


def _settings(run: Run) -> Settings:
    return run.settings.but(least_shift=run.objective.flow.least_shift, step=run.flags.steps)


def describe_model(run: Run) -> dict[str, Any]:
    """Returns the record that makes a model of a checkpoint, or of a LoRA."""
    fields = run.family.record(run.config)
    if run.flags.lora_rank:
        init = str(run.flags.init)
        run_id = run.lasting.run_id or combine([], [run.identity(), run.adjustable_flags()])[:12]
        fields = fields | {"base": model_name(init), "base_digest": Weights(init).base_digest(), "run": run_id}
    return model_record(fields, _settings(run))


def is_saved(run: Run) -> bool:
    """Returns whether --out holds the model or the LoRA of the run's last step already."""
    out = Path(run.flags.out)
    if run.flags.lora_rank:
        record = header_json(out / LORA_FILE, RECORD_KEY)
    else:
        is_whole = (out / "model/config.json").exists() and model_files(out / "model")
        record = read_json(out / "model/config.json") if is_whole else {}
    return record.get("pipeline", {}).get("step") == run.flags.steps


def save_model(run: Run) -> None:
    """Saves the EMA, with the settings that sampling needs."""
    out = Path(run.flags.out)
    average = run.optimizer.average(f"{DENOISER}.")
    if not run.flags.lora_rank:
        run.family.save(out / "model", run.config, average, _settings(run))
        log(f"the model is in {out / 'model'}")
        return
    record = describe_model(run)
    tensors = {name: fsdp.gather(tensor).cpu().contiguous() for name, tensor in average.items()}
    ranks.on_first(lambda: save_lora(out / LORA_FILE, lora_keys(tensors, family_of(record, out)), record))
    log(f"the LoRA is in {out / LORA_FILE}")
