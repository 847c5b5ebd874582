"""A sample's tokens over several ranks, against one rank's loss curve."""

import json
import shutil

import numpy as np
import pytest
import torch

import distill_dit
import prep_latents
import train_dit
from common.distillation import report
from common.runtime import ranks
from common.runtime.teams import form_teams
from testbed.local_ranks import run_ranks
from tests.helpers import MICRO, call, encoded, metric, picture, refusal, seeded, write_files, write_video


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, families, latents, trained):
    """25 tokens for each picture, and captions of several lengths. The DiT has four heads, and Z-Image three."""
    root = tmp_path_factory.mktemp("teams")
    for n, words in enumerate(["red", "a blue cat", "dog on a square"]):
        files = {f"{side}/{n}.png": encoded(picture(n + len(side), 80, 80)) for side in ("before", "after")}
        write_files(root, files | {f"after/{n}.txt": words.encode()})
    write_video(root / "clips/v.mp4", [np.asarray(picture(i, 96, 96)) for i in range(15)])
    pictures, clips = f"--src {root}/after --size 80", f"--src {root}/clips --size 96 --frames 5"
    pairs, found = f"{pictures} --references {root}/before", {}
    sources = {"kontext": pairs, "qwen-2511": pairs, "klein": pairs, "z-image": pictures}
    for name, source in (sources | dict.fromkeys(("wan-i2v", "wan-5b", "a14b"), clips)).items():
        call(prep_latents, f"--model {families(name)} {source} --out {root}/{name}")
        found[name] = f"--data {root}/{name} --init {families(name)} --t5-len 18 --lora-rank 2 --lr 0.02"
    found["z-image"] = found["z-image"].replace("--lora-rank 2", "")
    (root / "deep.json").write_text(
        json.dumps(json.loads(MICRO.read_text()) | {"num_layers": 4, "num_attention_heads": 4})
    )
    found["dit"] = f"--data {latents} --model {root}/deep.json --lr 0.01 --token-drop 0.4 --val-samples 2"
    return found


def train(flags, out):
    call(train_dit, f"--steps 3 --batch 3 --save-every 2 --preview-every 0 --val-samples 0 {flags} --out {out}")


def train_all(jobs):
    with ranks.launch("cpu"):
        for job in jobs:
            train(*job)


@pytest.fixture(scope="module")
def alone(jobs, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    for name, flags in jobs.items():
        train(flags, root / name)
    return root


def same_curve(found, expected):
    names = ("loss", "grad_norm", "val_loss", "repa_loss")
    return all(metric(found, name) == pytest.approx(metric(expected, name), rel=2e-4) for name in names)


def test_every_family_has_one_ranks_loss_curve(jobs, alone, tmp_path):
    """Three ranks gather the keys, except for Z-Image, whose heads they share out."""
    flags = "--ranks-per-sample 3 --activation-checkpointing --hsdp-shard-dim 3"
    run_ranks(3, train_all, [(f"{job} {flags}", tmp_path / name) for name, job in jobs.items()])
    assert [name for name in jobs if not same_curve(tmp_path / name, alone / name)] == []


def test_idle_ranks_join_in_and_a_run_resumes_under_another_split(jobs, alone, tmp_path):
    for name in ("dit", "a14b"):
        shutil.copytree(alone / name, tmp_path / name, ignore=shutil.ignore_patterns("*step_*3*", "*lora.*", "model"))
    work = [
        (f"{jobs['dit']} --preview-every 3", tmp_path / "dit"),
        (f"{jobs['a14b']} --ranks-per-sample 2", tmp_path / "a14b"),
    ]
    work += [(f"{jobs['dit']} --ranks-per-sample 2 --hsdp-shard-dim 2 --micro-batch 1", tmp_path / "hsdp")]
    run_ranks(4, train_all, work)
    for name, expected in {"dit": "dit", "a14b": "a14b", "hsdp": "dit"}.items():
        assert same_curve(tmp_path / name, alone / expected), name
    assert list(tmp_path.glob("dit/previews/preview_*3.png"))


def compile_and_distil(jobs, distilling, out):
    report.PICTURES, report.PREVIEW_PICTURES = 2, 1
    with ranks.launch("cpu"):
        with torch.compiler.set_stance(force_backend="aot_eager"):
            train(f"{jobs['a14b']} --ranks-per-sample 2 --compile --activation-checkpointing", out / "a14b")
        call(distill_dit, f"{distilling} --ranks-per-sample 2 --out {out}/two")


@pytest.mark.slow
def test_compiled_blocks_and_distilling_share_their_tokens(jobs, alone, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PICTURES", 2)
    monkeypatch.setattr(report, "PREVIEW_PICTURES", 1)
    (tmp_path / "p.txt").write_text("red\na blue cat")
    distilling = f"--model {trained} --prompts {tmp_path}/p.txt --steps 2 --batch 2 --lora-rank 2 --sample-steps 2"
    run_ranks(2, compile_and_distil, jobs, distilling, tmp_path, timeout=600)
    call(distill_dit, f"{distilling} --out {tmp_path}/one")
    assert same_curve(tmp_path / "a14b", alone / "a14b")
    assert same_curve(tmp_path / "two", tmp_path / "one")


def exchange_gradients():
    with ranks.launch("cpu") as world:
        team, weights = form_teams(3), torch.randn(3, 3, 2, generator=seeded())
        x, y = torch.ones(2, requires_grad=True), torch.ones(3, 2, requires_grad=True)
        (team.gather(x) * weights[world.rank]).sum().backward()
        (team.all_to_all(y) * weights[world.rank]).sum().backward()
        return torch.allclose(x.grad, weights[:, world.rank].sum(0)) and torch.equal(y.grad, weights[:, world.rank])


def test_the_exchanges_have_their_adjoints_as_gradients():
    assert all(run_ranks(3, exchange_gradients))


@pytest.mark.parametrize(
    ("batch", "count", "team"), [(8, 8, 1), (9, 8, 1), (4, 8, 2), (1, 8, 8), (3, 8, 8), (4, 6, 3), (4, 64, 8)]
)
def test_the_plan_leaves_no_rank_idle_within_a_node(batch, count, team, capsys):
    call(train_dit, f"--model {MICRO} --dry-run --batch {batch} --world-size {count}")
    said = capsys.readouterr().out
    assert (f"each sample is cut over {team} ranks" in said) == (team > 1) and f"{count} replicas of 1 shards" in said


def test_a_team_must_divide_the_ranks(jobs, tmp_path, capsys):
    assert "--ranks-per-sample 2 must divide" in refusal(capsys, train, f"{jobs['dit']} --ranks-per-sample 2", tmp_path)
