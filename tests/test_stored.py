"""Released files still open and mean the same, and released calls still fit. `stored/` is never regenerated."""

import json
import pkgutil
import shutil

import numpy as np
import pytest

import sample_dit
from common.dit_files import Weights
from common.engines import Engine
from tests import interface
from tests.helpers import ROOT, SCRIPTS, call, metric, pngs, refusal, train

V1 = ROOT / "tests/stored/v1"
# The version of the checkpoint and the model, and the lower bound of its shift. Shards are all of version 1.
RUNS = pytest.mark.parametrize(("stored", "least_shift"), [(V1, 1), (V1.with_name("v2"), 5)], ids=["v1", "v2"])


@RUNS
def test_stored_shards_and_checkpoints_resume(stored, least_shift, tmp_path, capsys):
    out = shutil.copytree(stored / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    train(V1 / "latents", out, f"--model {V1}/config.json --t5 {V1}/t5 --steps 4")
    assert "resuming after step 2" in capsys.readouterr().out
    assert metric(out) == pytest.approx(metric(stored / "run"), rel=1e-4)
    train(V1 / "latents", out, f"--model {V1}/config.json --t5 {V1}/t5 --steps 5")  # from today's checkpoint of it
    assert Weights(out).record["pipeline"]["least_shift"] == least_shift


@RUNS
def test_a_stored_model_draws_the_same_picture(stored, least_shift, tmp_path):
    flags = f"--model {stored}/run --t5 {V1}/t5 --prompt cat --steps 4 --out {tmp_path}"
    for name, extra in (("default", ""), ("given", f"--shift {least_shift}")):
        call(sample_dit, f"{flags}/{name} {extra}")
        assert np.abs(pngs(tmp_path / name) - pngs(stored / "samples")).max() <= 1


def test_a_version_1_engine_record_still_fits_its_model():
    record, weights = json.loads((V1 / "engines/dit.json").read_text()), Weights(V1 / "run")
    assert record["source_hash"] == weights.digest(weights.config())
    with pytest.raises(ValueError, match="--height 16:16:32"):
        Engine(record).admit(batch=1, frames=1, height=32, width=16, text_len=8)


def test_a_newer_version_is_refused(tmp_path, capsys):
    config = shutil.copytree(V1 / "run/model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    assert "upgrade" in refusal(capsys, call, sample_dit, f"--model {config.parent} --prompt a --out {tmp_path}")


def test_released_flags_and_calls_still_fit():
    for name, *old in map(str.split, interface.RELEASED.read_text().splitlines()):
        found = pkgutil.resolve_name(name)
        if name in SCRIPTS:
            assert set(old) <= set(found.make_parser()._option_string_actions), name
            continue
        new = interface.parameters(found)
        by_position = [(a, b) for a, b in zip(old, new) if a[0] != "*"]
        assert all(a.rstrip("=") == b.rstrip("=") for a, b in by_position), name
        assert all(p in new or f"{p}=" in new for p in old) and all(p in old or p[-1] == "=" for p in new), name
