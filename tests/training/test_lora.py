"""LoRAs and fine-tunes of published families, against diffusers' classes and its loader."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import export_model
import prep_latents
import sample_dit
import train_dit
from common.runtime import fsdp, ranks
from common.sampling import load_pipeline
from common.training.evaluate import kernel_distance
from common.training.objective import DENOISER, draw_batch
from common.training.setup import set_up
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.fp8 import find_torchao
from testbed.local_ranks import run_ranks
from tests.helpers import build, call, error, metric, picture, pngs, refusal, seeded, train, write_pictures, write_video


def tune(data, init, out, flags=""):
    call(
        train_dit,
        f"--data {data} --init {init} --out {out} --steps 4 --batch 3 --save-every 2 --preview-every 0 {flags}",
    )


def lora_of(out):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(out / "lora.safetensors").items())])


@pytest.fixture(scope="module")
def data(tmp_path_factory, families):
    root = tmp_path_factory.mktemp("families")
    write_pictures(root / "src", [(32, 32)] * 5)
    write_video(root / "src/v.mp4", [np.asarray(picture(i)) for i in range(10)])
    for name in FAMILIES:
        frames = 5 if name == "wan" else 1
        call(prep_latents, f"--model {families(name)} --src {root}/src --size 32 --frames {frames} --out {root}/{name}")
    return root


def stock_velocity(name, stock, x, sigma, caption):
    """One sample (1, C, T, H, W), as its pipeline calls the transformer."""
    if name == "wan":
        text = stock.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512)[0]
        return stock.transformer(x, 1000 * sigma, text).sample
    if name == "z-image":
        text, _ = stock.encode_prompt(caption, do_classifier_free_guidance=False)
        return -stock.transformer(list(x), 1 - sigma, text).sample[0][None]
    if name == "klein":
        text, text_ids = stock.encode_prompt(caption)
        tokens, places = stock._pack_latents(x[:, :, 0]), stock._prepare_latent_ids(x[:, :, 0])
        return stock._unpack_latents_with_ids(
            stock.transformer(tokens, text, sigma, places, text_ids).sample, places
        ).view_as(x)
    tokens = stock._pack_latents(x, 1, x.shape[1], 4, 4)
    if name == "flux":
        text, pooled, text_ids = stock.encode_prompt(caption)
        places = stock._prepare_latent_image_ids(1, 2, 2, "cpu", torch.float32)
        output = stock.transformer(tokens, text, pooled, sigma, places, text_ids, torch.ones(1)).sample
    else:
        text, mask = stock.encode_prompt(caption)
        output = stock.transformer(tokens, text, mask, sigma, [[(1, 2, 2)]]).sample
    return stock._unpack_latents(output, 32, 32, 8).view_as(x)


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_the_formula_on_the_stock_class(name, kept, data, families, tmp_path, monkeypatch):
    monkeypatch.setattr("common.training.text_cache.MOST_BYTES", 1 << 30 if kept else 0)
    flags = train_dit.parse_flags(
        f"--data {data}/{name} --init {families(name)} --out {tmp_path} --lora-rank 2".split()
    )
    stock = MAKERS[name]()
    with ranks.launch("cpu") as world, torch.no_grad():
        run = set_up(flags, world)
        assert run.texts.needs_encoder != kept
        for extent, ids in run.texts.dataset.buckets.items():
            batch = draw_batch(run.texts, run.flow, ids, 1, run.recipe) | {"weights": torch.tensor(1 / len(ids))}
            shift = {
                "flux": math.exp(0.5 - 252 * 0.65 / 3840),
                "qwen-image": math.exp(0.5 - 252 * 0.4 / 7936),
                "wan": 5,
                "z-image": 6,
                "klein": math.exp(0.5 - 252 * 0.65 / 3840),
            }
            assert run.flow.shift_at(extent) == pytest.approx(shift[name])
            losses = []
            for i, caption in enumerate(run.texts.dataset.captions(ids)):
                clean, noise, sigma = (batch[key][i, None].float() for key in ("latents", "noise", "sigma"))
                velocity = stock_velocity(name, stock, (1 - sigma) * clean + sigma * noise, sigma, caption)
                losses.append((velocity - (noise - clean)).square().mean())
            assert float(run.losses(batch)["loss"]) == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_diffusers_loads_the_lora_to_the_same_picture(name, data, families, tmp_path):
    flags = "--lora-rank 2 --lr 0.02 --activation-checkpointing --preview-every 4 --dtype fp32"
    tune(data / name, families(name), tmp_path, flags)
    stock, job = MAKERS[name](), ("a cat", 0, (1, 32, 32), "latent")
    before = run_upstream(stock, *job, num_inference_steps=3)
    stock.load_lora_weights(tmp_path, weight_name="lora.safetensors")
    expected = run_upstream(stock, *job, num_inference_steps=3)
    assert error(before, expected) > 0.003 and list(tmp_path.glob("previews/preview_*4.*"))
    for model, lora in [
        (families(name), tmp_path / "lora.safetensors"),
        (tmp_path, ()),
        (next(tmp_path.glob("*/step_*4")), ()),
    ]:
        assert error(load_pipeline(model, lora=lora).denoise("a cat", [0], (1, 32, 32), 3)[0], expected) < 1e-5

    # The names that ComfyUI's model_lora_keys_unet maps for each model. It reads alpha as the rank if there is none.
    comfy = {
        "flux": r"transformer\.(transformer_blocks\.\d\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)"
        r"|ff(_context)?\.net\.(0\.proj|2))|single_transformer_blocks\.\d\.(attn\.to_[qkv]|proj_mlp|proj_out))",
        "qwen-image": r"transformer\.transformer_blocks\.\d\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)"
        r"|(img|txt)_mlp\.net\.(0\.proj|2))",
        "wan": r"diffusion_model\.blocks\.\d\.((self|cross)_attn\.[qkvo]|ffn\.[02])",
        "z-image": r"transformer\.(layers|noise_refiner|context_refiner)\.\d\.(attention\.to_([qkv]|out\.0)"
        r"|feed_forward\.w[123])",
        "klein": r"transformer\.(transformer_blocks\.\d\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)"
        r"|ff(_context)?\.linear_(in|out))|single_transformer_blocks\.\d\.attn\.(to_qkv_mlp_proj|to_out))",
    }
    assert all(
        re.fullmatch(rf"{comfy[name]}\.lora_[AB]\.weight", key) for key in load_file(tmp_path / "lora.safetensors")
    )


def test_the_file_means_what_was_trained(data, families, tmp_path):
    shards, base = data / "qwen-image", families("qwen-image")
    tune(shards, base, tmp_path / "run", "--lora-rank 2 --lr 0.05 --val-samples 2")
    call(export_model, f"--model {tmp_path}/run --dtype fp32 --out {tmp_path}/merged")
    for name, model in {"base": base, "still": tmp_path / "merged"}.items():
        tune(shards, model, tmp_path / name, "--steps 1 --lr 0 --val-samples 2")
    trained, merged, untrained = (metric(tmp_path / name, "val_loss")[-1] for name in ("run", "still", "base"))
    assert abs(merged - trained) < 0.01 * abs(untrained - trained)


def tune_all(jobs):
    with ranks.launch("cpu"):
        for job in jobs:
            tune(*job)


def test_one_loss_curve_on_any_ranks_and_exact_resuming(data, families, latents, trained, tmp_path):
    runs = {name: (data / name, families(name), "--lora-rank 3 --lr 0.02 --t5-len 16") for name in FAMILIES}
    runs |= {
        "dit": (latents, trained, "--lora-rank 1 --caption-dropout 0.3"),
        "full": (data / "qwen-image", families("qwen-image"), "--t5-len 16"),
    }
    runs = {name: (shards, init, f"{flags} --val-samples 0") for name, (shards, init, flags) in runs.items()}
    split = "--micro-batch 1 --hsdp-shard-dim 2"
    run_ranks(
        2, tune_all, [(d, init, tmp_path / "two" / name, f"{flags} {split}") for name, (d, init, flags) in runs.items()]
    )
    for name, (shards, init, flags) in runs.items():
        tune(shards, init, tmp_path / name, flags)
        assert metric(tmp_path / "two" / name) == pytest.approx(metric(tmp_path / name), rel=1e-3), name
        one, two = (
            load_pipeline(out / "checkpoints/step_000000004") for out in (tmp_path / name, tmp_path / "two" / name)
        )
        assert error(*(each.denoise("cat", [0], steps=2) for each in (two, one))) < 1e-3, name
    for name in ("flux", "dit"):
        shards, init, flags = runs[name]
        out = shutil.copytree(
            tmp_path / name, tmp_path / f"{name}-2", ignore=shutil.ignore_patterns("step_*4", "lora.*")
        )
        tune(shards, init, out, flags)
        assert torch.equal(lora_of(out), lora_of(tmp_path / name))


@pytest.mark.parametrize("name", ["flux", "wan", "z-image", "klein"])
def test_a_full_fine_tune_in_half_precision_samples_as_its_last_checkpoint(name, data, families, tmp_path):
    tune(data / name, families(name), tmp_path, "--dtype bf16 --lr 0.01")
    final, last, start = (load_pipeline(m) for m in (tmp_path, tmp_path / "checkpoints/step_000000004", families(name)))
    found = [each.denoise("cat", [0], (1, 32, 32), 2) for each in (final, last, start)]
    assert torch.equal(found[0], found[1]) and error(found[0], found[2]) > 0.01


def test_training_a_distilled_model_says_what_that_does(data, families, tmp_path, capsys):
    for name, shards in {"turbo": "z-image", "distilled-klein": "klein", "z-image": "z-image"}.items():
        tune(data / shards, families(name), tmp_path / name, "--lora-rank 2 --steps 1")
        assert ("is distilled to draw in few steps" in capsys.readouterr().err) == (name != shards)


@pytest.mark.parametrize("name", ["flux", "klein"])
def test_a_new_dit_learns_on_a_published_models_shards(name, data, tmp_path, capsys):
    train(data / name, tmp_path / "run", "--steps 4 --lr 0.05")
    cat, dog = load_pipeline(tmp_path / "run").denoise(["cat", "dog"], [0, 0], steps=2)
    assert not torch.equal(cat, dog)
    assert "can't express" in refusal(capsys, call, export_model, f"--model {tmp_path}/run --out {tmp_path}/export")


def test_the_base_is_half_precision_and_has_no_state(latents, trained, tmp_path):
    flags = f"--data {latents} --init {trained} --out {tmp_path} --lora-rank 2 --dtype bf16"
    with ranks.launch("cpu") as world:
        run = set_up(train_dit.parse_flags(flags.split()), world)
        kinds = {
            (".lora_" in name, p.requires_grad, fsdp.local(p).dtype)
            for name, p in run.model[DENOISER].named_parameters()
        }
    assert kinds == {(True, True, torch.float32), (False, False, torch.bfloat16)}
    tune(latents, trained, tmp_path, "--lora-rank 2 --dtype bf16 --lora-targets attn_qkv")
    keys = [key for file in tmp_path.glob("checkpoints/step_*4/*.safetensors") for key in load_file(file)]
    assert keys and all("attn_qkv.lora_" in key for key in keys) and not (tmp_path / "model").exists()


@pytest.mark.slow
def test_the_commands_take_a_dits_lora(latents, trained, tmp_path, capsys):
    tune(latents, trained, tmp_path / "run", "--lora-rank 2 --lr 0.05")
    lora, job = f"--lora {tmp_path}/run/lora.safetensors", f"--model {trained} --prompt cat --steps 2 --out {tmp_path}"
    for name, flags in {"base": "", "tuned": lora, "off": f"{lora}:0"}.items():
        call(sample_dit, f"{job}/{name} {flags}")
    assert np.array_equal(pngs(tmp_path / "off"), pngs(tmp_path / "base"))
    assert np.abs(pngs(tmp_path / "tuned") - pngs(tmp_path / "base")).max() > 4
    assert "earlier run" in refusal(capsys, call, sample_dit, f"{job}/tuned {lora}:0.5")
    build(f"--dit {trained} {lora} --export-only --dtype fp32 --height 32 --width 32 --out {tmp_path}/engines")
    engine = f"--engine {tmp_path}/engines --runtime onnx"
    call(sample_dit, f"{job}/engine {lora} {engine}")
    assert np.abs(pngs(tmp_path / "engine") - pngs(tmp_path / "tuned")).max() <= 1
    assert "build_trt.py" in refusal(capsys, call, sample_dit, f"{job}/other {engine}")
    assert "lora_rank was 2, now 3" in refusal(capsys, tune, latents, trained, tmp_path / "run", "--lora-rank 3")
    assert "needs --init" in refusal(capsys, train, latents, tmp_path / "x", "--lora-rank 3")
    assert "matches none" in refusal(capsys, tune, latents, trained, tmp_path / "x", "--lora-rank 3 --lora-targets zzz")


def test_a_lora_belongs_to_its_base(latents, trained, tmp_path, capsys):
    base = shutil.copytree(trained, tmp_path / "base")
    run, file = tmp_path / "run", tmp_path / "run/lora.safetensors"
    tune(latents, base, run, "--lora-rank 2 --lr 0.05 --dtype fp32")

    def drawn(model, lora=()):
        return load_pipeline(model, lora=lora).denoise("cat", [0], steps=2)

    weak = drawn(base, f"{file}:0.5")
    assert torch.equal(drawn(run, f"{file}:0.5"), weak) and not torch.equal(drawn(run), weak)
    assert torch.equal(drawn(base, f"{run}/checkpoints/step_000000004:0.5"), weak)
    assert "is a LoRA itself" in refusal(capsys, tune, latents, run, tmp_path / "x", "--lora-rank 2")

    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors["double_blocks.0.img_attn_qkv.weight"] += 0.1
    save_file(tensors, base / "model.safetensors")
    assert "the LoRA's base was" in refusal(capsys, tune, latents, base, run, "--lora-rank 2 --lr 0.05 --steps 6")


def test_a_checkpoint_is_a_model_even_once_it_is_deleted(latents, tmp_path, capsys):
    train(latents, tmp_path / "short", "--steps 2 --decay 0 --warmup-steps 0")
    train(latents, tmp_path / "long", "--steps 4 --decay 0 --warmup-steps 0 --save-every 2")
    shutil.rmtree(tmp_path / "long/model")
    job, checkpoint = f"--prompt cat --steps 2 --out {tmp_path}", tmp_path / "long/checkpoints/step_000000002"
    assert "checkpoints/step_000000004" in refusal(capsys, call, sample_dit, f"--model {tmp_path}/long {job}/none")
    for name, model in {"a": tmp_path / "short", "b": checkpoint}.items():
        call(sample_dit, f"--model {model} {job}/{name}")
        tune(latents, model, tmp_path / f"from-{name}", "--steps 1")
    assert np.array_equal(pngs(tmp_path / "a"), pngs(tmp_path / "b"))
    assert metric(tmp_path / "from-a") == metric(tmp_path / "from-b")
    weights = load_pipeline(checkpoint).model.weights
    shutil.rmtree(checkpoint)
    expected = load_file(tmp_path / "short/model/model.safetensors")["proj_out.weight"]
    assert torch.equal(weights.read("proj_out.weight", slice(1, 5)), expected[1:5])


@pytest.mark.slow
def test_watching_a_run(latents, dino, tmp_path, capsys):
    watch = "--batch 64 --steps 2 --preview-every 2 --preview-prompt cat --preview-prompt dog"
    watch += f" --val-samples 16 --quality {dino}"
    train(latents, tmp_path / "one", watch)
    said = capsys.readouterr()
    assert re.search(r"--batch 64 is not reached.* has (\d)", said.err) and "rate of 0.003" in said.out
    assert "shifted by 1" in said.out and re.search(r"step 2: val_loss [\d.]+, val_kid -?[\d.]+", said.out)
    assert min(Image.open(tmp_path / "one/previews/preview_0000002.png").size) > 256

    call(sample_dit, f"--model {tmp_path}/one --prompt cat --prompt dog --steps 20 --guidance 2 --out {tmp_path}/s")
    sheet, second = np.asarray(Image.open(tmp_path / "one/previews/prompts_0000002.png")), pngs(tmp_path / "s")[1]
    zoom = math.ceil(256 / max(second.shape[:2]))
    tile = sheet[2::zoom, second.shape[1] * zoom + 6 :: zoom][: second.shape[0], : second.shape[1]]
    assert np.abs(tile - second).max() <= 1
    run_ranks(2, train, latents, tmp_path / "two", f"{watch} --micro-batch 2")
    assert metric(tmp_path / "two", "val_kid") == pytest.approx(metric(tmp_path / "one", "val_kid"), rel=1e-2)
    assert "--val-samples 16" in refusal(capsys, train, latents, tmp_path / "x", f"--quality {dino}")


def test_the_distance_has_no_bias_and_sees_a_shift():
    generator = seeded()

    def distances(count, shift):
        captions, a, b = torch.randn(3, 200, count, 8, generator=generator)  # a pair shares its caption's part
        return torch.tensor([kernel_distance(x, y + shift) for x, y in zip(captions + a, captions + b)])

    for count in (20, 200):
        equal = distances(count, 0)
        assert equal.mean().abs() < 3 * equal.std() / 200**0.5
    assert distances(200, 0.5).min() > equal.max()


def tune_in_fp8(jobs):
    find_torchao()
    for data, init, out, flags in jobs:
        tune(data, init, out, flags)
        tune(data, init, out / "fp8", f"{flags} --fp8")


@pytest.mark.slow
def test_every_family_learns_a_lora_in_fp8(data, families, tmp_path):
    run_ranks(
        1, tune_in_fp8, [(data / name, families(name), tmp_path / name, "--lora-rank 2 --steps 2") for name in FAMILIES]
    )
    for name in FAMILIES:
        for key in ("loss", "grad_norm"):
            plain, rounded = metric(tmp_path / name, key), metric(tmp_path / name / "fp8", key)
            assert rounded == pytest.approx(plain, rel=0.1) and rounded != plain
