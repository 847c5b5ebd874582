"""The time and memory of build_trt.py on full-size SDXL in fp16, with random weights and a LoRA of rank 16.

python -m benchmarks.sdxl_build [FLAGS OF build_trt.py]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.timing import show
from common.files import read_json
from testbed import models
from testbed.local_ranks import run_ranks

RANK = 16


def write_model(folder: Path) -> None:
    pipe = models.sdxl("full").to(torch.float16)
    pipe.save_pretrained(folder / "sdxl")
    lora = {}
    for name, layer in pipe.unet.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".attn" in name:
            lora[f"unet.{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 100
            lora[f"unet.{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 100
    save_file(lora, folder / "lora.safetensors")


def measure(folder: Path, extra: list[str]) -> dict[str, Any]:
    run_ranks(1, write_model, folder)  # in a process that gives its memory back
    flags = f"--sdxl {folder}/sdxl --lora {folder}/lora.safetensors --dtype fp16 --out {folder}/engines"
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "build_trt", *flags.split(), *extra]) as build:
        _, status, usage = os.wait4(build.pid, 0)
    if status:
        raise RuntimeError(f"the build ended with {os.waitstatus_to_exitcode(status)}")
    results: dict[str, Any] = {"seconds": time.perf_counter() - began, "peak GiB": usage.ru_maxrss / 2**20}
    for name in ("unet", "vae"):
        record = read_json(folder / f"engines/{name}.json")
        results[name] = {key: record[key] for key in ("seconds", "bytes", "onnx_check")}
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        show(measure(Path(temporary), sys.argv[1:]))
