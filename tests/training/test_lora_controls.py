"""A LoRA's saved steps, its validation, continuing another trainer's, alphas, epochs, masks and shuffled tags."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import prep_latents
import sample_dit
import train_dit
from common.data.dataset import Dataset
from common.runtime import ranks
from common.sampling import load_pipeline
from common.training import text_cache
from common.training.run import Feed
from common.training.setup import set_up
from testbed.local_ranks import run_ranks
from tests.helpers import call, error, metric, pngs, prep, refusal, saved_steps, seeded, train, write_pictures

JOB = (["a red cat"], [0], (1, 32, 32), 2)


def test_every_saved_step_leaves_a_file_to_compare_and_a_small_set_is_validated(latents, trained, tmp_path, capsys):
    run, flags = tmp_path / "run", f"--init {trained} --lora-rank 2 --lr 0.05 --save-every 3 --keep 1 --val-every 4"
    train(latents, run, flags)
    files = sorted(run.glob("loras/*"))
    assert [int(file.stem[5:]) for file in files] == [3, 6, 8] and saved_steps(run) == [8]
    last, final = load_file(files[-1]), load_file(run / "lora.safetensors")
    assert all(torch.equal(last[key], each) and each.dtype == torch.bfloat16 for key, each in final.items())
    with safe_open(files[0], "pt") as opened:
        header = opened.metadata()
    words = [word for caption in Dataset(latents).captions(np.arange(22)) for word in set(caption.split())]
    assert json.loads(header["ss_tag_frequency"])["captions"]["cat"] == words.count("cat")
    assert (header["ss_steps"], header["ss_network_dim"], header["ss_learning_rate"]) == ("3", "2", "0.05")
    assert str(tmp_path.parent) not in json.dumps(header)
    assert "2 samples are held out" in capsys.readouterr().out and len(metric(run, "val_loss")) == 2
    assert (np.asarray(Image.open(run / "losses.png")) == (0xCC, 0x33, 0x11)).all(2)[40:].any()

    call(sample_dit, f"--model {trained} --compare {run} --prompt cat --steps 2 --out {tmp_path}/grid")
    call(sample_dit, f"--model {files[1]} --prompt cat --steps 2 --out {tmp_path}/one")
    grid = pngs(tmp_path / "grid")
    assert len(grid) == 4 and np.array_equal(grid[2], pngs(tmp_path / "one")[0]) and (grid[2] != grid[1]).any()
    train(latents, run, f"{flags} --new-data --steps 9")
    call(sample_dit, f"--model {run} --compare {run} --prompt cat --steps 2 --out {tmp_path}/later")
    assert np.array_equal(pngs(tmp_path / "later")[:4], grid)
    shutil.rmtree(run / "checkpoints")
    (run / "lora.safetensors").unlink()
    assert "another run" in refusal(capsys, train, latents, run, f"{flags} --seed 1")


def test_another_trainers_lora_is_continued_whole(families, tmp_path, capsys):
    model, generator = families("flux"), seeded()
    layers = {"lora_unet_double_blocks_0_img_attn_qkv": (96, 3, 32), "lora_unet_txt_in": (32, 1, None)}
    stock = load_pipeline(model, t5_len=8)
    clip, text = stock.text_encoder.clip.config.hidden_size, stock.dit.context_embedder.in_features
    layers["lora_te1_text_model_encoder_layers_0_self_attn_v_proj"] = (clip, 2, clip)
    tensors = {"lora_unet_txt_in.diff_b": torch.ones(32) / 4}
    for name, (rows, rank, columns) in layers.items():
        tensors[f"{name}.lora_down.weight"] = torch.randn(rank, columns or text, generator=generator) / 4
        tensors[f"{name}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) / 4
        tensors[f"{name}.alpha"] = torch.tensor(1.5)
    save_file(tensors, theirs := tmp_path / "theirs.safetensors")
    call(
        prep_latents,
        f"--model {model} --src {write_pictures(tmp_path / 'src', [(32, 32)] * 3)} --size 32 --out {tmp_path}/data",
    )
    job = f"--init {model} --data {tmp_path}/data --init-lora {theirs}:0.5 --t5-len 8 --dtype fp32 --preview-every 0"
    expected = load_pipeline(model, t5_len=8, lora=f"{theirs}:0.5")(*JOB)
    for name, rate in (("still", 0), ("moved", 0.02)):
        call(train_dit, f"{job} --epochs 2 --batch 2 --lr {rate} --out {tmp_path}/{name}")
    assert saved_steps(tmp_path / "still") == [4] and error(stock(*JOB), expected) > 0.01
    assert (
        error(load_pipeline(tmp_path / "still")(*JOB), expected)
        < 1e-5
        < error(load_pipeline(tmp_path / "moved")(*JOB), expected)
    )
    assert "a LoRA of " + str(3 * 3 * 64 + 32 + text) in capsys.readouterr().out
    call(
        train_dit,
        f"{job.replace(f'--init-lora {theirs}:0.5', '--lora-rank 1')} --steps 1 --batch 2 --out {tmp_path}/new",
    )
    assert metric(tmp_path / "new")[0] != metric(tmp_path / "still")[0]
    assert "loras/step_000000004" in refusal(
        capsys, call, sample_dit, f"--model {tmp_path}/still/checkpoints/step_000000004 --prompt a"
    )
    assert "own layers" in refusal(capsys, call, train_dit, f"{job} --lora-rank 2")
    save_file(tensors | {"lora_te1_text_model_final_layer_norm.diff": torch.ones(clip)}, theirs)
    assert "final_layer_norm" in refusal(capsys, call, train_dit, f"{job} --steps 1 --out {tmp_path}/norm")
    assert not (tmp_path / "norm/metrics.jsonl").exists()  # before any step is spent


def test_alpha_scales_what_a_step_changes(latents, trained, tmp_path):
    """Adam's first step has the size of the rate whatever the gradient is, so the change grows with alpha."""
    ups = []
    for alpha in (2, 6):
        flags = f"--init {trained} --lora-rank 2 --lora-alpha {alpha} --steps 1 --dtype fp32 --val-samples 0"
        train(latents, tmp_path / str(alpha), flags)
        ups.append(
            torch.cat(
                [x.flatten() for key, x in load_file(tmp_path / f"{alpha}/lora.safetensors").items() if "_B" in key]
            )
        )
    assert error(ups[1], 3 * ups[0]) < 0.05
    assert metric(tmp_path / "6", "grad_norm") == pytest.approx([3 * metric(tmp_path / "2", "grad_norm")[0]], rel=1e-3)


