"""LoRAs for a transformer: merged into its weights as they are read, and written as other tools read them."""

import collections
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..files import atomic, elided, header_json, read_json, sweep
from .adapter_files import LOCAL_RECORD, TEXT_PREFIX, Adapter, Update
from .adapters import add_update, bind, changes_kind, factors, fp32_copy, layer_names, only_bias
from .experts import split_prefix
from .key_names import Layer, Rule, Shapes, layers_of, split_name
from .plain_lora import PlainLora
from .spec import PATH_FIELDS
from .tensor_files import ALL

STEP_FILES = "loras/step_*.safetensors"
RECORD_KEY = "diffusion_stages"  # in the file's header: what config.json is to a model
PREFIXES: tuple[str, ...] = ("transformer.", "", "diffusion_model.", "lora_unet_", "lora_transformer_", "lycoris_")
PREFIXES += ("lora_unet__", "unet.", "model.diffusion_model.", "pipe.dit.")
CLIP_LAYER = r"text_model[._]|encoder[._]layers[._]"
CONTROL_INPUTS = ("x_embedder", "patch_embedding")  # a Control LoRA doubles the width of one of these
# Layers that only a relative of the model has.
RELATIVES = {
    r"[._][kv]_img$|img_emb": "Wan 2.1's image to video",
    r"guidance_(in|embedder)": "FLUX.1 dev, and not schnell",
    r"^(\w+\.)?(high|low)_noise\.": "both of Wan 2.2's experts (high_noise_lora.safetensors beside it is for one)",
}

Scaled = Sequence[tuple[Adapter, float]]
Read = Callable[[str, slice], Tensor]


def _by_model(adapter: Adapter) -> dict[str, Adapter]:
    """Splits an adapter into its updates of "transformer", and of the encoders that the spec calls "t5" and "clip"."""
    parts: dict[str, Adapter] = collections.defaultdict(lambda: Adapter(adapter.name))
    for name, update in adapter.updates.items():
        prefix = re.match(TEXT_PREFIX, name)
        layer = name[prefix.end() :] if prefix else name
        if prefix and layer == "text_projection":  # no model here runs that layer of CLIP
            continue
        parts["transformer" if not prefix else "clip" if re.match(CLIP_LAYER, layer) else "t5"].updates[layer] = update
    return parts


def _refuse_other_kinds(adapter: Adapter, layers: Mapping[str, Layer]) -> None:
    for name, update in adapter.updates.items():
        layer, down = layers.get(name.replace(".", "_")), update.parts.get("down")
        for pattern, relative in RELATIVES.items():
            if layer is None and re.search(pattern, name):
                raise UserError(f"the LoRA '{adapter.name}' was made for {relative}: this model has no {name}")
        if layer is None or down is None or layer.parts.keys().isdisjoint(CONTROL_INPUTS):
            continue
        if down.shape[1:2] == (2 * layer.weight.shape[1],):
            why = "it widens the model's input for a control picture, such as a depth map, which can't be given here"
            raise UserError(f"'{adapter.name}' is a Control LoRA: {why}")


def _spellings(layer: str) -> list[str]:
    expert, rest = split_prefix(layer)
    return [expert + prefix + rest for prefix in PREFIXES]


