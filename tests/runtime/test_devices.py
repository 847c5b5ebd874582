"""What the scripts make of a machine that lacks a driver, a compiler or memory."""

import contextlib
import importlib
import io
import os
import re
import shlex
import sysconfig

import pytest
import torch

import build_trt
import export_model
import prep_latents
import sample_dit
import sample_sdxl
import train_dit
from common.runtime import devices
from testbed.local_ranks import run_ranks
from tests.helpers import MICRO, call, metric, pngs, prep, refusal, train, write_files, write_pictures

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that can't start CUDA")
CARD = "sys/bus/pci/devices/0000:01:00.0"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """An empty folder that stands for the machine's root."""
    monkeypatch.setattr(devices, "SYSTEM", tmp_path / "system")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "system"


@pytest.fixture
def commands(t5, latents, trained, sdxl, joyai, tmp_path):
    pictures = write_pictures(tmp_path / "src", [(32, 32)])
    flags = {
        prep_latents: f"--src {pictures} --vae pixels --size 32 --t5 {t5} --clip none",
        train_dit: f"--data {latents} --model {MICRO} --steps 1 --batch 2 --preview-every 0",
        sample_dit: f"--model {trained} --prompt cat --steps 2",
        sample_sdxl: f"--model {sdxl} --prompt cat --steps 2 --height 32 --width 32",
        build_trt: f"--onnx {tmp_path}/absent.onnx",
        export_model: f"--model {joyai}",
    }
    return {script: f"{text} --out {tmp_path / script.__name__}" for script, text in flags.items()}


def test_every_script_begins_with_its_device_and_precision(commands, capsys):
    precisions = {export_model: "bf16", build_trt: "each ONNX file's precision"}
    for script, flags in commands.items():
        try:
            call(script, flags)
        except SystemExit:
            assert script is build_trt
        assert capsys.readouterr().out.splitlines()[0] == f"running on the CPU in {precisions.get(script, 'fp32')}"


def test_a_gpu_on_which_cuda_does_not_start_is_refused_with_the_cause(commands, system, capsys):
    write_files(system, {"dev/nvidia0": b""})
    with pytest.raises((AssertionError, RuntimeError)) as cause:
        torch.cuda.init()
    for script in commands.keys() - {export_model}:
        said = refusal(capsys, call, script, commands[script])
        assert "CUDA does not start" in said and "--device cpu" in said and str(cause.value)[:30] in said
    call(sample_dit, f"{commands[sample_dit]} --device cpu")


@pytest.mark.parametrize(
    ("files", "visible", "found"),
    [
        ({"dev/nvidiactl": b""}, None, False),
        ({"dev/nvidia3": b""}, "0", True),
        ({"dev/nvidia3": b""}, "", False),
        ({f"{CARD}/vendor": b"0x10de\n", f"{CARD}/class": b"0x030200\n"}, None, True),
        ({f"{CARD}/vendor": b"0x10de\n", f"{CARD}/class": b"0x068000\n"}, None, False),  # an NVSwitch
        ({f"{CARD}/vendor": b"0x1002\n", f"{CARD}/class": b"0x030000\n"}, None, False),
        ({"usr/lib/wsl/lib/libcuda.so.1": b""}, None, True),
    ],
)
def test_an_nvidia_device_is_found_without_its_driver(files, visible, found, system, monkeypatch):
    write_files(system, files)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.has_nvidia_device() == found


def test_without_a_compiler_every_script_goes_on_uncompiled(commands, tmp_path, monkeypatch, capsys):
    assert devices.why_not_compile(torch.device("cpu")) is None
    monkeypatch.setenv("CXX", "no-such-compiler")
    for script in (train_dit, sample_dit, sample_sdxl):
        with torch.compiler.set_stance("fail_on_recompile"):
            call(script, f"{commands[script]} --compile")
        assert re.fullmatch(r"warning: going on uncompiled.*apt install g\+\+.*\n", capsys.readouterr().err)
    assert metric(tmp_path / "train_dit") and len(pngs(tmp_path / "sample_dit")) == len(pngs(tmp_path / "sample_sdxl"))


