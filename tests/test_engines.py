"""Exports against PyTorch, and real engines from TensorRT-RTX."""

import importlib.util
import json
import shlex
import shutil

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import build_trt
import sample_dit
import sample_sdxl
from benchmarks.local_ranks import run_ranks
from common.errors import UserError
from common.export.onnx import Export, export_checked
from common.trt.engines import platform_problem
from common.trt.ranges import Graph, Span, resolve
from tests.helpers import ROOT, call, pngs, refusal, train
from tests.test_sdxl import write_lora

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")
QUICK = "--device cpu --target sm89 --opt-level 0"


def build(flags):
    call(build_trt, f"{flags} {QUICK}")


def sdxl_sample(flags):
    call(sample_sdxl, flags)


def record(path):
    return json.loads(path.with_suffix(".json").read_text())


def write_onnx(path, inputs, op="Add", external=False):
    """Adds a constant to each input."""
    kinds = {name: TensorProto.INT64 if name == "parents" else TensorProto.FLOAT for name in inputs}
    constants = [
        numpy_helper.from_array(np.ones(1, helper.tensor_dtype_to_np_dtype(k)), f"{n}_c") for n, k in kinds.items()
    ]
    values = [[helper.make_tensor_value_info(n + end, kinds[n], s) for n, s in inputs.items()] for end in ("", "_out")]
    graph = helper.make_graph(
        [helper.make_node(op, [n, f"{n}_c"], [f"{n}_out"]) for n in inputs], "g", *values, constants
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


@needs_rtx
def test_dit_engine_and_its_export_in_the_sampler(trained, latents, tmp_path, capsys):
    engines = tmp_path / "engines"
    build(flags := f"--dit {trained} --out {engines} --batch 1:2:2 --frames 1:1:3")
    made = record(engines / "dit.plan")
    assert made["bytes"] == (engines / "dit.plan").stat().st_size > 100_000 and made["targets"] == ["sm89"]
    assert made["inputs"]["latents"]["max"] == [4, 4, 3, 6, 6] and made["multiples"] == {"height": 16, "width": 16}
    assert max(entry["error"] for entry in made["onnx_check"]["errors"].values()) < 1e-5
    capsys.readouterr()
    build(flags)
    assert capsys.readouterr().out.count("is up to date") == 2

    job = f"--model {trained} --prompt cat --prompt dog --prompt red --batch 2 --steps 4 --height 48"
    job += f" --device cpu --out {tmp_path}"
    call(sample_dit, f"{job}/torch")
    call(sample_dit, f"{job}/onnx --engine {engines} --runtime onnx")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "onnx")).max() <= 1

    train(latents, tmp_path / "other", "--steps 1 --pooled-clip")
    job += f"/refused --engine {engines}"
    for extra, cause in {
        "": "needs a GPU",
        "--runtime onnx --height 40": "multiple of 16",
        "--runtime onnx --dtype fp16": "is fp32, not fp16",
        f"--model {tmp_path}/other": "other weights",
        f"--engine {tmp_path}": "missing",
    }.items():
        assert cause in refusal(capsys, call, sample_dit, f"{job} {extra}")
    (engines / "dit.plan").write_bytes(b"cut")
    assert "damaged" in refusal(capsys, call, sample_dit, job)
    command = refusal(capsys, call, sample_dit, job := f"{job} --runtime onnx --width 80").partition(
        "python build_trt.py "
    )[2]
    build_trt.main(shlex.split(command))
    call(sample_dit, job)
    assert pngs(tmp_path / "refused").shape == (3, 48, 80, 3)


@needs_rtx
@pytest.mark.parametrize(("dtype", "checked"), [("fp16", "the fp16 export"), ("bf16", "an fp32 export")])
def test_half_precision_dit_keeps_norms_and_timesteps_wide(dtype, checked, trained, tmp_path):
    build(f"--dit {trained} --out {tmp_path} --dtype {dtype} --height 32 --width 32 --text-len 8")
    assert record(tmp_path / "dit.plan")["onnx_check"]["checked"].startswith(checked)
    graph = onnx.load(tmp_path / "onnx/dit/model.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    found = {
        op: {types[n.output[0]] for n in graph.node if n.op_type == op}
        for op in ("LayerNormalization", "Sin", "MatMul")
    }
    half = TensorProto.FLOAT16 if dtype == "fp16" else TensorProto.BFLOAT16
    assert found == {"LayerNormalization": {TensorProto.FLOAT}, "Sin": {TensorProto.FLOAT}, "MatMul": {half}}


