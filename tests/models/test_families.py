"""The published families, against diffusers' whole pipelines."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import prep_latents
import sample_dit
from common.models.load import open_model
from common.pixels import to_uint8
from common.runtime import ranks
from common.runtime.graphs import Graphed
from common.runtime.teams import Team, form_teams
from common.sampling import load_pipeline
from testbed import recorder
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.local_ranks import run_ranks
from tests.helpers import call, error, picture, pngs, refusal, seeded, write_pictures

PROMPTS = ["a red cat on a blue square", "dog"]


def shape_of(name):
    return (5 if name == "wan" else 1), 48, 80


@pytest.mark.parametrize("name", MAKERS)
def test_latents_equal_the_pipelines_for_the_same_seed(name, families):
    ours, stock, shape = load_pipeline(families(name), t5_len=512), MAKERS[name](), shape_of(name)
    found = ours.denoise(PROMPTS, [3, 4], shape, steps=5, guidance=2.5)
    for latent, prompt, seed in zip(found, PROMPTS, [3, 4]):
        assert (
            error(latent, run_upstream(stock, prompt, seed, shape, "latent", num_inference_steps=5, guidance_scale=2.5))
            < 1e-5
        )
    assert error(found[0], ours.denoise(PROMPTS[1], [3], shape, steps=5, guidance=2.5)[0]) > 1e-3
    if name not in ("schnell", "distilled-klein"):
        assert error(found[0], ours.denoise(PROMPTS[0], [3], shape, steps=5, guidance=5)[0]) > 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_the_command_has_the_pipelines_defaults(name, families, tmp_path, capsys):
    call(sample_dit, f"--model {families(name)} --prompt cat --height 32 --width 32 --frames 1 --out {tmp_path}")
    expected = to_uint8(run_upstream(MAKERS[name](), "cat", 0, (1, 32, 32), "pt"))[:, 0].permute(1, 2, 0)
    assert np.abs(pngs(tmp_path)[0] - expected.numpy()).max() <= 1 and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "steps"), [("schnell", 4), ("turbo", 8), ("distilled-klein", 4)])
def test_a_distilled_model_draws_as_its_card_says(name, steps, families):
    found = load_pipeline(families(name)).denoise("cat", [0], (1, 32, 32))[0]
    options = {"num_inference_steps": steps, "guidance_scale": 0.0}
    options["max_sequence_length"] = 256 if name == "schnell" else 512
    assert error(found, run_upstream(MAKERS[name](), "cat", 0, (1, 32, 32), "latent", **options)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 16, 16), (1, 112, 48), (1, 128, 64), (1, 144, 208)])
@pytest.mark.parametrize("name", ["z-image", "klein"])
def test_any_size_and_length_equals_the_pipeline(name, shape, families):
    """Z-Image fills its sequences to multiples of 32, and klein's schedule follows the size."""
    ours, stock, prompts = load_pipeline(families(name)), MAKERS[name](), ["dog", "a red cat " * 15, ""]
    for guidance in (3, 0.5) if shape == (1, 16, 16) else (3,):
        found = ours.denoise(prompts, range(3), shape, 2, guidance)
        for seed, prompt in enumerate(prompts):
            expected = run_upstream(
                stock, prompt, seed, shape, "latent", num_inference_steps=2, guidance_scale=guidance
            )
            assert error(found[seed], expected) < 1e-5


def test_wan_with_eulers_scheduler_and_another_shift(families, tmp_path):
    stock = MAKERS["wan"]()
    job = (PROMPTS[0], 0, (1, 32, 32), "latent")
    stock.scheduler = diffusers.UniPCMultistepScheduler.from_config(stock.scheduler.config, flow_shift=7.0)
    found = load_pipeline(families("wan"), shift=7.0).denoise(PROMPTS[0], [0], (1, 32, 32), 4, negative_prompt="dog")
    assert error(found[0], run_upstream(stock, *job, num_inference_steps=4, negative_prompt="dog")) < 1e-5
    stock.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=4.0)  # a shift that someone chose stays
    stock.save_pretrained(tmp_path)
    found = load_pipeline(tmp_path).denoise(PROMPTS[0], [0], (1, 32, 32), 4)
    assert error(found[0], run_upstream(stock, *job, num_inference_steps=4)) < 1e-5


