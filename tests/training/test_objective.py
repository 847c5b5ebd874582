"""What training computes, against the same written out by hand on an unsharded model."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_dit
from common.models.load import load_dit
from common.runtime import fsdp, ranks
from common.training import objective
from common.training.objective import Recipe
from common.training.setup import set_up
from tests.helpers import MICRO, call, error, flags_of, metric, prep, train, write_pictures


@pytest.fixture
def make_run(latents, tmp_path):
    with ranks.launch("cpu") as world:
        job = f"--batch 6 --out {tmp_path}/run"
        yield lambda flags, data=latents: set_up(flags_of(train_dit, f"--data {data} {job} {flags}"), world)


def flow_loss(run, model, batch):
    """Each sample's. `model` is called as a DiT is."""
    clean, noise = batch["latents"].float(), batch["noise"]
    sigma = batch["sigma"].view(-1, 1, 1, 1, 1)
    told = run.texts.complete(batch)["condition"]
    velocity = model((1 - sigma) * clean + sigma * noise, 1000 * batch["sigma"], told.text, told.mask, told.pooled)
    return (velocity - (noise - clean)).square().mean((1, 2, 3, 4))


def teacher_of(batch):
    features = batch["dino"].double().flatten(1, 3).numpy()
    return torch.tensor(
        (features - 0.8 * features.mean(1, keepdims=True)) / (features.std(1, keepdims=True) + 1e-6)
    ).float()


def misalignment(run, batch, features):
    """The loss of a model that gives exactly these features."""
    models = {"dit": lambda x, *rest, **options: (x, features), "repa": lambda features: features}
    return objective.flow_loss(run.flow, models, run.texts.complete(batch))["repa_loss"].mean()


def test_a_step_descends_the_flow_loss_plus_the_misalignment(make_run, trained):
    run = make_run(f"--init {trained} --repa 0.7 --optimizer adamw --grad-clip 0.01")
    (batch,) = run.load(max(run.order.buckets, key=len)[:6], 1, run.recipe)
    dit = load_dit(trained)
    head = {name: fsdp.gather(p).detach().clone().requires_grad_() for name, p in run.model["repa"].named_parameters()}
    tapped = []
    dit.double_blocks[dit.config.num_layers // 3].register_forward_hook(lambda *call: tapped.append(call[2][0]))

    flow = flow_loss(run, dit, batch).mean()
    hidden = F.silu(F.linear(tapped[0], head["0.weight"], head["0.bias"]))
    projected = F.linear(hidden, head["2.weight"], head["2.bias"])
    cosine = (F.normalize(projected, dim=-1) * F.normalize(teacher_of(batch), dim=-1)).sum(-1).mean()
    (flow + 0.7 * (1 - cosine)).backward()
    parameters = {f"dit.{name}": p for name, p in dit.named_parameters() if p.grad is not None}
    parameters |= {f"repa.{name}": p for name, p in head.items()}
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 0.01)

    found, _ = train_dit.train_step(run, 1, [batch], stop=False)
    wanted = [flow.item(), 1 - cosine.item(), norm.item()]
    assert [found["loss"], found["repa_loss"], found["grad_norm"]] == pytest.approx(wanted, rel=1e-4)
    # After one step, AdamW's momentum is a tenth of the clipped gradient.
    momenta = torch.cat([fsdp.gather(run.optimizer.state[f"momentum.{name}"]).flatten() for name in parameters])
    assert norm > 0.01 and error(10 * momenta, torch.cat([p.grad.flatten() for p in parameters.values()])) < 1e-3


def test_dropped_tokens_are_aligned_with_their_own_features(make_run):
    run = make_run(f"--model {MICRO} --repa 1 --token-drop 0.5")
    (batch,) = run.load(max(run.order.buckets, key=len)[:6], 1, run.recipe)
    teacher = teacher_of(batch)
    kept = torch.stack([tokens[keep] for tokens, keep in zip(teacher, batch["keep"])])
    assert kept.shape[1] == teacher.shape[1] // 2 and len(batch["keep"].unique(dim=0)) > 1
    assert misalignment(run, batch, kept) == pytest.approx(0, abs=1e-6)


def test_a_run_that_began_on_plain_teacher_features_keeps_them(latents, tmp_path):
    train(latents, tmp_path, "--steps 1 --repa 1")
    (path,) = tmp_path.glob("checkpoints/*/state.json")
    record = json.loads(path.read_text())
    assert record.pop("teacher_contrast")
    path.write_text(json.dumps(record))
    train(latents, tmp_path, "--steps 2 --repa 1")
    with ranks.launch("cpu") as world:
        run = set_up(flags_of(train_dit, f"--data {latents} --model {MICRO} --out {tmp_path} --batch 6"), world)
        (batch,) = run.load(run.order[0], 1, run.recipe)
    assert misalignment(run, batch, batch["dino"].flatten(1, 3)) == pytest.approx(0, abs=1e-6)


def test_validation_and_previews_show_the_average_that_is_saved(make_run, latents, tmp_path):
    flags = "--lr 0.03 --decay 0 --val-samples 5 --preview-every 8"
    for name, decay in (("average", 0.9), ("last", 0)):
        train(latents, tmp_path / name, f"{flags} --ema {decay}")
    assert metric(tmp_path / "average") == metric(tmp_path / "last")

    run = make_run(f"--model {MICRO} --val-samples 5")
    batches = [batch for ids in run.order.validation for batch in run.load(ids, 0, Recipe(timesteps="uniform"))]
    by_hand = {}
    for name in ("average", "last"):
        by_hand[name] = torch.cat([flow_loss(run, load_dit(tmp_path / name), batch) for batch in batches]).mean().item()
        assert metric(tmp_path / name, "val_loss") == pytest.approx([by_hand[name]], rel=1e-5)
    assert by_hand["average"] != pytest.approx(by_hand["last"], rel=1e-3)
    assert len({path.read_bytes() for path in tmp_path.glob("*/previews/*.png")}) == 2