def _whole_weight(layer: Layer, read: Read) -> Tensor:
    whole = torch.cat([read(kinds["weight"], ALL) for kinds in layer.parts.values()])
    return whole.roll(len(whole) // 2, 0) if layer.swapped else whole


class Merger:
    """LoRAs that are merged in fp32 into the rows being read, which serves sharded and offloaded models alike."""

    def __init__(self, scaled: Scaled, shapes: Shapes, names: Sequence[Rule]) -> None:
        self._updates: dict[str, list[tuple[Layer, Update, float]]] = collections.defaultdict(list)
        self._for_text: dict[str, list[tuple[Adapter, float]]] = {"t5": [], "clip": []}
        self._in_encoders: dict[str, list[tuple[str, Update, float]]] = {}  # with their layers' names, once bound
        spelled = reversed(layers_of(shapes, names)) if scaled else ()  # the model's own names come last, and win
        layers: Any = {name.replace(".", "_"): layer for layer in spelled for name in _spellings(layer.name)}
        for adapter, scale in scaled:
            if adapter.embeddings:
                why = f"brings an embedding for '{next(iter(adapter.embeddings))}', which only SDXL's sampler can apply"
                raise UserError(f"the LoRA '{adapter.name}' {why}: save it without its embeddings")
            parts = _by_model(adapter)
            for field in parts.keys() - {"transformer"}:
                self._for_text[field].append((parts[field], scale))
            _refuse_other_kinds(parts["transformer"], layers)
            # Some files hold an update under two prefixes or both names. As in other loaders, one counts.
            found = bind(parts["transformer"], layers)
            bound = {(layer, changes_kind(update, "weight")): (layer, update) for layer, update in found}.values()
            named = {layer.name for layer, _ in bound if layer.is_own}
            for layer, update in bound:
                for part in layer.parts if layer.is_own else set(layer.parts) - named:
                    self._updates[part].append((layer, update, scale))

    def read(self, read: Read, name: str, rows: slice, device: torch.device | str) -> Tensor:
        """Returns some rows of a tensor. If any LoRA changes them, they are merged on `device`, in fp32."""
        part, kind = split_name(name)
        updates = [each for each in self._updates.get(part, ()) if changes_kind(each[1], kind)]
        if not updates:
            return read(name, rows)
        total = fp32_copy(read(name, rows), device)
        for layer, update, scale in updates:
            spans = layer.spans(part, rows)
            for piece, span in zip(total.split([span.stop - span.start for span in spans]), spans):
                add_update(piece, kind, span, update, scale, functools.partial(_whole_weight, layer, read))
        return total

    def changes(self, name: str) -> bool:
        part, kind = split_name(name)
        return any(changes_kind(update, kind) for _, update, _ in self._updates.get(part, ()))

    def check_clip(self, has_clip: bool) -> None:
        if self._for_text["clip"] and not has_clip:
            raise UserError(f"the LoRA '{self._for_text['clip'][0][0].name}' changes a CLIP, and this model has none")

    @property
    def changes_text(self) -> bool:
        return any(self._for_text.values())

    def for_encoder(self, field: str, encoder: torch.nn.Module) -> list[tuple[Any, Update, float]]:
        """Returns the updates for "t5" or "clip". Versions of transformers nest an encoder's layers differently."""
        if not self._for_text[field]:
            return []
        nestings = ("", "text_model.", "model.", "language_model.", "model.language_model.")
        layers = layer_names(encoder, nestings, lambda name: [re.sub(r"^((text_|language_)?model\.)+", "", name)])
        bound = [(*each, scale) for adapter, scale in self._for_text[field] for each in bind(adapter, layers)]
        names = {layer: name for name, layer in encoder.named_modules()}
        self._in_encoders[field] = [(names[layer], update, scale) for layer, update, scale in bound]
        return bound

    def for_encoders(self, text: torch.nn.Module, clip: torch.nn.Module | None) -> list[tuple[Any, Update, float]]:
        return self.for_encoder("t5", text) + (self.for_encoder("clip", clip) if clip else [])

    def take_factors(self, layers: Iterable[str]) -> dict[str, tuple[Tensor, Tensor, float]]:
        """Stops merging one LoRA's matrices into these layers. Returns them as (up, down, alpha / rank), to train."""
        taken = {}
        for part in layers:
            weights = [each for each in self._updates.get(part, ()) if changes_kind(each[1], "weight")]
            if not weights:
                continue
            if weights[1:]:
                raise UserError(f"the LoRA has two pairs of matrices for {part}, which can't be trained as one")
            layer, update, given = weights[0]
            up, down, scale = factors(update, part)
            taken[part] = torch.cat([up[span] for span in layer.spans(part, ALL)]), down, given * scale
            biases = [(where, only_bias(each), by) for where, each, by in self._updates[part]]
            self._updates[part] = [each for each in biases if each[1].parts]
        return taken

    def as_plain_lora(self, read: Read, shapes: Shapes) -> PlainLora:
        """Returns the changes to the transformer, and those that were merged into encoders, as one LoRA."""
        plain = PlainLora()
        for name in filter(self.changes, shapes):
            part, kind = split_name(name)
            if len(shapes[name]) != 2:  # a bias, a norm, a table or the patches' convolution, which are all small
                plain.differences[part, kind] = self.read(read, name, ALL, "cpu") - read(name, ALL).float()
                continue
            for layer, update, scale in self._updates[part]:
                if changes_kind(update, kind):
                    up, down, own = factors(update, part)
                    plain.add(part, scale * own * torch.cat([up[span] for span in layer.spans(part, ALL)]), down)
        for field, updates in self._in_encoders.items():
            for name, update, scale in updates:
                up, down, own = factors(update, name)
                plain.add(name, scale * own * up, down, field)
        return plain


def lora_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turns a LoRA's keys within the model into a file's. Alpha is the rank."""
    named = {}
    for key, tensor in tensors.items():
        layer, half = re.split(r"\.(lora_[AB])\.", key)[:2]
        named[f"{_spellings(layer)[0]}.{half}.weight"] = tensor
    return named


def names_in(base: str | Sequence[str]) -> list[str]:
    """Returns the names in a record's `base`, which has two if each expert came from a file."""
    return [base] if isinstance(base, str) else list(base)


def as_base(names: Iterable[str]) -> str | list[str]:
    first, *others = names
    return [first, *others] if others else first


def expert_file(path: Path, expert: str) -> Path:
    """Returns the file that holds one expert's half of a LoRA, for other tools."""
    return path.with_name(f"{expert}_{path.name}")


def _shared_record(record: Mapping[str, Any]) -> dict[str, Any]:
    pipeline = record["pipeline"]
    parts = {key: elided(pipeline[key]) for key in PATH_FIELDS if pipeline.get(key)}
    base = as_base(map(elided, names_in(record["base"])))
    return json.loads(json.dumps({**record, "base": base, "pipeline": {**pipeline, **parts}}))


def save_lora(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any], notes: Mapping[str, str]) -> None:
    """Writes a LoRA to be shared, so its header has no paths, but has `notes`."""
    sweep(path)
    with atomic(path, follow=True) as draft:
        save_file(dict(tensors), draft, {**notes, "format": "pt", RECORD_KEY: json.dumps(_shared_record(record))})


def run_folder(path: Path) -> Path:
    """Returns the folder of the run that a LoRA's file lies in, if it lies in one."""
    return path.absolute().parents[1 if path.absolute().match(STEP_FILES) else 0]


def lora_record(path: Path) -> dict[str, Any] | None:
    """Returns the record of one of our LoRAs, with its paths if it lies in its run."""
    header = header_json(path, RECORD_KEY)
    if header and (local := run_folder(path) / LOCAL_RECORD).is_file():
        # A step keeps its place when --new-data gives the run another name. A copy from an earlier step has the same.
        whole, shared = read_json(local), "base_digest" if path.absolute().match(STEP_FILES) else "run"
        if "base" in whole and whole.get(shared) == header.get(shared):
            return whole | {"pipeline": whole["pipeline"] | {"step": header["pipeline"]["step"]}}
    return header or None


def are_lora_keys(keys: Iterable[str]) -> bool:
    return any(re.search(r"[._](lora\d?|lokr|hada)[._]", key) for key in keys)


def holds_lora(path: Path) -> bool:
    with safe_open(path, "np") as opened:
        return are_lora_keys(opened.keys())
