"""Opening a model by its name, which is the one way in for every script, and loading its parts."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ..cli import Flags, model_name
from ..console import warn
from ..errors import UserError, differences, loading
from ..files import check_version
from ..runtime import fsdp
from ..runtime.devices import DTYPES
from ..runtime.hashes import hash_tensors
from . import encoder_files, hub
from .adapter_files import find_files, path_of, split_expert, split_scale
from .checkpoint_files import is_checkpoint
from .dit import DiT, DiTConfig
from .experts import EXPERTS, experts_of
from .families import describe_pipeline, family_of_weights, refuse_published_file, spec_of_bare_weights, text_family
from .families.dit import DIT
from .family import Config, Family
from .frozen import Frozen, Placement
from .key_names import shapes_of
from .lora import are_lora_keys, names_in
from .migrations import former_defaults
from .modulation import ModulationAhead
from .spec import STUDENT_FIELDS, ModelSpec
from .stored import EXPORTED, FORMAT_VERSION, fetch_description, own_record, peek
from .tensor_files import is_gguf
from .text import TextEncoder
from .tokens import Tokenizer, companion_folder, encoder_folder
from .vae import VAE
from .weights import Weights

KINDS = ("editing", "first_frame", "boundary")  # these tell apart relatives of the same shapes
Shard = Callable[[Any], None]  # It is given a model on the meta device.
Names = Sequence[str | Path] | str | Path | None


def _read_spec(name: str, folder: Path, record: dict[str, Any], former: bool) -> ModelSpec:
    """Returns what a model of train_dit.py, an export or a published pipeline says about itself."""
    if "pipeline" in record:
        return ModelSpec.from_stored(record["pipeline"], folder / "config.json")
    folder = Path(os.path.abspath(folder))
    root = folder.parent if folder.name == "transformer" else folder
    remote = hub.split(name)
    place = remote[0] if remote else str(model_name(str(root)))
    stored = describe_pipeline(root, place)
    if former or EXPORTED in record:  # an export's own files and record say all, whatever the makers advise
        stored |= former_defaults(stored.get("template"))
    if EXPORTED in record:
        check_version(record[EXPORTED], FORMAT_VERSION, name)
        parts = {field: f"{place}/{part}" for field, part in record[EXPORTED]["parts"].items()}
        stored |= record[EXPORTED]["pipeline"] | parts
    return ModelSpec.from_stored({"clip": None, "vae_config": None} | stored, name) if stored else ModelSpec()


def _refuse_other_weights(name: str | Path, flag: str) -> None:
    """Refuses weights without a pipeline unless they may be our DiT's, before any is fetched."""
    with loading("DiT", name):
        keys = peek(name)
    if keys is None or (any(re.search(DIT.mark, key) for key in keys) and not are_lora_keys(keys)):
        return
    refuse_published_file(name, keys, flag)
    if any(re.match(r"decoder\.conv", key) or re.search(encoder_files.MARKS["t5"], key) for key in keys):
        raise UserError(f"'{name}' is no pipeline, but a VAE or a text encoder: give it as --vae or --text-encoder")
    if remote := hub.split(str(name)):
        file = name if hub.is_weights_file(str(name)) else f"{remote[0]}/FILE"
        cure = f"if it holds a transformer, give {flag} its base model and --transformer {file}"
        raise UserError(f"'{name}' is no pipeline: {cure}{hub.repository(remote[0]).suggestion()}")


def _check_own_config(transformer: str, family: Family, base: dict[str, Any], spec: ModelSpec) -> None:
    """Refuses weights that come with diffusers' config or pipeline, if that says that they are another model's."""
    folder, record = fetch_description(transformer)
    own = describe_pipeline(folder.parent, transformer) if folder.name.startswith("transformer") else {}
    if changed := own and differences(*({key: each.get(key) for key in KINDS} for each in (spec.stored(), own))):
        raise UserError(f"'{transformer}' is of another kind of pipeline ({changed}): give its own model")
    if record.get("_class_name") == family.transformer:
        ours, theirs = (json.loads(json.dumps(family.config_of(each).fields)) for each in (base, record))
        if changed := differences(ours, theirs):
            raise UserError(f"the config beside '{transformer}' is not the model's ({changed}): give its own model")


