"""What a run is asked to do. train_dit.py's --help explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..runtime import slurm


@dataclass(frozen=True)
class Flags:
    """None stands for a default that follows from the model and the data, which `Plan` and `Settings` then hold."""

    out: str
    device: str
    dtype: str

    data: Sequence[Path]  # each DIR or DIR:WEIGHT
    data_as_is: bool
    model: str | None
    init: str | None
    lora_rank: int | None
    lora_targets: str | None
    pooled_clip: bool
    vae: str | None
    vae_config: str | None
    t5: str | None
    t5_len: int | None
    clip: str | None

    steps: int
    batch: int
    seed: int
    optimizer: str
    lr: float | None
    warmup_steps: int | None
    decay: float
    weight_decay: float
    grad_clip: float
    ema: float
    timesteps: str
    shift: float | None
    caption_dropout: float
    repa: float | None
    token_drop: float
    plain_start: bool

    micro_batch: int | None
    activation_checkpointing: bool
    hsdp_shard_dim: int | None
    reshard_after_forward: bool | None
    cpu_offload: bool
    pin_memory: bool
    compile: bool | None
    fused_kernels: bool
    fp8: bool
    deterministic: bool
    dry_run: bool
    world_size: int

    save_every: int
    keep: int
    new_data: bool
    requeue: bool
    val_samples: int | None
    val_every: int
    preview_every: int
    preview_prompt: Sequence[str]
    quality: str | None
    tracker: Sequence[str]

    def __post_init__(self) -> None:
        if self.lora_targets and not self.lora_rank:
            raise UserError("--lora-targets needs --lora-rank")
        if self.preview_prompt and not self.preview_every:
            raise UserError("--preview-prompt needs a --preview-every above 0")
        if self.plain_start and self.init:
            raise UserError("--plain-start does not apply: the weights come from --init")
        if self.dry_run:
            return
        if self.lora_rank and not self.init:
            raise UserError("--lora-rank needs --init, the model to adapt")
        if not self.data:
            raise UserError("--data is required: the folder that prep_latents.py wrote")
        if self.requeue:
            slurm.job_id()
        if self.dtype == "fp16":
            raise UserError("gradients underflow in fp16: train with --dtype bf16 or fp32")
