"""The DiT in a service: swapped LoRAs against a fresh load, --compare, a call's arguments, and the example."""

import queue
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import common
import diffusion_stages
import sample_dit
from common.errors import UserError
from common.runtime import graphs
from common.runtime.graphs import Graphed
from common.sampling import load_pipeline
from examples import draw_from_queue
from testbed import recorder
from testbed.family_models import MAKERS
from testbed.local_ranks import run_ranks
from testbed.single_files import save_scaled_fp8
from tests.helpers import call, error, pngs, refusal, seeded

JOB = (["a red cat"], [0], (1, 32, 32), 3)
DRAW = "--height 32 --width 32 --steps 2 --t5-len 8"


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    """Two LoRAs of the small FLUX. Together they change a joined matrix, a modulation, a bias, the head and CLIP."""
    folder, stock = tmp_path_factory.mktemp("loras"), MAKERS["flux"]()
    layers = {"a": ["transformer_blocks.0.attn.to_v", "transformer_blocks.0.norm1.linear"], "b": ["proj_out"]}
    layers["b"].append("transformer_blocks.0.attn.to_v")
    for seed, (name, own) in enumerate(layers.items()):
        shapes = {f"transformer.{layer}": stock.transformer.get_submodule(layer).weight.shape for layer in own}
        width = stock.text_encoder.config.hidden_size
        shapes |= {"text_encoder.text_model.encoder.layers.0.self_attn.v_proj": (width, width)} if seed else {}
        tensors = {} if seed else {"transformer.transformer_blocks.0.attn.to_k.diff_b": torch.ones(32)}
        for layer, (rows, columns) in shapes.items():
            tensors[f"{layer}.lora_A.weight"] = torch.randn(2, columns, generator=seeded(seed)) / 3
            tensors[f"{layer}.lora_B.weight"] = torch.randn(rows, 2, generator=seeded(seed)) / 3
        save_file(tensors, folder / f"{name}.safetensors")
    return [folder / f"{name}.safetensors" for name in layers]


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "cpu_offload": True}])
def test_a_hundred_swaps_equal_a_fresh_load_under_one_graph(options, families, loras, tmp_path):
    def fresh(*given):
        return load_pipeline(families("flux"), t5_len=8, lora=given, **options)

    pipeline = fresh()
    pipeline.denoiser = graphed = Graphed(pipeline.predict, recorder.capture)
    plain, captured = pipeline(*JOB), list(graphed.graphs.values())
    pipeline.load_lora_weights(copy := shutil.copy(loras[0], tmp_path), "a")
    open(copy, "wb").close()
    pipeline.load_lora_weights(loras[1].parent, "b", weight_name=loras[1].name)
    assert pipeline.get_active_adapters() == ["b"] and torch.equal(pipeline(*JOB), fresh(loras[1])(*JOB))
    for swap in range(100):
        pipeline.set_adapters("ab"[swap % 2], swap / 7)
    pipeline.set_adapters(["a", "b"], [0.5, -1])
    both = pipeline(*JOB)
    assert torch.equal(both, fresh(f"{loras[0]}:0.5", f"{loras[1]}:-1")(*JOB)) and error(both, plain) > 0.01
    pipeline.unload_lora_weights()
    assert torch.equal(pipeline(*JOB), plain) and [each[1] for each in graphed.graphs.values()] == [captured[0][1]]


def test_a_refused_lora_changes_nothing_and_a_file_in_fp8_needs_consent(families, loras, tmp_path):
    save_scaled_fp8(MAKERS["flux"]().transformer.state_dict(), file := tmp_path / "fp8.safetensors", "tensor")
    pipeline, rounding, fresh = (
        load_pipeline(families("flux"), t5_len=8, transformer=file, **options)
        for options in ({}, {"quantize": "fp8"}, {"quantize": "fp8", "lora": loras[0]})
    )
    plain = pipeline(*JOB)
    with pytest.raises(UserError, match="kept in their file's FP8"):
        pipeline.load_lora_weights(loras[0])
    with pytest.raises(UserError, match="no adapter is named"):
        pipeline.set_adapters("default_0")
    rounding.load_lora_weights(loras[0])
    assert torch.equal(pipeline(*JOB), plain) and error(rounding(*JOB), fresh(*JOB)) < 1e-5


