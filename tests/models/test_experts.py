"""Wan 2.2's two experts, against diffusers' pipeline and its LoRA loader."""

import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import distill_dit
import export_model
import prep_latents
import sample_dit
import train_dit
from common.errors import UserError
from common.models.families.wan import WAN
from common.models.frozen import Placement
from common.models.load import open_model
from common.models.planner import MemoryPlan
from common.runtime import ranks
from common.runtime.graphs import Graphed
from common.sampling import load_pipeline
from common.training.objective import _sigmas
from common.training.setup import set_up
from testbed import recorder
from testbed.family_models import RELATIVES, run_upstream
from testbed.single_files import in_original_names, save_scaled_fp8, without_weights
from tests.helpers import call, error, metric, picture, pngs, refusal, seeded, write_pictures, write_video

JOB = ("a cat", 0, (5, 32, 32), "latent")
STOCK = {"num_inference_steps": 6, "guidance_scale": 4.0, "guidance_scale_2": 3.0}


def drawn(model, **options):
    return load_pipeline(model, **options).denoise("a cat", [0], (5, 32, 32), 6)[0]


@pytest.fixture(scope="module")
def run(families, tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    write_pictures(root / "src", [(32, 32)] * 4)
    write_video(root / "src/v.mp4", [np.asarray(picture(i)) for i in range(10)])
    (root / "src/v.txt").write_text("dog")
    call(prep_latents, f"--model {families('a14b')} --src {root}/src --size 32 --frames 5 --out {root}/data")
    flags = f"--data {root}/data --init {families('a14b')} --lora-rank 2 --lr 0.03 --steps 4 --batch 2 --dtype fp32"
    flags += " --save-every 2"
    call(train_dit, f"{flags} --out {root}/run")
    return root / "run", flags


def test_each_expert_has_its_steps_and_its_guidance(families):
    ours, stock = load_pipeline(families("a14b")), RELATIVES["a14b"]()
    for given, scales in {(None, None): (4, 3), (2.5, 6): (2.5, 6), (1, None): (1, 1), (7, None): (7, 5)}.items():
        found = ours.denoise("a cat", [0], (5, 32, 32), 6, given[0], guidance_2=given[1])[0]
        options = STOCK | dict(zip(("guidance_scale", "guidance_scale_2"), scales))
        assert error(found, run_upstream(stock, *JOB, **options)) < 1e-5
    exact, rough = (ours.denoise("a cat", [0], (5, 32, 32), steps) for steps in (90, 10))
    assert error(ours.denoise("a cat", [0], (5, 32, 32), 90, fast=True), exact) < error(rough, exact) / 2
    with pytest.raises(UserError, match="--guidance-2 does not apply"):
        load_pipeline(families("wan")).denoise("a cat", [0], (1, 32, 32), guidance_2=3)


@pytest.mark.parametrize("streamed", [0, 1])
def test_experts_that_take_turns_share_their_memory_and_draw_the_same(streamed, families, run):
    pipeline = load_pipeline(families("a14b"), memory=MemoryPlan(placement=Placement(streamed, turns=True)))
    high, low = (each.blocks[0].ffn.net[2].weight for each in pipeline.dit.values())
    assert high.data_ptr() == low.data_ptr()
    pipeline.denoiser = graphed = Graphed(pipeline.predict, recorder.capture)
    for _ in range(2):
        assert error(pipeline.denoise("a cat", [0], (5, 32, 32), 6)[0], drawn(families("a14b"))) < 1e-6
    pipeline.load_lora_weights(run[0])
    assert error(pipeline.denoise("a cat", [0], (5, 32, 32), 6)[0], drawn(run[0])) < 1e-6 and len(graphed.graphs) == 2


def test_the_loss_is_each_experts_on_its_own_timesteps(run, tmp_path):
    stock = RELATIVES["a14b"]()
    with ranks.launch("cpu") as world, torch.no_grad():
        trainer = set_up(train_dit.parse_flags(f"{run[1]} --out {tmp_path}".split()), world)
        ids, losses = trainer.order.buckets[-1], []
        batches = trainer.load(ids, 1, trainer.recipe)
        text = stock.encode_prompt(["dog"] * 2, None, False, max_sequence_length=512)[0]
        for batch, expert in zip(batches, (stock.transformer, stock.transformer_2), strict=True):
            clean, noise, sigma = batch["latents"].float(), batch["noise"], batch["sigma"]
            assert ((sigma >= 0.875) == (expert is stock.transformer)).all()
            velocity = expert(clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), 1000 * sigma, text).sample
            losses.append((velocity - (noise - clean)).square().mean())
        assert sum(float(trainer.losses(batch)["loss"]) for batch in batches) == pytest.approx(
            np.mean(losses), rel=1e-5
        )


