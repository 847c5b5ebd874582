"""LoRAs for SDXL: the names that trainers give its layers, and diffusers' methods for loading and unloading them."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..errors import UserError
from ..models.adapter_files import Update, adapter_scales, joined_source, loaded_names, new_adapter_name, read_adapter
from ..models.adapters import Bound, Merged, bind, layer_names
from ..runtime.teams import taking_turns
from ..trt.engine import Engine
from .embeddings import Embeddings

PREFIXES = {
    "unet": ("lora_unet_", "unet.", "", "lycoris_", "diffusion_model.", "model.diffusion_model."),
    "text_encoder": ("lora_te1_", "lora_te_", "text_encoder."),
    "text_encoder_2": ("lora_te2_", "text_encoder_2."),
}
RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
ENDS = {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}
ENDS |= {"time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2"}
ENDS |= {"add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2"}
Scale = float | Mapping[str, float]  # for the whole adapter, or for each component


def _original_name(unet: Any, name: str) -> str:
    """Returns a layer's name in Stability's own code, which kohya's scripts use. It numbers blocks across levels."""
    inside = re.fullmatch(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)", name)
    if not inside:
        return ENDS.get(name, name)
    side, level, kind, index, rest = inside.groups()
    rest = RESNET.get(rest, rest) if kind == "resnets" else rest
    second = int(kind == "attentions")
    if side is None:
        return f"middle_block.{2 * int(index) + second}.{rest}"
    row = len(unet.up_blocks[0].resnets)  # how many block numbers a level takes
    first = int(level) * row
    if kind == "downsamplers":
        return f"input_blocks.{first + row}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{first + row - 1}.{1 + hasattr(unet.up_blocks[int(level)], 'attentions')}.conv"
    if side == "down":
        return f"input_blocks.{first + int(index) + 1}.{second}.{rest}"
    return f"output_blocks.{first + int(index)}.{second}.{rest}"


def _text_spellings(name: str) -> Iterator[str]:
    """Yields the names that a LoRA may give a text encoder's layer.

    transformers has dropped `text_model` from one class, and early diffusers called q_proj `to_q`.
    """
    bare = name.removeprefix("text_model.")
    for each in (bare, re.sub(r"\.(q|k|v|out)_proj$", r".to_\1", bare)):
        yield from (each, f"text_model.{each}")


def sdxl_layers(stock: Any) -> dict[str, nn.Module]:
    """Returns the layers of the UNet and the text encoders, under every name that a LoRA may give them."""

    def unet_spellings(name: str) -> list[str]:
        return [name, _original_name(stock.unet, name), name.replace("to_out.0", "to_out")]

    layers = layer_names(stock.unet, PREFIXES["unet"], unet_spellings)
    for component in ("text_encoder", "text_encoder_2"):
        if encoder := getattr(stock, component):
            layers |= layer_names(encoder, PREFIXES[component], _text_spellings)
    return layers