def test_the_makers_defaults(families, tmp_path):
    assert open_model(families("qwen-image")).spec.shape == [1, 1328, 1328]
    config = shutil.copytree(families("wan"), tmp_path / "small") / "transformer/config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 12, "attention_head_dim": 128})
    )
    specs = [open_model(folder).spec for folder in (families("wan"), tmp_path / "small")]
    assert [(spec.guidance, spec.shift) for spec in specs] == [(5, 5), (6, 8)]
    encode = load_pipeline(families("wan")).text_encoder.encode  # only ftfy makes full-width letters plain
    assert torch.equal(encode(["a ｒｅｄ cat"]).text, encode(["a red cat"]).text)


@pytest.mark.parametrize("name", ["flux", "schnell"])
def test_fluxs_true_cfg_equals_the_pipelines(name, families, tmp_path):
    flags = "--prompt cat --negative-prompt dog --true-cfg-scale 3 --height 32 --width 32 --steps 3 --t5-len 16"
    call(sample_dit, f"--model {families(name)} {flags} --out {tmp_path}")
    options = {"negative_prompt": "dog", "num_inference_steps": 3, "max_sequence_length": 16}
    stock, plain = (
        run_upstream(MAKERS[name](), "cat", 0, (1, 32, 32), "pt", true_cfg_scale=s, **options) for s in (3, 1)
    )
    found = torch.from_numpy(pngs(tmp_path)[0]).permute(2, 0, 1)[:, None]
    assert (found - to_uint8(stock)).abs().max() <= 1 < (found - to_uint8(plain)).abs().max()