def _listed(names: Names) -> list[str]:
    return list(map(str, [names] if isinstance(names, str | Path) else names or ()))


def single_files(transformer: Names, text_encoder: Names, given: Container[str]) -> dict[str, str]:
    """Returns the spec's fields that some files set. An all-in-one checkpoint brings the parts not `given`."""
    found: dict[str, str] = {}
    for name in _listed(text_encoder):
        fields = [f"{field}_file" for field in encoder_files.parts_in(name, "t5") if field != "vae"]
        if not fields:
            raise UserError(f"--text-encoder {name} holds no text encoder: check which file is which")
        for field in fields:
            if found.setdefault(field, name) != name:
                raise UserError(f"--text-encoder has two files for one encoder: leave out {found[field]} or {name}")
    for file in filter(hub.is_weights_file, _listed(transformer)):
        parts = [part for part in encoder_files.parts_in(file) if part not in given]
        found = {part if part == "vae" else f"{part}_file": file for part in parts} | found
    return found


def with_student(spec: ModelSpec, records: Iterable[Mapping[str, Any]]) -> ModelSpec:
    """Returns the spec with the steps and the guidance of a LoRA of distill_dit.py, if one of these records is its."""
    for record in records:
        if record.get("student"):
            student = ModelSpec.from_stored(record["pipeline"], "a distilled LoRA")
            return spec.replace(**{name: getattr(student, name) for name in STUDENT_FIELDS})
    return spec


