"""Our own DiT, which train_dit.py trains from scratch."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...defaults import PRESETS
from ...errors import UserError, require
from ...files import check_version, header_json, read_json
from ...runtime import fsdp
from .. import dit_init
from ..dit import DiT, DiTConfig, Embedded
from ..dit_block import QKV
from ..family import Config, Family, shift_sigma
from ..sequence_parallel import WHOLE, Share
from ..spec import ModelSpec
from ..stored import CONFIG_KEY, EXPORTED, FORMAT_VERSION, config_header
from ..text import Condition, TextEncoder
from ..weights import DIT_NAMES, Weights

DEFAULT_PRESET = "B"
FIELDS = {field.name for field in dataclasses.fields(DiTConfig)}


def _known_fields(record: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Returns the fields that a config.json sets, and refuses what can't be applied."""
    check_version(record, FORMAT_VERSION, where)
    if record.get("rope_type", "rope") != "rope":
        raise UserError(f"{where}: only rope_type 'rope' is supported")
    others = {*FIELDS, "rope_type", "format_version", "pipeline"}
    if unknown := [key for key in record if key not in others and not key.startswith("_")]:
        raise UserError(f"{where} has the unknown key '{unknown[0]}': the keys are {', '.join(sorted(FIELDS))}")
    merged = {**record, **record.get(EXPORTED, {})}
    return {key: value for key, value in merged.items() if key in FIELDS and value is not None}


def _given_fields(shape: str) -> dict[str, Any]:
    """Returns the fields that a preset or a JSON file sets."""
    presets = {name.lower(): fields for name, fields in PRESETS.items()}
    if shape.lower() in presets:
        return dict(presets[shape.lower()])
    if not Path(shape).is_file():
        raise UserError(f"'{shape}' is neither a JSON file nor one of the presets {', '.join(PRESETS)}")
    return _known_fields(read_json(Path(shape)), shape)


def _fields_of_bare_weights(weights: Weights) -> dict[str, Any]:
    """Returns the config in the weights' header or, without one, all that their shapes tell."""
    shapes = weights.shapes
    if header := header_json(weights.files[0].path, CONFIG_KEY):
        check_version(header, FORMAT_VERSION, weights.files[0].path)
        return {key: value for key, value in header.items() if key in FIELDS}
    try:
        width, channels, *patch = shapes["img_in.weight"]
        return {
            "hidden_size": width,
            "num_attention_heads": width // shapes["double_blocks.0.img_attn_q_norm.weight"][0],
            "num_layers": 1 + max(int(key.split(".")[1]) for key in shapes if key.startswith("double_blocks.")),
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // math.prod(patch),
            "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            "patch_size": patch,
            "mlp_width_ratio": shapes["double_blocks.0.img_mlp.net.2.weight"][1] / width,
            "pooled_dim": shapes.get("condition_embedder.pooled_embedder.linear_1.weight", (0, 0))[1],
        }
    except (KeyError, ValueError) as error:
        raise UserError(f"'{weights.name}' is not a checkpoint of this DiT: it has no {error}") from error


def _make_config(fields: Mapping[str, Any]) -> DiTConfig:
    try:
        return DiTConfig(**fields)
    except TypeError as error:
        raise UserError(f"bad model config: {error}") from error


class _SharedAttention(NamedTuple):
    """Attention over a team. It is an argument of the blocks, so that it also holds when they are recomputed."""

    share: Share
    keys: Tensor | None

    def attend(self, img: QKV, txt: QKV) -> tuple[Tensor, Tensor]:
        on_img, on_txt = self.share.attend([img, txt], self.keys).split([img.q.shape[1], txt.q.shape[1]], dim=1)
        return on_img, on_txt


def _shared_blocks(
    share: Share, dit: DiT, whole: Embedded, keep: Tensor | None, tap: int | None
) -> tuple[Tensor, Tensor | None]:
    """Is `DiT.run_blocks` on this rank's share of the tokens. Returns all of the picture's, alike on every rank."""

    def cut(x: Tensor) -> Tensor:  # a copy has the strides of a block's output, so the first needs no graph of its own
        return share.cut(x).clone(memory_format=torch.contiguous_format)

    def spread(img: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, _SharedAttention, int]:
        keys = share.real_keys((img, None), (whole.txt, whole.mask))
        return cut(img), cut(rope), _SharedAttention(share, keys), img.shape[1]

    (img, rope, attention, count), txt, tapped = spread(whole.img, whole.rope), cut(whole.txt), None
    for i, block in enumerate(dit.double_blocks):
        if keep is not None and i == dit.config.route.start:
            bypass, places = share.join(img, count), keep[..., None].expand(-1, -1, img.shape[2])
            img, rope, attention, count = spread(bypass.gather(1, places), whole.rope[0, keep])
        if keep is not None and i == dit.config.route.stop:
            img, rope, attention, count = spread(bypass.scatter(1, places, share.join(img, count)), whole.rope)
        img, txt = block(img, txt, whole.vec, rope, attention)
        if i == tap:
            tapped = share.join(img, count)
    return share.join(img, count), tapped


