"""The GPU memory that a model's parts take as they run, counted by running them on the meta device."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..runtime.compiling import recomputed
from ..runtime.counting import FusedAttention, Memory
from ..runtime.streaming import inner_layers
from ..runtime.teams import Team
from .experts import experts_of
from .family import Config, Family
from .sequence_parallel import Share
from .spec import ModelSpec
from .text import T5_KINDS, Condition, text_config
from .vae import TILE_ABOVE, VAE

META = torch.device("meta")
TRACED_FRAMES = 9  # a video VAE works through a clip in pieces, so a longer one adds only its pixels
ENCODER_WIDTHS = 16  # times the width is what a text encoder's layer holds of each token at once


def weight_bytes(model: nn.Module | None) -> int:
    return sum(parameter.nbytes for parameter in model.parameters()) if model else 0


class Work(NamedTuple):
    """One call of the transformer."""

    rows: int
    extent: Sequence[int]  # (T, H, W) of the latents
    text: int  # tokens
    references: Sequence[Sequence[int]] = ()  # their extents
    team: int = 1  # the ranks that share its tokens


class Activations(NamedTuple):
    """The bytes of a forward and a backward pass."""

    plain: int  # at the peak
    least: int  # at the peak, with every block recomputed
    saved: list[int]  # what each block keeps for the backward pass
    inputs: list[int]  # what each keeps if it is recomputed

    def peak(self, recomputed: int, inputs_on_host: bool = False) -> int:
        """Returns the peak when the first blocks are recomputed."""
        if inputs_on_host:
            return self.least - sum(self.inputs) + 2 * max(self.inputs)
        kept = self.plain - sum(self.saved[:recomputed]) + sum(self.inputs[:recomputed])
        in_backward = self.least - sum(self.inputs[recomputed:])
        return self.least if recomputed == len(self.saved) else max(kept, in_backward if recomputed else 0)


@contextlib.contextmanager
def _shortened(family: Family, model: nn.Module) -> Iterator[list[nn.Module]]:
    """Leaves the first, the second and the last of each list of blocks. Yields the one that stands for each block."""
    lists = {name: list(getattr(model, name)) for name in family.block_lists}
    try:
        for name, blocks in lists.items():
            setattr(model, name, nn.ModuleList(blocks[:2] + blocks[2:][-1:]))
        yield [each[1] if 1 < i < len(each) - 1 else block for each in lists.values() for i, block in enumerate(each)]
    finally:
        for name, blocks in lists.items():
            setattr(model, name, nn.ModuleList(blocks))


def _inputs(family: Family, config: Config, work: Work, dtype: torch.dtype) -> tuple[torch.Tensor, Condition]:
    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(work.rows, *shape, dtype=dtype, device=META)

    pooled = empty(config.pooled_dim, dtype=dtype) if config.pooled_dim else None
    references = [empty(config.out_channels, *extent) for extent in work.references]
    picture = empty(*features, dtype=dtype) if (features := family.picture_features(config)) else None
    condition = Condition(empty(work.text, config.text_dim, dtype=dtype), None, pooled, picture, references=references)
    return empty(config.out_channels, *work.extent), condition


def _predict(family: Family, config: Config, model: nn.Module, work: Work, dtype: torch.dtype) -> torch.Tensor:
    (latents, condition), share = _inputs(family, config, work, dtype), Share(Team(0, work.team))
    return family.predict(model, latents, latents.new_empty(work.rows), condition, share).float() - latents


@torch.no_grad()
def prepared_bytes(family: Family, config: Config, model: nn.Module, work: Work, dtype: torch.dtype) -> int:
    """Counts what `Family.prepare` keeps for all the steps."""
    prepared = family.prepare(model.to(META), *_inputs(family, config, work, dtype)).prepared
    return sum(each.nbytes for each in tree_leaves(prepared) if each is not None)


@torch.no_grad()
def sampling_activations(family: Family, config: Config, model: nn.Module, work: Work, dtype: torch.dtype) -> int:
    model = experts_of(model.to(META))[0]
    with _shortened(family, model), FusedAttention(), Memory() as memory:
        _predict(family, config, model, work, dtype)
    return memory.peak


def _trace_step(family: Family, model: nn.Module, loss: Callable[[], Any], recompute: bool) -> tuple[int, list[int]]:
    """Returns the peak of a step through all the blocks, and by how much each block raises the memory."""
    memory, growth = Memory(), dict[nn.Module, int]()

    def attending(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with FusedAttention():  # the backward pass, which recomputes, is outside every mode
            return type(block).forward(block, *args, **kwargs)

    def measured(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before, forward = memory.alive, functools.partial(attending, block)
        output = recomputed(forward, *args, **kwargs) if recompute else forward(*args, **kwargs)
        growth[block] = memory.alive - before
        return output

    with _shortened(family, model) as standing_for, contextlib.ExitStack() as stack:
        for block in family.blocks(model):
            block.forward = functools.partial(measured, block)
            stack.callback(delattr, block, "forward")
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            stack.enter_context(parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)))
        with memory:
            loss().backward()
    each = [growth[block] for block in standing_for]
    return memory.peak + sum(each) - sum(growth.values()), each


def training_activations(
    family: Family, config: Config, model: nn.Module, work: Work, dtype: torch.dtype
) -> Activations:
    """Counts a step without compiling, which saves some memory, and without the weights' gradients."""
    model = experts_of(model.to(META))[0]

    def loss() -> torch.Tensor:
        return _predict(family, config, model, work, dtype).square().mean()

    (plain, saved), (least, inputs) = (_trace_step(family, model, loss, again) for again in (False, True))
    return Activations(plain, least, saved, inputs)


