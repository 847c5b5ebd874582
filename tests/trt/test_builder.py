"""Real engines from TensorRT-RTX, for any ONNX file and from a manifest."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from common.errors import UserError
from common.trt.engine import TensorRTEngine, import_tensorrt, make_logger, platform_problem, start, torch_type
from common.trt.ranges import Graph, Span, resolve
from tests.helpers import ROOT, build, needs_rtx, record, refusal

KINDS = {"parents": TensorProto.INT64, "wide": TensorProto.DOUBLE, "half": TensorProto.FLOAT16}


def write_onnx(path, inputs, op="Add", external=False):
    """Adds a constant to each input."""
    kinds = {name: KINDS.get(name, TensorProto.FLOAT) for name in inputs}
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
def test_any_onnx_file_is_built_once_and_again_when_stale(tmp_path, capsys):
    path = write_onnx(tmp_path / "m.onnx", {"x": ["n", 4], "y": ["n", None]}, external=True)
    flags, plan = f"--onnx {path} --out {tmp_path} --axis n=1:2:8 --shape y=1:2:8x3:4:5", tmp_path / "m.plan"

    def said(extra=""):
        build(f"{flags} {extra}")
        return capsys.readouterr().out

    assert "has not been run" in said() and "up to date" in said()
    assert [record(plan)["inputs"][name]["max"] for name in "xy"] == [[8, 4], [8, 5]]
    assert "workspace gib changed" in said("--workspace-gib 1") and "up to date" in said()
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
    odd = write_onnx(tmp_path / "odd.onnx", {"x": [1]}, op="NoSuchOp")
    said = refusal(capsys, build, f"--onnx {odd} --out {tmp_path}")
    assert "TensorRT cannot parse" in said and "NoSuchOp" in said
    assert not list(tmp_path.glob("*.plan"))


@needs_rtx
def test_too_little_workspace_names_the_flag(tmp_path, capsys):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4096, 4096]) for name in "xy")
    nodes = [helper.make_node("MatMul", ["x", "x"], ["a"]), helper.make_node("MatMul", ["a", "a"], ["y"])]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "m.onnx")
    flags = f"--onnx {tmp_path}/m.onnx --out {tmp_path}"
    assert "--workspace-gib above 0.01" in refusal(capsys, build, f"{flags} --workspace-gib 0.01")
    build(flags)


@given(st.lists(st.lists(st.integers(1, 99), min_size=3, max_size=3).map(sorted), min_size=1, max_size=4))
def test_ranges_by_axis_and_by_input_agree(spans):
    graph = Graph({"x": {"shape": [f"a{i}" for i in range(len(spans))]}}, {}, [])
    by_input = resolve(graph, {"x": "x".join(str(Span(*s)) for s in spans)}, {})
    assert by_input == resolve(graph, {}, {f"a{i}": s for i, s in enumerate(spans)}) == {"x": [tuple(s) for s in spans]}


@needs_rtx
def test_the_anigen_manifest(tmp_path, capsys):
    flags = f"--manifest {ROOT}/examples/anigen.toml --root {tmp_path} --out {tmp_path}/out"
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
    summary = tmp_path / "out/manifest.summary.json"
    for outcome in ("built", "skipped"):
        build(flags)
        said = capsys.readouterr()
        found = json.loads(said.out.splitlines()[-1])
        assert "ss-decoder is not built" in said.err and found == json.loads(summary.read_text())
        assert (found[outcome], found["missing"], found["failed"]) == (list(graphs), ["ss-decoder"], [])
    made = {name: record(tmp_path / f"engines/l4-sm89/anigen-{name}.plan")["inputs"] for name in graphs}
    assert [made["slat-flow-core"]["skl"][p][1] for p in ("min", "opt", "max")] == [16, 1024, 8192]
    assert made["skin-decoder"]["vertex_features"]["max"] == [1, 300000, 4]
    assert "nothing was built" in refusal(capsys, build, f"{flags} --component ss-decoder")
    assert "no component 'skin'" in refusal(capsys, build, f"{flags} --component skin") and not summary.exists()
    build(flags)
    assert "does not apply" in refusal(capsys, build, f"{flags} --axis n=2") and not summary.exists()

    shutil.rmtree(tmp_path / "engines")
    (tmp_path / "onnx/anigen/ss-flow-solo/model.onnx").write_bytes(b"")
    said = refusal(capsys, build, flags, length=2)
    assert "ss-flow-solo/model.onnx is empty" in said and "ss-flow-solo failed; 3 others are ready" in said
    assert len(list(tmp_path.glob("engines/*/*.plan"))) == 3
    failed = json.loads(summary.read_text())["components"]["ss-flow-solo"]
    assert failed["status"] == "failed" and "is empty" in failed["error"]


@needs_rtx
def test_types_are_tensorrts_and_not_the_files(tmp_path):
    trt = import_tensorrt("tensorrt_rtx")
    logger = make_logger(trt)
    network = start(trt.Builder, logger).create_network(0)
    path = write_onnx(tmp_path / "m.onnx", dict.fromkeys(["wide", "half", "parents", "x"], (2,)))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path))
    found = [torch_type(network.get_input(i).dtype) for i in range(4)]
    assert found == [torch.float32, torch.float16, torch.int64, torch.float32]


@needs_rtx
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without NVIDIA's driver")
def test_a_missing_driver_is_named_and_no_rebuild_is_advised(tmp_path):
    build(f"--onnx {write_onnx(tmp_path / 'm.onnx', {'x': [2]})} --out {tmp_path}")
    with pytest.raises(UserError, match=r"update the NVIDIA driver.*driver version is insufficient"):
        TensorRTEngine(tmp_path / "m.plan", record(tmp_path / "m.plan"))


def test_another_tensorrt_or_gpu_is_named():
    made = {"library": "tensorrt", "tensorrt": "10.9", "targets": ["sm90"]}
    assert platform_problem(made, "tensorrt", "10.9", "sm90") is None
    assert "this is tensorrt 11.0" in platform_problem(made, "tensorrt", "11.0", "sm90")
    assert "this GPU is sm89" in platform_problem(made, "tensorrt", "10.9", "sm89")