class DiTFamily(Family):
    name = "dit"
    title = "the DiT"
    transformer = "JoyImageEditTransformer3DModel"
    block_lists = ("double_blocks",)
    training_flags = ("--model", "--pooled-clip", "--token-drop", "--repa", "--fused-kernels")
    is_dit = True
    draws_clips = True
    original_names = DIT_NAMES
    mark = r"double_blocks\.\d+\.(attn\.)?img_attn_qkv"

    def has_weights(self, record: Mapping[str, Any], spec: ModelSpec) -> bool:
        return str(record.get("_class_name", "JoyImage")).startswith("JoyImage")

    def read_config(self, record: Mapping[str, Any], weights: Callable[[], Weights], changes: str | None) -> Config:
        if "hidden_size" not in record:
            fields = _fields_of_bare_weights(weights())
        elif "pipeline" in record:  # the record is ours, and has more keys for a checkpoint or a LoRA
            fields = {key: value for key, value in record.items() if key in FIELDS}
        else:
            fields = _known_fields(record, "the model's config.json")
        fields.setdefault("out_channels", fields.get("in_channels", 0))  # it must not follow an inflated input
        return _make_config(fields | (_given_fields(changes) if changes else {}))

    def new_config(
        self, shape: str | None, spec: ModelSpec | None, widths: dict[str, int], local_start: bool
    ) -> Config:
        suited: dict[str, Any] = {"theta": dit_init.THETA} if local_start else {}
        if spec:
            suited |= {"in_channels": spec.channels, "out_channels": spec.channels}
            suited |= {"patch_size": (1, spec.patch, spec.patch)}
            # A large patch of raw pixels has more noise values than the model has width, so it predicts the picture.
            suited["prediction"] = "clean" if spec.vae == "pixels" else "velocity"
        return _make_config(suited | widths | _given_fields(shape or DEFAULT_PRESET))

    def store_config(self, config: DiTConfig) -> dict[str, Any]:
        return dataclasses.asdict(config)

    def check_spec(self, name: str, config: Any, spec: ModelSpec) -> None:
        if config.in_channels < config.out_channels:
            raise UserError(f"the model has in_channels {config.in_channels} and the data needs {config.out_channels}")

    def build(self, config: DiTConfig) -> nn.Module:
        return DiT(config)

    def initialise(self, model: Any, seed: int, device: torch.device, local_start: bool) -> Sequence[str]:
        if local_start:
            fsdp.fill(model, dit_init.local_weights(model.config, seed, device))
            return dit_init.SLOW
        fsdp.fill(model, fsdp.seeded_weights(seed, device, model.start_value))
        return ()

    def fuse_kernels(self, model: Any) -> None:
        require("triton")
        from .. import fused_block

        for block in model.double_blocks:
            block.fused = fused_block.run

    def predict(
        self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share = WHOLE, **options: Any
    ) -> Any:
        """Calls the DiT, or an engine, which takes only the inputs that it was built with. `options` are training's."""
        optional = [condition.mask] if condition.pooled is None else [condition.mask, condition.pooled]
        options |= {"references": condition.references} if condition.references else {}
        options |= {"prepared": condition.prepared} if condition.prepared else {}
        options |= {"blocks": functools.partial(_shared_blocks, share)} if share != WHOLE else {}
        return model(x, timestep, condition.text, *optional, **options)

    def prepare(self, model: Any, x: Tensor, condition: Condition) -> Condition:
        return dataclasses.replace(condition, prepared=model.prepare(x, condition.text, condition.references))

    def load_text_encoder(
        self, spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> TextEncoder:
        return TextEncoder(spec, self.load_tokenizer(str(spec.t5), spec.t5_len), pooled, device, dtype, offload)

    def shift(self, spec: ModelSpec, tokens: int, steps: int | None) -> float:
        """Returns a shift that grows above 256 tokens, since more tokens survive more noise (arXiv 2403.03206)."""
        return max(spec.least_shift, math.sqrt(tokens / 256))

    def sigmas(self, spec: ModelSpec, tokens: int, steps: int) -> Tensor:
        return shift_sigma(torch.linspace(1, 0, steps + 1), spec.shift or self.shift(spec, tokens, steps))

    def guide(self, spec: ModelSpec, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Mixes the branches. With `rescale_guidance`, the mix gets the norm over channels of the prompt's branch."""
        mixed = torch.lerp(negative, positive, scale)
        if not spec.rescale_guidance:
            return mixed
        return mixed * (positive.norm(dim=1, keepdim=True) / mixed.norm(dim=1, keepdim=True).clamp(min=1e-6))

    def exported_classes(self, spec: ModelSpec) -> tuple[str | None, str]:
        if spec.text_family:
            raise UserError(
                f"diffusers can't express this model: it is our DiT, and reads text as {spec.text_family} does"
            )
        return None, self.transformer

    def exported_config(self, config: DiTConfig) -> dict[str, Any]:
        if config.pooled_dim:
            why = f"it was trained with --pooled-clip, and {self.transformer} has no input for a pooled caption"
            raise UserError(f"diffusers can't express this model: {why}")
        return {key: value for key, value in vars(config).items() if key not in ("pooled_dim", "prediction")}

    def exported_header(self, config: DiTConfig) -> dict[str, str]:
        return config_header(self.store_config(config)) | super().exported_header(config)

    def exported_name(self, parameter: str) -> str:
        return re.sub(r"\.(img|txt)_attn_", r".attn.\1_attn_", parameter)


DIT = DiTFamily()
