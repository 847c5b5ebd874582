"""A pipeline's parts and lifetime: closing it, reading and replacing its models, `to`, and textual inversion."""

import atexit
import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ..console import warn
from ..errors import UserError
from ..models.vae import VAE
from ..models.vae_files import safe_dtype
from ..runtime.compiling import can_compile, prepare_compiler
from ..runtime.graphs import default_capture
from ..runtime.ranks import World
from ..runtime.teams import taking_turns
from .call import Call, Text
from .conditions import encode_text
from .controlnet import check_controlnet
from .denoiser import BandDenoiser, Options
from .embeddings import ENCODERS, Embeddings
from .load import COMPONENTS, listed
from .lora import LoraMethods
from .unet import check_unet, convert, tune

OF_STOCK = (*COMPONENTS, "config", "image_processor", "vae_scale_factor", "components", "default_sample_size")
# These methods of diffusers choose kernels or save memory, and change no picture.
NOT_APPLIED: tuple[str, ...] = (
    "enable_xformers_memory_efficient_attention",
    "enable_attention_slicing",
    "enable_vae_slicing",
)
NOT_APPLIED += ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "fuse_qkv_projections")
PLAIN_PROCESSORS = ("AttnProcessor", "AttnProcessor2_0", "FusedAttnProcessor2_0", "XFormersAttnProcessor")
Device = torch.device | str | int


class Lifetime:
    """The part of `SDXLPipeline` that holds its CUDA graphs and process group, and frees them in order."""

    stock: Any
    world: World
    options: Options

    def _begin(self) -> None:
        self._denoisers: dict[tuple[object, ...], BandDenoiser] = {}
        self._resources = contextlib.ExitStack()
        self.capture = default_capture(self.world.device, self.options.cuda_graph)
        atexit.register(self._release_graphs)

    def _share(self) -> None:
        """Gives a shallow copy its own graphs and assigned parts. The process group stays with the original."""
        self.stock = copy.copy(self.stock)
        self._begin()

    def _release_graphs(self) -> None:
        while self._denoisers:
            self._denoisers.popitem()[1].model.close()
            if not self._denoisers and self.world.device.type == "cuda":  # a memory pool ends with its last graph
                self.capture = default_capture(self.world.device, self.options.cuda_graph)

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


