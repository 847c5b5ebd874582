"""All that the scripts know about a kind of model. Each file in `families/` overrides what sets its own apart.

The defaults suit a model that runs as diffusers' own class, and is a usual rectified flow: its time is sigma, it
predicts noise minus picture, and its guidance is negative + scale * (positive - negative).
"""

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..errors import UserError
from ..files import read_json
from .attention import JointAttention
from .experts import Experts, experts_of, ready, split_prefix
from .key_names import Renamed, Rule, shapes_of
from .sequence_parallel import WHOLE, Share
from .spec import ModelSpec
from .tensor_files import TensorFile
from .text import Condition, PipelineEncoder, TextEncoder, text_width
from .tokens import Tokenizer
from .weights import Weights

EULER = "FlowMatchEulerDiscreteScheduler"
MULTISTEP = ("UniPCMultistepScheduler", "DPMSolverMultistepScheduler")
SCHEDULER_FILE = "scheduler/scheduler_config.json"
ATTENTION_AND_MLP = r"^(?!.*(norm|_mod\b|modulation))"  # a pattern for those layers of a block
MAX_REFERENCES = 16
MAX_ASPECT = 200  # of a reference, which is the limit of Qwen's picture processor
Size = Sequence[int]  # (height, width), in pixels


class Config(Protocol):
    """A transformer's shape, as a dataclass. All of its fields must be the same for a run to resume."""

    hidden_size: int
    out_channels: int
    text_dim: int
    pooled_dim: int
    patch_size: tuple[int, ...]
    prediction: str  # "velocity" or "clean"

    @property
    def route(self) -> range:
        """Returns the blocks that --token-drop may skip."""

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """Returns the operations in one sample's forward pass."""


class Sized(Protocol):
    """A picture, or what is known of one."""

    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...


@dataclass
class DiffusersConfig:
    """The `Config` of one of diffusers' classes. Checkpoints and digests hold these fields' names."""

    family: str
    fields: dict[str, Any]  # the class's arguments
    hidden_size: int
    layers: int
    out_channels: int
    text_dim: int
    pooled_dim: int = 0
    mlp_ratio: float = 4.0
    patch_size: tuple[int, ...] = (1, 2, 2)
    prediction: str = "velocity"
    route: ClassVar[range] = range(0)

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """Counts operations as if text and picture met in one attention. Cross-attention costs about the same."""
        width, both = self.hidden_size, tokens + text
        return self.layers * (2 * (4 + 2 * self.mlp_ratio) * width**2 * both + 4 * width * both**2)


