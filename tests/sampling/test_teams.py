"""One picture over several ranks, against one rank."""

import functools
import itertools
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import sample_dit
import sample_sdxl
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.runtime import ranks
from common.runtime.graphs import Graphed
from common.runtime.teams import form_teams
from common.sampling import load_pipeline
from common.sampling.rounds import plan_rounds
from common.sampling.shortcuts import Shortcuts
from testbed import dit_counts
from testbed.counting import Traffic
from testbed.flows import dit_flow
from testbed.local_ranks import run_ranks
from testbed.recorder import capture
from tests.helpers import call, error, picture, pngs, refusal, sample_with, shared_by, slow

LAYERS = 2


def random_dit(heads):
    torch.manual_seed(0)
    dit = DiT(DiTConfig(8 * heads, heads, LAYERS, in_channels=4, text_dim=8)).requires_grad_(False)
    for parameter in dit.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return dit


def forward_passes(team):
    """(error, collectives) for heads that the ranks divide and don't, and from fewer tokens than ranks to many."""
    found = []
    for heads, extent, length in itertools.product((9, 12), [(1, 2, 2), (3, 5, 14)], (1, 7)):
        dit = random_dit(heads)
        inputs = torch.randn(2, 4, *extent), torch.rand(2) * 1000, torch.randn(2, length, 8)
        mask = torch.arange(length) < torch.tensor([[1], [5]])
        for options in ({}, {"mask": mask, "references": [torch.randn(1, 4, 1, 6, 2)]}):
            with Traffic() as traffic:
                shared = shared_by(team, dit, *inputs, **options)
            found.append((error(shared, dit(*inputs, **options)), traffic.collectives))
    return found


def sampling_runs(team):
    """(error, error under replay, share of the arithmetic) for guided, unguided and partly guided sampling."""
    dit, flow, found = random_dit(12), dit_flow(shift=2, rescale_guidance=True), []
    noise, text, negative = torch.randn(2, 4, 1, 24, 24), torch.randn(2, 12, 8), torch.randn(2, 12, 8)
    for guidance, shortcuts in [
        (3, Shortcuts()),
        (1, Shortcuts("multistep")),
        (3, Shortcuts(forecast=0.3, guidance_interval="0.2:0.7")),
    ]:
        job = (noise, text, negative, 10 if shortcuts.forecast else 3, guidance)
        with FlopCounterMode(display=False) as whole:
            alone = sample_with(flow, dit, *job, shortcuts=shortcuts)
        with FlopCounterMode(display=False) as part:
            shared = sample_with(flow, dit, *job, shortcuts=shortcuts, team=team)
        graphed = Graphed(functools.partial(DIT.predict, dit), capture)
        replayed = sample_with(flow, graphed, *job, shortcuts=shortcuts, team=team)
        assert len(graphed.graphs) == (2 if shortcuts.forecast else 1)
        found.append((error(shared, alone), error(replayed, shared), part.get_total_flops() / whole.get_total_flops()))
    return found


def in_teams(size):
    with ranks.launch("cpu"):
        team = form_teams(size)
        return forward_passes(team), sampling_runs(team)


@pytest.mark.parametrize(("count", "size"), [(2, 2), (3, 3), (4, 2), (4, 4), slow(6, 6)])
def test_a_team_equals_one_rank_and_divides_its_work(count, size):
    for passes, runs in run_ranks(count, in_teams, size):
        assert all(wrong < 1e-5 and collectives <= 2 * LAYERS + 1 for wrong, collectives in passes)
        assert all(wrong < 1e-5 and replayed == 0 and share < 1.25 / size for wrong, replayed, share in runs), runs


def test_the_16b_models_counts_equal_the_formulas():
    tokens, width, blocks = 4096 + 128, 4096, 40
    whole = 2 * DiTConfig(width, 32, blocks).flops(4096, 128) / 1e12
    # In each block, in bf16: half of the keys and values, or three quarters of a rank's q, k, v and result.
    for count, values in ((4, tokens * width), (8, 3 / 4 * 4 * (tokens / 4) * width)):
        found = dit_counts.count("16B", (1, 128, 128), 128, count)
        assert found["tflop"] == pytest.approx(whole / count, rel=0.01)
        assert found["received_mb"] == pytest.approx(2 * blocks * values / 1e6, rel=0.04)


def compiled_beside_eager():
    with ranks.launch("cpu"), torch.compiler.set_stance(force_backend="aot_eager"):
        team, errors = form_teams(4), []
        for sharing in (team, team.half):  # trading heads, and gathering keys in a subgroup
            dit = random_dit(4)
            inputs = torch.randn(1, 4, 1, 6, 6), torch.rand(1) * 1000, torch.randn(1, 5, 8)
            wanted = dit(*inputs)
            for block in dit.double_blocks:
                block.compile(fullgraph=True, dynamic=False)
            errors.append(error(shared_by(sharing, dit, *inputs), wanted))
            with torch._dynamo.config.patch(error_on_recompile=True):
                errors.append(error(shared_by(sharing, dit, *inputs), wanted))
        return errors


@pytest.mark.slow
def test_shared_blocks_compile_whole_and_once():
    assert np.max(run_ranks(4, compiled_beside_eager)) < 1e-5


