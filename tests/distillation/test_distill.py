"""distill_dit.py: against diffusers' pipelines, the formulas, one rank and an uninterrupted run."""

import itertools
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import distill_dit
import export_model
import sample_dit
from common.distillation import setup, teacher
from common.distillation.prompts import PromptSet
from common.errors import UserError
from common.models.load import open_model
from common.pixels import psnr, to_float
from common.runtime import ranks
from common.sampling import load_pipeline
from testbed.family_models import FAMILIES, MAKERS
from testbed.local_ranks import run_ranks
from tests.helpers import build, call, error, metric, needs_rtx, on_pretend_gpu, pngs, refusal, seeded, train

PROMPTS = ["a red cat", "dog", "a photo of a cat", "red dog"]
SMALL = "--height 32 --width 32 --lora-rank 2 --batch 2 --val-samples 1"


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("distill") / "prompts.txt"
    path.write_text("\n".join(PROMPTS))
    return path


def shorten(patch):
    """Draws few pictures of the teacher, and lets its batches return soon."""
    for name, value in {"PICTURES": 2, "PREVIEW_PICTURES": 1, "MOST_PROMPTS": 1}.items():
        patch.setattr(f"common.distillation.report.{name}", value)
    patch.setattr(teacher, "GROUP", 2)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    shorten(monkeypatch)


def briefly(function, *args):
    """For `run_ranks`."""
    shorten(pytest.MonkeyPatch())
    return function(*args)


def with_short_texts(source, folder, steps=3):
    """Returns an export of a published model that reads 16 tokens and takes few steps, so that it is quick."""
    call(export_model, f"--model {source} --dtype fp32 --out {folder}")
    config = json.loads((folder / "transformer/config.json").read_text())
    config["_diffusion_stages"]["pipeline"] |= {"t5_len": 16, "steps": steps}
    (folder / "transformer/config.json").write_text(json.dumps(config))
    return folder


def run_card(folder, **names):
    """Returns the picture of a card's code, in fp32. It runs in the folder above."""
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r"(?m)^base = .*\n", "", code.replace("torch.bfloat16", "torch.float32"))
    exec(code, names)
    return np.asarray(Image.open("picture.png")).astype(int)


def random_lora(path, layers, rank=3):
    """layers: a name in the file -> (outputs, inputs)."""
    tensors, generator = {}, seeded(rank)
    for name, (rows, columns) in layers.items():
        tensors[f"{name}.lora_down.weight"] = torch.randn(rank, columns, generator=generator) / 4
        tensors[f"{name}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) / 4
        tensors[f"{name}.alpha"] = torch.tensor(2.0)
    save_file(tensors, path)
    return path


@given(st.integers(1, 16), st.floats(1, 4), st.floats(1, 7))
def test_the_teachers_steps_pass_through_the_students(steps, shift, teachers_shift):
    sigmas = [shift * left / (steps + (shift - 1) * left) for left in range(steps, -1, -1)]
    fine = teacher.teacher_sigmas(sigmas, teachers_shift)
    assert fine[:: math.ceil(16 / steps)] == sigmas and all(a > b for a, b in itertools.pairwise(fine))


def test_each_batch_is_used_four_times():
    assert list(map(teacher.batch_of, range(1, 12))) == [1, 2, 1, 2, 1, 2, 1, 2, 3, 4, 3]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_student_draws_the_same_here_and_by_its_cards(name, families, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = with_short_texts(families(name), tmp_path / "base")
    frames = f"--frames {5 if name == 'wan' else 1}"
    call(distill_dit, f"--model {base} --prompts {prompts} {SMALL} {frames} --sample-steps 2 --steps 2 --out fast")
    calls, student = [], load_pipeline("fast")
    with student.dit.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1].tolist())):
        ours = student(["a red cat"], [0])[0, :, 0]
    sigmas = student.settings.sigmas
    assert np.allclose(calls, [[1000], [1000 * sigmas[1]]]) and len(sigmas) == 3
    assert all(each.any() for key, each in load_file("fast/lora.safetensors").items() if "add_q_proj" not in key)
    assert torch.equal(load_pipeline(base, lora="fast/lora.safetensors")(["a red cat"], [0])[0, :, 0], ours)
    call(export_model, "--model fast --dtype fp32 --out merged")
    assert error(load_pipeline("merged")(["a red cat"], [0])[0, :, 0], ours) < 1e-4
    expected = ((ours.permute(1, 2, 0) + 1) * 127.5).round().numpy()
    for folder in ("fast", "merged"):
        assert np.abs(run_card(tmp_path / folder, base=str(base)) - expected).max() <= 1
        assert str(tmp_path) not in (tmp_path / folder / "README.md").read_text()