@pytest.mark.parametrize("uniform", [True, False])
def test_an_experts_sigmas_are_the_usual_ones_within_its_range(uniform):
    draws = (torch.rand if uniform else torch.randn)(200_000, generator=seeded())
    usual, levels = draws if uniform else draws.sigmoid(), torch.linspace(0, 1, 11)[1:-1]
    for low, high in ((0, 0.37), (0.37, 1)):
        expected = usual[(low <= usual) & (usual <= high)].quantile(levels)
        assert (_sigmas(draws, uniform, low, high).quantile(levels) - expected).abs().max() < 0.005


def test_one_command_leaves_the_two_files_that_other_tools_load(run, families, tmp_path):
    out, stock = run[0], RELATIVES["a14b"]()
    halves = [
        shutil.copy(out / f"{each}_noise_lora.safetensors", tmp_path / f"{each[0]}.safetensors")
        for each in ("high", "low")
    ]
    assert all(key.startswith("diffusion_model.blocks.") for half in halves for key in load_file(half))
    stock.load_lora_weights(tmp_path, weight_name="h.safetensors")
    only_high = run_upstream(stock, *JOB, **STOCK)
    stock.load_lora_weights(tmp_path, weight_name="l.safetensors", load_into_transformer_2=True)
    expected = run_upstream(stock, *JOB, **STOCK)
    assert error(only_high, expected) > 1e-3 and error(drawn(families("a14b")), only_high) > 1e-4
    assert error(drawn(families("a14b"), lora=halves[0]), only_high) < 1e-5
    call(export_model, f"--model {out} --dtype fp32 --out {tmp_path}/merged")
    for model, lora in (
        (out, ()),
        (families("a14b"), halves),
        (out / "checkpoints/step_000000004", ()),
        (tmp_path / "merged", ()),
    ):
        assert error(drawn(model, lora=lora), expected) < 1e-5
    assert list(out.glob("previews/preview_*4.mp4")) and open_model(out).spec.shape == [5, 32, 32]  # most are stills


def test_another_tools_lora_must_say_whose_it_is(run, families, tmp_path):
    tensors, base = load_file(run[0] / "low_noise_lora.safetensors"), families("a14b")
    for name in ("low_poly", "my-LowNoise", "optical_flow_noise"):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    bare, expected = tmp_path / "low_poly.safetensors", drawn(base, lora=f"{run[0]}/low_noise_lora.safetensors:0.5")
    assert torch.equal(drawn(base, lora=f"{bare}@low:0.5"), expected)
    assert torch.equal(drawn(base, lora=f"{tmp_path}/my-LowNoise.safetensors:0.5"), expected)
    assert torch.equal(drawn(base, lora=f"{bare}@both"), drawn(base, lora=[f"{bare}@high", f"{bare}@low"]))
    for model, lora, words in [
        (base, bare, "@high, @low or @both"),
        (base, tmp_path / "optical_flow_noise.safetensors", "@high, @low or @both"),
        (base, f"{bare}:0.5@low", "low_poly.safetensors@low:0.5"),
        (families("wan"), f"{bare}@low", "has no experts"),
        (families("wan"), run[0], "high_noise_lora.safetensors"),
        (run[0], run[0] / "loras/low_noise_step_000000002.safetensors", "the other's file too"),
    ]:
        with pytest.raises(UserError, match=words):
            drawn(model, lora=lora)