def test_missing_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert "python3-dev" in devices.why_not_compile(torch.device("cpu"))


def train_on_a_gpu_without_a_compiler(latents, out):
    from testbed.pretend_gpu import pretend_gpu

    os.environ["CC"] = "no-such-compiler"
    with pretend_gpu():
        train(latents, out, "--steps 1")
        with pytest.raises(SystemExit):
            train(latents, out, "--steps 2 --fused-kernels")


def said_by(function, *args):
    """For `run_ranks`: the standard error of a function."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        function(*args)
    return said.getvalue()


def test_on_a_gpu_the_default_training_needs_no_compiler(latents, tmp_path):
    (said,) = run_ranks(1, said_by, train_on_a_gpu_without_a_compiler, latents, tmp_path)
    assert "warning: going on uncompiled, which is slower, because there is no C compiler" in said
    assert "error: --fused-kernels can't be built" in said and len(metric(tmp_path)) == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": b"0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": b"max\n",
            "sys/fs/cgroup/job/step/memory.stat": b"anon 10\nfile 5\n",
            "sys/fs/cgroup/job/memory.max": b"1000\n",
            "sys/fs/cgroup/job/memory.stat": b"anon 200\nfile 600\nshmem 100\n",
        },
        {
            "proc/self/cgroup": b"5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": b"1000\n",  # a container sees its own group at the top
            "sys/fs/cgroup/memory/memory.stat": b"rss 1\ntotal_rss 200\ntotal_cache 600\ntotal_shmem 100\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_free_memory_keeps_to_a_jobs_limit(files, system):
    assert devices.free_memory() > 2**20
    write_files(system, files)
    assert devices.free_memory() == 700


def follow_the_advice(script, flags):
    """Runs a command on a GPU a little too small for it, and again with the first cure that its error names."""
    from testbed.pretend_gpu import pretend_gpu

    main = importlib.import_module(script).main
    with pretend_gpu() as gpu:
        torch.cuda.mem_get_info = lambda *_: (2**30, 2**30)  # as when another program arrives after the plan is made
        main(shlex.split(f"{flags}/roomy"))
        gpu.capacity = 0.9 * gpu.take_record().gpu_bytes
        with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit):
            main(shlex.split(f"{flags}/tight"))
        advice = re.search(
            r"error: out of GPU memory: .*?(?:try|add) (--[^,[]*?)(?: or less)?(?:, or| \[)", said.getvalue()
        )
        assert advice, said.getvalue()
        cure = advice[1]
        gpu.take_record()
        main(shlex.split(f"{flags}/cured {cure}"))
    return cure


@pytest.mark.slow
def test_the_advice_after_running_out_of_memory_helps(t5, vae, latents, sdxl, tmp_path):
    pictures = write_pictures(tmp_path / "src", [(64, 64)] * 12)
    pixels = prep(pictures, tmp_path / "pixels", t5, "--size 64").out
    (tmp_path / "deep.json").write_text('{"hidden_size": 64, "num_attention_heads": 2, "num_layers": 6}')
    train(latents, tmp_path / "deep", f"--model {tmp_path}/deep.json --steps 1")
    jobs = [
        ("--batch 6", "prep_latents", f"--src {pictures} --vae {vae} --size 64 --t5 {t5} --clip none --batch 12"),
        ("--micro-batch 6", "train_dit", f"--data {pixels} --model {MICRO} --steps 2 --batch 12 --preview-every 0"),
        ("--cpu-offload", "sample_dit", f"--model {tmp_path}/deep --prompt cat --steps 2"),
        (
            "--batch 1",
            "sample_sdxl",
            f"--model {sdxl} --prompt a --per-prompt 8 --batch 8 --steps 2 --height 64 --width 64",
        ),
    ]
    for cure, script, flags in jobs:
        assert run_ranks(1, follow_the_advice, script, f"{flags} --out {tmp_path / script}") == [cure]