@pytest.mark.parametrize("name", ["flux", "qwen-image", "z-image"])
def test_the_first_loss_is_the_distance_from_the_guided_solution(name, families, prompts, tmp_path, monkeypatch):
    """With one step, the student's target is the picture of 16 multistep steps, and it starts as one unguided step."""
    base = with_short_texts(families(name), tmp_path / "base")
    flags = f"--model {base} --prompts {prompts} {SMALL} --batch 1 --sample-steps 1 --guidance 2.5 --out {tmp_path}/run"
    with ranks.launch("cpu") as world:
        run = setup.set_up(distill_dit.parse_flags(flags.split()), world, distill_dit.whole_loss)
        _, (batch,) = teacher.TeacherFeed(run, range(1, 2)).take()
        loss = distill_dit.distill_step(run, 1, [batch], False)[0]["loss"]
    pipeline, prompt = load_pipeline(base), run.texts.dataset.captions(run.order[0])
    monkeypatch.setattr("common.sampling.pipeline.draw_noise", lambda *_: batch["noise"])
    solved = pipeline.denoise(prompt, [0], (1, 32, 32), 16, 2.5, solver="multistep")
    unguided = pipeline.denoise(prompt, [0], (1, 32, 32), 1, 2.5 if name == "flux" else 0)
    assert error(batch["states"][:, -1], solved) < 1e-3
    assert loss == pytest.approx(float((unguided - solved).square().mean().sqrt()), rel=2e-3)


@pytest.fixture(scope="module")
def student(trained, prompts, tmp_path_factory):
    out = tmp_path_factory.mktemp("student")
    call(distill_dit, f"--model {trained} --prompts {prompts} --steps 24 --lora-rank 16 --val-samples 0 --out {out}")
    return out


def test_the_report_holds_the_samplers_pictures_and_the_student_beats_the_control(student, trained, tmp_path):
    report = json.loads((student / "report.json").read_text())
    job = " ".join(f"--prompt '{prompt}'" for prompt in report["prompts"] * 4)
    ways = {"teacher": trained, "student": student, "teacher at equal cost": f"{trained} --steps 2"}
    drawn = {}
    for number, (way, model) in enumerate(ways.items()):
        call(sample_dit, f"--model {model} {job} --out {tmp_path}/{number}")
        drawn[way] = to_float(torch.tensor(pngs(tmp_path / str(number))))
    spreads = {way: sum(torch.pdist(each[i::4].flatten(1)).mean() for i in range(4)) for way, each in drawn.items()}
    for way in list(ways)[1:]:
        assert report["decibels"][way] == pytest.approx(
            np.mean(list(map(psnr, drawn[way], drawn["teacher"]))), abs=0.05
        )
        assert report["diversity"][way] == pytest.approx(float(spreads[way] / spreads["teacher"]), abs=0.005)
    assert report["decibels"]["student"] > report["decibels"]["teacher at equal cost"] + 2
    assert list(report["evaluations"].values()) == [60, 4, 4] and not report["held_out"]
    assert (student / "report.png").exists() and (student / "previews/preview_0000024.png").exists()


def test_what_would_take_a_student_off_its_steps_is_refused(student, trained, prompts, tmp_path, capsys):
    (tmp_path / "own.txt").write_text("a cat --s 8")
    for model in (student, f"{trained} --lora {student}/lora.safetensors", f"{student}/checkpoints/step_000000024"):
        for flags in ("--steps 5", "--fast", "--forecast 0.5", "--solver multistep", "--shift 3"):
            said = refusal(capsys, call, sample_dit, f"--model {model} --prompt cat {flags} --out {tmp_path}/no")
            assert "distilled for" in said and flags.split()[0] in said
    assert "8" in refusal(
        capsys, call, sample_dit, f"--model {student} --prompts {tmp_path}/own.txt --out {tmp_path}/no"
    )
    with pytest.raises(UserError, match="exactly 4 steps"):
        load_pipeline(student)(["cat"], [0], steps=3)
    again = f"--model {student} --prompts {prompts} --out {tmp_path}/again"
    assert "distilled already" in refusal(capsys, call, distill_dit, again)
    other = f"--model {trained} --prompts {prompts} --steps 70 --lora-rank 16 --val-samples 0 --out {student}"
    for flags, named in (
        ("--sample-steps 2", "sample_steps"),
        ("--guidance 2", "guidance"),
        ("--val-samples 1", "val_samples"),
    ):
        assert named in refusal(capsys, call, distill_dit, f"{other} {flags}")


