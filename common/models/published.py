"""What sets one of diffusers' model families apart. `flux`, `qwen_image` and `wan` have a record each."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Sizes(NamedTuple):
    channels: int  # of the latents
    text: int
    pooled: int = 0
    mlp_ratio: float = 4.0


class Share:
    """A rank's part of the tokens. This one has them all, and `sequence.SharedBlocks` has a team member's."""

    def cut(self, x: Tensor, axis: int = 1) -> Tensor:
        return x

    def join(self, x: Tensor, tokens: int) -> Tensor:
        """Undoes `cut`, along axis 1."""
        return x

    def attending(
        self, model: nn.Module, mask: Tensor | None, *streams: Tensor
    ) -> contextlib.AbstractContextManager[None]:
        """streams: (B, all tokens, ...), in the order in which the model's attention joins them. mask: the first's."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class Published:
    name: str
    pipeline: str  # diffusers' classes
    transformer: str
    blocks: tuple[str, ...]  # the transformer's lists of blocks
    sizes: Callable[[Mapping[str, Any]], Sizes]  # from its config
    # (its config) -> the fields of `Settings`: the pipeline's defaults, and how guidance works
    defaults: Callable[[Mapping[str, Any]], dict[str, Any]]
    # (a pipeline with only its text parts, texts, length, device) -> states (B, L, D), mask (B, L), and any others
    encode: Callable[..., tuple[Tensor, ...]]
    # (model, share, latents (B, C, T, H, W), timestep = 1000 * sigma, *what `encode` gives) -> the velocity.
    # The mask is None if nothing is padded.
    predict: Callable[..., Tensor]
    encoders: Mapping[str, str] = field(default_factory=lambda: {"t5": "text_encoder"})  # the pipeline's folders
    reads_padding: bool = False  # it was trained to attend to the text's padding, so `predict` ignores the mask
    clips: bool = False
    vae_in_fp32: bool = False  # as its model card loads it
    even_sigmas: bool = True  # whether the pipeline gives its scheduler evenly spaced sigmas to shift
    unused: str | None = None  # a pattern for the layers of the last block that no output depends on
    # (pattern, replacement) from diffusers' layer names to the original's. Layers that get one name are, in this
    # order, the rows of one matrix there.
    original_names: Sequence[tuple[str, str]] = ()
    lora_in_original_names: bool = False  # where ComfyUI knows no others
    unsupported: tuple[str, ...] = ()  # entries of model_index.json or the config that mark another model

    def velocity(
        self, model: nn.Module, x: Tensor, timestep: Tensor, *text: Tensor | None, blocks: Share | None = None
    ) -> Tensor:
        """`predict`, called as the DiT is: for latents of any size and precision."""
        height, width = x.shape[3:]
        even = F.pad(x, (0, width % 2, 0, height % 2))
        dtype = compute_dtype(model)
        text = tree_map_only(
            Tensor, lambda part: part.to(dtype) if part.ndim > 1 and part.is_floating_point() else part, text
        )
        return self.predict(model, blocks or Share(), even.to(dtype), timestep, *text)[..., :height, :width]


def compute_dtype(model: Any) -> Any:
    """Under FSDP, the shards may have another."""
    return vars(model).get("compute_dtype") or model.proj_out.weight.dtype


def pack(x: Tensor) -> Tensor:
    """(B, C, 1, H, W) -> (B, H / 2 * W / 2, 4 * C)."""
    return F.pixel_unshuffle(x.squeeze(2), 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    cells = tokens.transpose(1, 2).unflatten(2, (like.shape[3] // 2, like.shape[4] // 2))
    return F.pixel_shuffle(cells, 2)[:, :, None]


def all_of(tokens: Tensor) -> Tensor:
    """The mask that hides none of (B, N, ...)."""
    return tokens.new_ones(tokens.shape[:2]).bool()


@contextlib.contextmanager
def changing(module: nn.Module, change: Callable[[Any], Any]) -> Iterator[None]:
    """Within it, `module` gives `change(its output)`."""
    with module.register_forward_hook(lambda _, inputs, output: change(output)):
        yield


@contextlib.contextmanager
def replacing(part: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Within it, the file of diffusers that defines `part`'s class calls `function` in place of its `name`."""
    names = vars(sys.modules[type(part).__module__])
    stock, names[name] = names[name], function
    try:
        yield
    finally:
        names[name] = stock