def _lora_records(loras: Sequence[str | Path]) -> Iterator[dict[str, Any]]:
    """Yields what each PATH[:SCALE] says about itself, without reading its tensors."""
    for name, scale in map(split_scale, map(str, loras)):
        name, _ = split_expert(name)
        path = Path(name) if is_checkpoint(Path(name)) else find_files(name, ["transformer"])[0]
        with loading("LoRA", name):
            record = own_record(path) or {}
        if record.get("student") and scale != 1:
            warn(f"'{name}' is a distilled LoRA, whose few steps are right only at a scale of 1")
        yield record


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
    transformers: Sequence[str] = ()  # weights in place of its own, one for each expert
    keeps_fp8: bool = True  # whether a file's FP8 matrices stay so, which leaves no room for a LoRA that comes later

    @functools.cached_property
    def weights(self) -> Weights:
        rename = None if self.family.is_dit else functools.partial(self.family.rename, self.config)
        return Weights(
            self.name, self.lora, self.transformers, rename, self.family.original_names, self.family.denoisers
        )

    @functools.cached_property
    def config(self) -> Config:
        return self.family.read_config(self.record, lambda: self.weights, self.config_changes)

    def digest(self) -> str:
        """Returns a hash of all its weights, LoRAs and config."""
        return self.weights.digest(self.config)

    def fingerprint(self) -> str:
        """Returns a short text that tells these weights from others, and is quick to find."""
        experts = [f"{each}." for each in EXPERTS] if self.family.has_experts else [""]
        outputs = {each: self.weights.read(each + self.family.output_weight, slice(None)) for each in experts}
        return hash_tensors(outputs, self.weights.lora_digests or None)[:12]

    def _on_meta(self, dtype: torch.dtype) -> nn.Module:
        with torch.device("meta"):
            model = self.family.build(self.config)
        in_fp32 = set(getattr(experts_of(model)[0], "_keep_in_fp32_modules", None) or ())  # as diffusers keeps them
        fsdp.cast(model, dtype, lambda name: in_fp32.isdisjoint(name.split(".")))
        return model.eval()

    def load_transformer(self, device: torch.device, dtype: torch.dtype, shard: Shard | None = None) -> nn.Module:
        """Builds the transformer on the meta device and fills it. With `shard`, a rank reads only its rows."""
        model = self._on_meta(dtype)
        if shard:
            shard(model)
        if device.type == "cpu":
            fsdp.check_host_memory(fsdp.unallocated_bytes(model))
        fsdp.allocate(model, device)
        self.weights.load_into(model)
        return model

    @property
    def bases(self) -> list[str]:
        """Returns the names of the weights into which its LoRAs are merged."""
        return names_in(self.transformers or self.record.get("base") or self.name)

    @property
    def in_fp8(self) -> dict[str, torch.dtype]:
        """Returns the matrices that stay in their file's FP8. A folder on the hub is taken to have none."""
        name = self.bases[0]
        is_at_hand = hub.is_weights_file(name) or (Path(name).is_dir() and hub.has_weights_here(name))
        return self.weights.in_fp8 if is_at_hand and self.keeps_fp8 else {}

    def frozen(self, dtype: torch.dtype, quantize: str | None = None, fp8: bool = False) -> Frozen:
        """Returns the transformer on the meta device, for sampling. With `fp8` its blocks multiply in 8 bits."""
        if fp8 and quantize == "int8":
            raise UserError("--fp8 keeps the weights in FP8: leave out it or --quantize")
        model = self._on_meta(dtype).requires_grad_(False)
        return Frozen(self.family, model, "fp8" if fp8 else quantize, self.in_fp8, fused=True, fp8_products=fp8)

    def load_frozen(
        self, frozen: Frozen, placement: Placement, device: torch.device, pin: bool = True
    ) -> ModulationAhead | None:
        with self.weights.source(frozen.shapes, device) as source:
            return frozen.load(placement, source, self.weights.read_fp8, device, pin)

    def check_parts(self) -> None:
        self.family.check_spec(self.name, self.config, self.spec)
        if not (self.spec.vae and self.spec.t5):
            raise UserError(f"'{self.name}' does not record its VAE and text encoder: give --vae and --t5")

    def load_vae(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VAE:
        """Loads the VAE, and completes `spec` with its sizes. Refuses parts that don't fit the transformer."""
        self.check_parts()
        vae = self.spec.load_vae(device, dtype)
        self.spec = self.spec.measured(vae)
        check_widths(self.config, self.spec)
        return vae

    def check_encoders(self, encoder: TextEncoder) -> None:
        """Refuses a text encoder or a VAE that the model does not know. Call it after `load_vae`."""
        cure = "give the model's own, or pass --other-encoders if that is meant"
        if not self.recorded.t5:
            spec_of_bare_weights(self.name, self.spec)
        if not is_own_text_encoder(self.recorded, encoder):
            given = (file or name for file, name in zip(encoder.files, (encoder.name, encoder.clip_name)))
            names = " with ".join(f"'{name}'" for name in given if name)
            raise UserError(f"{names} is not the text encoder that the model was trained with: {cure}")
        self.check_vae(cure)

    def check_vae(self, cure: str = "give the model's own") -> None:
        if self.recorded.vae and not self.recorded.same_latents(self.spec):
            raise UserError(f"'{self.spec.vae}' is not the VAE that the model was trained with: {cure}")

    def check_files(self) -> None:
        """Refuses a single file that does not fit, before the model's other weights are fetched."""
        if self.transformers and not any(map(hub.split, self.transformers)):
            self.weights.check_fits(shapes_of(self._on_meta(torch.float32)))

    def fetch(self) -> None:
        """Downloads all that running or training the model reads."""
        has_clip = self.config.pooled_dim or "clip" in text_family(self.spec).encoders
        self.weights.merger.check_clip(bool(has_clip))
        if self.spec.vae:
            self.spec.load_vae()
        fetch_encoders(self.spec if has_clip else self.spec.replace(clip=None))
        with contextlib.suppress(UserError):  # a model that lacks these files can still draw
            self.family.check_editing_files(self.spec)

    def own_dit(self) -> DiTConfig:
        """Returns the config, for callers that can run only our DiT's class. Refuses any other family."""
        if not self.family.is_dit:
            raise UserError(
                f"'{self.name}' is a {self.family.transformer}, and this takes only the DiT and JoyAI-Image"
            )
        return cast(DiTConfig, self.config)


def open_model(
    name: str | Path,
    config: str | None = None,
    lora: Sequence[str | Path] = (),
    transformer: Names = None,
    text_encoder: Names = (),
    *,
    flag: str = "--model",
    former: bool = False,
    **overrides: Any,
) -> Model:
    """Finds a run, a checkpoint, a pipeline, bare weights or a hub repository, and reads what it says about itself.

    config: a preset or a JSON file whose fields replace the model's own. lora: PATH[:SCALE] of each to merge.
    transformer, text_encoder: weights in place of the model's. flag: what the user calls `name`.
    former: gives a published pipeline the defaults of earlier releases, for work that began with them.
    overrides: fields of the spec, where they are not None.
    """
    folder, record = fetch_description(name)
    recorded = _read_spec(str(name), folder, record, former)
    hub.pin(recorded.commits)
    text_family(recorded)  # this refuses an unknown text family
    is_lone_file = hub.is_weights_file(str(name)) and "_class_name" not in record
    if "pipeline" not in record and (is_lone_file or not recorded.t5):
        _refuse_other_weights(name, flag)
    family = family_of_weights(record, recorded, name)
    given = {field: value for field, value in overrides.items() if value is not None}
    for field in ("t5", "clip"):
        if hub.is_weights_file(str(given.get(field))):
            raise UserError(f"--{field} {given[field]} is a single file: give it as --text-encoder")
    if hub.is_weights_file(str(given.get("vae"))):
        hub.check_exists(str(given["vae"]))
    files, transformers = single_files(transformer, text_encoder, given), _listed(transformer)
    for each in () if family.is_dit else transformers:
        _check_own_config(each, family, record, recorded)
    if "vision_file" in files and not recorded.vision:
        raise UserError(
            f"--text-encoder {files['vision_file']} encodes pictures, and this model has none: leave it out"
        )
    if "clip_file" in files and not given.get("clip", recorded.clip) and files["clip_file"] not in transformers:
        raise UserError(f"--text-encoder {files['clip_file']} is a CLIP, and this model has none: leave it out")
    student = with_student(recorded, list(_lora_records(lora)))
    if student.sigmas and given.get("shift", student.shift) != student.shift:
        raise UserError("--shift does not apply: this model was distilled for its own sigmas")
    spec = student.with_flags(**files | given)
    return Model(str(name), family, record, recorded, spec, lora, config, transformers)


def check_widths(config: Config, spec: ModelSpec) -> None:
    """Refuses a VAE or a text encoder of another width than the transformer's."""
    if spec.channels != config.out_channels:
        raise UserError(f"the DiT makes {config.out_channels} channels and --vae {spec.vae} takes {spec.channels}")
    if (width := text_family(spec).text_width(spec)) != config.text_dim:
        raise UserError(f"the DiT takes text {config.text_dim} wide and --t5 {spec.t5} gives {width}")


def fetch_encoders(spec: ModelSpec) -> None:
    for name, file in ((spec.t5, spec.t5_file), (spec.clip, spec.clip_file), (spec.vision, spec.vision_file)):
        if name:
            encoder_folder(name, weights=not file)
        if name and name != spec.vision:
            companion_folder(name, "tokenizer")
        if file:
            hub.locate(file)


def load_tokenizer(spec: ModelSpec) -> Tokenizer:
    return text_family(spec).load_tokenizer(str(spec.t5), spec.t5_len)


def load_text_encoder(
    spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
) -> TextEncoder:
    return text_family(spec).load_text_encoder(spec, pooled, device, dtype, offload)


def is_own_text_encoder(spec: ModelSpec, encoder: TextEncoder) -> bool:
    """Returns whether `encoder` is the one that a model with this spec was trained with, wherever it lies now."""
    files = (spec.t5_file, spec.clip_file if encoder.clip else None)
    if files != encoder.files and any(map(is_gguf, (*files, *encoder.files))) and spec.t5 == encoder.name:
        return True  # GGUF rounds small values to zero, which changes the fingerprint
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


def vae_dtype(spec: ModelSpec, flag: str, usual: torch.dtype) -> torch.dtype:
    """Returns the precision in which to decode, for a --dtype. "auto" is `usual`, unless the model card says fp32."""
    return DTYPES.get(flag) or (torch.float32 if text_family(spec).vae_in_fp32 else usual)


def without_downloads(flags: Flags) -> Flags:
    """Returns the flags without a transformer or LoRAs that are on the hub, since a dry run fetches no weights."""
    lora = [name for name in vars(flags).get("lora", ()) if not hub.split(path_of(name))]
    return flags.replace(transformer=[] if any(map(hub.split, flags.transformer)) else flags.transformer, lora=lora)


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
    return cast(DiT, model.load_transformer(torch.device(device), dtype, shard))