@pytest.mark.slow
@needs_rtx
def test_an_engine_of_a_student_draws_its_pictures(student, tmp_path):
    build(f"--dit {student} --out {tmp_path}/engine --dtype fp32 --export-only")
    for way, flags in {"plain": "", "engine": f"--engine {tmp_path}/engine --runtime onnx"}.items():
        call(sample_dit, f"--model {student} --prompt cat {flags} --out {tmp_path}/{way}-drawn")
    assert np.abs(pngs(tmp_path / "engine-drawn") - pngs(tmp_path / "plain-drawn")).max() <= 1


def distill_all(commands):
    with ranks.launch("cpu"):
        for flags in commands:
            call(distill_dit, flags)


def test_any_ranks_and_a_resumed_run_have_one_loss_curve(trained, tmp_path):
    (tmp_path / "sizes.txt").write_text("a cat\nred dog --w 48 --h 32\ndog\na photo of a red cat --w 48 --h 32\ncat")
    job = f"--model {trained} --prompts {tmp_path}/sizes.txt {SMALL} --batch 3 --sample-steps 2 --steps 5"
    job += f" --save-every 3 --out {tmp_path}"
    call(distill_dit, f"{job}/whole --quantize int8")
    left_out = shutil.ignore_patterns("step_*5", "lora*", "report*")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=left_out)
    (tmp_path / "resumed/README.md").write_text("mine")
    call(distill_dit, f"{job}/resumed --quantize int8")
    assert metric(tmp_path / "resumed") == metric(tmp_path / "whole")
    whole, resumed = (load_file(tmp_path / way / "lora.safetensors") for way in ("whole", "resumed"))
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    assert (tmp_path / "resumed/README.md").read_text() == "mine"
    run_ranks(2, briefly, distill_all, [f"{job}/two --quantize int8 --micro-batch 3 --hsdp-shard-dim 2"])
    assert metric(tmp_path / "two") == pytest.approx(metric(tmp_path / "whole"), rel=1e-3)


def test_the_result_holds_the_users_loras(families, prompts, tmp_path, monkeypatch, capsys):
    """At a rate of 0 the student is its teacher, so it must draw what the model draws with those LoRAs."""
    monkeypatch.chdir(tmp_path)
    base, stock = with_short_texts(families("flux"), tmp_path / "base"), MAKERS["flux"]()
    width, clip = stock.transformer.inner_dim, stock.text_encoder.config.hidden_size
    kohya = {"lora_unet_double_blocks_0_img_attn_qkv": (3 * width, width)}
    kohya |= {"lora_unet_final_layer_adaLN_modulation_1": (2 * width, width)}
    random_lora("a.safetensors", kohya | {"lora_te1_text_model_encoder_layers_0_self_attn_v_proj": (clip, clip)})
    random_lora("b.safetensors", {"transformer.transformer_blocks.0.attn.to_v": (width, width)}, rank=1)
    differences = {"x_embedder.diff_b": torch.ones(width) / 9}
    differences["transformer_blocks.0.attn.norm_q.diff"] = torch.ones_like(
        stock.transformer.transformer_blocks[0].attn.norm_q.weight
    )
    save_file(differences, "c.safetensors")
    job = f"--model {base} --prompts {prompts} {SMALL} --steps 1 --sample-steps 2 --lr 0 --dtype fp32"
    loras = ["a.safetensors:0.7", "b.safetensors"]
    for out, given_loras in {"plain": loras, "all": [*loras, "c.safetensors:0.5"]}.items():
        call(distill_dit, f"{job} {' '.join(f'--lora {each}' for each in given_loras)} --out {out}")
        spec = open_model(out).spec
        expected = load_pipeline(base, lora=given_loras, shift=spec.shift)(["a red cat"], [0], spec.shape, 2)
        assert error(load_pipeline(out)(["a red cat"], [0]), expected) < 1e-4
        twice = load_pipeline(base, lora=[*given_loras, f"{out}/lora.safetensors"])
        assert error(twice(["a red cat"], [0]), expected) < 1e-4
    ours = ((load_pipeline("plain")(["a red cat"], [0])[0, :, 0].permute(1, 2, 0) + 1) * 127.5).round().numpy()
    assert np.abs(run_card(tmp_path / "plain", base=str(base)) - ours).max() <= 1
    assert "export_model.py" in (tmp_path / "all/README.md").read_text()
    for flags in ("--guidance 9", "--true-cfg-scale 4"):
        assert "guidance of 3.5" in refusal(capsys, call, sample_dit, f"--model plain --prompt cat {flags}")
    said = refusal(capsys, call, sample_dit, "--model plain/checkpoints/step_000000001 --prompt cat")
    assert "lacks the LoRAs" in said
    save_file({"transformer_blocks.0.attn.to_q.diff": torch.ones(width, width)}, "d.safetensors")
    assert "export_model.py" in refusal(capsys, call, distill_dit, f"{job} --lora d.safetensors --out no")


