"""Opening a model by its name, which is the one way in for every script, and loading its parts."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ..cli import model_name
from ..console import warn
from ..errors import UserError
from ..files import check_version
from ..runtime import fsdp, ranks
from ..runtime.devices import pick_dtype
from ..runtime.hashes import hash_tensors
from . import hub
from .dit import DiT, DiTConfig
from .families import describe_pipeline, family_of_weights, spec_of_bare_weights, text_family
from .family import Config, Family
from .spec import ModelSpec
from .stored import EXPORTED, FORMAT_VERSION, fetch_description
from .text import TextEncoder
from .tokens import Tokenizer
from .vae import VAE
from .weights import Weights

Shard = Callable[..., None]  # It is given a model on the meta device, and its blocks.


def _read_spec(name: str, folder: Path, record: dict[str, Any]) -> ModelSpec:
    """Returns what a model of train_dit.py, an export or a published pipeline says about itself."""
    if "pipeline" in record:
        return ModelSpec.from_stored(record["pipeline"], folder / "config.json")
    folder = Path(os.path.abspath(folder))
    root = folder.parent if folder.name == "transformer" else folder
    place = str(name if hub.is_repository(name) else model_name(str(root)))
    stored = describe_pipeline(root, place)
    if EXPORTED in record:
        check_version(record[EXPORTED], FORMAT_VERSION, name)
        parts = {field: f"{place}/{part}" for field, part in record[EXPORTED]["parts"].items()}
        stored |= record[EXPORTED]["pipeline"] | parts
    return ModelSpec.from_stored({"clip": None, "vae_config": None} | stored, name) if stored else ModelSpec()


@dataclass
class Model:
    """A model that has been found. Its weights are fetched and read only once they are asked for."""

    name: str
    family: Family
    record: dict[str, Any]  # its config.json, or what stands for that
    recorded: ModelSpec  # what it says about itself
    spec: ModelSpec  # `recorded`, with the user's overrides
    lora: Sequence[str | Path]
    config_changes: str | None

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights(self.name, self.lora, self.family.original_names)

    @functools.cached_property
    def config(self) -> Config:
        return self.family.read_config(self.record, lambda: self.weights, self.config_changes)

    def digest(self) -> str:
        """Returns a hash of all its weights, LoRAs and config."""
        return self.weights.digest(self.config)

    def fingerprint(self) -> str:
        """Returns a short text that tells these weights from others, and is quick to find."""
        output = self.weights.read(self.family.output_weight, slice(None))
        return hash_tensors({"": output}, self.weights.lora_digests or None)[:12]

    def load_transformer(self, device: torch.device, dtype: torch.dtype, shard: Shard | None = None) -> nn.Module:
        """Builds the transformer on the meta device and fills it. With `shard`, a rank reads only its rows."""
        with torch.device("meta"):
            model = self.family.build(self.config)
        # diffusers keeps some layers in fp32. FSDP gathers all of a block in one precision.
        in_fp32 = set(() if shard else getattr(model, "_keep_in_fp32_modules", None) or ())
        fsdp.cast(model, dtype, lambda name: in_fp32.isdisjoint(name.split(".")))
        if shard:
            shard(model, self.family.blocks(model))
        if device.type == "cpu":
            fsdp.check_host_memory(model)
        fsdp.allocate(model, device)
        self.weights.load_into(model)
        return model.eval()

    def load_vae(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VAE:
        """Loads the VAE, and completes `spec` with its sizes. Refuses parts that don't fit the transformer."""
        config = self.config
        self.family.check_spec(self.name, config, self.spec)
        if not (self.spec.vae and self.spec.t5):
            cure = "give --vae and --t5"
            raise UserError(f"'{self.name}' does not record its VAE and text encoder: {cure}")
        vae = self.spec.load_vae(device, dtype)
        self.spec = self.spec.measured(vae)
        check_widths(config, self.spec)
        return vae

    def check_encoders(self, encoder: TextEncoder) -> None:
        """Refuses a text encoder or a VAE that the model does not know. Call it after `load_vae`."""
        cure = "give the model's own, or pass --other-encoders if that is meant"
        if not self.recorded.t5:
            spec_of_bare_weights(self.name, self.spec)
        if not is_own_text_encoder(self.recorded, encoder):
            names = " with ".join(f"'{name}'" for name in (encoder.name, encoder.clip_name) if name)
            raise UserError(f"{names} is not the text encoder that the model was trained with: {cure}")
        if self.recorded.vae and not self.recorded.same_latents(self.spec):
            raise UserError(f"'{self.spec.vae}' is not the VAE that the model was trained with: {cure}")

    def own_dit(self) -> DiTConfig:
        """Returns the config, for callers that can run only our DiT's class. Refuses any other family."""
        if not self.family.is_dit:
            raise UserError(
                f"'{self.name}' is a {self.family.transformer}, and this takes only the DiT and JoyAI-Image"
            )
        return cast(DiTConfig, self.config)


