"""The defaults, limits and choices that the scripts' flags show. They are here so that --help need not import torch."""

from typing import Any

DEFAULT_SOURCE = "hf://datasets/undefined443/cc12m-wds-coco-recaptioned/cc12m-coco-{0000..0597}.tar"
DEFAULT_VAE = "madebyollin/sdxl-vae-fp16-fix"
DEFAULT_T5 = "google/flan-t5-base"
DEFAULT_CLIP = "openai/clip-vit-base-patch32"
DEFAULT_DINO = "facebook/dinov2-small"
DEFAULT_SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
DEFAULT_REFINER = "stabilityai/stable-diffusion-xl-refiner-1.0"
DEFAULT_LINFUSION = "Yuanshi/LinFusion-XL"
DEFAULT_STEPS = 30
DEFAULT_GUIDANCE = 4.0
DEFAULT_FPS = 16  # for clips whose own rate is not known

MAX_SIDE = 16_384
MAX_FRAMES = 1024
MAX_STEPS = 1000

CAPTION_FIELDS = ("caption", "text", "txt", "prompt")
TRACKERS = ("tensorboard", "wandb")
SOLVERS = ("euler", "multistep")

PRESETS = {
    name: {"hidden_size": width, "num_attention_heads": heads, "num_layers": layers}
    for name, (width, heads, layers) in {
        "tiny": (128, 4, 4),
        "S": (384, 6, 12),
        "B": (768, 12, 12),
        "L": (1024, 16, 24),
        "XL": (1152, 9, 28),
        "16B": (4096, 32, 40),
    }.items()
}

SDE = {"algorithm_type": "sde-dpmsolver++", "solver_order": 2}
# Each of SDXL's schedulers is given as diffusers' class and the arguments that it needs.
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "solver_order": 2}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", SDE),
    "dpmpp_sde": ("DPMSolverSinglestepScheduler", SDE | {"lower_order_final": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {"clip_sample": False}),
    "tcd": ("TCDScheduler", {"clip_sample": False}),
}
SPACINGS = ("leading", "trailing", "linspace")
PREDICTIONS = {"epsilon": "epsilon", "v": "v_prediction", "v_prediction": "v_prediction", "sample": "sample"}
BAND_CHOICES = {
    "parallelism": ("patch", "naive_patch"),
    "sync": ("auto", "stale", "exact"),
    "split_scheme": ("row", "col", "alternate"),
}
