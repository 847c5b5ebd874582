"""From the flags of distill_dit.py to a run at step 0, or to its plan and its cost."""

from pathlib import Path

import torch

from ..cli import Flags
from ..console import log
from ..data.order import Order
from ..errors import UserError
from ..models.load import Model, open_model, without_downloads
from ..models.planner import dry_run_budget
from ..runtime import ranks
from ..runtime.devices import DTYPES
from ..sampling.flow import Flow
from ..sampling.prompts import check_text
from ..training import lora
from ..training.dry_run import encoder_stays
from ..training.objective import Loss
from ..training.plan import RunDefaults
from ..training.run import Run
from ..training.setup import assemble, make_planner
from . import report
from .prompts import PromptSet
from .teacher import GROUP, USES, batch_of, student_spec, teacher_sigmas

ASSUMED_SPEED = 400e12  # operations a second, which is 40% of an H100's peak
# The trainer's flags that distilling does not offer, with the values that it gives them.
FIXED = {"lora_targets": lora.EVERY_LAYER, "timesteps": "uniform", "caption_dropout": 0.0, "token_drop": 0.0}
FIXED |= {"optimizer": "adamw", "decay": 0.8, "weight_decay": 0.0, "grad_clip": 1.0, "ema": 0.9999}
FIXED |= dict.fromkeys(("warmup_steps", "shift", "t5_len", "repa", "quality", "reshard_after_forward"))
FIXED |= dict.fromkeys(("init_lora", "lora_start", "lora_alpha", "shuffle_tags"))
FIXED |= {"fused_kernels": False, "plain_start": False, "preview_prompt": ()}


def _open(flags: Flags, device: torch.device | str = "cpu") -> tuple[Model, PromptSet, Order, Flow, Flow]:
    """Returns the model, its prompts and their order, and the flows of the teacher and of the student."""
    model = open_model(flags.model, None, flags.lora, **flags.pick("transformer text_encoder vae vae_config t5 clip"))
    model.check_files()
    model.check_parts()
    if model.spec.is_distilled:
        raise UserError("this model or its LoRA is distilled already: give the model that it was made from")
    vae = model.spec.vae_on_meta(torch.float32) if flags.dry_run else model.load_vae(device)
    prompts = PromptSet(flags, model, vae)
    negative = model.family.negative_prompt(model.spec, int(prompts.edits))
    negative = check_text(negative if flags.negative_prompt is None else flags.negative_prompt)
    guidance = model.spec.usual_guidance if flags.guidance is None else flags.guidance
    _, *second = Flow(model.family, model.config, model.spec).scales(guidance, flags.guidance_2)
    spec = prompts.spec.replace(guidance=guidance, guidance_2=next(iter(second), None), negative_prompt=negative)
    teacher = Flow(model.family, model.config, spec)
    if flags.negative_prompt and teacher.usual_branches == 1:
        raise UserError("--negative-prompt does not apply: the teacher runs none at this --guidance")
    extent = max(prompts.buckets, key=lambda extent: len(prompts.buckets[extent]))
    spec = student_spec(teacher, flags.sample_steps, extent).replace(
        text_only=spec.takes_references and not prompts.edits
    )
    student = Flow(model.family, model.config, spec)
    order = Order(prompts, flags.batch, flags.seed, prompts.held_out(flags.val_samples))
    return model, prompts, order, teacher, student


def set_up(flags: Flags, world: ranks.World, loss: Loss) -> Run:
    """Returns a run at step 0."""
    defaults = RunDefaults(flags)
    ranks.on_rank_zero(lambda: report.check_out(Path(flags.out)))
    model, prompts, order, teacher, student = _open(flags, world.device)
    model.check_vae()
    model.weights.merger.check_clip(bool(model.config.pooled_dim))
    model.weights.as_plain_lora()  # this refuses a LoRA that the result could not hold
    ranks.on_rank_zero(lambda: lora.keep_checkpoint(model, flags))
    return assemble(flags, world, defaults, model, student, prompts, order, loss, teacher)


def forward_passes(teacher: Flow, steps: int, sample_steps: int, batch: int, recomputed: float) -> float:
    """Returns a run's arithmetic in forward passes of one sample. `recomputed` is a share of the blocks."""
    sigmas = teacher_sigmas([1 - step / sample_steps for step in range(sample_steps + 1)], 1)
    drawing = (len(sigmas) - 1) * teacher.usual_branches
    drawn = max(map(batch_of, range(max(steps - GROUP * USES, 1), steps + 1)))
    return batch * (drawn * drawing + steps * sample_steps * (2 + recomputed))


def log_start(flags: Flags, order: Order, student: Flow, teacher: Flow) -> None:
    trained, held = (sum(map(len, batches)) for batches in (order.buckets, order.validation))
    log(f"prompts: {trained:,} to learn from, and {held} held out for the report")
    log(f"training steps: {flags.steps:,} of batch {flags.batch}, from a teacher at guidance {teacher.spec.guidance:g}")
    log(f"the student's sigmas: {', '.join(f'{sigma:.3g}' for sigma in student.spec.sigmas or ())}")


def print_plan(flags: Flags) -> None:
    """Prints the plan and the arithmetic of a run on --world-size ranks."""
    flags = without_downloads(flags)
    model, prompts, order, teacher, student = _open(flags)
    log_start(flags, order, student, teacher)
    dtype, budget = DTYPES.get(flags.dtype, torch.bfloat16), dry_run_budget(flags.gpu_memory)
    planner = make_planner(flags, model, student, prompts, order, flags.world_size, dtype)
    memory = planner.choose(budget, encoder_stays(planner, prompts))
    planner.describe(memory, budget)
    passes = forward_passes(teacher, flags.steps, flags.sample_steps, flags.batch, memory.recomputed / planner.depth)
    tokens = student.tokens(planner.work.extent) * (2 if prompts.edits and model.spec.editing else 1)
    flops = passes * model.config.flops(tokens, planner.work.text)
    log(f"{flops / 1e15:,.1f} PFLOP, which take {flops / ASSUMED_SPEED / 3600:,.1f} GPU-hours at 400 TFLOP/s")