@needs_rtx
def test_sdxl_engines_and_their_exports_in_the_sampler(sdxl, tmp_path, capsys):
    write_lora(lora := tmp_path / "ink.safetensors", "mid_block.attentions.0.proj_out", 0)
    build(f"--sdxl {sdxl} --lora {lora}:4 --out {tmp_path} --height 40:128:168 --width 40:128:168")
    job = f"--model {sdxl} --prompt {'x' * 90} --steps 3 --height 168 --width 72 --device cpu --out {tmp_path}"
    sdxl_sample(f"{job}/plain")
    sdxl_sample(f"{(job := f'--lora {lora}:4 {job}')}/torch")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "plain")).max() > 5
    job = job.replace("--out", f"--engine {tmp_path} --runtime onnx --out")
    run_ranks(2, sdxl_sample, f"{job}/onnx")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "onnx")).max() <= 1
    assert "--height 40:128:256" in refusal(capsys, sdxl_sample, f"{job}/large --height 256")
    with pytest.raises(RuntimeError, match="can't run in bands"):
        run_ranks(2, load_in_bands, sdxl, tmp_path, f"{lora}:4")


def load_in_bands(model, engine, lora):
    options = dict(device="cpu", lora=lora, engine=engine, runtime="onnx", split_batch=False)
    sample_sdxl.SDXLPipeline.from_pretrained(model, **options)("a cat")


@needs_rtx
def test_fp16_sdxl_with_linfusion_builds(sdxl, linfusion, tmp_path, capsys):
    build(f"--sdxl {sdxl} --linfusion {linfusion} --dtype fp16 --out {tmp_path} --height 64 --width 64 --text-len 77")
    assert [record(tmp_path / f"{name}.plan")["precision"] for name in ("unet", "vae")] == ["fp16", "fp32"]
    job = f"--model {sdxl} --prompt a --engine {tmp_path} --runtime onnx --device cpu --out {tmp_path}/s"
    assert "other weights" in refusal(capsys, sdxl_sample, job)


def test_an_export_that_differs_is_not_kept(tmp_path):
    model = torch.nn.Linear(3, 3)
    export = Export(model, lambda x: model(x) + torch.compiler.is_exporting(), {"x": [2, 3]}, lambda _: 0)
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_checked(export, tmp_path / "x/model.onnx", {}, torch.device("cpu"))
    assert not list(tmp_path.iterdir())


@needs_rtx
def test_any_onnx_file_is_built_once_and_again_when_stale(tmp_path, capsys):
    path = write_onnx(tmp_path / "m.onnx", {"x": ["n", 4], "y": ["n", None]}, external=True)
    flags, plan = f"--onnx {path} --out {tmp_path} --axis n=1:2:8 --shape y=1:2:8x3:4:5", tmp_path / "m.plan"

    def said(extra=""):
        build(f"{flags} {extra}")
        return capsys.readouterr().out

    assert "has not been run" in said() and "up to date" in said()
    assert [record(plan)["inputs"][name]["max"] for name in "xy"] == [[8, 4], [8, 5]]
    assert "workspace gib changed" in said("--workspace-gib 1") and "workspace gib changed" in said()
    (tmp_path / "weights.bin").write_bytes(np.array([2, 3], np.float32).tobytes())
    assert "source hash changed" in said()
    plan.write_bytes(plan.read_bytes()[:-1])
    assert "file changed" in said()
    plan.with_suffix(".json").write_text('{"format_version": 99}')
    assert "upgrade" in refusal(capsys, build, flags)


