"""The sparse round trip beside a plain reshape and permute, on the latents of two 81-frame 480p clips."""

import torch

from benchmarks.timing import race, show
from common.sparse import batch_tensor_to_sparse, sparse_to_batched_tensor

if __name__ == "__main__":
    x, patch = torch.randn(2, 16, 21, 60, 104), (1, 2, 2)

    def plain() -> torch.Tensor:
        rows = x.view(2, 16, 21, 1, 30, 2, 52, 2).permute(0, 2, 4, 6, 3, 5, 7, 1).reshape(-1, 64)
        return rows.view(2, 21, 30, 52, 1, 2, 2, 16).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(x.shape)

    def round_trip(read_coordinates: bool) -> torch.Tensor:
        tokens = batch_tensor_to_sparse(x, patch)
        if read_coordinates:  # they might then be edited, so the way back has to place each row
            _ = tokens.coords
        return sparse_to_batched_tensor(tokens, patch)

    seconds = race({"plain": plain, "sparse": lambda: round_trip(False), "by coordinate": lambda: round_trip(True)}, 60)
    show({"seconds": seconds, "cost": {name: value / seconds["plain"] for name, value in seconds.items()}})
