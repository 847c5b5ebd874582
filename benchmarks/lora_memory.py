"""The GPU memory of training a LoRA of each published model. testbed/lora_memory.py says how it is counted.

python -m benchmarks.lora_memory
"""

from typing import Any

from common.models.dit import PRESETS, DiTConfig
from common.models.dit_family import DIT
from common.models.family import Family
from common.models.known import FAMILIES
from common.models.stock_family import as_family, stock_config
from testbed.lora_memory import count

PICTURE, CLIP = (1, 128, 128), (21, 60, 104)  # latents of 1024 px, and of 81 frames of 480 x 832
WAN_SMALL = {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}


def published(name: str, **fields: Any) -> tuple[Family, Any]:
    """The defaults of diffusers' classes are the largest published models."""
    return as_family(name), stock_config(FAMILIES[name], fields)


def main() -> None:
    joyai = DIT, DiTConfig(**PRESETS["16B"])  # type: ignore[arg-type]
    jobs = {
        "JoyAI-Image, 1024 px": (*joyai, PICTURE, 128),
        "FLUX.1 dev, 1024 px": (*published("flux", guidance_embeds=True), PICTURE, 512),
        "Qwen-Image, 1024 px": (*published("qwen-image"), PICTURE, 128),
        "Wan 2.1 1.3B, 81 frames of 480 x 832": (*published("wan", **WAN_SMALL), CLIP, 512),
        "Wan 2.1 14B, the same": (*published("wan"), CLIP, 512),
    }
    print("| Model | One GPU: counted | `--dry-run` | Each of four: counted | `--dry-run` |")
    for name, job in jobs.items():
        figures = [f"{gib:.1f}" for ranks in (1, 4) for gib in count(*job, ranks).values()]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
