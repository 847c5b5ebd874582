"""One step's noise predictions, divided over the ranks by guidance branch and by band."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..defaults import BAND_CHOICES
from ..errors import UserError
from ..runtime.graphs import Capture, Graphed
from ..runtime.ranks import World
from .bands import Bands, gather_bands, split_rows
from .controlnet import Control, ControlNet
from .layers import Layers
from .unet import UNet, text_keys_and_values

FEW_STEPS = 8  # with so few steps or fewer, the picture changes too much in a step for stale bands


@dataclass(frozen=True)
class Options:
    """The settings for how the work is divided and run. sample_sdxl.py has a flag for each."""

    parallelism: Literal["patch", "naive_patch"] = "patch"
    sync: Literal["auto", "stale", "exact"] = "auto"  # auto is stale, unless the steps are few
    warmup_steps: int = 4  # synchronous steps after the first, which is always synchronous
    split_batch: bool = True
    split_scheme: Literal["row", "col", "alternate"] = "row"
    cache_interval: int = 1
    cuda_graph: bool = True
    compile: bool = False
    ranks_per_picture: int | None = None  # None stands for all the ranks
    compress_kv: bool = False

    def __post_init__(self) -> None:
        for name, choices in BAND_CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.warmup_steps < 0 or self.cache_interval < 1:
            raise UserError("warmup_steps must be at least 0, and cache_interval at least 1")
        if self.compress_kv and (self.sync == "exact" or self.parallelism != "patch"):
            raise UserError("--compress-kv is for stale bands: leave it out, or --sync and --parallelism")
        if self.split_scheme != "row" and self.parallelism == "patch":
            raise UserError(f"--split-scheme {self.split_scheme} needs --parallelism naive_patch")

    def for_steps(self, steps: int) -> Self:
        """Returns these options with `sync` resolved. A shorter warm-up or compression asks for stale steps."""
        asked = self.warmup_steps < Options.warmup_steps or self.compress_kv
        if self.sync != "auto":
            return self
        return replace(self, sync="exact" if steps <= FEW_STEPS and not asked else "stale")

    def branches(self, ranks: int, guided: bool) -> int:
        """Returns into how many groups the ranks fall. Of two, the first takes the negative prompt."""
        return 2 if guided and self.split_batch and ranks % 2 == 0 else 1

    def cuts(self, size: Sequence[int], bands: int, unit: int) -> list[tuple[int, list[int]]]:
        """Returns (axis, band lengths) for each way that the latent is cut."""
        axes = {"row": [2], "col": [3], "alternate": [2, 3]}[self.split_scheme]
        return [(axis, split_rows(size[axis - 2], bands, unit)) for axis in axes]


class BandDenoiser:
    """The denoiser for latents of one shape. It holds their stale activations and graphs, and serves any prompt.

    world: this rank's place in its team. `group` is the team's process group, and `half` that of its half.
    engine: stands in for the UNet, and takes the text itself in place of its keys and values.
    noisy: the scheduler adds fresh noise at each step, so that activations follow no trend.
    """

    def __init__(
        self,
        unet: Any,
        size: Sequence[int],
        guided: bool,
        world: World,
        half: ProcessGroup | None,
        options: Options,
        capture: Capture | None,
        engine: Callable[..., Tensor] | None = None,
        noisy: bool = False,
        group: ProcessGroup | None = None,
        controlnets: Sequence[Any] = (),
    ) -> None:
        self.controlnets = controlnets
        self.group = group
        self.unet = unet
        self.guided = guided
        self.options = options
        self.engine = engine
        self.branches = options.branches(world.size, guided)
        count = world.size // self.branches
        self.branch, self.band = divmod(world.rank, count)
        self.cuts = options.cuts(size, count, 2**unet.num_upsamplers)
        self.bands = None
        if count > 1 and options.parallelism == "patch":
            peers = half if self.branches == 2 else group
            remember = options.sync != "exact"
            self.bands = Bands(self.cuts[0][1], peers, remember, not noisy, compress=options.compress_kv and remember)
        layers = Layers(self.bands, options.compile)
        steering = [ControlNet(net, layers) for net in controlnets]
        self.model = Graphed(engine or UNet(unet, layers, options.cache_interval > 1, steering), capture)

    def own_rows(self, rows: Tensor) -> Tensor:
        """Returns the rows of this rank's guidance branch. With guidance, the first half is the negative prompt's."""
        return rows.chunk(self.branches)[self.branch]

    def condition(self, text: Tensor, pooled: Tensor, time_ids: Tensor) -> tuple[Tensor, ...]:
        """Returns this rank's conditioning for `predict`, which is computed once for each prompt."""
        text, pooled, time_ids = map(self.own_rows, (text, pooled, time_ids))
        return text if self.engine else text_keys_and_values(self.unet, text), pooled, time_ids

    def predict(
        self,
        latents: Tensor,
        timestep: Tensor,
        step: int,
        condition: Sequence[Tensor],
        controls: Sequence[Control] = (),
        guidance: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """Returns each guidance branch's whole prediction in fp32, alike on all ranks. Step 0 reuses nothing."""
        options = self.options
        phase: dict[str, object] = {} if guidance is None else {"guidance": guidance}
        if self.bands and self.bands.remember:
            # Synchronous steps fill the same buffers as stale ones, so the first stale step needs no graph of its own.
            phase["stale"] = step > options.warmup_steps
        if options.cache_interval > 1:
            phase["shallow"] = step % options.cache_interval > 0
        axis, lengths = self.cuts[step // options.cache_interval % len(self.cuts)]
        sample = latents if self.bands else latents.split(lengths, axis)[self.band]
        if controls:
            phase["controls"] = [each._replace(hint=each.hint.split(lengths, axis)[self.band]) for each in controls]
        if self.guided and self.branches == 1:
            sample = torch.cat([sample, sample])
        band = self.model(sample, timestep.expand(len(sample)), *condition, **phase)

        parts = gather_bands(band, lengths * self.branches, axis, self.group)  # the first half's, then the second's
        wholes = [torch.cat(parts[i : i + len(lengths)], axis) for i in range(0, len(parts), len(lengths))]
        return torch.cat(wholes).float().split(len(latents))