@pytest.fixture(scope="module")
def tagged(t5, tmp_path_factory):
    """Pixels with tags as captions, and masks that keep their left halves."""
    folder = tmp_path_factory.mktemp("tagged")
    src = write_pictures(folder / "src", [(32, 32)] * 5)
    for number in range(5):
        (src / f"{number:03d}.txt").write_text("cat, red, dog, photo")
        Image.fromarray(np.broadcast_to(np.uint8(255) * (np.arange(32) < 16), (32, 32)).astype(np.uint8)).save(
            src / f"{number:03d}.mask.png"
        )
    return prep(src, folder / "data", t5, "--masks").out


def test_the_loss_leaves_out_what_a_mask_does(tagged, tmp_path):
    with ranks.launch("cpu") as world:
        run = set_up(train_dit.parse_flags(f"--data {tagged} --model tiny --batch 5 --out {tmp_path}".split()), world)
        _, (batch,) = Feed(run, range(1, 2)).take()
        loss = run.losses(batch)["loss"].item()
    errors = batch["latents"].float() / batch["sigma"].clamp(min=0.2).view(-1, 1, 1, 1, 1)  # a new model predicts zero
    assert loss == pytest.approx(float(errors[..., :16].square().mean() / 2), rel=1e-4)


def test_shuffled_tags_and_masks_have_one_loss_curve(tagged, tmp_path, monkeypatch):
    orders = {text_cache.shuffled("a, b,c , d e, f", 2, order) for order in range(1, 9)}
    assert len(orders) > 3 and all(
        each[:6] == "a, b, " and sorted(each.split(", ")) == ["a", "b", "c", "d e", "f"] for each in orders
    )
    flags = "--shuffle-tags 1 --save-every 4 --batch 5 --lr 0.02"
    train(tagged, tmp_path / "one", flags)
    train(tagged, tmp_path / "plain", flags.partition(" 1 ")[2])
    assert metric(tmp_path / "plain") != metric(tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "resumed", ignore=shutil.ignore_patterns("step_*8", "model"))
    train(tagged, tmp_path / "resumed", flags)
    assert metric(tmp_path / "resumed") == metric(tmp_path / "one")
    run_ranks(2, train, tagged, tmp_path / "two", flags)
    monkeypatch.setattr(text_cache, "MOST_SAMPLES", 0)
    train(tagged, tmp_path / "unkept", flags)
    for way in ("two", "unkept"):
        assert metric(tmp_path / way) == pytest.approx(metric(tmp_path / "one"), rel=1e-4)


def test_a_picture_is_held_out_with_its_copies(t5, tmp_path):
    data = prep(write_pictures(tmp_path / "src", [(32, 32)] * 4), tmp_path / "data", t5, "--size 32 16 --mirror").out
    with ranks.launch("cpu") as world:
        flags = f"--data {data} --model tiny --val-samples 1 --out {tmp_path}/run"
        run = set_up(train_dit.parse_flags(flags.split()), world)
    assert list(run.flow.spec.shape) == [1, 32, 32]  # the model draws at the larger size
    held, trained = (
        set(run.texts.dataset.captions(np.concatenate(ids))) for ids in (run.order.validation, run.order.buckets)
    )
    assert run.plan.val_samples == 4 and len(held) == 1 and held.isdisjoint(trained)
