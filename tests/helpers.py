import io
import json
import shlex
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import prep_latents
import train_dit
from benchmarks.models import WORDS
from common.trt.engines import relative_error

ROOT = Path(__file__).parents[1]
SCRIPTS = ["prep_latents", "train_dit", "sample_dit", "build_trt", "sample_sdxl"]
MICRO = ROOT / "tests" / "micro.json"


def call(script, flags):
    script.main(shlex.split(flags))


def refusal(capsys, function, *args):
    """The one line with which a command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        function(*args)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning: ")]
    assert exit_.value.code == 1 and len(lines) == 1 and lines[0].startswith("error: "), lines
    return lines[0]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def error(found, expected):
    return relative_error(torch.as_tensor(found), torch.as_tensor(expected))


def picture(seed, height=40, width=40):
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)


def write_pictures(folder, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    words = WORDS.split()
    for i, size in enumerate(sizes):
        picture(i, *size).save(folder / f"{i:03d}.png")
        (folder / f"{i:03d}.txt").write_text(" ".join(words[i % 17 : i % 17 + 1 + i % 4]))
    return folder


def prep(src, out, t5, flags=""):
    call(prep_latents, f"--src '{src}' --out {out} --t5 {t5} --t5-len 8 --clip none --vae pixels --size 32 {flags}")
    shards = [dict(np.load(path, allow_pickle=False)) for path in sorted(out.glob("*.npz"))]
    skipped = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    captions = {str(k): str(c) for shard in shards for k, c in zip(shard.get("keys", ()), shard.get("captions", ()))}
    return SimpleNamespace(out=out, shards=shards, captions=captions, skipped={s["name"]: s["reason"] for s in skipped})


def train(data, out, flags=""):
    call(
        train_dit, f"--data {data} --out {out} --model {MICRO} --batch 6 --steps 8 --lr 0.003 --preview-every 0 {flags}"
    )


def metric(out, name="loss"):
    return [row[name] for row in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()) if name in row]


def weights(out):
    return torch.cat([t.flatten() for _, t in sorted(load_file(out / "model" / "model.safetensors").items())])


def pngs(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("[0-9]*.png"))]).astype(int)


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def write_tar(path, members):
    """A member is (name, bytes) or (name, (link type, target))."""
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path
