"""A DiT's forward and backward pass with the captions' padding left out, beside the same with it, on one CPU thread.

    python -m benchmarks.padding

A batch of 8 latents of 256 px goes through 4 blocks of width 384. Its captions' lengths are spread evenly.
"""

import functools

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import race, show
from common.models.dit import DiT, DiTConfig
from common.models.packing import count_runs

BATCH, TOKENS, TEXT_DIM = 8, 256, 64
LENGTHS = [(10, 32), (20, 256)]  # the first has CC12M's mean of 21


def measure(shortest: int, longest: int) -> dict[str, float]:
    model = DiT(DiTConfig(384, 6, 4, in_channels=4, text_dim=TEXT_DIM))
    mask = torch.arange(longest) < torch.linspace(shortest, longest, BATCH).round()[:, None]
    inputs = (torch.randn(BATCH, 4, 1, 32, 32), 1000 * torch.rand(BATCH), torch.randn(BATCH, longest, TEXT_DIM), mask)

    def step(runs: int | None) -> None:
        model(*inputs, text_runs=runs).square().mean().backward()

    rivals = {"padded": functools.partial(step, None), "packed": functools.partial(step, count_runs(mask, TOKENS))}
    flops = {}
    for name, rival in rivals.items():
        with FlopCounterMode(display=False) as counter:
            rival()
        flops[name] = counter.get_total_flops()
    seconds = race(rivals, 9)
    return {"FLOPs saved": 1 - flops["packed"] / flops["padded"], "speed-up": seconds["padded"] / seconds["packed"]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    show({f"{shortest} to {longest} tokens": measure(shortest, longest) for shortest, longest in LENGTHS})
