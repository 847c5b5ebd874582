"""Training and distilling with references, against the stock pipelines' own calls of their transformers."""

import numpy as np
import pytest
import torch
from PIL import Image

import distill_dit
import prep_latents
import train_dit
from common.errors import UserError
from common.runtime import ranks
from common.sampling import load_pipeline
from common.training.setup import set_up
from testbed.family_models import MAKERS, RELATIVES, run_upstream
from tests.helpers import call, encoded, error, metric, picture, refusal, small_references, write_files, write_video

SIDE, FRAMES = 128, 5  # the size to which `small_references` scales a square
EDITORS, FROM_PICTURE = ["kontext", "qwen-edit", "qwen-2511", "klein"], ["wan-i2v", "a14b-i2v", "wan-5b"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("references")
    for n, words in enumerate(["red", "a blue cat"]):
        files = {f"pairs/{side}/{n}.png": encoded(picture(n + len(side), SIDE, SIDE)) for side in ("before", "after")}
        write_files(root, files | {f"pairs/after/{n}.txt": words.encode()})
    write_video(root / "clips/v.mp4", [np.asarray(picture(i, 64, 64)) for i in range(2 * FRAMES)])
    return root


def prepared(name, families, sources, out):
    source = f"--src {sources}/clips --size 64 --frames {FRAMES}"
    if name in EDITORS:
        source = f"--src {sources}/pairs --references {sources}/pairs/before --size {SIDE}"
    call(prep_latents, f"--model {families(name)} {source} --out {out}")
    return f"--data {out} --init {families(name)}"


def stock_velocity(name, stock, transformer, x, sigma, caption, image):
    """Runs the pipeline for the arguments that it gives its transformer, and puts `x` and `sigma` in their places."""
    calls, frames = [], 1 if name in EDITORS else FRAMES
    with stock.transformer.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
        options = {"image": image, "num_inference_steps": 2, "guidance_scale": 1.0}
        run_upstream(stock, caption, 0, (frames, *image.size), "latent", **options)
    inputs = calls[0] | {"hidden_states": (states := calls[0]["hidden_states"].clone())}
    if name == "wan-5b":
        states[:, :, 1:] = x[:, :, 1:]
        return transformer(**inputs | {"timestep": 1000 * sigma * (inputs["timestep"] > 0)})[0]
    if name not in EDITORS:
        states[:, :16] = x
        return transformer(**inputs | {"timestep": 1000 * sigma})[0]
    patch = 1 if name == "klein" else 2
    tokens = torch.pixel_unshuffle(x[:, :, 0], patch).flatten(2).transpose(1, 2)
    states[:, : tokens.shape[1]] = tokens
    output = transformer(**inputs | {"timestep": sigma})[0][:, : tokens.shape[1]]
    return torch.pixel_shuffle(output.transpose(1, 2).unflatten(2, (x.shape[3] // patch, -1)), patch)[:, :, None]


@pytest.mark.parametrize("name", EDITORS + FROM_PICTURE)
def test_the_loss_is_the_formula_on_the_pipelines_own_call(name, families, sources, tmp_path, monkeypatch):
    small_references(monkeypatch)
    flags = f"{prepared(name, families, sources, tmp_path / 'data')} --lora-rank 2 --out {tmp_path}/run"
    stock = (MAKERS | RELATIVES)[name]()
    with ranks.launch("cpu") as world, torch.no_grad():
        run, ids, losses = set_up(train_dit.parse_flags(flags.split()), world), np.arange(2), []
        batches, dataset = run.load(ids, 2, run.recipe), run.texts.dataset
        for batch in batches:
            transformer = stock.transformer_2 if batch["expert"] else stock.transformer
            for i, caption in enumerate(dataset.captions(ids)):
                clean, noise, sigma = (batch[key][i, None].float() for key in ("latents", "noise", "sigma"))
                image = picture(i + 6, SIDE, SIDE) if name in EDITORS else picture(i * FRAMES, 64, 64)
                if name in ("wan-i2v", "a14b-i2v"):  # the frame has been through a video codec
                    stored = dataset.read(ids, ["references"])["references"][i].numpy()
                    assert np.abs(stored - np.asarray(image, int)).mean() < 3
                    image = Image.fromarray(stored)
                velocity = stock_velocity(name, stock, transformer, clean.lerp(noise, sigma), sigma, caption, image)
                losses.append((velocity - (noise - clean))[:, :, int(name == "wan-5b") :].square().mean())
        found = sum(float(run.losses(batch)["loss"]) for batch in batches)
        assert found == pytest.approx(np.mean(losses), rel=1e-4)
        assert ("reference_latents" in run.load(ids, 3, run.recipe)[0]) == (name != "wan-5b")


@pytest.mark.parametrize("name", ["kontext", "qwen-2511", "wan-i2v"])
def test_diffusers_loads_the_lora_to_the_same_result(name, families, sources, tmp_path, monkeypatch):
    small_references(monkeypatch)
    flags = f"{prepared(name, families, sources, tmp_path / 'data')} --lora-rank 2 --lr 0.03 --steps 2 --dtype fp32"
    call(train_dit, f"{flags} --caption-dropout 0.5 --preview-prompt dog --out {tmp_path}/run")
    assert len(list(tmp_path.glob("run/previews/*"))) == 2
    stock, image, shape = RELATIVES[name](), picture(0, 64, 64), (1 if name in EDITORS else FRAMES, 64, 64)
    options = {"image": image, "num_inference_steps": 2, "guidance_scale": 2.0}
    before = run_upstream(stock, "cat", 0, shape, "latent", **options)
    stock.load_lora_weights(tmp_path / "run", weight_name="lora.safetensors")
    expected = run_upstream(stock, "cat", 0, shape, "latent", **options)
    found = load_pipeline(tmp_path / "run").denoise("cat", [0], shape, 2, 2.0, images=image)[0]
    assert error(found, expected) < 1e-5 < 1e-3 < error(before, expected)


def test_shards_serve_the_models_that_can_read_them(families, sources, tmp_path, capsys):
    def train(data, name, out="x"):
        flags = f"--data {tmp_path}/{data} --init {families(name)} --lora-rank 2 --steps 2 --preview-every 0"
        call(train_dit, f"{flags} --out {tmp_path}/{out}")

    for name in ("wan", "wan-i2v"):
        prepared(name, families, sources, tmp_path / name)
        train(name, "wan", f"on-{name}")
    assert metric(tmp_path / "on-wan") == metric(tmp_path / "on-wan-i2v")
    assert "starts from a first frame" in refusal(capsys, train, "wan", "wan-i2v")
    plain = f"--src {sources}/pairs/after --size 32 --out {tmp_path}/plain"
    assert "only from editing pairs" in refusal(capsys, call, prep_latents, f"--model {families('qwen-edit')} {plain}")
    assert "only from clips" in refusal(capsys, call, prep_latents, f"--model {families('wan-i2v')} {plain}")
    mixed = f"--src {sources}/clips {sources}/pairs/after --size 32 --frames {FRAMES} --out {tmp_path}/mixed"
    call(prep_latents, f"--model {families('wan-i2v')} {mixed}")
    assert (tmp_path / "mixed/skipped.jsonl").read_text().count('"still"') == 2
    call(prep_latents, f"--model {families('qwen-image')} {plain}")
    assert "only from editing pairs" in refusal(capsys, train, "plain", "qwen-edit")


def test_references_within_the_source_are_no_skips(families, sources, tmp_path, capsys):
    rows = "".join(f"after/{n}.png,red,before/{n}.png\n" for n in range(2))
    (sources / "pairs/table.csv").write_text(f"file_name,instruction,source\n{rows}")
    ways = [f"--references {sources}/pairs/before", f"--captions {sources}/pairs/table.csv --reference-field source"]
    for number, flags in enumerate([*ways, *(f"{each} --caption cat" for each in ways)]):
        out = tmp_path / str(number)
        call(prep_latents, f"--model {families('kontext')} --src {sources}/pairs --size 32 {flags} --out {out}")
        assert "2 samples in" in capsys.readouterr().out and "before" not in (out / "skipped.jsonl").read_text()


@pytest.mark.parametrize("name", ["qwen-2511", "wan-i2v", "wan-5b"])
def test_a_student_learns_from_the_prompts_pictures(name, families, sources, tmp_path, monkeypatch, capsys):
    small_references(monkeypatch)
    rows = "".join(f"{words},{sources}/pairs/before/{n}.png\n" for n, words in enumerate(["red", "a blue cat"]))
    (tmp_path / "p.csv").write_text(f"prompt,image\n{rows}")
    shape = (1, SIDE, SIDE) if name in EDITORS else (FRAMES, 32, 32)
    flags = (
        f"--model {families(name)} --prompts {tmp_path}/p.csv --sample-steps 2 --steps 1 --batch 2 --lr 0 --lora-rank 2"
    )
    flags += " --frames {} --height {} --width {}".format(*shape)
    monkeypatch.setattr("common.distillation.report.PICTURES", 4)
    drawn = []
    monkeypatch.setattr("common.distillation.report.Judge._write", lambda _, latents, out: drawn.extend(latents))
    monkeypatch.setattr("common.distillation.report.Judge.preview", lambda *_: None)
    call(distill_dit, f"{flags} --out {tmp_path}/fast")
    image = sources / "pairs/before/1.png"
    for way, model in {"teacher": families(name), "student": tmp_path / "fast"}.items():
        expected = load_pipeline(model).denoise("a blue cat", [1], shape, images=image)
        assert error(drawn[1][way], expected) < 5e-3, way  # a stored reference is in fp16, and scaled as prep does


def test_a_student_of_prompts_alone_takes_no_picture(families, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("common.distillation.report.PICTURES", 2)
    monkeypatch.setattr("common.distillation.report.PREVIEW_PICTURES", 1)
    (tmp_path / "p.txt").write_text("red")
    flags = (
        f"--prompts {tmp_path}/p.txt --height 32 --width 32 --steps 1 --batch 1 --sample-steps 1 --out {tmp_path}/fast"
    )
    assert "give its first frame" in refusal(capsys, call, distill_dit, f"--model {families('wan-i2v')} {flags}")
    call(distill_dit, f"--model {families('kontext')} {flags}")
    with pytest.raises(UserError, match="distilled without pictures"):
        load_pipeline(families("kontext"), lora=tmp_path / "fast")("red", [0], images=picture(0))
