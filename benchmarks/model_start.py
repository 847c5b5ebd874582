"""What a start spends on a LoRA, on the weights' digest and on quantised files, for FLUX.1 blocks at full size.

    python -m benchmarks.model_start

The floor of a merge is a copy of each weight into fp32 and back, with one addmm_ of rank 16 between. Times are
CPU-seconds on one thread, and are scaled to the whole model by its parameters.
"""

import functools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import gguf
import torch
from safetensors.torch import load_file, save_file

from benchmarks.timing import race, show
from common.models.families.flux import FLUX
from common.models.tensor_files import open_tensors
from common.models.weights import Weights
from common.runtime.hashes import CLOCK_TICK
from testbed.models import default_dtype
from testbed.single_files import save_gguf, save_scaled_fp8

RANK = 16
FLUX_PARAMETERS = 11.9e9


@torch.no_grad()
def measure(folder: Path) -> dict[str, Any]:
    with default_dtype(torch.bfloat16):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    model.save_pretrained(folder / "model")
    factors = {
        name: (torch.randn(layer.out_features, RANK) / 100, torch.randn(RANK, layer.in_features) / 100)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks" in name and "norm" not in name
    }
    tensors = {f"transformer.{name}.lora_{half}.weight": x for name in factors for half, x in zip("BA", factors[name])}
    save_file(tensors, folder / "lora.safetensors")
    weights = Weights(
        folder / "model",
        [folder / "lora.safetensors"],
        rename=functools.partial(FLUX.rename, FLUX.config_of(model.config)),
    )
    targets = {name: parameter for name, parameter in model.named_parameters() if "blocks" in name}

    def ours() -> None:
        for name, target in targets.items():
            target.copy_(weights.read(name, slice(None)))

    def floor() -> None:
        stored = load_file(weights.files[0].path)
        for name, target in targets.items():
            pair = factors.get(name.removesuffix(".weight"))
            target.copy_(stored[name].float().addmm_(*pair) if pair else stored[name])

    def digest() -> None:
        weights.digest(FLUX.config_of(model.config))

    time.sleep(CLOCK_TICK)
    seconds = race({"merge": ours, "floor": floor}, 5, time.process_time)
    merging = {
        name: value * FLUX_PARAMETERS / sum(map(torch.numel, targets.values())) for name, value in seconds.items()
    }
    digests = race({"first digest": digest, "later digest": digest}, 1, time.process_time)
    digests["first digest"] *= FLUX_PARAMETERS / model.num_parameters()
    return merging | {"merge over floor": seconds["merge"] / seconds["floor"]} | digests


def measure_formats(folder: Path) -> dict[str, float]:
    """Reads a single block's fused matrix into bf16. The baseline for GGUF is its package's own call."""
    state, target = {"a.weight": torch.randn(21504, 3072)}, torch.empty(21504, 3072, dtype=torch.bfloat16)
    save_file({"a.weight": state["a.weight"].bfloat16()}, folder / "bf16.safetensors")
    save_scaled_fp8(state, folder / "scaled-fp8.safetensors", "marker")
    for kind in ("Q8_0", "Q4_0"):
        save_gguf(state, folder / f"{kind}.gguf", kind)

    def ours(path: Path) -> None:
        target.copy_(open_tensors(path).read("a.weight"))

    def package(path: Path) -> None:
        (tensor,) = gguf.GGUFReader(path).tensors
        target.copy_(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)))

    ways = {f"read {path.stem}": functools.partial(ours, path) for path in sorted(folder.iterdir())}
    ways |= {f"gguf's {path.stem}": functools.partial(package, path) for path in sorted(folder.glob("*.gguf"))}
    return {name: value * FLUX_PARAMETERS / target.numel() for name, value in race(ways, 3, time.process_time).items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        show(measure(Path(scratch)))
    with tempfile.TemporaryDirectory() as scratch:
        show(measure_formats(Path(scratch)))