class Components(Lifetime, LoraMethods):
    """The part of `SDXLPipeline` that holds the models."""

    diffusers_vae = False  # whether `vae` is diffusers' model, and not our wrapper of it
    control_scales: list[float]
    _controlnets: list[Any]

    def _take_stock(self) -> None:
        """Takes over `stock`, the diffusers pipeline: fuses its LoRAs, and moves and tunes its models."""
        stock = self.stock
        if hasattr(stock.unet, "peft_config") and stock.unet.peft_config:  # adapters that diffusers has loaded
            stock.fuse_lora()
            stock.unload_lora_weights()
        self.embeddings = stock.embeddings = vars(stock).get("embeddings") or Embeddings(stock)
        self._start_loras()
        stock.load_textual_inversion = self.load_textual_inversion
        for encoder in filter(None, (stock.text_encoder, stock.text_encoder_2)):
            encoder.to(self.device)
        self.vae = stock.vae
        if not self.engines:
            tune(stock.unet.to(self.device))

    def _check_stock(self) -> None:
        """Refuses the changes that diffusers can make to a UNet and that our forward pass would not see."""
        unet = self.stock.unet
        modules = list(unet.modules())
        changes = {
            "an attention processor of your own": any(
                type(module.processor).__name__ not in PLAIN_PROCESSORS for module in modules if hasattr(module, "to_q")
            ),
            "padding other than zeros": any(vars(module).get("padding_mode", "zeros") != "zeros" for module in modules),
            "FreeU": getattr(unet.up_blocks[0], "s1", None),
            "an IP-Adapter": unet.encoder_hid_proj is not None,
            "an adapter put into the UNet itself, and not by load_lora_weights,": getattr(unet, "peft_config", None),
        }
        for name, present in changes.items():
            if present:
                raise UserError(f"{name} is not supported")

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def dtype(self) -> torch.dtype:
        return self.stock.unet.dtype

    @property
    def scheduler(self) -> Any:
        return self.stock.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self.stock.scheduler = scheduler

    @property
    def _codec(self) -> VAE:
        if self._vae.model is not self.stock.vae:
            self.vae = self.stock.vae
        return self._vae

    @property
    def vae(self) -> Any:
        return self.stock.vae if self.diffusers_vae else self._codec

    @vae.setter
    def vae(self, vae: Any) -> None:
        model = vae.model if isinstance(vae, VAE) else vae
        if self.engines and model is not self.stock.vae:
            raise UserError("the VAE can't be replaced under an engine: give it to build_trt.py and to from_pretrained")
        self.stock.vae = torch.nn.Module.to(model, self.device, safe_dtype(model.config, model.dtype))
        self._vae = VAE(model)

    def _uncompiled(self, model: Any) -> Any:
        """Unwraps a model that a script passed to `torch.compile`, and turns on our `compile` option instead."""
        if hasattr(model, "_orig_mod") and can_compile(self.device):
            prepare_compiler()
            self.options = dataclasses.replace(self.options, compile=True)
        self._release_graphs()
        return getattr(model, "_orig_mod", model)

    @property
    def unet(self) -> Any:
        return self.stock.unet

    @unet.setter
    def unet(self, unet: Any) -> None:
        unet = self._uncompiled(unet)
        if unet is not self.stock.unet and (self.engines or self._loras.bound):
            raise UserError("the UNet can't be replaced under an engine or a LoRA: give it to from_pretrained")
        check_unet(unet)
        self.stock.unet = unet
        tune(unet.to(self.device))

    @property
    def controlnet(self) -> Any:
        return self._controlnets[0] if len(self._controlnets) == 1 else list(self._controlnets)

    @controlnet.setter
    def controlnet(self, nets: Any) -> None:
        if nets and self.engines:
            raise UserError("an engine can't run a ControlNet: leave out one of the two")
        self._release_graphs()
        self._controlnets = []
        for net in map(self._uncompiled, listed(nets or [])):
            check_controlnet(net, self.stock.unet)
            net = copy.deepcopy(net) if net in self._controlnets else net  # stale activations are kept by layer
            if net.dtype != self.dtype:
                convert(net, self.dtype)
            tune(net.to(self.device))
            self._controlnets.append(net)
        self.control_scales = [1.0] * len(self._controlnets)

    @taking_turns
    def to(
        self,
        *places: Device | torch.dtype,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
    ) -> Self:
        """Changes the precision. Refuses another kind of device, since the rank's own is fixed from the start."""
        dtype = dtype or torch_dtype or next((place for place in places if isinstance(place, torch.dtype)), None)
        device = device or next((place for place in places if not isinstance(place, torch.dtype)), None)
        if device is not None and torch.device(device).type != self.device.type:
            kind = torch.device(device).type
            raise UserError(f"this pipeline runs on {self.device}: give device={kind!r} to from_pretrained")
        if dtype not in (None, self.dtype):
            if self.engines:
                raise UserError("an engine has the precision that it was built with")
            self._release_graphs()
            for model in (self.stock.unet, *self._controlnets):
                convert(model, dtype)
                tune(model)
            for encoder in filter(None, (self.stock.text_encoder, self.stock.text_encoder_2)):
                encoder.to(dtype)
            torch.nn.Module.to(self.stock.vae, safe_dtype(self.stock.vae.config, dtype))
        return self

    @taking_turns
    def load_textual_inversion(
        self,
        source: str | Path | Tensor | Mapping[str, Tensor],
        token: str | Sequence[str] | None = None,
        tokenizer: Any = None,
        text_encoder: Any = None,
        weight_name: str | None = None,
    ) -> None:
        """Loads a file with both encoders' vectors or, as diffusers does, a tensor for one. No tokenizer changes."""
        tokens = listed(token)
        if isinstance(source, str | Path):
            self.embeddings.load("/".join(filter(None, (str(source), weight_name))), tokens[0])
            return
        if token is None:
            raise UserError("tensors need the word that stands for them: give token=")
        if isinstance(source, Tensor):
            chosen = text_encoder or self.stock.text_encoder
            source = {key: source for key, name in ENCODERS.items() if getattr(self.stock, name) is chosen}
        parts = {key: x.reshape(-1, x.shape[-1]).tensor_split(len(tokens)) for key, x in source.items()}
        words = {word: {key: rows[i] for key, rows in parts.items()} for i, word in enumerate(tokens)}
        self.embeddings.add_all(words, str(token))

    @taking_turns
    def unload_textual_inversion(self, tokens: str | Sequence[str] | None = None, **_: object) -> None:
        """Removes these words, or by default all, from both encoders at once."""
        self.embeddings.remove(listed(tokens or list(self.embeddings.words)))

    @taking_turns
    @torch.no_grad()
    def encode_prompt(
        self,
        prompt: Text,
        prompt_2: Text = None,
        device: Device | None = None,
        num_images_per_prompt: int = 1,
        do_classifier_free_guidance: bool = True,
        negative_prompt: Text = None,
        *,
        lora_scale: float | None = None,
        **more: object,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        """Returns what diffusers' method does: the features, the negative ones, and the pooled features of each."""
        more |= {"prompt": prompt, "prompt_2": prompt_2, "negative_prompt": negative_prompt}
        call = Call.read(more | {"num_images_per_prompt": num_images_per_prompt})
        with self._scaled_loras(lora_scale):
            found = encode_text(self.stock, call, do_classifier_free_guidance, self.embeddings)
        features, pooled = (x.to(device).split(call.batch) for x in found)
        if do_classifier_free_guidance:
            return features[1], features[0], pooled[1], pooled[0]
        return features[0], None, pooled[0], None

    def enable_vae_tiling(self) -> None:
        self.stock.vae.enable_tiling()

    def __getattr__(self, name: str) -> Any:
        if name in OF_STOCK:
            return getattr(self.stock, name)
        if name in NOT_APPLIED:
            return lambda *_, **__: warn(f"{name} is not applied: this pipeline has its own kernels and placement")
        raise AttributeError(f"{type(self).__name__} does not support {name}: docs/sdxl-python.md lists what it does")

    def __setattr__(self, name: str, value: object) -> None:
        if name in COMPONENTS:
            setattr(self.stock, name, value.to(self.device) if isinstance(value, torch.nn.Module) else value)
        else:
            super().__setattr__(name, value)
