"""FLUX.1 and Wan on 2 CPU ranks of one thread each, from prompt to latent, beside their pipelines under cache-dit.

python -m benchmarks.family_ranks     # random weights; width 768, 4 blocks, 1,024 + 512 tokens; an idle machine
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import race, show
from common.runtime import ranks
from common.runtime.teams import Team, form_teams
from common.sampling import load_pipeline
from common.trt.engine import relative_error
from testbed import family_models
from testbed.local_ranks import run_ranks
from testbed.peer import cache_dit_pipeline

ROUNDS = 15
PROMPT = "a red cat"
HEADS = {"num_attention_heads": 6, "attention_head_dim": 128}
FLUX = {"num_layers": 1, "num_single_layers": 3, "axes_dims_rope": (16, 56, 56)}
JOBS: dict[str, tuple[Callable[[], Any], tuple[int, int, int]]] = {  # the pipeline, and (frames, height, width)
    "flux": (functools.partial(family_models.flux, True, **HEADS, **FLUX), (1, 512, 512)),
    "wan": (functools.partial(family_models.wan, **HEADS, num_layers=4, ffn_dim=4096), (13, 256, 256)),
}


@torch.no_grad()
def measure(name: str, folder: str) -> dict[str, Any]:
    """One step, with the pipeline's own guidance."""
    make, shape = JOBS[name]

    def stock(pipe: Any) -> torch.Tensor:
        return family_models.run_upstream(pipe, PROMPT, 0, shape, "latent", num_inference_steps=1)

    with ranks.launch("cpu") as world:
        alone = load_pipeline(folder)

        def ours(team: Team) -> torch.Tensor:
            return dataclasses.replace(alone, team=team).denoise(PROMPT, [0], shape, steps=1)[0]

        rivals: dict[str, Callable[[], torch.Tensor]] = {
            "diffusers, one rank": functools.partial(stock, make()),
            "ours, one rank": functools.partial(ours, Team()),
            "ours": functools.partial(ours, form_teams(2)),
            "ours, by tokens only": functools.partial(ours, Team(world.rank, 2)),
            "cache-dit's Ulysses": functools.partial(stock, cache_dit_pipeline(make())),
        }
        results = {}

        def run(rival: str) -> None:
            if world.rank == 0 or not rival.endswith("one rank"):  # the other core rests while one rank works
                results[rival] = rivals[rival]()
            ranks.barrier()

        seconds = race({rival: functools.partial(run, rival) for rival in rivals}, ROUNDS)
    return {
        rival: {
            "seconds": seconds[rival],
            "speedup": seconds["diffusers, one rank"] / seconds[rival],
            "error": relative_error(results[rival], results["diffusers, one rank"]),
        }
        for rival in rivals
        if world.rank == 0
    }


def main() -> None:
    for name, (make, _) in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            make().save_pretrained(folder)
            show({name: run_ranks(2, measure, name, folder, timeout=3600)[0]})


if __name__ == "__main__":
    main()