def test_a_comparison_and_a_lora_column_draw_what_each_lora_draws(families, loras, tmp_path, capsys):
    model = f"--model {families('flux')} {DRAW}"
    job = f"{model} --prompt cat --prompt dog --per-prompt 2"
    call(sample_dit, compare := f"{job} --compare {loras[0]} {loras[1]}:0.7 --out {tmp_path}/grid")
    grid = pngs(tmp_path / "grid").reshape(2, 3, 2, 32, 32, 3)
    for column, flags in enumerate(["", f"--lora {loras[0]}", f"--lora {loras[1]}:0.7"]):
        call(sample_dit, f"{job} {flags} --out {tmp_path}/{column}")
        assert np.abs(grid[:, column].reshape(4, 32, 32, 3) - pngs(tmp_path / str(column))).max() <= 1
    sheet = np.asarray(Image.open(tmp_path / "grid/sheet.png"))
    assert sheet.shape[:2] == (4 * 128, 3 * 100) and np.array_equal(sheet[130:226:3, 202:298:3], grid[0, 2, 1])
    assert "b.safetensors:0.7" in Image.open(tmp_path / "grid/00004.png").info["command"]
    assert "lora_hash" in refusal(capsys, call, sample_dit, compare.replace(":0.7", ":0.8"))
    (loras[0].parent / "rows.csv").write_text("prompt,lora,seed\ncat,,0\ndog,b.safetensors:0.7,2\n")
    call(sample_dit, f"{model} --prompts {loras[0].parent}/rows.csv --out {tmp_path}/rows")
    assert np.abs(pngs(tmp_path / "rows") - np.stack([grid[0, 0, 0], grid[1, 2, 0]])).max() <= 1


def test_a_call_takes_the_scripts_words_and_refuses_bad_ones(trained, tmp_path):
    pipeline = load_pipeline(trained)
    (found,) = pipeline(["cat"], [3], height=24, width=40, fast=True, output_type="pil")
    call(sample_dit, f"--model {trained} --prompt cat --seed 3 --height 24 --width 40 --fast --out {tmp_path}")
    assert np.array_equal(found, pngs(tmp_path)[0])
    mistakes = [{"steps": 0}, {"steps": 2.5}, {"guidance": -1}, {"height": 0}, {"shape": (8, 8)}, {"output_type": "np"}]
    mistakes += [{"shape": 32}, {"images": 3}, {"strength": "a"}, {"num_inference_steps": 2}]
    for changes in [*mistakes, {"seeds": [0, 1]}, {"seeds": 0}, {"prompts": []}, {"prompts": [None]}]:
        with pytest.raises(UserError):
            pipeline(**{"prompts": ["cat"], "seeds": [0]} | changes)
    with pytest.raises(UserError, match="int8"):
        load_pipeline(trained, quantize="int4")
    assert diffusion_stages.__version__ == common.__version__ and common.__version__.count(".") == 2


def test_only_the_recent_graphs_are_kept(monkeypatch):
    monkeypatch.setattr(graphs, "KEPT", 3)
    graphed = Graphed(torch.neg, recorder.capture, is_bounded=True)
    for size in (1, 2, 3, 1, 4):
        assert [graphed(torch.ones(size)).sum() for _ in range(2)] == [-size] * 2
    assert [key[0][0][0] for key in graphed.graphs] == [3, 1, 4]
    monkeypatch.setattr(graphs, "KEPT_BYTES", 0)
    graphed(torch.ones(2))
    assert len(graphed.graphs) == 2


def on_a_gpu(folder):
    from testbed.pretend_gpu import pretend_gpu

    with pretend_gpu() as gpu:
        pipeline = load_pipeline(folder, t5_len=8, shape=[1, 32, 32])
        for width in (32, 48, 32):
            pixels = pipeline(["cat"], [0], height=32, width=width, steps=3)
        dtype = next(pipeline.dit.parameters()).dtype
        return pixels.device.type, str(dtype), gpu.take_record().replays, len(pipeline.denoiser.graphs)


def test_a_pipeline_goes_to_the_gpu_in_bf16_with_graphs_for_its_sizes(families):
    assert run_ranks(1, on_a_gpu, families("flux")) == [("cuda", "torch.bfloat16", 7, 2)]


def serve(model):
    requests, answers = queue.Queue(), []
    for request in ({"steps": 0}, {"steps": 2}):
        requests.put({"prompts": ["cat"], "seeds": [1]} | request)
    requests.put(draw_from_queue.STOP)
    draw_from_queue.serve(model, requests, lambda _, result: answers.append(result))
    return [str(each) if isinstance(each, Exception) else np.asarray(each[0]).astype(int) for each in answers]


def test_the_example_serves_a_queue_on_two_ranks(trained):
    (refused, drawn), others = run_ranks(2, serve, trained)
    (expected,) = load_pipeline(trained)(["cat"], [1], steps=2, output_type="pil")
    assert "steps" in refused and not others and np.abs(drawn - expected).max() <= 1
