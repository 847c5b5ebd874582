"""The DiT without its captions' padding, against the same DiT with it."""

import copy

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

import train_dit
from common.models.packing import RUN, count_runs
from common.runtime import ranks
from common.training.reporting import speed
from common.training.setup import set_up
from tests.helpers import MICRO, dit_inputs, error


def masks_of(length):
    return st.lists(st.lists(st.booleans(), min_size=length, max_size=length), min_size=1, max_size=4)


def results(dit, inputs, **options):
    dit.zero_grad()
    output = dit(*inputs, **options)
    output.square().sum().backward()
    return output.detach(), torch.cat([p.grad.flatten() for p in dit.parameters() if p.grad is not None])


@example([[True] * 3 + [False] * 18, [False] * 12 + [True] * 9], True)  # padded on either side
@example([[False] * 21] * 2, False)
@given(st.integers(1, 21).flatmap(masks_of), st.booleans())
def test_outputs_and_gradients_are_those_with_padding(dit, rows, drop):
    dit = copy.deepcopy(dit).requires_grad_()
    mask = torch.tensor(rows)
    inputs = (*dit_inputs(len(mask), length=mask.shape[1]), mask)
    keep = {"keep": torch.tensor([[0, 3, 4]] * len(mask))} if drop else {}
    needed = sum(any(row[i : i + RUN]) for row in rows for i in range(0, len(row), RUN))
    assert (count_runs(mask, 6) or needed) >= needed
    packed = results(dit, inputs, text_runs=count_runs(mask, 6) or max(needed, 1), **keep)
    for found, wanted in zip(packed, results(dit, inputs, **keep)):
        assert error(found, wanted) < 1e-5


def test_one_long_caption_costs_the_others_nothing_in_the_blocks_layers(dit):
    def layer_flops(lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        with FlopCounterMode(display=False) as counter:
            dit(*dit_inputs(len(lengths), (1, 4, 8), max(lengths)), mask, text_runs=count_runs(mask, 8))
        counts = counter.get_flop_counts()["DiT.double_blocks.0"]
        return sum(count for operation, count in counts.items() if "attention" not in str(operation))

    assert layer_flops([52, 4, 4, 4]) == layer_flops([16] * 4)


def test_compiled_blocks_do_not_compile_again_for_each_count(dit):
    torch.compiler.reset()
    dit, counter = copy.deepcopy(dit), CompileCounter()
    dit.double_blocks[0].compile(fullgraph=True, backend=counter)
    inputs = (*dit_inputs(3, length=40), torch.arange(40).expand(3, -1) < 4)
    outputs = [dit(*inputs, text_runs=runs) for runs in (8, 12, 16, 20, 24)]
    assert counter.frame_count == 2 and error(outputs[-1], dit(*inputs)) < 1e-5


def test_mfu_counts_the_text_that_is_computed(latents, tmp_path, monkeypatch):
    monkeypatch.setattr("common.training.reporting.peak_flops", lambda _: 1.0)
    with ranks.launch("cpu") as world:
        flags = train_dit.parse_flags(f"--data {latents} --model {MICRO} --out {tmp_path} --batch 4".split())
        run = set_up(flags, world)
        (batch,) = run.load(run.order[0], 1, run.recipe)
    rows = len(batch["latents"])
    tokens = batch["latents"][0, 0].numel() // 4
    assert speed(run, [batch | {"text_runs": rows}], 1, 1)["mfu"] == 3 * run.flow.config.flops(tokens, RUN)
    assert speed(run, [batch | {"text_runs": None}], 1, 1)["mfu"] > 3 * run.flow.config.flops(tokens, RUN)