def open_model(name: str | Path, config: str | None = None, lora: Sequence[str | Path] = (), **overrides: Any) -> Model:
    """Finds a run, a checkpoint, a pipeline, bare weights or a hub repository, and reads what it says about itself.

    config: a preset or a JSON file whose fields replace the model's own. lora: PATH[:SCALE] of each to merge.
    overrides: fields of the spec, where they are not None.
    """
    folder, record = fetch_description(name)
    recorded = _read_spec(str(name), folder, record)
    text_family(recorded)  # this refuses an unknown text family
    family = family_of_weights(record, recorded, name)
    return Model(str(name), family, record, recorded, recorded.with_flags(**overrides), lora, config)


def check_widths(config: Config, spec: ModelSpec) -> None:
    """Refuses a VAE or a text encoder of another width than the transformer's."""
    if spec.channels != config.out_channels:
        raise UserError(f"the DiT makes {config.out_channels} channels and --vae {spec.vae} takes {spec.channels}")
    if (width := text_family(spec).text_width(spec)) != config.text_dim:
        raise UserError(f"the DiT takes text {config.text_dim} wide and --t5 {spec.t5} gives {width}")


def load_tokenizer(spec: ModelSpec) -> Tokenizer:
    return text_family(spec).load_tokenizer(str(spec.t5), spec.t5_len)


def load_text_encoder(
    spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
) -> TextEncoder:
    return text_family(spec).load_text_encoder(spec, pooled, device, dtype, offload)


def is_own_text_encoder(spec: ModelSpec, encoder: TextEncoder) -> bool:
    """Returns whether `encoder` is the one that a model with this spec was trained with, wherever it lies now."""
    if spec.text_digest:
        return encoder.fingerprint() == spec.text_digest
    if spec.t5 is None or (spec.t5 == encoder.name and encoder.clip_name in (None, spec.clip)):
        return True
    try:
        own = load_text_encoder(spec, encoder.clip is not None, torch.device("cpu"), torch.bfloat16)
    except UserError as error:
        warn(f"'{encoder.name}' is taken to be the same text encoder as '{spec.t5}', unchecked: {error}")
        return True
    return encoder.fingerprint() == own.fingerprint()


def vae_dtype(spec: ModelSpec, flag: str, device: torch.device) -> torch.dtype:
    """Returns the precision in which to decode, for a --dtype. "auto" follows the family's model card."""
    return torch.float32 if flag == "auto" and text_family(spec).vae_in_fp32 else pick_dtype(flag, device)


def sharding(
    device: torch.device, dtype: torch.dtype, shard_dim: int | None = None, cpu_offload: bool = False
) -> Shard:
    """Returns a `shard` for sampling. Groups of `shard_dim` ranks, or all, share the weights and gather by block."""
    if not torch.distributed.is_initialized():
        raise UserError("sharding and offloading need a process group: call this inside `with runtime.launch():`")
    world = ranks.World(torch.distributed.get_rank(), torch.distributed.get_world_size(), device)
    mesh = fsdp.make_mesh(world, shard_dim)

    def shard(model: Any, blocks: Sequence[torch.nn.Module] = ()) -> None:
        fsdp.shard(model, blocks or model.double_blocks, mesh, dtype, cpu_offload=cpu_offload)

    return shard


def load_dit(
    name: str | Path,
    config: DiTConfig | str | None = None,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    shard: Callable[[DiT], None] | None = None,
) -> DiT:
    """Loads our DiT or JoyAI-Image's from a folder, a .safetensors or .pt file, or a hub name.

    config: a DiTConfig, or a preset or JSON file whose fields replace the checkpoint's own.
    shard: called on the model while it is on the meta device; each rank then reads only its own rows.
    """
    model = open_model(name, None if isinstance(config, DiTConfig) else config)
    model.config = config if isinstance(config, DiTConfig) else model.own_dit()
    return cast(DiT, model.load_transformer(torch.device(device), dtype, shard and (lambda dit, _: shard(dit))))