def test_runs_resume_continue_and_take_turns(run, tmp_path, capsys, monkeypatch):
    out, flags = run
    again = shutil.copytree(out, tmp_path / "again", ignore=shutil.ignore_patterns("*step_*4*", "*lora.*"))
    call(train_dit, f"{flags} --out {again}")
    assert (again / "low_noise_lora.safetensors").stat().st_size and torch.equal(drawn(again), drawn(out))
    call(train_dit, f"{flags} --gpu-memory 8 --dry-run --out {tmp_path}/x")
    assert "one expert" not in capsys.readouterr().out  # both fit
    monkeypatch.setattr("common.models.planner.without_needless_turns", lambda plan, *_: plan)
    call(train_dit, f"{flags} --preview-every 0 --gpu-memory 8 --micro-batch 1 --out {tmp_path}/turns")
    assert "one expert is on the GPU at a time" in capsys.readouterr().out
    assert metric(tmp_path / "turns") == pytest.approx(metric(out), rel=1e-4)

    start = f"{flags.replace('--lora-rank 2', '')} --lr 0 --steps 1 --init-lora {out}/high_noise_lora.safetensors"
    assert "give it twice" in refusal(capsys, call, train_dit, f"{start} --out {tmp_path}/x")
    call(train_dit, f"{start} --init-lora {out}/low_noise_lora.safetensors --out {tmp_path}/more")
    assert error(drawn(tmp_path / "more"), drawn(out)) < 1e-5


def test_a_full_fine_tune_trains_both(run, families, tmp_path):
    call(train_dit, f"{run[1].replace('--lora-rank 2', '')} --lr 0.01 --preview-every 0 --out {tmp_path}")
    before, after = (open_model(each).weights for each in (families("a14b"), tmp_path))
    for name in (f"{each}_noise.blocks.1.ffn.net.2.weight" for each in ("high", "low")):
        assert 1e-3 < error(after.read(name, slice(None)), before.read(name, slice(None))) < 0.5
    assert torch.equal(drawn(tmp_path), drawn(tmp_path / "checkpoints/step_000000004"))


def test_a_file_for_each_expert(run, families, tmp_path, capsys):
    stock, files = RELATIVES["a14b"](), [tmp_path / f"wan_{each}_noise.safetensors" for each in ("high", "low")]
    save_file(in_original_names(stock.transformer.state_dict(), WAN.original_names), files[0])
    stock.transformer_2.load_state_dict(save_scaled_fp8(stock.transformer_2.state_dict(), files[1], "marker"))
    base = shutil.copytree(
        families("a14b"), tmp_path / "base", ignore=lambda folder, names: names if "transformer_2" in folder else ()
    )
    assert error(drawn(base, transformer=files, gpu_memory=8), run_upstream(stock, *JOB, **STOCK)) < 1e-5
    both = " ".join(f"--transformer {file}" for file in files)
    call(train_dit, f"{run[1]} --init {base} {both} --steps 1 --lr 0 --preview-every 0 --out {tmp_path}/run")
    assert error(drawn(tmp_path / "run"), drawn(base, transformer=files)) < 1e-5

    job = f"--model {without_weights(base, tmp_path / 'bare')} --prompt a --out {tmp_path}/x --transformer {files[1]}"
    assert "give --transformer twice" in refusal(capsys, call, sample_dit, job)
    assert "as the first" in refusal(capsys, call, sample_dit, f"{job} --transformer {files[0]}")
    reverse = [shutil.copy(files[0], tmp_path / name) for name in ("mixLOW_v2.safetensors", "mix_v2.safetensors")]
    for given, words in ((reverse, "as the first"), (families("a14b") / "transformer_2", "twice")):
        with pytest.raises(UserError, match=words):
            load_pipeline(families("a14b"), transformer=given)
    assert "give --model Wan-AI/Wan2.2-I2V-A14B" in refusal(
        capsys, call, sample_dit, f"--prompt a --model {shutil.copy(files[0], tmp_path / 'wan2.2_i2v_14B.safetensors')}"
    )
    assert "given 2 times" in refusal(
        capsys, call, sample_dit, f"{job} --transformer {files[0]} --model {families('wan')}"
    )