class LoraMethods:
    """The part of `SDXLPipeline` with diffusers' LoRA methods. What is active is merged into the weights at once."""

    stock: Any
    engines: Mapping[str, Engine]
    embeddings: Embeddings

    def _start_loras(self) -> None:
        self._loras = _State()
        # diffusers' own methods would wrap the layers, which our forward pass reads directly.
        for name, method in vars(LoraMethods).items():
            if callable(method) and not name.startswith("_"):
                setattr(self.stock, name, getattr(self, name))

    def _updates(self, name: str, multiplier: float) -> list[tuple[nn.Module, Update, float]]:
        scale = self._loras.scales[name]
        updates = []
        for component in PREFIXES:
            model = getattr(self.stock, component)
            own = set(model.modules()) if model else set()
            factor = multiplier * (scale.get(component, 1.0) if isinstance(scale, Mapping) else scale)
            updates += [(layer, update, factor) for layer, update in self._loras.bound[name] if layer in own]
        return updates

    def _merge_loras(self, multiplier: float = 1.0) -> None:
        state = self._loras
        loose = [self._updates(name, multiplier) for name in state.active if state.enabled and name not in state.fused]
        state.merged.set([each for updates in (*state.fused.values(), *loose) for each in updates])

    @contextlib.contextmanager
    def _scaled_loras(self, multiplier: float | None) -> Iterator[None]:
        self._merge_loras(1.0 if multiplier is None else multiplier)
        try:
            yield
        finally:
            self._merge_loras()

    @taking_turns
    def load_lora_weights(
        self,
        source: str | Path | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        subfolder: str | None = None,
        low_cpu_mem_usage: bool = True,  # it is accepted as in diffusers, and changes nothing
    ) -> None:
        """Loads a LoRA from a file, folder, hub name or tensors. As in diffusers, it becomes the one active adapter."""
        state = self._loras
        name = new_adapter_name(adapter_name, state.bound)
        if self.engines:
            raise UserError("an engine's weights are fixed: give the LoRA to build_trt.py and to from_pretrained")
        adapter = read_adapter(joined_source(source, subfolder, weight_name), PREFIXES)
        bound = bind(adapter, sdxl_layers(self.stock))
        self.embeddings.add_all(adapter.embeddings, adapter.name)
        state.bound[name] = bound
        state.words[name] = list(adapter.embeddings)
        self.set_adapters(name)

    @taking_turns
    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Scale | Sequence[Scale] = 1.0) -> None:
        names = loaded_names(adapter_names, self._loras.bound)
        self._loras.scales |= zip(names, adapter_scales(adapter_weights, len(names), PREFIXES))
        self._loras.active = names
        self._merge_loras()

    def get_active_adapters(self) -> list[str]:
        return list(self._loras.active)

    @taking_turns
    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        state = self._loras
        for name in loaded_names(adapter_names, self._loras.bound):
            del state.bound[name]
            self.embeddings.remove(state.words.pop(name))
        state.active = [name for name in state.active if name in state.bound]
        self._merge_loras()

    @taking_turns
    def disable_lora(self) -> None:
        self._loras.enabled = False
        self._merge_loras()

    @taking_turns
    def enable_lora(self) -> None:
        self._loras.enabled = True
        self._merge_loras()

    def get_list_adapters(self) -> dict[str, list[str]]:
        """Returns the names of the adapters that change each component."""
        models = {name: set(model.modules()) for name in PREFIXES if (model := getattr(self.stock, name))}
        bound = self._loras.bound
        found = {c: [n for n in bound if any(layer in own for layer, _ in bound[n])] for c, own in models.items()}
        return {component: names for component, names in found.items() if names}

    @taking_turns
    def fuse_lora(
        self,
        components: Sequence[str] = tuple(PREFIXES),
        lora_scale: float = 1.0,
        adapter_names: Sequence[str] | None = None,
    ) -> None:
        """Fixes the scale of these adapters, and makes unloading leave them in the weights. They are merged already."""
        for name in loaded_names(adapter_names or self._loras.active, self._loras.bound):
            if left := [c for c, names in self.get_list_adapters().items() if name in names and c not in components]:
                raise UserError(f"fusing a part of a LoRA is not supported: add {', '.join(left)} to `components`")
            self._loras.fused[name] = self._updates(name, lora_scale)
        self._merge_loras()

    @taking_turns
    def unfuse_lora(self) -> None:
        self._loras.fused = {}
        self._merge_loras()

    @taking_turns
    def unload_lora_weights(self) -> None:
        state = self._loras
        for name in state.fused:
            state.words[name] = []  # its embeddings stay with it
        self.delete_adapters(list(state.bound))
        state.merged.keep()
        state.reset()


class _State:
    """The adapters that are loaded, active and fused. Pipelines that share their weights share this too."""

    def __init__(self) -> None:
        self.merged = Merged()
        self.reset()

    def reset(self) -> None:
        self.bound: dict[str, Bound] = {}
        self.words: dict[str, list[str]] = {}  # the words of the embeddings that came with each adapter
        self.scales: dict[str, Scale] = {}
        self.active: list[str] = []
        self.enabled = True
        self.fused: dict[str, list[tuple[nn.Module, Update, float]]] = {}