def test_the_average_starts_short_and_grows_to_its_decay(make_run):
    run = make_run(f"--model {MICRO} --ema 0.25 --lr 0.03 --warmup-steps 0")
    weight, average = (run.optimizer.state_dict()[f"{kind}.dit.proj_out.weight"] for kind in ("model", "ema"))
    expected = fsdp.gather(weight).clone()
    for step, decay in enumerate([1 / 10, 2 / 11, 3 / 12, 0.25, 0.25], start=1):
        train_dit.train_step(run, step, run.load(run.order[step], step, run.recipe), stop=False)
        expected = decay * expected + (1 - decay) * fsdp.gather(run.model["dit"].proj_out.weight).detach()
        assert error(fsdp.gather(average), expected) < 1e-6


@pytest.mark.parametrize(("timesteps", "quartile"), [("uniform", 0.25), ("logit-normal", 1 / (1 + np.exp(0.6745)))])
def test_noise_levels_and_dropped_captions_have_their_distributions(timesteps, quartile, make_run):
    run = make_run(f"--model {MICRO} --shift 3 --timesteps {timesteps} --caption-dropout 0.3")
    ids = max(run.order.buckets, key=len)
    batches = [objective.draw_batch(run.texts, run.flow, ids, step, run.recipe) for step in range(300)]
    sigma, noise = (torch.cat([batch[name] for batch in batches]) for name in ("sigma", "noise"))
    shifted = [3 * s / (1 + 2 * s) for s in (quartile, 0.5, 1 - quartile)]
    assert np.quantile(sigma, [0.25, 0.5, 0.75]) == pytest.approx(shifted, abs=0.02)
    assert len(noise.unique(dim=0)) == len(noise) and [noise.mean(), noise.std()] == pytest.approx([0, 1], abs=0.01)
    tokens = torch.tensor([batch["condition"].lengths() for batch in batches])
    assert (tokens == 1).float().mean() == pytest.approx(0.3, abs=0.03)  # the empty caption is its end marker


def test_the_rate_warms_up_holds_and_decays(latents, tmp_path):
    train(latents, tmp_path, "--steps 8 --warmup-steps 2 --decay 0.5 --lr 0.004")
    assert metric(tmp_path, "lr") == pytest.approx([0.002, 0.004, 0.004, 0.004, 0.004, 0.003, 0.002, 0.001])


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ("--model tiny --steps 2000", "0.012"),
        ("--model tiny --steps 16000 --optimizer adamw", "0.002"),
        ("--model tiny --steps 10", "0.019"),
        ("--model S --steps 2000", "0.00693"),
        ("--model XL", "0.000724"),
        ("--model XL --optimizer adamw", "0.000241"),
    ],
)
def test_default_rates_are_the_manuals(flags, rate, tmp_path, capsys):
    call(train_dit, f"--dry-run --out {tmp_path} {flags}")
    assert f"at a rate of {rate} for" in capsys.readouterr().out


def test_a_fine_tunes_default_rate_is_the_manuals(make_run, trained):
    assert make_run(f"--init {trained}").plan.lr == pytest.approx(0.0012)


def test_a_new_model_is_seeded_and_starts_as_the_identity(make_run):
    runs = [make_run(f"--model {MICRO} --plain-start --seed {seed}") for seed in (0, 0, 1)]
    first, same, other = (fsdp.gather(run.model["dit"].double_blocks[0].img_attn_qkv.weight) for run in runs)
    assert torch.equal(first, same) and error(first.detach(), other.detach()) > 1
    assert first.std().item() == pytest.approx((2 / sum(first.shape)) ** 0.5, rel=0.05)  # Xavier's
    dit, seen = runs[0].model["dit"], []
    dit.double_blocks[0].register_forward_hook(lambda _, inputs, outputs: seen.append((inputs[0], outputs[0])))
    assert not dit(torch.randn(1, 4, 1, 4, 4), torch.tensor([500.0]), torch.randn(1, 3, 32)).any()
    assert torch.equal(*seen[0])


@pytest.mark.parametrize("ahead", [True, False])
def test_padding_is_left_out_and_the_loss_stays(ahead, make_run, trained, t5, clip, vae, tmp_path, monkeypatch):
    if not ahead:
        monkeypatch.setattr("common.training.text_cache.CHEAP_TOKENS", 0)
    src = write_pictures(tmp_path / "src", [(40, 40)] * 6)
    (src / "000.txt").write_text("cat dog " * 10)
    data = prep(src, tmp_path / "data", t5, f"--vae {vae} --clip {clip} --t5-len 24").out
    run = make_run(f"--init {trained} --caption-dropout 0 --t5-len 24", data)
    (batch,) = run.load(np.arange(6), 1, run.recipe)
    rows = []
    run.model["dit"].double_blocks[0].txt_attn_qkv.register_forward_hook(lambda *call: rows.append(call[2].shape[:2]))
    packed = run.losses(batch)["loss"]
    padded = run.losses(batch | {"text_runs": None})["loss"]
    assert rows[0].numel() < rows[1].numel() and packed.item() == pytest.approx(padded.item(), rel=1e-6)
