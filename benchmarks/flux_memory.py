"""The peak GPU memory of drawing one 1024 px picture with FLUX.1 dev in bf16, counted on the meta device.

    python -m benchmarks.flux_memory

On one GPU, the CUDA graph keeps the transformer's activations while the VAE decodes, so both count.
"""

import torch

from common.models.families.flux import FLUX
from common.models.text import Condition
from common.models.vae import VAE
from testbed import family_models
from testbed.counting import FusedAttention, Memory, RealIntegers
from testbed.sampling_memory import SHARDED, Stages, weight_bytes


@torch.no_grad()
def main() -> None:
    with torch.device("meta"):
        stock = family_models.full_size_flux()
        latents = torch.empty(1, 16, 1, 128, 128)
        inputs = (
            latents,
            torch.empty(1),
            Condition(torch.empty(1, 512, 4096), None, torch.empty(1, 768), torch.empty(1)),
        )
        config = FLUX.config_of(stock.transformer.config)
        model = FLUX.build(config).to(torch.bfloat16)
    with RealIntegers(), FusedAttention():
        with Memory() as encoding:
            stock.text_encoder_2(torch.zeros(2, 512, dtype=torch.long))
        with Memory() as step:
            FLUX.predict(model, *inputs)
        with Memory() as decoding:
            VAE(stock.vae).decode(latents)
    encoder, others = weight_bytes(stock.text_encoder_2), weight_bytes(stock.vae) + weight_bytes(stock.text_encoder)
    stages = Stages(encoder, others, encoding.peak, decoding.peak)
    peaks = {"One GPU": (weight_bytes(stock.transformer) + encoder + others + step.peak + decoding.peak) / 2**30}
    for way, how in (SHARDED | {"--shard on 4": (4, False)}).items():
        peaks[way] = stages.peak_when_sharded(FLUX, config, inputs, *how)
    for way, gib in peaks.items():
        print(f"| {way} | {gib:.1f} |")


if __name__ == "__main__":
    main()
