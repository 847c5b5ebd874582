"""All that the trainer knows about a kind of model. `dit_family` and `stock_family` make the records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .encoders import TextEncoder
from .settings import Settings


class Config(Protocol):
    """A family's own dataclass. All of its fields must be the same for a run to resume."""

    hidden_size: int
    patch_size: tuple[int, ...]
    prediction: str  # "velocity" or "clean"

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """Of one sample's forward pass."""

    def saved_widths(self) -> float:
        """How many times `hidden_size` values a block keeps of each token for the backward pass."""


class Request(NamedTuple):
    """What the flags ask of the model."""

    init: str | None  # the weights to start from
    shape: str | None  # a preset or a config file
    pooled: bool = False
    token_drop: bool = False
    local_start: bool = False


@dataclass(frozen=True)
class Family:
    # (request, the data's settings or None in a dry run without data) -> a Config. It refuses what doesn't fit.
    configure: Callable[[Request, Settings | None], Any]
    # (config) -> the model, which is made on the meta device
    build: Callable[[Any], nn.Module]
    # (model) -> the layers that are sharded, recomputed and compiled one by one, and whose matrices take Muon.
    # Each takes the picture's tokens and the text's as its first two arguments.
    blocks: Callable[[Any], Sequence[nn.Module]]
    # (model, init or None, seed, device) fills this rank's rows of the weights
    load: Callable[[Any, str | None, int, torch.device], None]
    # (init) -> what those weights say about their VAE, text encoding and shift
    read_settings: Callable[[str], Settings]
    # (init) -> a short text that tells those weights from others
    fingerprint: Callable[[str], str]
    # (settings, config, device, dtype)
    load_text_encoder: Callable[[Settings, Any, torch.device, torch.dtype], TextEncoder]
    # (model, latents, timestep = 1000 * sigma, *what the text encoder gives) -> the prediction, shaped as the latents.
    # --token-drop adds `keep`, and --repa adds `features`, as in DiT.forward.
    predict: Callable[..., Any]
    # (folder, config, sharded tensors by name, settings); all ranks call it
    save: Callable[[Path, Any, Mapping[str, Tensor], Settings], None]
    # (config) -> what config.json holds of it
    record: Callable[[Any], dict[str, Any]] = asdict
    # (model) puts Triton kernels into its blocks
    fuse: Callable[[Any], None] | None = None
    # (model, seed, device) fills the weights as `load` does without init, but better. Returns parts of the names of
    # those that must learn slowly.
    start_locally: Callable[[Any, int, torch.device], Sequence[str]] | None = None
    packs: bool = False  # whether `predict` takes `text_runs`
    aligns: bool = True  # whether `predict` takes `features`
