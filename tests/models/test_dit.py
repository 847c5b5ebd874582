"""The DiT and its files, against diffusers' class."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from common.defaults import PRESETS
from common.errors import UserError
from common.models import save
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.models.load import load_dit
from common.models.spec import ModelSpec
from tests.helpers import dit_inputs, error, make_oracle


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 6))
def test_equals_diffusers_and_ignores_padding(oracle, dit, batch, t, h, w, length):
    x, timestep, text = dit_inputs(batch, (t, 2 * h, 2 * w), length)
    expected = oracle(x, timestep, text).sample
    assert error(dit(x, timestep, text), expected) < 1e-5
    padded = torch.cat([text, 100 * torch.randn(batch, 9, 32)], dim=1)
    assert error(dit(x, timestep, padded, (torch.arange(length + 9) < length).expand(batch, -1)), expected) < 1e-5


def test_temporal_patches_and_odd_sizes(dit, tmp_path):
    oracle = make_oracle(patch_size=(2, 1, 3))
    oracle.save_pretrained(tmp_path)
    batch = dit_inputs(extent=(4, 3, 6))
    assert error(load_dit(tmp_path)(*batch).detach(), oracle(*batch).sample) < 1e-5
    assert dit(*dit_inputs(extent=(1, 5, 7))).shape == (2, 4, 1, 5, 7)


def test_published_size_and_flop_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in DiT(DiTConfig(**PRESETS["16B"])).parameters()) == 16_263_675_968
        model = DiT(config := DiTConfig(**PRESETS["XL"], in_channels=4, text_dim=768))
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 4, 1, 32, 32), torch.zeros(1), torch.zeros(1, 32, 768))
    assert config.flops(256, 32) == pytest.approx(counter.get_total_flops(), rel=0.002)


def test_dropped_tokens_go_around_the_middle_blocks(dit):
    batch, seen = dit_inputs(), []
    assert error(dit(*batch, keep=torch.tensor([[5, 1, 0, 3, 2, 4]] * 2)), dit(*batch)) < 1e-5
    hooks = [block.register_forward_hook(lambda _, a, out: seen.append((a[0], out[0]))) for block in dit.double_blocks]
    dit(*batch, keep=torch.tensor([[0, 2], [1, 5]]))
    for hook in hooks:
        hook.remove()
    expected = seen[0][1].clone()
    expected[0, [0, 2]], expected[1, [1, 5]] = seen[1][1]
    assert torch.equal(seen[2][0], expected)


def test_blocks_compile_without_graph_breaks(dit):
    batch = (*dit_inputs(), torch.ones(2, 5, dtype=torch.bool))
    assert error(torch.compile(dit, fullgraph=True, backend="eager")(*batch), dit(*batch)) < 1e-6


@pytest.mark.parametrize("form", ["sharded", "file", "pt", "wrapped", "ours"])
def test_every_checkpoint_form_loads(form, oracle, dit, tmp_path, monkeypatch):
    path = tmp_path
    if form == "sharded":
        oracle.save_pretrained(tmp_path / "transformer", max_shard_size="200KB")
    elif form == "file":
        save_file(dit.state_dict(), path := tmp_path / "a.safetensors")
    elif form == "ours":
        monkeypatch.setattr(save, "FILE_BYTES", 200_000)
        save.save_weights(tmp_path / "model", DIT.store_config(dit.config), dit.state_dict(), ModelSpec())
        assert len(list(tmp_path.glob("model/*.safetensors"))) > 3
    else:
        compiled_in_ddp = {f"module._orig_mod.{name}": value for name, value in dit.state_dict().items()}
        torch.save(
            {"model": compiled_in_ddp, "step": 3} if form == "wrapped" else oracle.state_dict(),
            path := tmp_path / "a.pt",
        )
    assert torch.equal(load_dit(path)(*dit_inputs()), dit(*dit_inputs()))


def test_loading_is_strict_and_unpickles_nothing(dit, tmp_path):
    state = dit.state_dict() | {"proj_out.bias": torch.zeros(3), "stray": torch.zeros(1)}
    del state["img_in.bias"]
    save_file(state, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=r"img_in.bias is absent.*proj_out.bias is \(3,\) .* \(16,\).*stray"):
        load_dit(tmp_path, dit.config)
    torch.save({"model": dit}, tmp_path / "pickled.pt")
    with pytest.raises(UserError, match="Weights only"):
        load_dit(tmp_path / "pickled.pt")


def test_extra_input_channels_start_at_zero(dit, tmp_path, capsys):
    save_file(dit.state_dict(), tmp_path / "a.safetensors")
    wide, (x, *rest) = load_dit(tmp_path, dataclasses.replace(dit.config, in_channels=7)), dit_inputs()
    assert error(wide(torch.cat([x, x[:, :3]], 1), *rest).detach(), dit(x, *rest)) < 1e-6
    said = capsys.readouterr().out
    assert "from 4 to 7" in said and f"{sum(p.numel() for p in wide.parameters()):,} parameters" in said


def test_the_parts_make_the_whole(oracle, dit):
    x, timestep, text = dit_inputs()
    embedded = dit.embed(x, timestep, text)
    img, txt = embedded.img, embedded.txt
    for block in dit.double_blocks:
        img, txt = block(img, txt, embedded.vec, embedded.rope, None)
    assert torch.equal(dit.run_blocks(embedded)[0], img)
    assert error(dit.head(img, embedded.patches), oracle(x, timestep, text).sample) < 1e-5


def test_attention_can_be_replaced_from_outside(oracle, dit):
    calls = []

    def by_hand(img, txt, bias):
        calls.append(img.q.shape)
        q, k, v = (torch.cat(pair, dim=1) for pair in zip(img, txt))
        weights = (torch.einsum("bnhd,bmhd->bhnm", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        return torch.einsum("bhnm,bmhd->bnhd", weights, v).flatten(2).split([img.q.shape[1], txt.q.shape[1]], dim=1)

    changed = copy.deepcopy(dit)
    changed.set_attention(by_hand)
    assert error(changed(*dit_inputs()), oracle(*dit_inputs()).sample) < 1e-5
    dit(*dit_inputs())  # another model keeps its own
    assert calls == [(2, 6, 2, 32)] * 3


def test_the_pooled_caption_is_added_to_the_timesteps_embedding(oracle, dit):
    pooled_dit = DiT(dataclasses.replace(dit.config, pooled_dim=6)).requires_grad_(False)
    pooled_dit.load_state_dict(dit.state_dict(), strict=False)
    batch, pooled = dit_inputs(), torch.randn(2, 6)
    extra = pooled_dit.condition_embedder.pooled_embedder(pooled)
    with oracle.condition_embedder.time_embedder.register_forward_hook(lambda *call: call[2] + extra):
        expected = oracle(*batch).sample
    assert error(pooled_dit(*batch, None, pooled), expected) < 1e-5 < error(dit(*batch), expected)
