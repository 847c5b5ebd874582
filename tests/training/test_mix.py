"""Training on several sets, and going on after the data or the batch has changed."""

import json
import re
import shutil

import pytest
import torch

from testbed.local_ranks import run_ranks
from tests.helpers import interrupted, metric, prep, refusal, train, weights, write_pictures


@pytest.fixture(scope="module")
def sets(tmp_path_factory, t5):
    """Of 9 and 2 pictures, made with different text lengths and sizes."""
    root = tmp_path_factory.mktemp("sets")
    prep(write_pictures(root / "many", [(32, 32)] * 9), root / "all/a", t5)
    prep(write_pictures(root / "2_few", [(16, 16)] * 2), root / "all/b", t5, "--t5-len 6 --size 16")
    return root / "all"


def test_a_mix_has_one_loss_curve_on_any_ranks_and_resumes_exactly(sets, tmp_path, capsys):
    data, flags = f"{sets}/a {sets}/b:3", "--save-every 4 --val-samples 1"
    train(data, tmp_path / "whole", flags)
    assert re.search(r"/b: 2 samples, 75\.0% of the mix", capsys.readouterr().out)
    run_ranks(2, train, f"{sets}/a --data {sets}/b:3", tmp_path / "ranks", f"{flags} --micro-batch 2")
    assert metric(tmp_path / "ranks") == pytest.approx(metric(tmp_path / "whole"), rel=1e-3)
    train(f"{sets}/a:2 {sets}/b:6", interrupted(tmp_path / "whole", tmp_path / "resumed"), flags)
    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))
    said = refusal(capsys, train, f"{sets}/a {sets}/b:2", tmp_path / "whole", f"{flags} --steps 9")
    assert "mixed 1:3" in said and "--new-data" in said


def test_a_dry_run_shows_the_mix(sets, tmp_path, capsys):
    train(f"{sets}/a:1 {sets}/b:4", tmp_path, "--dry-run --steps 1000 --batch 10")
    found = re.findall(r"(\d+) samples, ([\d.]+)% of the mix, each seen ([\d,.]+) times", capsys.readouterr().out)
    numbers = [float(number.replace(",", "")) for line in found for number in line]
    assert numbers == pytest.approx([9, 20, 2000 / 9, 2, 80, 8000 / 2], rel=0.01)
    train(sets, tmp_path, "--dry-run")
    assert f"b: 2 samples, {2 * 2 / (9 + 2 * 2):.1%} of the mix" in capsys.readouterr().out  # b's folder asks for 2


def test_one_flag_goes_on_with_another_batch_and_the_optimizers_state(sets, tmp_path, capsys):
    """Any batch of 9 or more is the whole set, so the run must equal one that was never changed."""
    train(sets / "a", tmp_path / "whole", "--batch 9 --save-every 4")
    out = interrupted(tmp_path / "whole", tmp_path / "changed")
    said = refusal(capsys, train, sets / "a", out, "--batch 16")
    assert "batch was 9, now 16" in said and "--new-data" in said
    grown = shutil.copytree(out, tmp_path / "grown")
    train(sets / "a", out, "--batch 16 --new-data")
    assert torch.equal(weights(out), weights(tmp_path / "whole"))

    train(sets, grown, "--batch 4 --new-data")
    assert metric(grown, "step") == list(range(1, 9)) and metric(grown)[:4] == metric(out)[:4]
    assert json.loads((grown / "checkpoints/step_000000008/state.json").read_text())["updates"] == 8