def test_a_prep_folder_of_schnell_keeps_the_text_length_that_it_began_with(families, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    job = f"--model {families('schnell')} --src {src} --size 32 --out {tmp_path}/a"
    call(prep_latents, f"{job} --t5-len 512")
    call(prep_latents, job)
    assert "1 are done already" in capsys.readouterr().out


def in_teams(folders):
    """15 or 30 tokens, which 4 ranks don't divide."""
    errors = {}
    with ranks.launch("cpu") as world:
        for name, folder in folders.items():
            pipeline = load_pipeline(folder, t5_len=18)
            job = (PROMPTS, [0, 1], shape_of(name), 2)
            alone = pipeline.denoise(*job)
            for way, team in {"halves": form_teams(4), "tokens": Team(world.rank, 4)}.items():
                pipeline.team = team
                errors[name, way] = error(pipeline.denoise(*job), alone)
    return errors


def test_teams_draw_the_same_latents(families):
    for errors in run_ranks(4, in_teams, {name: families(name) for name in FAMILIES}):
        assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize("name", FAMILIES)
def test_graphs_shortcuts_offloading_and_redrawing(name, families, tmp_path):
    pipeline, job = load_pipeline(families(name), t5_len=16), (PROMPTS[:1], [0], (1, 40, 48))
    exact, eager = pipeline.denoise(*job, steps=60), pipeline.denoise(*job, steps=4)
    assert error(pipeline.denoise(*job, steps=10, solver="multistep"), exact) < error(eager, exact)
    assert error(pipeline.denoise(*job, steps=60, forecast=0.6), exact) < error(eager, exact)
    near, far = (pipeline.denoise(*job, steps=10, init_image=picture(0), strength=s) for s in (0.1, 1))
    start = pipeline._start(picture(0), 0.1, None, job[2]).latents
    assert error(near, start) < error(far, start) / 2
    pipeline.denoiser = graphed = Graphed(pipeline.predict, recorder.capture)
    assert torch.equal(pipeline.denoise(*job, steps=4), eager) and graphed.graphs

    flags = f"--model {families(name)} --prompt cat --height 32 --width 32 --frames 1 --steps 2 --out {tmp_path}"
    for folder, more in {"plain": "", "offloaded": "--cpu-offload", "half": "--dit-dtype bf16"}.items():
        call(sample_dit, f"{flags}/{folder} {more}")
        assert np.abs(pngs(tmp_path / folder) - pngs(tmp_path / "plain")).mean() < (4 if folder == "half" else 0.1)


def test_kohyas_flux_lora_equals_diffusers_reading_of_it(families, tmp_path):
    """Its q, k and v are one matrix. diffusers' converter wants every layer of the published width, so it's by hand."""
    stock, generator, tensors = MAKERS["flux"](), seeded(), {}
    single, double = stock.transformer.single_transformer_blocks[1], stock.transformer.transformer_blocks[0]
    for name, layers in {
        "lora_unet_single_blocks_1_linear1": [single.attn.to_q, single.attn.to_k, single.attn.to_v, single.proj_mlp],
        "lora_unet_double_blocks_0_txt_attn_qkv": [
            double.attn.add_q_proj,
            double.attn.add_k_proj,
            double.attn.add_v_proj,
        ],
        "lora_unet_double_blocks_0_img_mod_lin": [double.norm1.linear],
        "lora_te1_text_model_encoder_layers_0_mlp_fc1": [stock.text_encoder.get_submodule("encoder.layers.0.mlp.fc1")],
    }.items():
        rows = [layer.out_features for layer in layers]
        up, down = (
            torch.randn(shape, generator=generator) / 3 for shape in ((sum(rows), 2), (2, layers[0].in_features))
        )
        tensors |= {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down, f"{name}.alpha": torch.tensor(1.0)}
        for layer, change in zip(layers, (0.8 * 0.5 * up @ down).split(rows)):
            layer.weight.data += change
    save_file(tensors, tmp_path / "a.safetensors")
    found = load_pipeline(families("flux"), lora=f"{tmp_path}/a.safetensors:0.8").denoise("cat", [0], (1, 32, 32), 3)
    assert error(found[0], run_upstream(stock, "cat", 0, (1, 32, 32), "latent", num_inference_steps=3)) < 1e-5


@pytest.mark.parametrize("twice", [False, True])
def test_z_images_fused_lora_is_split_in_order_and_counts_once(twice, families, tmp_path):
    up, down = torch.randn(3 * 48, 2, generator=seeded(1)), torch.randn(2, 48, generator=seeded(2))
    halves = {"qkv": up} | (dict(zip(("to_q", "to_k", "to_v"), up.chunk(3))) if twice else {})
    tensors = {f"diffusion_model.layers.1.attention.{name}.lora_B.weight": x.clone() for name, x in halves.items()}
    save_file(tensors | {key.replace("_B", "_A"): down.clone() for key in tensors}, tmp_path / "a.safetensors")
    plain, merged = (open_model(families("z-image"), lora=lora).weights for lora in ([], [tmp_path / "a.safetensors"]))
    for part, change in zip("qkv", (up @ down).chunk(3)):
        rows = (f"layers.1.attention.to_{part}.weight", slice(None))
        assert error(merged.read(*rows) - plain.read(*rows), change) < 1e-5


def test_what_cannot_be_run_is_refused_by_name(families, sdxl, tmp_path, capsys):
    def said(model, flags=""):
        return refusal(capsys, call, sample_dit, f"--model {model} --prompt a --height 32 --out {tmp_path}/out {flags}")

    assert "is a StableDiffusionXLPipeline, and the pipelines that can be run are" in said(sdxl)
    assert "is a UNet2DConditionModel" in said(sdxl / "unet")
    assert "knows only pictures" in said(families("flux"), "--frames 5")
    assert "at most 1024 tokens" in said(families("qwen-image"), "--t5-len 2000")
    assert "--true-cfg-scale does not apply to Wan" in said(families("wan"), "--true-cfg-scale 2")
    config = shutil.copytree(families("wan"), tmp_path / "two-frames") / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pos_embed_seq_len": 514}))
    assert "has pos_embed_seq_len" in said(config.parents[1])
    assert "FLUX.1-dev --transformer" in said(shutil.copytree(families("flux") / "transformer", tmp_path / "bare"))
    flags = f"--model {families('schnell')} --prompt a --height 32 --width 32 --out {tmp_path}/s"
    call(sample_dit, f"{flags} --guidance 3 --negative-prompt dog")
    warnings = capsys.readouterr().err
    assert "--guidance is not applied" in warnings and "--negative-prompt is not applied" in warnings
