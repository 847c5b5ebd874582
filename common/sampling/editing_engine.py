"""An engine that was built with --references, called as the DiT is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.dit import DiTConfig, rope_table
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..trt.engines import Engine


class EditingEngine(Engine):
    """References of any number and size reach it as one list of patches, with the table of their positions."""

    def __init__(self, engine: Engine, config: DiTConfig) -> None:
        super().__init__(engine.record, engine.flags)
        self._engine = engine
        self._config = config

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._engine.run(inputs)

    def __call__(self, *inputs: Tensor, references: Sequence[Tensor] = ()) -> Tensor:
        """references: latents (1, C, T, h, w), which all rows share."""
        x, patch = inputs[0], self._config.patch_size
        frames = patch_grid(x.shape[2:], patch)[0]
        patches, ropes = [], []
        # An engine's axes can't be empty, so a plain drawing has one patch that the mask hides.
        for reference in references or [x.new_zeros(1, x.shape[1], *patch)]:
            grid = patch_grid(reference.shape[2:], patch)
            patches.append(batch_tensor_to_sparse(reference, patch).feats)
            ropes.append(rope_table(self._config, grid, x.device, frames))
            frames += grid[0]
        rope = torch.cat(ropes, dim=1)
        mask = torch.full(rope.shape[:2], bool(references), device=x.device)
        return super().__call__(*inputs, torch.cat(patches)[None], rope, mask)
