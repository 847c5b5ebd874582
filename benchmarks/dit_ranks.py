"""One picture on 2 CPU ranks of one thread each, beside one rank and cache-dit's Ulysses. It needs an idle machine.

python -m benchmarks.dit_ranks        # random weights; B's width, 4 blocks, 1,024 + 64 tokens, one guided step
"""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from benchmarks.timing import race, show
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.models.text import Condition
from common.models.vae import VAE
from common.models.vae_parallel import decoding_in_bands
from common.runtime import ranks
from common.runtime.teams import Team, form_teams
from common.sampling.flow import Denoiser, Prompts
from common.trt.engine import relative_error
from testbed.flows import as_denoiser, dit_flow
from testbed.local_ranks import run_ranks
from testbed.peer import as_diffusers, cache_dit_ulysses

STEPS, ROUNDS = 1, 15


@torch.no_grad()
def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    dit = DiT(DiTConfig(768, 12, 4, text_dim=768))
    for parameter in dit.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    noise, text, negative = torch.randn(1, 16, 1, 64, 64), torch.randn(1, 64, 768), torch.randn(1, 64, 768)
    ours = functools.partial(DIT.predict, dit)
    vae = VAE(diffusers.AutoencoderKLWan())

    def sample(denoiser: Denoiser, **how: Any) -> Callable[[], torch.Tensor]:
        prompts = Prompts(Condition(text), Condition(negative), 4.0, apart=False)
        return functools.partial(dit_flow().sample, denoiser, noise, prompts, STEPS, **how)

    def stock(model: Any) -> Callable[[], torch.Tensor]:
        return sample(as_denoiser(lambda *inputs: model(*inputs)[0]))

    def decode(team: Team) -> torch.Tensor:
        with decoding_in_bands(vae.model, team):
            return vae.decode(noise[..., :48, :8])  # the full-size decoder, on 384 x 64 px

    with ranks.launch("cpu") as world:
        rivals: dict[str, tuple[Callable[[], torch.Tensor], str]] = {  # each with the one that it is measured against
            "one rank": (sample(ours), "one rank"),
            "by guidance": (sample(ours, team=form_teams(2)), "one rank"),
            "by tokens": (sample(ours, team=Team(world.rank, 2)), "one rank"),
            "diffusers, one rank": (stock(as_diffusers(dit)), "one rank"),
            "cache-dit's Ulysses": (stock(cache_dit_ulysses(as_diffusers(dit))), "one rank"),
            "Wan's decoder, one rank": (functools.partial(decode, Team()), "Wan's decoder, one rank"),
            "Wan's decoder in bands": (functools.partial(decode, form_teams(2)), "Wan's decoder, one rank"),
        }
        results = {}

        def run(name: str) -> None:
            if world.rank == 0 or not name.endswith("one rank"):  # the other core rests while one rank works
                results[name] = rivals[name][0]()
            ranks.barrier()

        seconds = race({name: functools.partial(run, name) for name in rivals}, ROUNDS)
    return {
        name: {
            "seconds": seconds[name],
            "speedup": seconds[alone] / seconds[name],
            "error": relative_error(results[name], results[alone]),
        }
        for name, (_, alone) in rivals.items()
        if world.rank == 0
    }


def main() -> None:
    show(run_ranks(2, measure, timeout=3600)[0])


if __name__ == "__main__":
    main()
