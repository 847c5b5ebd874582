"""Programs written against the flat `common/`, and against the scripts' helpers."""

import dataclasses
import importlib
import pickle
import pkgutil
import re
import shlex
import sys

import pytest
import torch

import sample_dit
import train_dit
from common.compat.imports import RELEASED
from tests import interface
from tests.helpers import MICRO, call, metric, pngs, train, weights


def test_a_released_name_is_the_object_that_lives_on_elsewhere():
    for line in interface.RELEASED.read_text().splitlines():
        name = line.split()[0]
        if name.startswith("common."):
            found = pkgutil.resolve_name(name)
            owner = pkgutil.resolve_name(re.sub(r"(:\w+)\..*", r"\1", name))  # a method may be inherited
            home = sys.modules[owner.__module__]
            assert home.__name__ == home.__spec__.name, name  # no file has run twice, under an old name too
            assert pkgutil.resolve_name(f"{home.__name__}:{name.partition(':')[2]}") == found, name


@pytest.mark.parametrize("package", ["common", "diffusion_stages"])
def test_old_modules_are_the_new_ones_under_either_name(package):
    for old, (new, *_) in RELEASED.items():
        assert importlib.import_module(f"{package}.{old}") is importlib.import_module(f"common.{new}")
        assert importlib.import_module(f"{package}.{new}") is importlib.import_module(f"common.{new}")
    with pytest.raises(ModuleNotFoundError, match="nothing"):
        importlib.import_module(f"{package}.nothing")


def test_old_spellings_of_an_import():
    import common.dit_pipeline
    from common import ranks, sampling
    from common.cli import UserError
    from common.pictures import to_pil

    assert common.dit_pipeline.load_pipeline is sampling.load_pipeline and ranks is common.runtime.ranks
    assert UserError is common.errors.UserError and to_pil is common.pixels.to_pil
    vars(common).pop("cache", None)  # as before its first import
    assert common.cache.Cache is common.prep.ledger.Cache
    assert isinstance(common.data.sources.Tar("a.tar", "", 0), common.sources.Source)
    assert pickle.loads(b"ccommon.dit\nDiTConfig\n.") is common.models.dit.DiTConfig


def test_a_program_made_of_the_trainers_helpers_trains_as_the_script(latents, tmp_path):
    from common import ranks
    from common.dit_files import save_dit

    train(latents, tmp_path / "script", "--steps 3")
    flags = f"--data {latents} --out {tmp_path} --model {MICRO} --batch 6 --steps 3 --lr 0.003 --preview-every 0"
    args = train_dit.make_parser().parse_args(shlex.split(flags))
    with ranks.launch("cpu") as world:
        run = train_dit.make_run(args=args, world=world)
        assert run.args is args and (args.micro_batch, args.repa) == (6, 0.5)
        assert train_dit.train(run, *train_dit.resume(run))
        pipeline = run.settings | {"least_shift": run.objective.flow.least_shift}
        save_dit(tmp_path / "model", run.config, run.optimizer.average("dit."), pipeline)
    assert torch.equal(weights(tmp_path), weights(tmp_path / "script"))
    assert dataclasses.replace(run, recipe=None).flags is args
    assert train_dit.learning_rate(args, 2) == metric(tmp_path, "lr")[1]


def test_a_program_made_of_the_samplers_helpers_draws_as_the_script(trained, tmp_path):
    from common import prompts, ranks

    flags = f"--model {trained} --prompt cat --steps 2 --out {tmp_path}"
    call(sample_dit, f"{flags}/script")
    args = sample_dit.make_parser().parse_args(shlex.split(flags))
    with ranks.launch("cpu") as world:
        pipeline = sample_dit.load(args=args, world=world)
        sample_dit.draw_pictures(args, pipeline, prompts.read_prompts(args), pipeline.settings["shape"], world)
    assert (pngs(tmp_path) == pngs(tmp_path / "script")).all()
