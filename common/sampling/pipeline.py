"""A DiT with its VAE, text encoder and scheduler: prompts and reference pictures in, pixels out."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..cli import interval_bounds
from ..console import warn_once
from ..defaults import DEFAULT_FPS, MAX_FRAMES, MAX_SIDE, MAX_STEPS
from ..errors import UserError
from ..media.video import Clip, read_input
from ..models.experts import ready
from ..models.families import text_family
from ..models.family import MAX_ASPECT, Size, Sized, with_area
from ..models.load import Model
from ..models.modulation import ModulationAhead
from ..models.sequence_parallel import WHOLE, Share
from ..models.spec import ModelSpec
from ..models.text import Condition, TextEncoder
from ..models.tokens import round_length
from ..models.vae import TILE_ABOVE, VAE
from ..models.vae_parallel import decoding_in_bands
from ..pixels import to_float, to_pil
from ..runtime.compiling import prepare_compiler
from ..runtime.graphs import Graphed, default_capture
from ..runtime.teams import Team, Turn, taking_turns
from . import img2img
from .adapters import LoraMethods
from .flow import Denoiser, Flow, Prompts, check_student
from .guidance import Interval
from .img2img import check_own_size
from .prompts import check_text
from .shortcuts import Shortcuts, spelled_out
from .solvers import draw_noise, make_generators

Picture = Image.Image | str | Path
FILLS_A_GPU = 2**23  # tokens times width of a picture that gains little from a batch: Qwen-Image from 840 px


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _read_optional(picture: Picture | Clip | None, takes_clip: bool = False) -> Any:
    return None if picture is None else read_input(picture, takes_clip)


def _is_whole(value: object, low: int, high: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high


def check_sizes(shape: Any) -> None:
    limits = (MAX_FRAMES, MAX_SIDE, MAX_SIDE)
    if (
        not isinstance(shape, Sequence)
        or len(shape) != 3
        or not all(_is_whole(size, 1, most) for size, most in zip(shape, limits))
    ):
        raise UserError(f"frames, height and width must be whole numbers from 1 up to {limits}, not {shape!r}")


def _check_call(prompts: Any, seeds: Any, steps: object, scales: Sequence[Any], negative: object) -> None:
    texts: list[Any] = [*prompts, negative or ""] if isinstance(prompts, Sequence) and prompts else [None]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("`prompts` must be one or more texts, and `negative_prompt` a text")
    for text in texts:
        check_text(text)
    if not (
        isinstance(seeds, Collection) and len(seeds) == len(prompts) and all(_is_whole(s, 0, 2**63) for s in seeds)
    ):
        raise UserError(f"{len(prompts)} prompts need as many seeds, each a whole number from 0, not {seeds!r:.80}")
    if steps is not None and not _is_whole(steps, 1, MAX_STEPS):
        raise UserError(f"`steps` must be a whole number from 1 to {MAX_STEPS}, not {steps!r}")
    for scale in scales:
        if scale is not None and not (isinstance(scale, numbers.Real) and 0 <= float(scale) < math.inf):
            raise UserError(f"a guidance scale, `strength` or `forecast` must be a number from 0, not {scale!r}")


@dataclass
class DiTPipeline(LoraMethods):
    model: Model  # the files that it was loaded from
    vae: VAE
    text_encoder: TextEncoder
    dit: Callable[..., Tensor]  # the transformer, or its engine
    team: Team = field(default_factory=Team)  # its ranks make the same calls, and get the same pictures
    blocks: Sequence[torch.nn.Module] = ()  # none for an engine
    text_lengths: tuple[int, int] | None = None  # the shortest and longest text that an engine takes
    ahead: ModulationAhead | None = None
    tiles: bool = False  # whether memory is so short that the VAE works in small tiles
    prepares: bool = False  # whether what no step changes is computed once for a batch
    attention: str | None = None  # one of diffusers' backends

    def __post_init__(self) -> None:
        self.family = self.model.family
        self.scheduler = Flow(self.family, self.model.config, self.model.spec)
        self.denoiser: Denoiser = self.predict  # `load_pipeline` puts its CUDA graphs here
        self.turn = Turn()
        self._adapters, self._active = {}, []

    def compile(self, shapes: Iterable[Sequence[int]]) -> None:
        """Compiles for each shape, except that texts which are not padded to a few lengths share one graph."""
        prepare_compiler()
        dynamic = None if any(map(self.runs_unpadded, shapes)) else False
        for block in self.blocks:  # their hooks stay outside
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=dynamic)

    def close(self) -> None:
        """Frees the CUDA graphs. With several ranks, call it before the process group ends."""
        if isinstance(self.denoiser, Graphed):
            self.denoiser.close()
            self.denoiser.capture = default_capture(self.text_encoder.device)  # an emptied pool can't be used again

    @property
    def settings(self) -> ModelSpec:
        return self.scheduler.spec

    @property
    def _fps(self) -> float:
        return self.settings.fps or DEFAULT_FPS

    def _step(self, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        ready(self.dit, condition.expert)  # outside the graphs, which would otherwise fetch it in every replay
        return self.denoiser(x, timestep, condition, share)

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        """Runs the transformer once. An engine can't share its tokens, so its ranks each compute them all."""
        return self.family.predict(
            self.dit, x, timestep, condition, Share(share.team, self.attention) if self.blocks else WHOLE
        )

    @taking_turns
    def __call__(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        shape: Sequence[int] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        negative_prompt: str | None = None,
        on_step: Callable[[], object] = lambda: None,
        images: Picture | Sequence[Picture] = (),
        *,
        height: int | None = None,
        width: int | None = None,
        frames: int | None = None,
        output_type: str = "pt",
        **options: Any,
    ) -> Any:
        """Returns pixels (B, 3, T, H, W) in [-1, 1], for shape = (T, H, W). Other arguments are those of `denoise`.

        height, width, frames: in place of `shape`. output_type: "pil" gives a picture, or a list of frames, for each.
        """
        if output_type not in ("pt", "pil"):
            raise UserError(f'output_type must be "pt" or "pil", not {output_type!r}')
        if unknown := options.keys() - inspect.signature(self.denoise).parameters.keys():
            raise UserError(f"there is no argument {min(unknown)!r}: docs/sample-dit.md has those of a call")
        if shape and (frames or height or width):
            raise UserError("give `shape`, or `frames`, `height` and `width`, and not both")
        check_sizes([1 if size is None else size for size in (frames, height, width)])
        pictures = self.read_references(images)
        init_image = _read_optional(options.get("init_image"), self.family.draws_clips)
        mask = _read_optional(options.get("mask"))
        shape = shape or self.choose_shape(pictures, frames, height, width, init_image)
        options |= {"init_image": init_image, "mask": mask}
        latents = self.denoise(prompts, seeds, shape, steps, guidance, negative_prompt, on_step, pictures, **options)
        _, height, width = shape
        with self.vae.tiled(height * width > TILE_ABOVE, self.tiles), decoding_in_bands(self.vae.model, self.team):
            pixels = torch.cat([self.vae.decode(latent[None]) for latent in latents])
        pixels = pixels[..., :height, :width].clamp(-1, 1)
        pixels = img2img.paste(pixels, init_image, mask, self._fps) if init_image and mask else pixels
        if output_type == "pt":
            return pixels
        return [list(map(to_pil, clip.unbind(1))) if shape[0] > 1 else to_pil(clip[:, 0]) for clip in pixels]

    def read_references(self, images: Picture | Sequence[Picture]) -> list[Image.Image]:
        images = [images] if isinstance(images, Picture) else images or ()
        if not (isinstance(images, Sequence) and all(isinstance(image, Picture) for image in images)):
            raise UserError("`images` must be PIL images or their files' names")
        self.family.check_references(self.settings, len(images))
        return list(map(read_input, images))

    def choose_shape(
        self,
        pictures: Sequence[Sized] = (),
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        init_image: Sized | None = None,
    ) -> list[int]:
        """Returns (T, H, W). What is not given follows `init_image`, a reference picture, or the model."""
        spec, followed = self.settings, init_image or (pictures[self.family.followed_reference] if pictures else None)
        (length, *size), unit = spec.shape, self.vae.spatial * max(self.vae.patch, self.model.config.patch_size[1])
        if isinstance(init_image, Clip):
            count = init_image.count(self._fps)
            length = min(length, count - (count - 1) % self.vae.temporal)
        frames = frames or (1 if pictures and spec.editing else length)
        if followed and (height or width):
            aspect = followed.height / followed.width
            sides = (width * aspect if width else 0, height / aspect if height else 0)
            size = [max(round(side / unit), 1) * unit for side in sides]
            if max(size) > MAX_SIDE and not (height and width):
                raise UserError(f"this picture's aspect makes a side of {max(size)} pixels: give --height and --width")
        elif init_image:
            is_large = min(frames, spec.shape[0]) > 1 and init_image.height * init_image.width > math.prod(size)
            size = (
                [*with_area(init_image, math.prod(size), unit)] if is_large else [init_image.height, init_image.width]
            )
            check_own_size(*size)
        elif followed:
            size = [*self.family.edit_size(spec, followed)]
        return [frames, height or size[0], width or size[1]]

    def check_length(self, frames: int, init_image: Sized | None) -> None:
        """Refuses a number of frames that the model can't draw, or that a starting clip does not have."""
        self.family.check_frames(frames)
        if isinstance(init_image, Clip) and frames > (count := init_image.count(self._fps)):
            has = f"{init_image.path} has {count} frames at the model's {self._fps:g} a second"
            raise UserError(f"{has}, and not {frames}: lower --frames, or leave it out")

    def reference_sizes(self, pictures: Sequence[Sized], shape: Sequence[int]) -> list[Size]:
        """Returns the (height, width) at which the model sees each picture."""
        self.family.check_references(self.settings, len(pictures))
        if pictures and shape[0] > 1 and self.settings.editing:
            raise UserError("an edit is one picture: leave out --frames")
        for each in pictures:
            if (
                max(each.height, each.width) > MAX_ASPECT * min(each.height, each.width)
                and not self.family.encodes_fitted
            ):
                raise UserError(
                    f"a reference's sides may differ {MAX_ASPECT}-fold at most, not {each.width}x{each.height}"
                )
        return self.family.reference_sizes(self.settings, pictures, shape[1:])

    def fit_references(self, pictures: Sequence[Image.Image], shape: Sequence[int]) -> list[Image.Image]:
        """Returns the pictures resized and cropped as the model sees them."""
        return list(map(self.family.fit_reference, pictures, self.reference_sizes(pictures, shape)))

    @taking_turns
    def denoise(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        shape: Sequence[int] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        negative_prompt: str | None = None,
        on_step: Callable[[], object] = lambda: None,
        images: Picture | Sequence[Picture] = (),
        *,
        init_image: Picture | Clip | None = None,
        strength: float | None = None,
        mask: Picture | None = None,
        fast: bool = False,
        solver: str | None = None,
        forecast: float = 0.0,
        guidance_interval: Interval | None = None,
        true_cfg_scale: float | None = None,
        guidance_2: float | None = None,
    ) -> Tensor:
        """Returns normalised latents (B, C, T', H', W'). Every prompt gets all the `images`.

        The arguments after `images` are sample_dit.py's flags, with its defaults.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        pictures = self.read_references(images)
        init_image, mask = _read_optional(init_image, self.family.draws_clips), _read_optional(mask)
        self.team.check_same_call(
            {"prompts": prompts, "seeds": seeds, "shape": shape, "steps": steps, "guidance": guidance}
            | {"negative_prompt": negative_prompt, "images": [*pictures, init_image, mask], "strength": strength}
            | {"solver": solver, "forecast": forecast, "guidance_interval": guidance_interval}
            | {"true_cfg_scale": true_cfg_scale, "guidance_2": guidance_2, "fast": fast}
        )
        _check_call(prompts, seeds, steps, [guidance, guidance_2, true_cfg_scale, strength, forecast], negative_prompt)
        interval_bounds(guidance_interval or (0, 1))
        check_sizes(shape := shape or self.choose_shape(pictures, init_image=init_image))
        frames, height, width = shape
        fitted = self.fit_references(pictures, shape)
        steps = self.settings.usual_steps if steps is None else steps
        if fast:
            check_student(self.settings, steps, Shortcuts("multistep"))
            solver, steps, forecast = spelled_out(solver, steps, forecast, keeps_solver=solver == "euler")
        shortcuts = Shortcuts(solver, forecast, guidance_interval)
        if mask:
            img2img.check_mask(mask, init_image)
        if negative_prompt is None:
            negative_prompt = self.family.negative_prompt(self.settings, len(pictures))
        guidance = self.settings.usual_guidance if guidance is None else guidance
        self.check_length(frames, init_image)

        unit = self.vae.spatial
        latent_shape = self.vae.latent_shape(frames, _round_up(height, unit), _round_up(width, unit))
        noise = draw_noise(latent_shape, make_generators(list(map(int, seeds)))).to(self.text_encoder.device)
        is_guided = self.scheduler.is_guided(max(self.scheduler.scales(guidance, guidance_2)), true_cfg_scale)
        seen = list(map(self.family.seen_reference, pictures, fitted))
        references = [self._encode_reference(picture, frames) for picture in fitted]
        both = self._encode_prompts(prompts, negative_prompt if is_guided else None, seen, references, shape)
        encoded = Prompts(both.positive, both.negative, guidance, both.apart, true_cfg_scale, guidance_2)
        if self.attention and any(each.mask is not None for each in (encoded.positive, encoded.negative)):
            warn_once("--attention is not applied to prompts that are padded: --batch 1 avoids most padding")
        start = self._start(init_image, strength, mask, shape) if init_image else None
        return self.scheduler.sample(
            self._step,
            noise,
            encoded,
            steps,
            shortcuts=shortcuts,
            start=start,
            team=self.team,
            ahead=self.ahead,
            prepare=functools.partial(self.family.prepare, self.dit) if self.prepares else None,
            on_step=on_step,
        )

    def _encode(self, pixels: Tensor, frames: int, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Encodes (1, 3, T, H, W), held still up to `frames`. Odd sides are padded where the target's are."""
        height, width = pixels.shape[3:]
        spare = (0, -width % self.vae.spatial, 0, -height % self.vae.spatial, 0, frames - pixels.shape[2])
        with self.vae.tiled(height * width > TILE_ABOVE, self.tiles):
            return encode(F.pad(pixels, spare, mode="replicate"))

    def _encode_reference(self, picture: Image.Image, frames: int) -> Tensor:
        pixels = to_float(torch.from_numpy(np.array(picture))).permute(2, 0, 1)[None, :, None]
        frames = frames if self.settings.first_frame == "beside" else 1
        return self._encode(pixels, 1, functools.partial(self.vae.encode_first_frame, frames=frames))

    def _start(
        self, picture: Image.Image | Clip, strength: float | None, mask: Image.Image | None, shape: Sequence[int]
    ) -> img2img.InitLatents:
        frames, *size = shape
        device = self.text_encoder.device
        strength = img2img.choose_strength(strength, masked=mask is not None)
        latents = self._encode(img2img.fit(picture, shape, self._fps), frames, self.vae.encode).to(device)
        if mask is None:
            return img2img.InitLatents(latents, strength)
        return img2img.InitLatents(latents, strength, img2img.latent_mask(mask, size, self.vae.spatial).to(device))

    def padded_length(self, tokens: int) -> int:
        """Returns the length that the DiT computes for a text of so many tokens."""
        least, most = self.text_lengths or (1, self.text_encoder.tokenizer.length)
        return max(min(round_length(tokens), most), least, tokens)

    def _edit_length(self, tokens: int) -> int:
        """Returns the padded length of a text that holds pictures, which the tokenizer's limit does not bound."""
        length = max(_round_up(tokens, 64), self.padded_length(1))
        return max(min(length, self.text_lengths[1]), tokens) if self.text_lengths else length

    def runs_unpadded(self, shape: Sequence[int]) -> bool:
        """Returns whether texts keep their own lengths at this size.

        Padding needs a mask, which rules out flash attention. It pays only for small pictures, by letting more of
        them share a batch and a graph.
        """
        if not self.blocks or text_family(self.settings).reads_padding:
            return False
        config, (frames, height, width) = self.model.config, shape
        cells = (1 + (frames - 1) // self.vae.temporal) * height * width // self.vae.spatial**2
        return cells // math.prod(config.patch_size) * config.hidden_size >= FILLS_A_GPU

    def length_class(self, tokens: int, shape: Sequence[int]) -> int:
        """Returns a number that texts share if they may run together, padded to one length."""
        return tokens if self.runs_unpadded(shape) else round_length(tokens) // 128

    def _encode_prompts(
        self,
        prompts: Sequence[str],
        negative: str | None,
        pictures: Sequence[Image.Image],
        references: Sequence[Tensor],
        shape: Sequence[int],
    ) -> Prompts:
        """Encodes each distinct text once, and pads the two branches of guidance alike if they can share a call.

        Without guidance there is no `negative` to encode. The caller fills in the scales.
        """
        distinct = list(dict.fromkeys(prompts if negative is None else [negative, *prompts]))
        encoded = self.text_encoder.encode(distinct, pictures)
        encoded = replace(encoded, references=references)
        counts, holds_pictures = encoded.lengths(), pictures and not text_family(self.settings).reads_padding

        def select(rows: list[int], alongside: list[int]) -> Condition:
            sizes = [counts[row] for row in rows + alongside]
            length = max(sizes)
            if not self.runs_unpadded(shape):
                length = self._edit_length(length) if holds_pictures else self.padded_length(length)
            return encoded.select(rows, length, min(sizes) < length or not self.blocks)  # an engine always takes a mask

        rows, negative_rows = [distinct.index(prompt) for prompt in prompts], [0] * len(prompts)
        if negative is None:
            positive = select(rows, [])
            return Prompts(positive, positive, 1)
        classes = [self.length_class(tokens, shape) for tokens in self.text_encoder.tokenizer.lengths(distinct)]
        if classes[0] != max(classes[row] for row in rows):
            return Prompts(select(rows, []), select(negative_rows, []), 1, apart=True)
        return Prompts(select(rows, negative_rows), select(negative_rows, rows), 1, apart=False)