def test_a_teacher_whose_second_expert_alone_is_guided(families, tmp_path, monkeypatch):
    (tmp_path / "p.txt").write_text("cat")
    flags = (
        f"--model {families('a14b')} --prompts {tmp_path}/p.txt --frames 1 --height 32 --width 32 --steps 1 --batch 1"
    )
    monkeypatch.setattr("common.distillation.report.PICTURES", 1)
    latents = []
    monkeypatch.setattr("common.distillation.report.Judge._write", lambda _, each, out: latents.extend(each))
    monkeypatch.setattr("common.distillation.report.Judge.preview", lambda *_: None)
    call(distill_dit, f"{flags} --guidance 1 --guidance-2 5 --lora-rank 2 --out {tmp_path}/fast")
    options = {"num_inference_steps": 40, "guidance_scale": 1.0001, "guidance_scale_2": 5.0}  # 1 would turn both off
    expected = run_upstream(RELATIVES["a14b"](), "cat", 0, (1, 32, 32), "latent", **options)
    assert error(latents[0]["teacher"][0], expected) < 1e-3


def test_steps_are_compared_and_a_student_has_two_steps_of_each(run, families, tmp_path, capsys, monkeypatch):
    size, base = "--frames 1 --height 32 --width 32", families("a14b")
    call(sample_dit, f"--model {base} --compare {run[0]} --prompt cat --steps 3 {size} --out {tmp_path}/grid")
    call(sample_dit, f"--model {run[0]} --prompt cat --steps 3 {size} --out {tmp_path}/last")
    assert len(pngs(tmp_path / "grid")) == 3 and np.array_equal(pngs(tmp_path / "grid")[2], pngs(tmp_path / "last")[0])

    (tmp_path / "p.txt").write_text("cat\ndog")
    flags = f"--model {run[0]} --prompts {tmp_path}/p.txt {size} --steps 3 --batch 2 --micro-batch 1"
    flags += " --lora-rank 2 --lr 0.01"
    monkeypatch.setattr("common.distillation.report.PICTURES", 2)
    monkeypatch.setattr("common.distillation.report.PREVIEW_PICTURES", 1)
    call(distill_dit, f"{flags} --dtype fp32 --out {tmp_path}/fast")
    sigmas = open_model(tmp_path / "fast").spec.sigmas
    assert sigmas[1] > 0.875 and math.isclose(sigmas[2], 0.874)
    halves = sorted(tmp_path.glob("fast/*_noise_lora.safetensors"))
    assert all(load_file(half)["diffusion_model.head.head.lora_B.weight"].any() for half in halves)
    found = load_pipeline(base, lora=halves)("a red cat", [0])[0, :, 0]
    code = (
        (tmp_path / "fast/README.md")
        .read_text()
        .split("```python")[1]
        .split("```")[0]
        .replace("torch.bfloat16", "torch.float32")
    )
    scope, places = {}, {"'fast'": tmp_path / "fast", "'.../a14b'": base}
    for name, place in places.items():
        code = code.replace(name, repr(str(place)))
    exec(code.partition("result.frames")[0], scope)
    assert np.abs(np.asarray(scope["result"].frames[0][0]) - (found.permute(1, 2, 0).numpy() + 1) * 127.5).max() <= 1
    with pytest.raises(UserError, match="half of a distilled LoRA"):
        load_pipeline(base, lora=halves[0])
    assert "needs a step" in refusal(capsys, call, distill_dit, f"{flags} --sample-steps 1 --out {tmp_path}/x")
