"""LoRAs for a transformer: merged into its weights as they are read, and written as other tools read them."""

import collections
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..files import atomic, elided, header_json, read_json, sweep, write_json
from .adapter_files import Adapter, Update
from .adapters import add_update, bind, changes_kind, fp32_copy, layer_names, merge

LORA_FILE = "lora.safetensors"
LOCAL_RECORD = "lora.paths.json"  # beside the LoRA: its record, with the paths of this machine
RECORD_KEY = "diffusion_stages"  # in the file's header: what config.json is to a model
PREFIXES = ("transformer.", "", "diffusion_model.", "lora_unet_", "lora_transformer_", "lycoris_")
CLIP_PREFIXES = ("lora_te1_", "lora_te_", "text_encoder.")

# (pattern, replacement) from a model's layer names to other spellings in LoRA files. Layers that get one name are, in
# this order, the rows of one matrix there.
OriginalNames = Sequence[tuple[str, str]]
Scaled = Sequence[tuple[Adapter, float]]
Read = Callable[[str, slice], Tensor]


@dataclass(eq=False)
class _Layer:
    """A layer as a LoRA file sees it. Its rows are those of the model's layers in `parts`, one after the other."""

    parts: list[str]
    weight: Tensor  # on the meta device
    bias: Tensor | None
    is_own_name: bool  # or the original model's

    def read_weight(self, read: Read) -> Tensor:
        return torch.cat([read(f"{part}.weight", slice(None)) for part in self.parts])


def within_blocks(ours: str, theirs: str, layers: Mapping[str, str]) -> OriginalNames:
    """Returns the renaming rules for a list of blocks, and for the layers in them, that has other names in files."""
    return [(rf"{ours}\.(\d+)\.{layer}", rf"{theirs}.\1.{original}") for layer, original in layers.items()]


def _other_names(layers: Sequence[str], names: OriginalNames) -> Iterator[tuple[str, str]]:
    for pattern, replacement in names:
        matches = (re.fullmatch(pattern, layer) for layer in layers)
        yield from ((match[0], match.expand(replacement)) for match in matches if match)


def _layers(shapes: Mapping[str, tuple[int, ...]], names: OriginalNames) -> dict[str, Any]:
    own = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
    fused = collections.defaultdict(list)
    for ours, other in _other_names(own, names):
        fused[other].append(ours)
    found: dict[str, Any] = {}
    for name, parts in (fused | {layer: [layer] for layer in own}).items():
        rows = sum(shapes[f"{part}.weight"][0] for part in parts)
        weight = torch.empty(rows, *shapes[f"{parts[0]}.weight"][1:], device="meta")
        bias = torch.empty(rows, device="meta") if f"{parts[0]}.bias" in shapes else None
        layer = _Layer(parts, weight, bias, parts == [name])
        found |= {(prefix + name).replace(".", "_"): layer for prefix in PREFIXES}
    return found


def _split_off_clip(adapter: Adapter) -> tuple[Adapter, Adapter]:
    """Splits an adapter into its updates of the transformer and those of CLIP."""
    of_clip = {name: update for name, update in adapter.updates.items() if name.startswith(CLIP_PREFIXES)}
    rest = {name: update for name, update in adapter.updates.items() if name not in of_clip}
    return Adapter(adapter.name, rest), Adapter(adapter.name, of_clip)


class Merger:
    """LoRAs that are merged in fp32 into the rows being read, which serves sharded and offloaded models alike."""

    def __init__(self, scaled: Scaled, shapes: Mapping[str, tuple[int, ...]], names: OriginalNames) -> None:
        self._shapes = shapes
        self._updates: dict[str, list[tuple[_Layer, Update, float]]] = collections.defaultdict(list)
        self.for_clip: list[tuple[Adapter, float]] = []
        layers = _layers(shapes, names) if scaled else {}
        for adapter, scale in scaled:
            ours, clips = _split_off_clip(adapter)
            if clips.updates:
                self.for_clip.append((clips, scale))
            bound = bind(ours, layers)
            # Some files hold a layer's update under both its own name and the original's. As in diffusers, one counts.
            named = {layer.parts[0] for layer, _ in bound if layer.is_own_name}
            for layer, update in bound:
                for part in layer.parts if layer.is_own_name else set(layer.parts) - named:
                    self._updates[part].append((layer, update, scale))

    def read(self, read: Read, name: str, rows: slice, device: torch.device | str) -> Tensor:
        """Returns some rows of a tensor. If any LoRA changes them, they are merged on `device`, in fp32."""
        part, _, kind = name.rpartition(".")
        updates = [each for each in self._updates.get(part, ()) if changes_kind(each[1], kind)]
        if not updates:
            return read(name, rows)
        total = fp32_copy(read(name, rows), device)
        start, stop, _ = rows.indices(self._shapes[name][0])
        for layer, update, scale in updates:
            first = sum(self._shapes[f"{each}.weight"][0] for each in layer.parts[: layer.parts.index(part)])
            own_rows = slice(first + start, first + stop)
            add_update(total, kind, own_rows, update, scale, functools.partial(layer.read_weight, read))
        return total

    def merge_into_clip(self, clip: torch.nn.Module) -> None:
        def spellings(name: str) -> list[str]:
            return [name.removeprefix("text_model."), f"text_model.{name.removeprefix('text_model.')}"]

        layers = layer_names(clip, CLIP_PREFIXES, spellings)
        merge([(*bound, scale) for adapter, scale in self.for_clip for bound in bind(adapter, layers)])


def lora_keys(tensors: Mapping[str, Tensor], rename: Callable[[str], str]) -> dict[str, Tensor]:
    """Turns peft's keys within the model into a file's. `rename` takes a layer's name. Alpha is the rank."""
    named = {}
    for key, tensor in tensors.items():
        layer, half = re.split(r"\.(lora_[AB])\.", key)[:2]
        named[f"{rename(layer)}.{half}.weight"] = tensor
    return named


def _shared_record(record: Mapping[str, Any]) -> dict[str, Any]:
    pipeline = record["pipeline"]
    parts = {key: elided(pipeline[key]) for key in ("vae", "vae_config", "t5", "clip", "dino") if pipeline.get(key)}
    return json.loads(json.dumps({**record, "base": elided(record["base"]), "pipeline": {**pipeline, **parts}}))


def save_lora(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Writes a LoRA to be shared, so its header has no paths. The whole record goes into a file beside it."""
    sweep(path)
    with atomic(path, follow=True) as draft:
        save_file(dict(tensors), draft, {"format": "pt", RECORD_KEY: json.dumps(_shared_record(record))})
        write_json(path.with_name(LOCAL_RECORD), record)


def lora_record(path: Path) -> dict[str, Any] | None:
    """Returns the record of a LoRA of train_dit.py, with its paths if it lies in its run."""
    header = header_json(path, RECORD_KEY)
    if header and path.with_name(LOCAL_RECORD).is_file():
        whole = read_json(path.with_name(LOCAL_RECORD))
        if "base" in whole and whole.get("run") == header.get("run"):  # also for a copy from an earlier step
            return whole | {"pipeline": whole["pipeline"] | {"step": header["pipeline"]["step"]}}
    return header or None


def holds_lora(path: Path) -> bool:
    with safe_open(path, "np") as opened:
        return any(re.search(r"[._](lora|lokr|hada)[._]", key) for key in opened.keys())  # noqa: SIM118
