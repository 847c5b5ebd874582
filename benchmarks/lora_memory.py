"""The GPU memory of training a LoRA of each published model. testbed/lora_memory.py says how it is counted.

python -m benchmarks.lora_memory [a part of a model's name ...]
"""

import sys
from typing import Any

from common.defaults import PRESETS
from common.models.dit import DiTConfig
from common.models.families.dit import DIT
from common.models.families.flux import FLUX
from common.models.families.flux2_klein import FLUX2_KLEIN
from common.models.families.qwen_image import QWEN_IMAGE
from common.models.families.wan import WAN
from common.models.families.z_image import Z_IMAGE
from common.models.family import Family
from testbed.lora_memory import count

PICTURE, CLIP = (1, 128, 128), (21, 60, 104)  # latents of 1024 px, and of 81 frames of 480 x 832
KLEIN_SMALL = {"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680}
KLEIN_SMALL |= {"guidance_embeds": False}
WAN_SMALL = {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}


def published(family: Family, **fields: Any) -> tuple[Family, Any]:
    """The defaults of diffusers' classes are the largest published models."""
    return family, family.config_of(fields)


def main() -> None:
    joyai = DIT, DiTConfig(**PRESETS["16B"])  # type: ignore[arg-type]
    jobs = {
        "JoyAI-Image, 1024 px": (*joyai, PICTURE, 128),
        "FLUX.1 dev, 1024 px": (*published(FLUX, guidance_embeds=True), PICTURE, 512),
        "Qwen-Image, 1024 px": (*published(QWEN_IMAGE), PICTURE, 128),
        "Z-Image, 1024 px": (*published(Z_IMAGE), PICTURE, 128),
        "FLUX.2 klein 4B, 1024 px": (*published(FLUX2_KLEIN, **KLEIN_SMALL), (1, 64, 64), 512),
        "Wan 2.1 1.3B, 81 frames of 480 x 832": (*published(WAN, **WAN_SMALL), CLIP, 512),
        "Wan 2.1 14B, the same": (*published(WAN), CLIP, 512),
    }
    print("| Model | One GPU: counted | `--dry-run` | Each of four: counted | `--dry-run` |")
    for name, job in jobs.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        figures = [f"{gib:.1f}" for ranks in (1, 4) for gib in count(*job, ranks).values()]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
