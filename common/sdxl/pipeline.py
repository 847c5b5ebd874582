"""SDXL over any number of ranks. The ranks of a team make the same calls and get the same pictures.

with SDXLPipeline.from_pretrained("stabilityai/stable-diffusion-xl-base-1.0", sync="stale") as pipe:
    pipe("a lighthouse at dusk", height=2048, width=2048).images[0]
"""

import atexit
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor

from .. import cli
from ..console import progress
from ..errors import UserError
from ..media.pictures import decode_picture
from ..models.vae import TILE_ABOVE, VAE
from ..pixels import to_float, to_pil
from ..runtime import ranks
from ..runtime.graphs import default_capture, prepare_compiler
from ..runtime.teams import check_team_size, form_teams
from ..sampling.guidance import Interval, Model, guide, lerp_as_diffusers
from ..sampling.prompts import MAX_SIDE, draw_noise, make_generators
from ..sampling.shortcuts import Shortcuts
from ..sampling.solvers import follow_scheduler, forecast_scheduler
from ..tensors import resize_and_crop
from ..trt.engines import Engine, engine_dtype, load_engine
from .bands import Bands, gather_bands, split_rows
from .denoiser import Denoiser, Options
from .files import DEFAULT_SDXL, adds_noise, choose_scheduler, load_sdxl
from .layers import Layers, decode
from .text import count_windows, encode_prompt
from .unet import tune

KEPT_SHAPES = 4  # latent shapes whose graphs and stale activations stay in memory


class Output(NamedTuple):
    images: list[Image.Image]  # empty with output_type="latent"
    latents: Tensor


