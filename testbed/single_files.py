"""Writing a model's parts as the single files that people hold: under the original names, in FP8 and as GGUF."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from common.models.key_names import Rule, layers_of

State = dict[str, Tensor]
FP8 = torch.float8_e4m3fn


def without_weights(pipeline: Path, copy: Path) -> Path:
    """Copies only a pipeline's configs and tokenizers, so that any attempt to read its weights fails."""
    return shutil.copytree(pipeline, copy, ignore=shutil.ignore_patterns("*.safetensors"))


def in_original_names(state: Mapping[str, Tensor], names: Sequence[Rule], scale: bool = False) -> State:
    """Renames a transformer's tensors by the first rule for each. scale: norms have FLUX's name for their weight.

    It uses the product's table, which the tests hold against diffusers' converters.
    """
    left, renamed = dict(state), {}
    for layer in layers_of({key: tuple(value.shape) for key, value in state.items()}, names):
        kinds = next(iter(layer.parts.values()))
        for kind in kinds if not layer.is_own and kinds["weight"] in left else ():
            whole = torch.cat([left.pop(part[kind]) for part in layer.parts.values()])
            ending = ".scale" if scale and layer.name.endswith("_norm") else f".{kind}"
            name = layer.name + ending * kinds[kind].endswith(kind)
            renamed[name] = whole.roll(len(whole) // 2, 0) if layer.swapped else whole
    return renamed | left


def save_scaled_fp8(state: State, path: Path, spelling: str) -> State:
    """Saves the matrices in FP8 with a scale each, and returns the values that the file stands for.

    spelling: "marker" for the older one, and "tensor" or "header" for where the newer one describes its layers.
    """
    stored, values, described = dict(state), dict(state), {}
    for key in (key for key, value in state.items() if value.ndim == 2 and key.endswith(".weight")):
        layer, scale = key.removesuffix(".weight"), state[key].abs().max() / 448
        stored[key] = (state[key] / scale).to(FP8)
        values[key] = stored[key].float() * scale
        described[layer] = {"format": "float8_e4m3fn"}
        own, of_input = ("scale_weight", "scale_input") if spelling == "marker" else ("weight_scale", "input_scale")
        stored |= {f"{layer}.{own}": scale, f"{layer}.{of_input}": torch.tensor(3.0)}
        if spelling == "tensor":
            stored[f"{layer}.comfy_quant"] = torch.tensor([*json.dumps(described[layer]).encode()], dtype=torch.uint8)
    stored |= {"scaled_fp8": torch.zeros(0, dtype=FP8)} if spelling == "marker" else {}
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": described})}
    save_file(stored, path, header if spelling == "header" else None)
    return values


def save_gguf(state: State, path: Path, kind: str = "Q8_0") -> State:
    """Saves a GGUF file, and returns the values that it stands for. Rows that no block divides are reshaped."""
    quantisation, writer, values = gguf.GGMLQuantizationType[kind], gguf.GGUFWriter(path, "test"), {}
    block = gguf.GGML_QUANT_SIZES[quantisation][0]
    for key, tensor in state.items():
        array = tensor.numpy()
        if tensor.ndim != 2 or tensor.numel() % block:
            writer.add_tensor(key, array)
            values[key] = tensor
            continue
        if tensor.shape[1] % block:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
            array = array.reshape(-1, block)
        data = gguf.quantize(array, quantisation)
        writer.add_tensor(key, data, raw_dtype=quantisation)
        values[key] = torch.from_numpy(np.array(gguf.dequantize(data, quantisation))).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
