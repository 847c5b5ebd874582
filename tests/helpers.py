"""What several test files use. Fixtures are in conftest.py."""

import collections
import contextlib
import copy
import functools
import importlib.util
import io
import json
import math
import os
import re
import resource
import shlex
import shutil
import tarfile
import time
import zipfile
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import diffusers
import numpy as np
import pytest
import torch
from diffusers import JoyImageEditTransformer3DModel
from PIL import Image
from safetensors.torch import load_file, save_file

import build_trt
import prep_latents
import train_dit
from common.errors import UserError
from common.models.dit import key_bias
from common.models.dit_block import Block
from common.models.families.dit import DIT
from common.models.load import open_model
from common.models.sequence_parallel import Share
from common.models.text import Condition
from common.runtime import ranks
from common.runtime.graphs import Graphed
from common.sampling.flow import Prompts
from common.sources.members import Member, Skip, walk
from common.trt.engine import relative_error
from testbed.local_ranks import start_ranks
from testbed.models import WORDS

ROOT = Path(__file__).parents[1]
SCRIPTS = ["prep_latents", "train_dit", "distill_dit", "sample_dit", "build_trt", "sample_sdxl"]
SCRIPTS += ["export_model", "fetch_models"]
MICRO = ROOT / "tests" / "micro.json"


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def call(script, flags):
    script.main(shlex.split(flags))


def refusal(capsys, function, *args, length=1):
    """The one line, or `length` lines, with which a command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        function(*args)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning: ")]
    assert exit_.value.code == 1 and len(lines) == length and lines[0].startswith("error: "), lines
    return "\n".join(lines)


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


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return path


def list_folder(root, ignore):
    """The members and the skips that `walk` finds, by name."""
    found = sorted(walk(root, ignore), key=lambda entry: entry.name.split("/"))
    return [[entry for entry in found if isinstance(entry, kind)] for kind in (Member, Skip)]


def files_of(folder):
    return [(str(path.relative_to(folder)), path.read_bytes()) for path in sorted(folder.rglob("*.*"))]


def write_video(path, frames, codec="libx264", rate=10, layout="yuv444p", times=None, prepare=None, **options):
    """frames: uint8 RGB or RGBA arrays, or PyAV's own. times: in 1/1000 s. prepare: is given the stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".txt").write_text("a clip")
    frames = [
        av.VideoFrame.from_ndarray(x, "rgba" if x.shape[2] == 4 else "rgb24") if isinstance(x, np.ndarray) else x
        for x in frames
    ]
    with av.open(path, "w", **options) as video:
        quality = {"crf": "1"} if codec == "libx264" else {}
        stream = video.add_stream(codec, rate, quality, width=frames[0].width, height=frames[0].height, pix_fmt=layout)
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, 1 / Fraction(rate))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def numbered(*shape):
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


DIT_FIELDS = dict(
    hidden_size=64,
    num_attention_heads=2,
    num_layers=3,
    in_channels=4,
    text_dim=32,
    rope_dim_list=(4, 14, 14),
    theta=10000,
)