@torch.no_grad()
def vae_activations(vae: VAE, shape: Sequence[int], tiles: bool, encodes: int = 0) -> int:
    """Counts a VAE on the meta device as it decodes one (T, H, W), or `encodes` so many frames together."""
    frames, height, width = shape
    clips = max(encodes // frames, 1)
    pixels = 4 * 3 * clips * math.prod(shape)
    if vae.model is None:
        return 2 * pixels
    at_once = min(frames, TRACED_FRAMES) if vae.temporal > 1 else 1
    is_huge = not encodes and height * width > TILE_ABOVE  # it is decoded in the VAE's own tiles in any case
    tile = vae.tile_side * (vae.model.config.get("patch_size") or 1 if encodes and vae.temporal > 1 else 1)
    largest = tile if tiles else getattr(vae.model, "tile_sample_min_size", vae.tile_side) if is_huge else None
    sides = [min(side, largest or side) for side in (height, width)]
    traced = (at_once, *(side + -side % vae.spatial for side in sides))
    with FusedAttention(), Memory() as memory:
        if encodes:
            vae.encode(torch.empty(clips if vae.temporal > 1 else encodes, 3, *traced, device=META))
        else:
            vae.decode(torch.empty(1, *vae.latent_shape(*traced), device=META))
    return memory.peak + (2 * pixels if largest or frames > at_once else 0)


class EncoderSizes(NamedTuple):
    weights: int  # of the text encoder
    visiting: int  # those on the GPU at once while it streams
    clip: int
    activations: int  # for one text


def encoder_sizes(spec: ModelSpec, family: Family, has_clip: bool, dtype: torch.dtype, tokens: int) -> EncoderSizes:
    """Counts the text encoders from their configs. `family` is the one whose encoding they have."""
    import transformers

    config = text_config(str(spec.t5))
    is_t5 = config.model_type in T5_KINDS
    dtype = torch.float32 if is_t5 and dtype == torch.float16 else dtype
    with META:
        model = (transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel).from_config(config)
        clip: Any = transformers.CLIPTextModel(text_config(str(spec.clip)).get_text_config()) if has_clip else None
        vision: Any = transformers.CLIPVisionModel(text_config(spec.vision)) if spec.vision else None
    if hasattr(model, "visual") and not family.sees_references(spec):
        del model.visual
    nn.ModuleList([model, clip, vision]).to(dtype)
    layers = [weight_bytes(layer) for layer in inner_layers(model)]
    text = config.get_text_config()
    # T5's attention has a bias for each pair of tokens, and the pipelines of decoder models keep every layer's states.
    widths = ENCODER_WIDTHS * text.hidden_size + (
        4 * text.num_heads * tokens if is_t5 else len(layers) * text.hidden_size
    )
    whole, clips = weight_bytes(model), weight_bytes(clip) + weight_bytes(vision)
    return EncoderSizes(whole, whole - sum(layers) + max(layers), clips, tokens * widths * dtype.itemsize)