@needs_rtx
def test_bad_ranges_and_files_are_named(tmp_path, capsys):
    path = write_onnx(tmp_path / "m.onnx", {"x": ["n", 4], "y": ["n", 4]})
    (tmp_path / "empty.onnx").write_bytes(b"")
    (tmp_path / "text.onnx").write_text("version https://git-lfs")
    for flags, cause in {
        "": "input 'x' ['n', 4] is dynamic and has no range",
        "--shape z=1x4": "no input 'z'",
        "--axis m=1": "no axis 'm'",
        "--shape x=8:2:1x4": "input 'x': '8:2:1' must have",
        "--shape x=1": "input 'x' has 2 dimensions",
        "--shape x=1x5": "input 'x': dimension 1 is fixed at 4",
        "--shape x=1:2:3x4 --shape y=1:2:4x4": "input 'y' gives the shared axis 'n'",
        "--axis n=1 --batch 2": "--batch does not apply",
        "--axis n=1 --target sm90": "not sm90",
        f"--onnx {tmp_path}/empty.onnx": "is empty",
        f"--onnx {tmp_path}/text.onnx": "not an ONNX file",
    }.items():
        assert cause in refusal(capsys, build, f"--onnx {path} --out {tmp_path} {flags}")
    with pytest.raises(SystemExit):
        build(f"--onnx {write_onnx(tmp_path / 'odd.onnx', {'x': [1]}, op='NoSuchOp')} --out {tmp_path}")
    assert "NoSuchOp" in capsys.readouterr().err and not list(tmp_path.glob("*.plan"))


@given(st.lists(st.lists(st.integers(1, 99), min_size=3, max_size=3).map(sorted), min_size=1, max_size=4))
def test_ranges_by_axis_and_by_input_agree(spans):
    graph = Graph({"x": {"shape": [f"a{i}" for i in range(len(spans))]}}, {}, [])
    by_input = resolve(graph, {"x": "x".join(str(Span(*s)) for s in spans)}, {})
    assert by_input == resolve(graph, {}, {f"a{i}": s for i, s in enumerate(spans)}) == {"x": [tuple(s) for s in spans]}


@needs_rtx
def test_the_anigen_manifest(tmp_path, capsys):
    flags = f"--manifest {ROOT}/examples/anigen.toml --root {tmp_path}"
    assert "nothing was built" in refusal(capsys, build, flags)
    flow = {
        "geo": [1, "n", 1024],
        "skin": [1, "n", 512],
        "skl": [1, "m", 512],
        "mod_geo": [1, 1024],
        "mod_skin": [1, 512],
        "mod_skl": [1, 512],
        "cond": [1, 1374, 1024],
    }
    skin = {"vertex_features": [1, "v", 4], "joint_features": [1, "j", 4], "parents": [1, "j"]}
    graphs = {
        "ss-flow-solo": {"x": [1, 8]},
        "slat-flow-core": flow,
        "slat-decoder-core": {"x": [1, 8]},
        "skin-decoder": skin,
    }
    for name, inputs in graphs.items():
        write_onnx(tmp_path / f"onnx/anigen/{name}/model.onnx", inputs)
    build(flags)
    assert "ss-decoder is not built" in capsys.readouterr().err
    made = {name: record(tmp_path / f"engines/l4-sm89/anigen-{name}.plan")["inputs"] for name in graphs}
    assert [made["slat-flow-core"]["skl"][p][1] for p in ("min", "opt", "max")] == [16, 1024, 8192]
    assert made["skin-decoder"]["vertex_features"]["max"] == [1, 300000, 4]
    assert "nothing was built" in refusal(capsys, build, f"{flags} --component ss-decoder")
    assert "no component 'skin'" in refusal(capsys, build, f"{flags} --component skin")

    shutil.rmtree(tmp_path / "engines")
    (tmp_path / "onnx/anigen/ss-flow-solo/model.onnx").write_bytes(b"")
    with pytest.raises(SystemExit):
        build(flags)
    assert len(list(tmp_path.glob("engines/*/*.plan"))) == 3


def test_another_tensorrt_or_gpu_is_named():
    made = {"library": "tensorrt", "tensorrt": "10.9", "targets": ["sm90"]}
    assert platform_problem(made, "tensorrt", "10.9", "sm90") is None
    assert "this is tensorrt 11.0" in platform_problem(made, "tensorrt", "11.0", "sm90")
    assert "this GPU is sm89" in platform_problem(made, "tensorrt", "10.9", "sm89")
