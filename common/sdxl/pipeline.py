"""SDXL over any number of ranks. The ranks of a team make the same calls and get the same pictures.

with SDXLPipeline.from_pretrained("stabilityai/stable-diffusion-xl-base-1.0", sync="stale") as pipe:
    pipe("a lighthouse at dusk", height=2048, width=2048).images[0]
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..console import progress, warn
from ..defaults import DEFAULT_SDXL, MAX_SIDE
from ..errors import UserError
from ..models.vae import TILE_ABOVE
from ..pixels import to_pil
from ..runtime import ranks
from ..runtime.compiling import can_compile, prepare_compiler
from ..runtime.teams import Turn, check_team_size, form_teams, taking_turns
from ..sampling.shortcuts import Shortcuts
from ..sampling.solvers import draw_noise, make_generators
from ..tensors import resize_and_crop
from ..trt.engine import Engine
from . import conditions, schedules
from .call import Call, Generators, Pictures, Size, Text
from .components import Components
from .conditions import ignored
from .controlnet import control_pictures, steer
from .decode import Decoder
from .denoiser import BandDenoiser, Options
from .img2img import LATENT_CHANNELS, begin, own_size
from .load import load_model, sort_arguments
from .steps import SchedulerRun

KEPT_SHAPES = 4  # latent shapes whose graphs and stale activations stay in memory


class Output(NamedTuple):
    images: Any  # a list of PIL pictures, or what `output_type` asks for
    latents: Tensor

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple.__getitem__(self, key)


class SDXLPipeline(Components):
    """An SDXL pipeline with diffusers' interface, which spreads each picture over a team of ranks."""

    tile_above = TILE_ABOVE
    # diffusers' callbacks read and set these.
    _guidance_scale = 5.0
    _interrupt = False
    num_timesteps = 0

    def __init__(
        self, stock: Any, world: ranks.World, options: Options | None = None, engines: dict[str, Engine] | None = None
    ) -> None:
        """Wraps `stock`, a diffusers StableDiffusionXLPipeline, whose modules are moved and tuned in place."""
        self.stock = stock
        self.turn = Turn()  # `from_pipe` shares this lock along with the weights
        options = options or Options()
        self.options = dataclasses.replace(options, compile=options.compile and can_compile(world.device))
        self.team = form_teams(self.options.ranks_per_picture or world.size)
        self.world = ranks.World(self.team.rank, self.team.size, world.device)  # this rank's place in its team
        self.engines = engines or {}
        self.hashes: dict[str, str] = {}  # `from_pretrained(hashed=True)` fills in a hash for each part
        self._progress: dict[str, Any] = {}
        self._warned: set[str] = set()
        self._begin()
        self._take_stock()
        self.controlnet = []
        if self.options.compile:
            prepare_compiler()

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path = DEFAULT_SDXL,
        *,
        device: str = "auto",
        dtype: str | torch.dtype = "auto",
        config: str | None = None,
        vae: Any = None,
        lora: Sequence[str] = (),
        linfusion: str | None = None,
        scheduler: Any = None,
        karras: bool = False,
        engine: Path | None = None,
        runtime: str = "tensorrt",
        **options: Any,
    ) -> Self:
        """Joins torchrun's ranks, if any, and loads the model. `options` are more fields of `Sources` and `Options`."""
        options |= {"dtype": dtype, "config": config, "vae": vae, "lora": lora, "linfusion": linfusion}
        options |= {"scheduler": scheduler, "karras": karras, "engine": engine, "runtime": runtime}
        sources, how = sort_arguments(name, options)
        with contextlib.ExitStack() as resources:
            world = resources.enter_context(ranks.launch(device))
            check_team_size(how.ranks_per_picture or 1)
            model = load_model(sources, world.device)
            pipeline = cls(model.stock, world, how, model.engines)
            pipeline.controlnet = model.controlnets
            pipeline.control_scales = model.control_scales
            pipeline.hashes = model.hashes
            pipeline._resources = resources.pop_all()
        return pipeline

    from_single_file = from_pretrained

    def set_progress_bar_config(self, **options: Any) -> None:
        """Sets the arguments for tqdm, such as disable=True."""
        self._progress = options

    @property
    def native(self) -> int:
        """Returns the side, in pixels, that the model was trained at."""
        return self.stock.unet.config.sample_size * self._codec.spatial

    @property
    def guidance_scale(self) -> float:
        return self._guidance_scale

    @property
    def interrupt(self) -> bool:
        return self._interrupt

    @property
    def _cut_unit(self) -> int:
        """Returns the fewest latent rows that halve evenly at every level of the UNet."""
        return 2**self.stock.unet.num_upsamplers

    def is_guided(self, scale: float) -> bool:
        """Returns whether the negative prompt is run. A distilled UNet takes the scale as an input instead."""
        return scale > 1 and not self.stock.unet.config.time_cond_proj_dim

    def bands(self, guided: bool) -> int:
        """Returns into how many bands the team cuts a picture."""
        return self.world.size // self.options.branches(self.world.size, guided)

    def check(self, batch: int, height: int, width: int, guided: bool, windows: int = 1) -> None:
        """Refuses a job that these ranks or engines can't do."""
        if max(height, width) > MAX_SIDE:
            raise UserError(f"{width}x{height} is over the limit of {MAX_SIDE:,} a side: give --height and --width")
        _, _, *size = self._codec.latent_shape(1, height, width)
        self.options.cuts(size, self.bands(guided), self._cut_unit)
        if self.engines and self.bands(guided) > 1:
            raise UserError("an engine can't run in bands: use 1 rank, or 2 with guidance split, or leave out --engine")
        if self.engines:
            tokens = windows * self.stock.tokenizer_2.model_max_length
            self.engines["unet"].admit(batch=batch, height=height, width=width, text_len=tokens)

    def _denoiser(self, shape: Sequence[int], options: Options, noisy: bool, guided: bool) -> BandDenoiser:
        key = (*shape, guided, noisy, options)
        half = self.team.half.group if self.team.half else None
        how = (options, self.capture, self.engines.get("unet"), noisy, self.team.group, self._controlnets)
        denoiser = self._denoisers.pop(key, None) or BandDenoiser(self.unet, shape[2:], guided, self.world, half, *how)
        self._denoisers[key] = denoiser
        if len(self._denoisers) > KEPT_SHAPES:
            self._denoisers.pop(next(iter(self._denoisers))).model.close()
        return denoiser

    def _all_can_be_bands(self, shape: Sequence[int]) -> bool:
        sides = shape[2:3] if self.options.split_scheme == "row" else shape[2:]
        return self.world.size <= (1 if self.engines else math.ceil(min(sides) / self._cut_unit))

    def plan_steps(self, call: Call) -> tuple[int, Tensor]:
        """Sets the scheduler. Returns the number of its steps, and the timesteps that this call runs."""
        scheduler = self.scheduler
        if call.forecast and not schedules.follows_a_trend(scheduler, call.eta):
            raise UserError("--forecast and --fast can't follow Heun or a scheduler that adds noise: use euler")
        steps = schedules.set_steps(scheduler, call.num_inference_steps, call.timesteps, call.sigmas)
        timesteps = schedules.part_of_schedule(scheduler, steps, call.redrawn, call.denoising_start, call.denoising_end)
        Shortcuts(None, call.forecast, call.guidance_interval).phases(len(timesteps), call.guidance_scale > 1)
        return steps, timesteps

    def _denoise(self, call: Call, size: Size, text: Sequence[Tensor], generators: Any) -> Tensor:
        scheduler = self.scheduler
        steps, timesteps = self.plan_steps(call)
        shape = (call.batch, LATENT_CHANNELS, *self._codec.latent_shape(1, *size)[2:])
        if call.latents is not None:
            if call.latents.shape != shape:
                raise UserError(f"latents must be {shape} for this call, not {tuple(call.latents.shape)}")
            call = dataclasses.replace(call, latents=call.latents.to(self.device, torch.float32))

        def draw() -> Tensor:
            from diffusers.utils.torch_utils import randn_tensor

            if call.generator is None:
                return draw_noise(shape[1:], generators).to(self.device)
            return randn_tensor(shape, generators, self.device, self.dtype).float()  # this is diffusers' own noise

        inpainting = self.unet.config.in_channels > LATENT_CHANNELS
        start = begin(call, size, scheduler, timesteps[:1], functools.partial(self._encode, call), draw, inpainting)
        guided = self.is_guided(call.guidance_scale)
        sizes = conditions.time_ids(self.stock, call, size, guided).to(self.device)
        steering = steer(self._controlnets, self.control_scales, call, size, len(timesteps))
        options = self.options.for_steps(steps)
        noisy = not schedules.follows_a_trend(scheduler, call.eta)
        denoiser_for = functools.partial(self._denoiser, shape, options, noisy)
        run = SchedulerRun(
            self, call, start, timesteps, [*text, sizes], steering, denoiser_for, self._all_can_be_bands(shape)
        )

        self._guidance_scale = call.guidance_scale
        self._interrupt = False
        self.num_timesteps = len(timesteps)
        with progress(total=len(timesteps), **self._progress) as bar:
            latents = run.denoise(scheduler, generators, lambda: (bar.update(), call.on_step()))
        if not latents.isfinite().all():
            raise UserError("the UNet gave NaN or infinity, most often from overflow: try --dtype bf16 or fp32")
        return latents

    @taking_turns
    def decode(self, latents: Tensor) -> Tensor:
        """Decodes (B, 4, h, w) to (B, 3, H, W) in [-1, 1], one picture at a time: in bands, or if large in tiles."""
        return Decoder(self._codec, self.team, self.engines.get("vae"), self.options.compile, self.tile_above)(latents)

    def _encode(self, call: Call, pixels: Tensor) -> Tensor:
        """Encodes pixels, and returns latents as they are. A `generator` samples the posterior, as in diffusers."""
        if pixels.shape[1] == LATENT_CHANNELS:
            return pixels.to(self.device)
        generators = call.generator if isinstance(call.generator, list) else [call.generator] * len(pixels)
        with self._codec.tiled(pixels[0, 0].numel() > self.tile_above):
            parts = [self._codec.encode(x[None, :, None], each)[:, :, 0] for x, each in zip(pixels, generators)]
        latents = torch.cat(parts).contiguous()
        if self.world.size > 1:  # GPUs may round differently, and all ranks must hold one latent
            dist.broadcast(latents, group=self.team.group, group_src=0)
        return latents

    def _generators(self, call: Call) -> Generators:
        found: Generators
        if call.generator is None:
            seeds = call.seed if isinstance(call.seed, Sequence) else range(call.seed, call.seed + call.batch)
            found = make_generators(seeds)
        else:
            found = call.generator
        each = found if isinstance(found, list) else [found]
        if isinstance(found, list) and len(found) != call.batch:
            raise UserError(f"{call.batch} pictures need as many seeds or generators, not {len(found)}")
        if call.generator is not None and self.world.size > 1:  # an unseeded one differs between the ranks
            states = [generator.get_state() for generator in each]
            dist.broadcast_object_list(states, group=self.team.group, group_src=0)
            for generator, state in zip(each, states):
                generator.set_state(state)
        return found

    def first_pass_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns a size of the same aspect ratio at about the model's native area."""
        scale, unit = self.native / math.sqrt(height * width), self._codec.spatial * self._cut_unit
        return max(round(height * scale / unit), 1) * unit, max(round(width * scale / unit), 1) * unit

    def _size_of(self, call: Call) -> Size:
        """Returns the call's size, or else that of its latents, masked or tensor image, control picture or model."""
        followed = [call.latents, call.image if call.mask_image is not None or torch.is_tensor(call.image) else None]
        followed += control_pictures(call, len(self._controlnets))
        first = next((picture for picture in followed if picture is not None), None)
        height, width = (self.native, self.native) if first is None else own_size(first, self._codec.spatial)
        return call.height or height, call.width or width

    def passes(self, call: Call) -> list[tuple[Call, Size]]:
        """Returns each pass's call and size: one, or two with `two_pass`. The second's `image` is yet to be drawn."""
        size = self._size_of(call)
        if not call.two_pass:
            return [(call, size)]
        small = call.first_pass_size or self.first_pass_size(*size)
        if math.prod(size) <= (math.prod(small) if call.first_pass_size else self.native**2):
            limit = f"{small[1]}x{small[0]}" if call.first_pass_size else f"{self.native}x{self.native}"
            raise UserError(f"--two-pass needs a picture above {limit}")
        first, second = call.in_two_passes()
        return [(first, small), (second, size)]

    def _warn_of_ignored(self, call: Call) -> None:
        """Warns of ignored arguments, once for each kind, since a job makes many calls."""
        found = ignored(call, self.is_guided(call.guidance_scale), bool(self._controlnets))
        for kind in found.keys() - self._warned:
            warn(found[kind])
        self._warned |= found.keys()

    def _output(self, latents: Tensor, kind: str) -> Any:
        if kind == "latent":
            return latents
        pixels = self.decode(latents)
        if kind == "pil":
            return [to_pil(x) for x in pixels]
        return (pixels + 1) / 2 if kind == "pt" else ((pixels + 1) / 2).permute(0, 2, 3, 1).cpu().numpy()

    @taking_turns
    @torch.no_grad()
    def __call__(
        self,
        prompt: Text = None,
        *,
        negative_prompt: Text = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = 50,
        guidance_scale: float = 5.0,
        seed: int | Sequence[int] = 0,
        image: Pictures = None,
        strength: float | None = None,
        two_pass: bool = False,
        output_type: str = "pil",
        **more: Any,
    ) -> Any:
        """Draws the prompts' pictures as one batch, and returns an `Output`. `more` are the other fields of `Call`."""
        more |= {"prompt": prompt, "negative_prompt": negative_prompt, "height": height, "width": width, "seed": seed}
        more |= {"num_inference_steps": num_inference_steps, "guidance_scale": guidance_scale, "image": image}
        call = Call.read(more | {"strength": strength, "two_pass": two_pass, "output_type": output_type})
        self.team.check_same_call(vars(call))
        self._check_stock()
        self._warn_of_ignored(call)
        with self._scaled_loras((call.cross_attention_kwargs or {}).get("scale")):
            latents = self._draw(call)
        output = Output(self._output(latents, call.output_type), latents)
        return output if call.return_dict else (output.images,)

    def _draw(self, call: Call) -> Tensor:
        guided = self.is_guided(call.guidance_scale)
        text = conditions.encode_text(self.stock, call, guided, self.embeddings)
        passes = self.passes(call)
        for each, size in passes:
            self.check(call.batch, *size, guided, text[0].shape[1] // self.stock.tokenizer_2.model_max_length)
            self.plan_steps(each)

        generators = self._generators(call)
        latents = self._denoise(*passes[0], text, generators)
        for second, size in passes[1:]:
            enlarged = self._encode(call, resize_and_crop(self.decode(latents), size).clamp(-1, 1))
            latents = self._denoise(dataclasses.replace(second, image=enlarged), size, text, generators)
        return latents

    def prepare(self, height: int | None = None, width: int | None = None, **arguments: Any) -> None:
        """Captures the graphs, and compiles if asked, for calls of this size, so that the first is as fast as any.

        `arguments` are those of such a call, where they shape the work: a list of prompts, `guidance_scale`, ...
        """
        height, width = height or self.native, width or self.native
        blank = torch.zeros(1, 3, height, width)
        job: dict[str, Any] = {"height": height, "width": width, "seed": 0}
        job["prompt"] = None if "prompt_embeds" in arguments else ""
        if self._controlnets:
            job["control_image"] = [blank] * len(self._controlnets) if len(self._controlnets) > 1 else blank
        if self.unet.config.in_channels > LATENT_CHANNELS:
            job |= {"image": blank, "mask_image": torch.eye(height, width)[None, None]}
        # A graph is captured at its second use, and there is one for each phase of stale bands and of the cache.
        needed = self.options.warmup_steps + 2 * self.options.cache_interval
        if not {"forecast", "guidance_interval"} & set(arguments):

            def stop(pipe: Self, step: int, *_: object) -> None:
                pipe._interrupt = step >= needed

            job["callback_on_step_end"] = stop
        for _ in range(2):
            self(**job | arguments)