def make_oracle(**changes):
    torch.manual_seed(0)
    model = JoyImageEditTransformer3DModel(**DIT_FIELDS | changes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def dit_inputs(batch=2, extent=(1, 4, 6), length=5):
    torch.manual_seed(1)
    return torch.randn(batch, 4, *extent), torch.rand(batch) * 1000, torch.randn(batch, length, 32)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def write_lora(path, module, seed):
    down, up = torch.randn(2, 32, generator=seeded(seed)) / 4, torch.randn(32, 2, generator=seeded(seed)) / 4
    save_file({f"unet.{module}.lora_A.weight": down, f"unet.{module}.lora_B.weight": up}, path)
    return up @ down


def rename(key, rules):
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


LDM_VAE = [
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_([qkv])", r"\1"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    ("down_blocks", "down"),
    ("resnets", "block"),
    ("samplers.0", "sample"),
]


def _part(kind):
    return int(kind == "attentions")


# For one layer a block.
LDM_UNET = [
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"add_embedding.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"down_blocks.(\d).downsamplers.0.conv", lambda m: f"input_blocks.{2 * int(m[1]) + 2}.0.op"),
    (r"down_blocks.(\d).(\w+).0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{_part(m[2])}"),
    (r"up_blocks.(\d).upsamplers.0", lambda m: f"output_blocks.{2 * int(m[1]) + 1}.2"),
    (r"up_blocks.(\d).(\w+).(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{_part(m[2])}"),
    (r"mid_block.(\w+).(\d)", lambda m: f"middle_block.{2 * int(m[2]) + _part(m[1])}"),
]


needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")


QUICK = "--device cpu --target sm89 --opt-level 0"


def build(flags):
    call(build_trt, f"{flags} {QUICK}")


def record(path):
    return json.loads(path.with_suffix(".json").read_text())


PNG = encoded(picture(0))


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def same_arrays(a, b):
    return len(a) == len(b) and all(np.array_equal(x[k], y[k]) for x, y in zip(a, b) for k in {*x, *y} - {"meta"})


def wan():
    return diffusers.AutoencoderKLWan(base_dim=4, z_dim=2, num_res_blocks=1, latents_mean=[0.5, -1], latents_std=[2, 3])


def refusal_on_a_full_disk(room, function, *args):
    """For `run_ranks`: the error lines of a command that can write no file beyond `room` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit) as exit_:
        function(*args)
    assert exit_.value.code == 1
    return "\n".join(line for line in said.getvalue().splitlines() if line.startswith("error: "))


def flags_of(script, text):
    return script.make_parser().parse(shlex.split(text))


def spec_of(model):
    return open_model(model).spec


def sample_with(flow, model, noise, text, negative, steps, guidance, **options):
    """Samples a DiT, or a function that is called as one. The texts may be tensors or conditions."""
    text, negative = (each if isinstance(each, Condition) else Condition(each) for each in (text, negative))
    denoiser = model if isinstance(model, Graphed) else functools.partial(DIT.predict, model)
    return flow.sample(denoiser, noise, Prompts(text, negative, guidance, apart=False), steps, **options)


def shared_by(team, dit, x, timestep, text, mask=None, references=()):
    """The DiT's prediction, with the tokens shared over a team."""
    return DIT.predict(dit, x, timestep, Condition(text, mask, references=references), Share(team))


def overwrite(path, offset, data):
    """As a failing disk does it: the file's time stays."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def saved_steps(out):
    return [int(path.name[5:]) for path in sorted(out.glob("checkpoints/step_*[0-9]"))]


def error_of(function, *args):
    """For `run_ranks`: what a rank says as it fails. The command itself would end the process."""
    with pytest.raises(UserError) as caught:
        function(*args)
    return str(caught.value)


@contextlib.contextmanager
def running(count, function, *args):
    """Ranks in the background, and the queue of their (rank, succeeded, result)."""
    processes, results = start_ranks(count, function, *args)
    try:
        yield processes, results
    finally:
        for process in processes:
            process.kill()
            process.join()


def interrupted(whole, out):
    """A copy of an 8-step run, as if it had been killed before its last checkpoint."""
    return shutil.copytree(whole, out, ignore=shutil.ignore_patterns("step_*8", "model"))


def compare_fused_block(
    batch=2, tokens=9, text=3, heads=2, head=16, last=False, masked=True, own_positions=False, *,
    dtype=torch.float32, device="cpu", fused=True, compiled=False,
):  # fmt: skip
    """The relative error of each output and gradient, against the plain block in fp32."""
    from common.models import fused_block

    torch.manual_seed(0)  # a shape has one result, whichever examples came before it
    generator, width = seeded(), heads * head
    plain = Block(width, heads, 4.0, last)
    for parameter in plain.parameters():
        parameter.data += torch.randn(parameter.shape, generator=generator) / width
    streams = [torch.randn(batch, rows, width, generator=generator) + 0.5 for rows in (tokens, text, 6)]
    upstream = [torch.randn(stream.shape, generator=generator) for stream in streams[:2]]
    rope = torch.randn(batch if own_positions else 1, tokens, 2, head, generator=generator)
    bias = key_bias(torch.arange(text) <= torch.arange(batch)[:, None], streams[0]) if masked else None

    def results(block, dtype, device):
        inputs = [stream.to(device, dtype, copy=True).requires_grad_() for stream in streams]
        outputs = block.to(device, dtype)(*inputs, rope.to(device), bias if bias is None else bias.to(device, dtype))
        torch.autograd.backward(outputs, [each.to(device, dtype) for each in upstream])
        found = {name: parameter.grad for name, parameter in block.named_parameters() if parameter.requires_grad}
        found |= {f"input {i}": each.grad for i, each in enumerate(inputs)}
        return found | {f"output {i}": each.detach() for i, each in enumerate(outputs)}

    other = copy.deepcopy(plain)
    other.fused = fused_block.run if fused else None
    if compiled:
        other.compile(fullgraph=True)
    found = results(other, dtype, device)
    return {name: error(found[name], value) for name, value in results(plain, torch.float32, "cpu").items()}


def on_pretend_gpu(folder, commands):
    """For `run_ranks`: what each command did on the pretended GPU. A refusal of CUDA's fails it."""
    from testbed.pretend_gpu import pretend_gpu

    os.chdir(folder)
    records = []
    with pretend_gpu() as gpu, ranks.launch():
        for script, flags in commands:
            importlib.import_module(script).main(shlex.split(flags))
            records.append(gpu.take_record())
    return records


def extra_waits(short, long):
    """The waits of a longer run that a shorter one has not, by their kind and file."""
    return dict(collections.Counter(re.sub(r":\d+", "", where) for where in (long.waits - short.waits).elements()))


def small_references(monkeypatch):
    """Has our editors and diffusers' alike scale a reference to a sixty-fourth of their megapixel."""
    from diffusers.pipelines.flux import pipeline_flux_kontext
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

    from common.models.families import qwen_image

    sizes = [(w // 128 * 16, h // 128 * 16) for w, h in pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS]
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", sizes)
    monkeypatch.setattr(qwen_image, "EDIT_PIXELS", 128**2)
    monkeypatch.setitem(qwen_image.SEEN_PIXELS, "edit", 128**2)
    for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):
        stock = module.calculate_dimensions
        monkeypatch.setattr(
            module, "calculate_dimensions", lambda area, ratio, f=stock: f(128**2 if area == 1024**2 else area, ratio)
        )
