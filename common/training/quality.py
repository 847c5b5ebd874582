"""How far the EMA's samples are from held-out pictures, in DINOv2's features."""

import torch
from torch import Tensor

from ..cli import pick_dtype
from ..data.order import split_batch
from ..models.encoders import Teacher
from ..runtime import ranks
from .previews import draw_like
from .run import Run


def kernel_distance(x: Tensor, y: Tensor) -> float:
    """KID (arXiv 1801.01401) between (N, D) and (N, D), whose rows of one number share a caption.

    Unlike the Fréchet distance it has no bias, so a few hundred samples do: it is 0 on average for equal
    distributions, and may be below. Pairs with one caption are left out, as a row's pair with itself is.
    """

    def mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        values = (a.double() @ b.double().T / a.shape[1] + 1) ** 3
        return (values.sum() - values.trace()) / (len(a) * (len(a) - 1))

    return float(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y))


class Judge:
    """All ranks call it, and share the drawing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        device = run.world.device
        self._teacher = Teacher(str(run.flags.quality), device, pick_dtype(run.flags.dtype, device))
        self._vae = run.settings.load_vae(device, run.settings.vae_dtype(run.flags.dtype, device))

    def _features(self, latents: Tensor) -> Tensor:
        pixels = (self._vae.decode(latent[None]).clamp(-1, 1) for latent in latents)
        return torch.cat([self._teacher.summarise(each) for each in pixels]).cpu()

    def __call__(self) -> float:
        """The held-out pictures go through the VAE too, so that its blur counts against neither."""
        run = self._run
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        with run.optimizer.averaged():
            for batch in run.order.validation:
                for ids, weights in split_batch(batch, run.world.rank, run.world.size, run.plan.micro_batch, pad=False):
                    drawn, real = map(self._features, draw_like(run, ids, ids.tolist()))
                    pairs |= {int(i): (a, b) for i, a, b, weight in zip(ids, drawn, real, weights) if weight}
        everyone = sorted(item for part in ranks.gather(pairs) for item in part.items())
        drawn, real = (torch.stack(side) for side in zip(*(pair for _, pair in everyone)))
        return kernel_distance(drawn, real)