def edit_and_clip(model, size):
    with ranks.launch("cpu"):
        pipeline = load_pipeline(model, ranks_per_picture=size)
        edit = (["a cat", "a red dog"], [0, 1], (1, 40, 24), 2), {"images": [picture(0)]}
        clip = (["a cat"], [0], (5, 40, 24), 2), {"negative_prompt": "dog " * 200}
        return [[make(*job, **more) for job, more in (edit, clip)] for make in (pipeline.denoise, pipeline)]


def test_edits_and_clips_through_wans_vae_equal_one_rank(joyai):
    latents, pixels = edit_and_clip(joyai, 1)
    for shared_latents, shared_pixels in run_ranks(4, edit_and_clip, joyai, 4):
        assert max(map(error, shared_latents, latents)) < 1e-5
        assert max(map(error, shared_pixels, pixels)) < 2e-4  # this random decoder magnifies rounding


def count_flops(script, commands):
    counts = []
    with ranks.launch("cpu"):
        for flags in commands:
            with FlopCounterMode(display=False) as counter:
                call({"dit": sample_dit, "sdxl": sample_sdxl}[script], flags)
            counts.append(counter.get_total_flops())
    return counts


@pytest.mark.slow
def test_the_command_uses_ranks_that_would_idle(trained, tmp_path):
    job = f"--model {trained} --prompt cat --steps 3 --height 256 --width 192 --device cpu --out {tmp_path}"
    one, _ = count_flops("dit", [f"{job}/single", f"{job}/one --per-prompt 5"])
    cases = {
        "auto": "--per-prompt 5",
        "pairs": "--per-prompt 3 --ranks-per-picture 2 --shard",
        "replicas": "--per-prompt 2 --hsdp-shard-dim 2 --guidance-interval 0:1",
        "lone": "",
    }
    found = run_ranks(4, count_flops, "dit", [f"{job}/{name} {flags}" for name, flags in cases.items()])
    for auto, _, _, lone in found:
        assert 0.2 < lone / one < 0.3 and 1.2 < auto / one < 1.3
    for name, count in zip(cases, (5, 3, 2, 1)):
        assert np.abs(pngs(tmp_path / name) - pngs(tmp_path / "one")[:count]).max() <= 1
        assert len(pngs(tmp_path / name)) == count


def test_sharded_teams_stay_in_step_through_unlike_prompts(joyai, tmp_path):
    picture(0).save(tmp_path / "a.png")
    rows = ["prompt,negative_prompt,init_image,width", "cat,,,", f"cat,{'dog ' * 200},,", "cat,,a.png,", "dog,,,48"]
    (tmp_path / "p.csv").write_text("\n".join(rows))
    job = f"--model {joyai} --prompts {tmp_path}/p.csv --steps 3 --height 32 --width 32 --device cpu --out {tmp_path}"
    call(sample_dit, f"{job}/one")
    run_ranks(2, count_flops, "dit", [f"{job}/two --shard --ranks-per-picture 1"], timeout=60)
    for folder in ("one", "two"):
        (tmp_path / folder / "wide").mkdir()
        shutil.move(tmp_path / folder / "00003.png", tmp_path / folder / "wide")
    for part in ("", "wide"):
        assert np.abs(pngs(tmp_path / "two" / part) - pngs(tmp_path / "one" / part)).max() <= 1


def test_sdxl_teams_take_different_prompts(sdxl, tmp_path):
    picture(0, 64, 40).save(tmp_path / "a.png")
    job = f"--model {sdxl} --prompt cat --prompt dog --per-prompt 2 --steps 4 --init-image {tmp_path}/a.png"
    job += f" --strength 1 --guidance-interval 0:0.5 --sync exact --device cpu --out {tmp_path}"
    (one,) = count_flops("sdxl", [f"{job}/one"])
    for (pair,) in run_ranks(4, count_flops, "sdxl", [f"{job}/pairs --ranks-per-picture 2"]):
        assert pair / one < 0.33  # a quarter, but that both ranks of a pair encode the picture
    assert np.abs(pngs(tmp_path / "pairs") - pngs(tmp_path / "one")).max() <= 1


def test_a_team_size_that_does_not_fit_is_refused(trained, sdxl, tmp_path, capsys):
    for script, model in ((sample_dit, trained), (sample_sdxl, sdxl)):
        flags = f"--model {model} --prompt a --ranks-per-picture 2 --out {tmp_path}"
        assert "must divide the number of ranks, which is 1" in refusal(capsys, call, script, flags)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4), st.integers(1, 12))
def test_rounds_hold_each_picture_once_among_its_like(sizes, count):
    groups = [([100 * i + n for n in range(pictures)], limit) for i, (pictures, limit) in enumerate(sizes)]
    rounds = plan_rounds(groups, count, [size for size in range(1, count + 1) if count % size == 0])
    batches = [batch for each in rounds for batch in each.batches]
    assert sorted(n for batch in batches for n in batch) == [n for numbers, _ in groups for n in numbers]
    assert all(len({n // 100 for n in batch}) == 1 and len(batch) <= sizes[batch[0] // 100][1] for batch in batches)
    assert all(len(each.batches) * each.team_size <= count for each in rounds)
    assert all(len(each.batches) * each.team_size == count for each in rounds[:-1])
    assert len(batches) > 1 or rounds[0].team_size == count