def test_a_lora_of_an_exported_student_is_no_student_and_a_held_run_counts_once(
    trained, latents, prompts, tmp_path, capsys
):
    train(latents, tmp_path / "mine", f"--init {trained} --lora-rank 2 --steps 1")
    job = f"--model {tmp_path}/mine --prompts {prompts} --steps 1 --batch 1 --lora-rank 2 --out {tmp_path}/fast"
    call(distill_dit, f"{job} --sample-steps 2")
    for part in ("checkpoints", "loras"):
        shutil.rmtree(tmp_path / "fast" / part)
    (tmp_path / "fast/lora.safetensors").unlink()
    call(distill_dit, f"{job} --sample-steps 1")
    assert "| 1.0, 0.0:" in (tmp_path / "fast/README.md").read_text()
    train(latents, tmp_path / "mine", f"--init {trained} --lora-rank 2 --steps 2")
    both = f"--model {tmp_path}/mine --lora {tmp_path}/fast --prompt cat --out {tmp_path}/no"
    assert "another step" in refusal(capsys, call, sample_dit, both)
    train(latents, tmp_path / "on", f"--init {trained} --lora-rank 2 --steps 1 --seed 1")
    record = json.loads((tmp_path / "on/lora.paths.json").read_text())
    record["pipeline"] |= {"sigmas": [1, 0], "steps": 1}  # as a LoRA of an exported student inherits them
    (tmp_path / "on/lora.paths.json").write_text(json.dumps(record))
    assert open_model(trained, lora=[tmp_path / "on"]).spec.sigmas is None
    assert len(open_model(trained, lora=[tmp_path / "fast", tmp_path / "on"]).weights.lora_digests) == 2


def test_a_prompt_is_held_out_at_all_its_sizes(trained, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(f"{word} --w {side}" for word in ("cat", "dog") for side in (32, 48, 64)))
    model = open_model(trained)
    found = PromptSet(
        distill_dit.parse_flags(["--model", "m", "--prompts", f"{tmp_path}/a.txt"]), model, model.load_vae()
    )
    assert found.captions(found.held_out(1)) in (["cat"] * 3, ["dog"] * 3)


def test_a_users_own_report_is_not_replaced(trained, prompts, tmp_path, capsys):
    for name in ("report.json", "report.png"):
        (out := tmp_path / name[-3:]).mkdir()
        (out / name).write_text("mine")
        assert name in refusal(capsys, call, distill_dit, f"--model {trained} --prompts {prompts} --out {out}")


def test_it_runs_under_cudas_rules_with_streamed_blocks(families, prompts, tmp_path):
    base = with_short_texts(families("qwen-image"), tmp_path / "base")
    job = f"--prompts {prompts} {SMALL} --steps 2 --sample-steps 2 --no-compile"
    commands = [("distill_dit", f"--model {base} {job} {flags}") for flags in ("--out a", "--cpu-offload --out b")]
    commands.append(("sample_dit", "--model b --prompt cat --per-prompt 2 --batch 1 --out drawn"))
    ((*_, drawing),) = run_ranks(1, briefly, on_pretend_gpu, tmp_path, commands)
    assert metric(tmp_path / "b") == pytest.approx(metric(tmp_path / "a"), rel=0.02) and drawing.replays