class SDXLPipeline:
    tile_above = TILE_ABOVE

    def __init__(
        self, stock: Any, world: ranks.World, options: Options | None = None, engines: dict[str, Engine] | None = None
    ) -> None:
        """`stock` is a diffusers StableDiffusionXLPipeline, whose modules are moved and tuned in place."""
        self.stock = stock
        self.options = options or Options()
        self.team = form_teams(self.options.ranks_per_picture or world.size)
        self.world = ranks.World(self.team.rank, self.team.size, world.device)  # this rank's place in its team
        self.hashes: dict[str, str] = {}  # of the model's parts, if `from_pretrained` was asked for them
        self.engines = engines or {}
        for model in (stock.text_encoder, stock.text_encoder_2, stock.vae, None if self.engines else stock.unet):
            if model is not None:
                model.to(world.device)
        if not self.engines:
            tune(stock.unet)
        if self.options.compile:
            prepare_compiler()
        self.vae = VAE(stock.vae)
        self.scheduler = stock.scheduler
        self.native = stock.unet.config.sample_size * self.vae.spatial
        self._cut_unit = 2**stock.unet.num_upsamplers  # latent rows that halve evenly at every level
        self.capture = default_capture(world.device, self.options.cuda_graph)
        self._denoisers: dict[tuple[int, ...], Denoiser] = {}
        self._progress: dict[str, Any] = {}
        self._resources = contextlib.ExitStack()
        atexit.register(self._release_graphs)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path = DEFAULT_SDXL,
        *,
        device: str = "auto",
        dtype: str | torch.dtype = "auto",
        config: str | None = None,
        vae: str | None = None,
        lora: Sequence[str] = (),
        linfusion: str | None = None,
        scheduler: str | None = None,
        karras: bool = False,
        engine: Path | None = None,
        runtime: str = "tensorrt",
        hashed: bool = False,
        **options: Any,
    ) -> Self:
        """Joins torchrun's ranks, if any, and loads the model. `options` are the fields of `Options`."""
        if engine and runtime == "onnx":
            options["cuda_graph"] = False  # it runs on the host
        how = Options(**options)
        if engine and (how.compile or how.cache_interval > 1):
            raise UserError("--engine runs the UNet as it was built: leave out --compile and --cache-interval")
        dtype = dtype if isinstance(dtype, str) else cli.dtype_name(dtype)
        parts: dict[str, Any] = {
            "config": config,
            "vae": vae,
            "lora": [lora] if isinstance(lora, str) else lora,
            "linfusion": linfusion,
        }
        with contextlib.ExitStack() as resources:
            world, hashes, engines = resources.enter_context(ranks.launch(device)), dict[str, str](), {}
            check_team_size(how.ranks_per_picture or 1)
            flags = cli.as_flags({"sdxl": name, **parts})
            dtype = engine_dtype(engine, "unet", runtime, dtype, flags) if engine else dtype
            precision = cli.pick_dtype(dtype, world.device, half=torch.float16)
            stock = load_sdxl(str(name), precision, hashes=hashes if engine or hashed else None, **parts)
            stock.scheduler = choose_scheduler(stock.scheduler, scheduler, karras)
            if engine:
                for part in ("unet", "vae"):
                    engines[part] = load_engine(engine, part, runtime, world.device, hashes[part], flags)
            pipeline = cls(stock, world, how, engines)
            pipeline.hashes = hashes
            pipeline._resources = resources.pop_all()
        return pipeline

    def set_progress_bar_config(self, **options: Any) -> None:
        """Arguments for tqdm, such as disable=True."""
        self._progress = options

    def _release_graphs(self) -> None:
        while self._denoisers:
            self._denoisers.popitem()[1].model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None or self.world.size == 1:  # after a failure the GPU may be waiting for a peer
            self._release_graphs()
        atexit.unregister(self._release_graphs)
        self._resources.__exit__(*failure)

    def close(self) -> None:
        """Frees the graphs, and then the process group if `from_pretrained` made it. The other order hangs."""
        self.__exit__(None, None, None)

    def check(self, batch: int, height: int, width: int, guided: bool, windows: int = 1) -> None:
        """Refuses a job that these ranks or engines can't do."""
        if max(height, width) > MAX_SIDE:
            raise UserError(f"{width}x{height} is over the limit of {MAX_SIDE:,} a side: give --height and --width")
        _, _, *size = self.vae.latent_shape(1, height, width)
        bands = self.world.size // self.options.branches(self.world.size, guided)
        self.options.cuts(size, bands, self._cut_unit)
        if self.engines and bands > 1:
            raise UserError("an engine can't run in bands: use 1 rank, or 2 with guidance split, or leave out --engine")
        if self.engines:
            tokens = windows * self.stock.tokenizer_2.model_max_length
            self.engines["unet"].admit(batch=batch, height=height, width=width, text_len=tokens)

    def _denoiser(self, shape: Sequence[int], guided: bool, noisy: bool) -> Denoiser:
        key = (*shape, guided, noisy)
        half = self.team.half.group if self.team.half else None
        how = (self.options, self.capture, self.engines.get("unet"), noisy, self.team.group)
        denoiser = self._denoisers.pop(key, None) or Denoiser(
            self.stock.unet, shape[2:], guided, self.world, half, *how
        )
        self._denoisers[key] = denoiser
        if len(self._denoisers) > KEPT_SHAPES:
            self._denoisers.pop(next(iter(self._denoisers))).model.close()
        return denoiser

    def _model(self, shape: Sequence[int], condition: Sequence[Tensor], guidance: float, guided: bool) -> Model:
        """The prediction during one phase. With `guidance` above 1, `condition` has the negative prompt's rows too."""
        both = guidance > 1
        if both and not guided and self._all_can_be_bands(shape):  # the negative prompt's ranks are free
            condition = [rows.chunk(2)[1] for rows in condition]
            both = False
        denoiser = self._denoiser(shape, both, adds_noise(self.scheduler))
        prepared = denoiser.condition(*condition)
        calls = itertools.count()  # stale and cached steps follow the last evaluation, however long ago it was

        def branches(x: Tensor, timestep: Tensor, _: int) -> Sequence[Tensor]:
            # fp32, since Karras timesteps are fractional. Filling takes no copy from the host, which would wait.
            on_device = x.new_full((), float(timestep), dtype=torch.float32)
            predictions = denoiser.predict(x, on_device, next(calls), prepared)
            return predictions if guided else predictions[-1:]

        return guide(branches, guidance, mix=lerp_as_diffusers)

    def _all_can_be_bands(self, shape: Sequence[int]) -> bool:
        units = math.ceil(min(shape[2:] if self.options.split_scheme != "row" else shape[2:3]) / self._cut_unit)
        return self.world.size <= (1 if self.engines else units)

    def _denoise(
        self,
        text: Sequence[Tensor],
        generators: list[torch.Generator],
        steps: int,
        guidance: float,
        shortcuts: Shortcuts,
        on_step: Callable[[], object],
        size: tuple[int, int],
        start: Tensor | None = None,
        strength: float = 1.0,
    ) -> Tensor:
        """From noise, or from the latents `start` noised to `strength`. Every rank steps the whole latent alike."""
        scheduler = self.scheduler
        device = self.world.device
        channels, _, *extent = self.vae.latent_shape(1, *size)
        noise = draw_noise((channels, *extent), generators).to(device)
        scheduler.set_timesteps(steps)  # on the host, where the scheduler reads them without waiting for the GPU
        first = 0 if start is None else (steps - int(steps * strength)) * scheduler.order
        timesteps = scheduler.timesteps[first:]
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        if start is None:
            latents = noise * scheduler.init_noise_sigma
        else:
            latents = scheduler.add_noise(start.expand_as(noise), noise, timesteps[:1].repeat(len(noise)))

        time_ids = noise.new_tensor([*size, 0, 0, *size]).repeat(len(text[0]), 1)  # original size, crop, target size
        with progress(total=len(timesteps), **self._progress) as bar:

            def count_step() -> None:
                bar.update()
                on_step()

            for phase in shortcuts.phases(len(timesteps), guidance):
                model = self._model(latents.shape, [*text, time_ids], guidance, phase.guided)
                part = timesteps[phase.steps.start : phase.steps.stop]
                if shortcuts.forecast:
                    latents = forecast_scheduler(model, latents, scheduler, part, phase.evaluated, count_step)
                else:
                    latents = follow_scheduler(model, latents, scheduler, part, generators, count_step)
        if not latents.isfinite().all():
            raise UserError("the UNet gave NaN or infinity, most often from overflow: try --dtype bf16 or fp32")
        return latents

    def _bands_fit(self, latent: Tensor) -> bool:
        """Whether every GPU has room to decode its band: a rank can't recover alone from running out."""
        model, pixels = self.vae.model, latent[0, 0].numel() * self.vae.spatial**2 / self.world.size
        if pixels <= self.tile_above or not latent.is_cuda:
            return True
        torch.cuda.empty_cache()
        needed = 5 * pixels * max(model.config.block_out_channels[:2]) * latent.itemsize  # five full-size activations
        spare = latent.new_tensor(torch.cuda.mem_get_info()[0] - needed, dtype=torch.float32)
        dist.all_reduce(spare, dist.ReduceOp.MIN, self.team.group)
        return bool(spare > 0)

    def _decode_raw(self, latent: Tensor) -> Tensor:
        model, rows = self.vae.model, latent.shape[2]
        if self.engines:
            return self.engines["vae"](latent)
        if self.vae.kind == "AutoencoderKL" and 1 < self.world.size <= rows and self._bands_fit(latent):
            heights = split_rows(rows, self.world.size)
            band = decode(model, latent, Layers(Bands(heights, self.team.group), self.options.compile))
            return torch.cat(gather_bands(band, [h * self.vae.spatial for h in heights], 2, self.team.group), 2)
        if latent[0, 0].numel() * self.vae.spatial**2 <= self.tile_above:
            with contextlib.suppress(torch.OutOfMemoryError):
                if self.options.compile and self.vae.kind == "AutoencoderKL":
                    return decode(model, latent, Layers(compiled=True))
                return model.decode(latent)[0]
        with self.vae.tiled():
            return model.decode(latent)[0]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """(B, 4, h, w) -> (B, 3, H, W) in [-1, 1], one picture at a time: in bands, or if large in tiles."""
        return torch.cat([self.vae.decode(z[None, :, None], self._decode_raw)[:, :, 0] for z in latents]).clamp(-1, 1)

    def _encode(self, pixels: Tensor) -> Tensor:
        with self.vae.tiled(pixels[0, 0].numel() > self.tile_above):
            latents = torch.cat([self.vae.encode(x[None, :, None])[:, :, 0] for x in pixels]).contiguous()
        if self.world.size > 1:  # GPUs may round differently, and all ranks must hold one latent
            dist.broadcast(latents, group=self.team.group, group_src=0)
        return latents

    def first_pass_size(self, height: int, width: int) -> tuple[int, int]:
        """The same aspect at about the model's native area."""
        scale, unit = self.native / math.sqrt(height * width), self.vae.spatial * self._cut_unit
        return max(round(height * scale / unit), 1) * unit, max(round(width * scale / unit), 1) * unit

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        negative_prompt: str | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = 50,
        guidance_scale: float = 5.0,
        seed: int | Sequence[int] = 0,
        image: Image.Image | None = None,
        strength: float = 0.4,
        two_pass: bool = False,
        output_type: str = "pil",
        forecast: float = 0.0,
        guidance_interval: Interval | None = None,
        on_step: Callable[[], object] = lambda: None,
    ) -> Output:
        """One picture for each prompt, as one batch; picture i uses `seed + i`, or `seed[i]`.

        image: the picture to start from, of which `strength` is redrawn.
        two_pass: compose at the native size, enlarge, and redraw `strength` of that.
        """
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        size, guided = (height or self.native, width or self.native), guidance_scale > 1
        if not prompts or output_type not in ("pil", "latent"):
            raise UserError("give at least one prompt, and output_type 'pil' or 'latent'")
        if two_pass and (image is not None or size[0] * size[1] <= self.native**2):
            raise UserError(f"--two-pass needs a picture above {self.native}x{self.native}, and no --init-image")
        if (two_pass or image is not None) and not (strength <= 1 and int(num_inference_steps * strength) >= 1):
            raise UserError(f"--strength must be at most 1 and leave at least one of {num_inference_steps} steps")
        if not 1 <= num_inference_steps < (trained := self.scheduler.config.num_train_timesteps):
            raise UserError(f"--steps must be between 1 and {trained - 1}")
        shortcuts = Shortcuts(forecast=forecast, guidance_interval=guidance_interval)
        if forecast and adds_noise(self.scheduler):
            raise UserError("--forecast and --fast can't follow a scheduler that adds noise: use --scheduler euler")
        seeds = seed if isinstance(seed, Sequence) else range(seed, seed + len(prompts))
        if len(seeds) != len(prompts):
            raise UserError(f"{len(prompts)} prompts need as many seeds, not {len(seeds)}")
        windows = count_windows(self.stock, *prompts, negative_prompt if guided else None)
        for each in {size, self.first_pass_size(*size) if two_pass else size}:
            self.check(len(prompts), *each, guided, windows)

        rows = [negative_prompt] * (len(prompts) * guided) + [*prompts]
        encoded = {text: encode_prompt(self.stock, text, windows) for text in dict.fromkeys(rows)}
        text = [torch.cat(parts) for parts in zip(*(encoded[row] for row in rows))]
        generators = make_generators(seeds)
        how = (num_inference_steps, guidance_scale, shortcuts, on_step)
        denoise = functools.partial(self._denoise, text, generators, *how)
        start = None
        if two_pass:
            start = self._encode(resize_and_crop(self.decode(denoise(self.first_pass_size(*size))), size).clamp(-1, 1))
        elif image is not None:
            start = self._encode(to_float(decode_picture(image.copy(), size))[None])
        latents = denoise(size, start, strength)
        return Output([to_pil(x) for x in self.decode(latents)] if output_type == "pil" else [], latents)