class Family:
    """A kind of model: how it is recognised, built, run, guided and exported."""

    name: str  # as shards and models store it
    title: str  # as the manual spells it
    pipelines: Sequence[str] = ()  # diffusers' classes. The first draws from a prompt alone.
    editors: ClassVar[Mapping[str, str]] = {}  # those of them that edit -> the spec's `editing`
    transformer: str
    denoisers: Sequence[str] = ("transformer",)  # the transformers' folders in a pipeline. Two are experts.
    encoders: ClassVar[Mapping[str, str]] = {"t5": "text_encoder"}  # a field of the spec -> its folder
    block_lists: Sequence[str]  # the transformer's attributes that hold its blocks, in the order in which they run
    # A block's large layers that read only its `temb` -> the SiLU before each. `modulation_input` must then give that.
    modulation_layers: ClassVar[Mapping[str, str]] = {}
    # A pattern for the names of the attention layers, or of others -> the class whose forward pass they get.
    attention_layers: ClassVar[Mapping[str, type[nn.Module]]] = {r"\.attn$": JointAttention}
    output_weight = "proj_out.weight"
    unused_layers: str | None = None  # a pattern for the last block's layers on which no output depends
    unsupported: Sequence[str] = ()  # entries of model_index.json or the config that mark a related model
    training_flags: Sequence[str] = ()  # which of --model, --pooled-clip, --token-drop, --repa, --fused-kernels apply
    is_dit = False  # whether its model is our `DiT` class, which `load_dit` gives and engines are built of
    draws_clips = False
    reads_padding = False  # it was trained to attend to its text's padding, so that is never masked or cut
    vae_in_fp32 = False  # whether its model card loads the VAE in fp32
    patch_side = 2  # `predict` pads the latents to a multiple of this
    original_names: Sequence[Rule] = ()  # the layers' other spellings, in single files and in LoRAs
    unread_keys = ""  # a pattern for keys in single files that no layer reads
    lora_in_original_names = False  # true where ComfyUI knows no other names
    lora_labels: Sequence[str] = ()  # kohya's or musubi-tuner's name for the base model, and their ModelSpec's
    mark: str  # a pattern for a key that only this family's files have, in any spelling
    bases: Sequence[str] = ()  # the repositories whose configs and tokenizers suit its single files

    @property
    def has_experts(self) -> bool:
        return len(self.denoisers) > 1

    # Recognising a model, and its defaults.

    def has_weights(self, record: Mapping[str, Any], spec: ModelSpec) -> bool:
        """Returns whether a transformer with this config.json and spec is of this family."""
        return record.get("_class_name") == self.transformer

    def matches(self, root: Path, index: Mapping[str, Any]) -> bool:
        """Returns whether the folder, whose model_index.json is `index`, is a pipeline of this family."""
        return index.get("_class_name") in self.pipelines

    def describe(self, root: Path, index: Mapping[str, Any], name: str) -> dict[str, Any]:
        """Returns the stored spec of the pipeline in `root`, with its parts named under `name`."""
        record = read_json(root / self.denoisers[0] / "config.json")
        if record.get("quantization_config"):
            raise UserError(f"'{name}' is quantised, which can't be run: give the model in its own precision")
        fields = self._fields(record)
        for key in self.unsupported:
            if index.get(key) or fields.get(key):
                raise UserError(f"'{name}' has {key}, so it is a relative of {self.title} that can't be run")
        parts = {field: f"{name}/{folder}" for field, folder in {"vae": "vae", **self.encoders}.items()}
        scheduler = _read_scheduler(root / SCHEDULER_FILE)
        kind = {"template": self.name, "scheduler": scheduler, "editing": self.editors.get(index["_class_name"])}
        return kind | parts | self.defaults(fields, index, scheduler)

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        """Returns the pipeline's steps, guidance and text length, as fields of the spec."""
        raise NotImplementedError

    def claim_bare_weights(self, name: str, spec: ModelSpec) -> ModelSpec | None:
        """Returns the spec to assume for weights that store none, if the encoders in `spec` point to this family."""
        return None

    # The transformer.

    def _fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the class's arguments, with its defaults for those that the config leaves out."""
        import diffusers

        parameters = inspect.signature(getattr(diffusers, self.transformer)).parameters
        return {name: record.get(name, parameter.default) for name, parameter in parameters.items()}

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields of `DiffusersConfig` from `hidden_size` on."""
        raise NotImplementedError

    def config_of(self, record: Mapping[str, Any]) -> DiffusersConfig:
        fields = self._fields(record)
        return DiffusersConfig(self.name, fields, **self.sizes(fields))

    def read_config(self, record: Mapping[str, Any], weights: Callable[[], Weights], changes: str | None) -> Config:
        """Returns a stored model's config. `weights` may fetch them. `changes` is a preset or a JSON file."""
        if changes:
            raise UserError(f"the config '{changes}' does not apply to {self.title}: leave it out")
        return self.config_of(record)

    def new_config(
        self, shape: str | None, spec: ModelSpec | None, widths: dict[str, int], local_start: bool
    ) -> Config:
        """Returns the config of a model to train from scratch. `widths` has the data's text_dim and any pooled_dim."""
        raise UserError(f"{self.title} can't be trained from scratch: give --init")

    def store_config(self, config: Any) -> dict[str, Any]:
        """Returns what config.json holds of the config."""
        return {"_class_name": self.transformer, **config.fields}

    def check_spec(self, name: str, config: Config, spec: ModelSpec) -> None:
        """Refuses a model that can't be run with this spec."""
        if spec.text_family != self.name or not spec.scheduler:
            raise UserError(f"'{name}' lacks its pipeline's files: give the whole folder, with model_index.json")

    def check_frames(self, frames: int) -> None:
        if frames > 1 and not self.draws_clips:
            raise UserError(f"{self.title} knows only pictures, and these are clips of {frames} frames")

    def build(self, config: Any) -> nn.Module:
        """Returns the model with its weights on the meta device, and with `forward` as its forward pass."""
        build = functools.partial(self._build, config)
        return Experts(build) if self.has_experts else build()

    def _build(self, config: Any) -> nn.Module:
        import diffusers
        from accelerate import init_empty_weights

        with torch.device("cpu"), init_empty_weights(include_buffers=False):  # no file holds the position tables
            model = getattr(diffusers, self.transformer)(**config.fields)
        for name, parameter in self.blocks(model)[-1].named_parameters():
            if self.unused_layers and re.match(self.unused_layers, name):
                parameter.requires_grad_(False)
        for name, layer in model.named_modules():
            kinds = (kind for pattern, kind in self.attention_layers.items() if re.search(pattern, name))
            layer.__class__ = next(kinds, type(layer))
        model.forward = functools.partial(self._cast_and_forward, model)  # so that FSDP's hooks run around ours
        return model

    def rename(self, config: Any, files: Sequence[TensorFile], prefix: str = "") -> Renamed:
        """Finds one transformer's tensors in its files."""
        with torch.device("meta"):
            return Renamed(files, shapes_of(self._build(config)), self.original_names, self.unread_keys, prefix)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the layers that are sharded, recomputed and compiled one by one, and whose matrices take Muon."""
        return [block for each in experts_of(model) for name in self.block_lists for block in getattr(each, name)]

    def initialise(self, model: nn.Module, seed: int, device: torch.device, local_start: bool) -> Sequence[str]:
        """Fills a new model's weights. Returns parts of the names of those that must learn slowly."""
        raise NotImplementedError

    def fuse_kernels(self, model: nn.Module) -> None:
        """Puts Triton kernels into the blocks."""
        raise NotImplementedError

    # The prediction.

    def predict(
        self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share = WHOLE, **options: Any
    ) -> Any:
        """Returns the prediction for latents (B, C, T, H, W) of any size and precision. The timestep is 1000 * sigma.

        `options` are those of `DiT.forward`, and only our DiT's class is given any.
        """
        height, width = x.shape[3:]
        return ready(model, condition.expert)(self._padded(x), timestep, condition, share)[..., :height, :width]

    def prepare(self, model: Any, x: Tensor, condition: Condition) -> Condition:
        """Returns the condition with all that depends only on it and on the size of `x`, for many calls of `predict`.

        It runs some of the blocks' layers, whose weights must be whole and on the device.
        """
        model = ready(model, condition.expert)
        return replace(condition, prepared=self.embed(model, self._padded(x), self._cast(model, condition)))

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, -x.shape[4] % self.patch_side, 0, -x.shape[3] % self.patch_side))

    def _cast(self, model: Any, condition: Condition) -> Condition:
        dtype = functools.reduce(getattr, self.output_weight.split("."), model).dtype  # as FSDP has gathered it
        features: dict[str, Any] = {name: x.to(dtype) for name, x in condition.features().items()}
        references = [self._padded(each).to(dtype) for each in condition.references]
        return replace(condition, text=condition.text.to(dtype), references=references, **features)

    def _cast_and_forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        condition = self._cast(model, condition)
        condition = replace(condition, prepared=condition.prepared or self.embed(model, x, condition))
        return self.forward(model, x.to(condition.text.dtype), timestep, condition, share)

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Any]:
        """Returns what `forward` gets as `condition.prepared`: the text's tokens, RoPE tables and the like."""
        raise NotImplementedError

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        """Returns the velocity, shaped as `x`, from the layers of diffusers' model."""
        raise NotImplementedError

    def modulation_input(self, model: Any, timestep: Tensor, condition: Condition) -> Tensor:
        """Returns the `temb` (B, D) that `forward` gives the blocks, as a keyword."""
        raise NotImplementedError

    # The text.

    encoder_class: type[PipelineEncoder] = PipelineEncoder

    def text_width(self, spec: ModelSpec) -> int:
        return text_width(str(spec.t5))

    def takes_encoder(self, name: str) -> bool:
        """Returns whether this family's text encoding suits an encoder that the user gives in place of prep's."""
        return False

    def load_tokenizer(self, name: str, length: int) -> Tokenizer:
        """Returns what counts a text's tokens, and gives shards their ids."""
        return Tokenizer(name, length)

    def load_text_encoder(
        self, spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> TextEncoder:
        tokenizer = self.load_tokenizer(str(spec.t5), spec.t5_len)
        encoder = self.encoder_class(spec, tokenizer, pooled or "clip" in self.encoders, device, dtype, offload)
        encoder.join(self.pipelines[0], self.encoders, self.encode, pooled)
        return encoder

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        """Encodes texts with a pipeline that has only its text parts. Any padding is on the right."""
        raise NotImplementedError

    # The sigmas.

    def _mu(self, scheduler: Mapping[str, Any], tokens: int, steps: int | None) -> float:
        """Returns the logarithm of a dynamic shift, on the line through two sizes' values. Training has no `steps`."""
        few, many = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
        low, high = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
        return low + (high - low) * (tokens - few) / (many - few)

    def shift(self, spec: ModelSpec, tokens: int, steps: int | None) -> float:
        """Returns the shift of the sigmas for a sample of so many tokens, where the spec fixes none."""
        scheduler = spec.scheduler or {}
        if not scheduler.get("use_dynamic_shifting"):
            return scheduler.get(shift_key(scheduler), 1.0)
        mu = self._mu(scheduler, tokens, steps)
        return mu if scheduler.get("time_shift_type") == "linear" else math.exp(mu)

    def given_sigmas(self, steps: int) -> np.ndarray | None:
        """Returns the sigmas that the pipeline gives an Euler scheduler to shift, if any."""
        return np.linspace(1, 1 / steps, steps)

    def scheduler(self, spec: ModelSpec, tokens: int, steps: int) -> Any:
        """Returns the pipeline's scheduler, with its timesteps set."""
        scheduler = make_scheduler(spec)
        options: dict[str, Any] = {}
        if scheduler.config.get("use_dynamic_shifting"):
            options["mu"] = self._mu(spec.scheduler or {}, tokens, steps)
        if type(scheduler).__name__ == EULER:
            options["sigmas"] = self.given_sigmas(steps)
        with np.errstate(invalid="ignore"):  # `sigmas` replaces the NaN of a single step
            scheduler.set_timesteps(steps, **options)
        return scheduler

    def sigmas(self, spec: ModelSpec, tokens: int, steps: int) -> Tensor:
        """Returns steps + 1 sigmas, from 1 to 0."""
        return self.scheduler(spec, tokens, steps).sigmas.nan_to_num(1.0)  # one step can't reach `shift_terminal`

    # Guidance.

    unguided_scale = 1  # at or below this scale, the prompt's own prediction is taken

    takes_true_cfg = False  # whether a model that runs no negative prompt by itself can be given a scale for one

    def is_guided(self, spec: ModelSpec, scale: float, true_cfg: float | None = None) -> bool:
        """Returns whether the negative prompt is run at these scales."""
        if true_cfg is None:
            return scale > self.unguided_scale and spec.runs_negative_prompt
        if not self.takes_true_cfg:
            raise UserError(f"--true-cfg-scale does not apply to {self.title}: leave it out, or use --guidance")
        return true_cfg > 1

    def guide(self, spec: ModelSpec, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        return negative + scale * (positive - negative)  # torch.lerp would round differently from diffusers

    def negative_prompt(self, spec: ModelSpec, references: int) -> str:
        return spec.negative_prompt or ""

    # Reference pictures: an edit's, or a clip's first frame.

    followed_reference = -1  # the one whose aspect ratio the result has by default
    encodes_fitted = False  # whether the text encoder gets the references from `fit_reference`, or as they came
    # For a model that does not cut an edit's prompt: the limit on that together with the references' tokens.
    max_edit_tokens = 0
    max_reference_pixels = 0  # for an engine: the limit on a reference that does not take the result's size

    def needs_reference(self, spec: ModelSpec) -> bool:
        """Returns whether the model can't draw from a prompt alone."""
        return spec.first_frame == "beside"

    def sees_references(self, spec: ModelSpec) -> bool:
        """Returns whether the encoders look at the references too."""
        return bool(spec.vision)

    def reference_tokens(self, spec: ModelSpec, size: Size) -> int:
        """Returns about how many tokens a reference of this size adds to the text."""
        return 0

    def picture_features(self, config: Any) -> tuple[int, int] | None:
        """Returns the (N, D) of `Condition.picture`, for a model that takes it."""
        return None

    def check_editing_files(self, spec: ModelSpec) -> None:
        """Refuses, before the model is loaded, a folder that lacks what only a reference needs."""

    def check_references(self, spec: ModelSpec, count: int) -> None:
        """Refuses more or fewer reference pictures than the model takes."""
        if count and spec.text_only:
            raise UserError("this model was distilled without pictures: leave out --image, or distil it with some")
        if count and not spec.takes_references:
            cure = "leave out --image, or give it as --init-image"
            if self.draws_clips and not self.is_dit:
                raise UserError(f"this model takes no first frame: give an image-to-video (I2V) model, or {cure}")
            raise UserError(f"this model was not trained to edit, or lacks the files that say so: {cure}")
        if not count and self.needs_reference(spec):
            what = "its first frame" if spec.first_frame else "the picture to edit"
            where = "in an image column of the prompts file, or as the sampler's --image"
            raise UserError(f"this model can't draw from a prompt alone: give {what} {where}")
        if count > 1 and (spec.editing == "edit" or spec.first_frame):
            raise UserError(f"this model takes one picture, not {count}: give one --image")
        if count > MAX_REFERENCES:
            raise UserError(f"{count} pictures are over the limit of {MAX_REFERENCES} references")

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        """Returns the default size of the result."""
        raise NotImplementedError

    def reference_sizes(self, spec: ModelSpec, references: Sequence[Sized], target: Size) -> list[Size]:
        """Returns the size at which the transformer sees each reference."""
        return [self.edit_size(spec, each) for each in references]

    def fit_reference(self, reference: Image.Image, size: Size) -> Image.Image:
        return reference.resize((size[1], size[0]), Image.Resampling.LANCZOS)

    def seen_reference(self, reference: Image.Image, fitted: Image.Image) -> Image.Image:
        """Returns the picture that the encoders get."""
        return fitted if self.encodes_fitted else reference

    # Other tools' names.

    def lora_name(self, layer: str) -> str:
        """Returns a layer's name in a LoRA file that both diffusers and ComfyUI read."""
        expert, layer = split_prefix(layer)
        if not self.lora_in_original_names:
            return f"{expert}transformer.{layer}"
        matches = ((re.fullmatch(rule.pattern, layer), rule.replacement) for rule in self.original_names)
        return f"{expert}diffusion_model." + next((match.expand(name) for match, name in matches if match), layer)

    def exported_classes(self, spec: ModelSpec) -> tuple[str | None, str]:
        """Returns diffusers' pipeline, if it has one for this model, and its transformer."""
        editors = (pipeline for pipeline, kind in self.editors.items() if kind == spec.editing)
        return next(editors, self.pipelines[0]), self.transformer

    def exported_config(self, config: Any) -> dict[str, Any]:
        """Returns the arguments of diffusers' transformer."""
        return config.fields

    def exported_header(self, config: Any) -> dict[str, str]:
        """Returns the header of the exported weights. accelerate refuses one without a format."""
        return {"format": "pt"}

    def exported_name(self, parameter: str) -> str:
        return parameter

    def export_parts(self, spec: ModelSpec, folder: Path) -> dict[str, Any]:
        """Writes any further parts of the pipeline into `folder`, and returns further entries of model_index.json."""
        return {}

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        """Returns the pipeline's arguments, beside size and steps, with which it draws what sample_dit.py draws."""
        negative = {"negative_prompt": spec.negative_prompt} if spec.negative_prompt else {}
        return {"guidance_scale": spec.usual_guidance, **negative, "max_sequence_length": spec.t5_len}


def shift_sigma(sigma: Any, by: float) -> Any:
    """Moves sigmas between 0 and 1 towards 1, if `by` is above 1. A shift by 1 / by undoes it."""
    return by * sigma / (1 + (by - 1) * sigma)


def shift_key(scheduler: Mapping[str, Any]) -> str:
    return "shift" if scheduler.get("_class_name", EULER) == EULER else "flow_shift"


def make_scheduler(spec: ModelSpec) -> Any:
    """Returns diffusers' scheduler for a spec, with the spec's shift if it fixes one."""
    import diffusers

    config = spec.scheduler if spec.scheduler and not spec.sigmas else {"_class_name": EULER}
    fixed = {"use_dynamic_shifting": False, shift_key(config): spec.shift} if spec.shift else {}
    return getattr(diffusers, config["_class_name"]).from_config(config | fixed)


def _read_scheduler(path: Path) -> dict[str, Any]:
    config = read_json(path)
    kind = config.get("_class_name")
    if kind != EULER and not (kind in MULTISTEP and config.get("use_flow_sigmas")):
        cure = f"use {EULER}, or {' or '.join(MULTISTEP)} with use_flow_sigmas"
        raise UserError(f"{path} names a {kind} that can't be run: {cure}")
    for key in ("invert_sigmas", "stochastic_sampling"):
        if config.pop(key, None):
            raise UserError(f"{path} asks for {key}, which can't be applied: set it to false")
    return config


def pack(x: Tensor) -> Tensor:
    """Turns latents (B, C, 1, H, W) into tokens (B, H / 2 * W / 2, 4 * C)."""
    return F.pixel_unshuffle(x.squeeze(2), 2).flatten(2).transpose(1, 2)


def pack_all(x: Tensor, references: Sequence[Tensor], pack: Callable[[Tensor], Tensor] = pack) -> Tensor:
    """Returns the tokens of `x`, followed by those of its references."""
    tokens = [pack(each).expand(len(x), -1, -1) for each in (x, *references)]
    return torch.cat(tokens, dim=1) if references else tokens[0]


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    """Undoes `pack` for the first tokens."""
    grid = (like.shape[3] // 2, like.shape[4] // 2)
    cells = tokens[:, : math.prod(grid)].transpose(1, 2).unflatten(2, grid)
    return F.pixel_shuffle(cells, 2)[:, :, None]


def with_area(like: Sized, pixels: int, unit: int, rounded: Callable[[float], int] = round) -> Size:
    """Returns a size of about so many pixels with the aspect ratio of `like`, in multiples of `unit`."""
    width = math.sqrt(pixels * (like.width / like.height))
    return [max(rounded(round(side / unit, 9)), 1) * unit for side in (width / (like.width / like.height), width)]


def grid_positions(device: torch.device, *sizes: int) -> Tensor:
    """Returns the coordinates of every point of a grid, as (points, axes)."""
    return torch.cartesian_prod(*(torch.arange(size, device=device) for size in sizes))
