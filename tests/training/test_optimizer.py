"""Muon, AdamW and the EMA, against torch.optim and the singular values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.runtime import fsdp, ranks
from common.training.optimizer import Optimizer, orthogonalise
from tests.helpers import error


@pytest.mark.parametrize("muon", [False, True])
def test_updates_equal_torch_optim(muon):
    torch.manual_seed(0)
    ours, stock = (torch.nn.ModuleDict({"double_blocks": torch.nn.Linear(24, 40, bias=False)}) for _ in range(2))
    stock.load_state_dict(ours.state_dict())
    start = stock.double_blocks.weight.detach().clone()
    options = {"adjust_lr_fn": "match_rms_adamw"} if muon else {"betas": (0.9, 0.95)}
    reference = (torch.optim.Muon if muon else torch.optim.AdamW)(stock.parameters(), 0.01, weight_decay=0.1, **options)
    names = {"double_blocks.weight"} if muon else set()
    with ranks.launch("cpu") as world:
        optimizer, average = Optimizer(ours, fsdp.make_mesh(world), names, torch.float32, 0.1), start
        for _ in range(4):
            stock.double_blocks.weight.grad = torch.randn(40, 24)
            ours.double_blocks.weight.grad = stock.double_blocks.weight.grad * 2
            optimizer.collect_gradients()
            optimizer.step(0.01, 0.5, 0.1)
            reference.step()
            average = 0.1 * average + 0.9 * ours.double_blocks.weight.detach()
    # torch's Muon iterates in bf16.
    assert error(ours.double_blocks.weight.detach() - start, stock.double_blocks.weight.detach() - start) < (
        0.05 if muon else 1e-5
    )
    assert error(optimizer.average("double_blocks.")["weight"], average) < 1e-6


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 1, 3]))
def test_orthogonalise_equals_the_polynomial_of_the_singular_values(rows, columns, decay):
    u, s, v = torch.linalg.svd(torch.randn(2, rows, columns, generator=torch.manual_seed(0)).double(), False)
    s = s / torch.arange(1, s.shape[1] + 1) ** decay
    x, s = u * s[:, None] @ v, s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    assert error(orthogonalise(x.float()), u * s[:, None] @ v) < 5e-3
    half = orthogonalise(x.bfloat16()).double()  # it can't hold small singular values, but must not blow them up
    assert torch.linalg.matrix_norm(half, 2).max() < 1.3 and (decay or error(half, u * s[:, None] @ v) < 0.15)


def test_only_matrices_decay_and_adamw_takes_a_third_of_muons_rate():
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(4, 4), "b": torch.nn.Linear(4, 4), "norm": torch.nn.RMSNorm(4)})
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    with ranks.launch("cpu") as world:
        optimizer = Optimizer(model, fsdp.make_mesh(world), {"a.weight"}, torch.float32, 0.5)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.collect_gradients()
        optimizer.step(0.3, 1, 0.9)
    for name, kept in {"b.weight": 1 - 0.3 * 0.5, "b.bias": 1, "norm.weight": 1}.items():
        assert error(model.get_parameter(name).detach(), before[name] * kept - 0.1) < 1e-5  # AdamW's first step


@pytest.mark.parametrize(("updates", "momentum"), [(0, 0.8501), (499, 0.9), (999, 0.95), (5000, 0.95)])
def test_a_rising_momentum_equals_torchs_at_that_update(updates, momentum):
    ours, stock = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))
    ours.weight.grad = torch.randn(8, 8)
    stock.weight.grad = ours.weight.grad.clone()
    reference = torch.optim.Muon(stock.parameters(), momentum=momentum)
    reference.step()
    with ranks.launch("cpu") as world:
        optimizer = Optimizer(ours, fsdp.make_mesh(world), {"weight"}, torch.float32, rising_momentum=True)
        optimizer.updates = updates
        optimizer.collect_gradients()
        optimizer.step(0.01, 1, 0.9)
    assert error(optimizer.state["momentum.weight"], reference.state[stock.weight]["momentum_buffer"]) < 1e-5
