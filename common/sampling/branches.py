"""The DiT's prediction under each prompt of guidance, on one rank or divided over a team."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..models.encoders import Conditioning
from ..runtime.teams import Team
from .guidance import Branches
from .sequence import SharedBlocks

Prompts = Sequence[Conditioning]  # one for each branch


def prompted(model: Callable[..., Tensor], prompts: Prompts, apart: bool = False) -> Branches:
    """`model` under each of `prompts`. They share one call, unless `apart`; their lengths may then differ."""
    calls: Prompts = prompts if apart else [[None if parts[0] is None else torch.cat(parts) for parts in zip(*prompts)]]

    def branches(x: Tensor, sigma: float, step: int) -> list[Tensor]:
        predictions: list[Tensor] = []
        for condition in calls:
            rows = len(condition[0])
            copies = torch.cat([x] * (rows // len(x)))
            timestep = x.new_full((rows,), 1000 * sigma)
            predictions += model(copies, timestep, *condition).float().split(len(x))
        return predictions

    return branches


def divided(model: Callable[..., Tensor], prompts: Prompts, apart: bool, team: Team, by_tokens: bool) -> Branches:
    """`prompted`, by a team. Its halves take a branch each, which is nearly free, and then share that one's tokens.

    by_tokens: `model` takes the DiT's `blocks`. An engine doesn't, so its ranks would repeat each other's work.
    """
    half = team.half if len(prompts) == 2 else None
    sharing = half or team
    if by_tokens and sharing.size > 1:
        model = functools.partial(model, blocks=SharedBlocks(sharing))
    if not half:
        return prompted(model, prompts, apart)
    own = prompted(model, [prompts[team.rank // half.size]])

    def branches(x: Tensor, sigma: float, step: int) -> Sequence[Tensor]:
        (prediction,) = own(x, sigma, step)
        return team.gather(prediction)[:: half.size].unbind()

    return branches
