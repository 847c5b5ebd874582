"""The model, its files and its sampler, against diffusers."""

import dataclasses
import json
import shutil

import av
import numpy as np
import pytest
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler, JoyImageEditTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import sample_dit
from benchmarks import models
from benchmarks.local_ranks import run_ranks
from common.errors import UserError
from common.models import dit_files
from common.models.dit import PRESETS, DiT, DiTConfig
from common.models.dit_files import load_dit, save_dit
from common.models.encoders import TextEncoder
from common.runtime.graphs import Graphed
from common.sampling.flow import FlowScheduler
from common.sampling.pipeline import load_pipeline
from tests.helpers import call, error, pngs, refusal
from tests.recorder import capture

FIELDS = dict(
    hidden_size=64,
    num_attention_heads=2,
    num_layers=3,
    in_channels=4,
    text_dim=32,
    rope_dim_list=(4, 14, 14),
    theta=10000,
)


def make_oracle(**changes):
    torch.manual_seed(0)
    model = JoyImageEditTransformer3DModel(**FIELDS | changes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


@pytest.fixture(scope="module")
def oracle():
    return make_oracle()


@pytest.fixture(scope="module")
def dit(oracle, tmp_path_factory):
    oracle.save_pretrained(folder := tmp_path_factory.mktemp("oracle"))
    return load_dit(folder).requires_grad_(False)


def inputs(batch=2, extent=(1, 4, 6), length=5):
    torch.manual_seed(1)
    return torch.randn(batch, 4, *extent), torch.rand(batch) * 1000, torch.randn(batch, length, 32)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 6))
def test_equals_diffusers_and_ignores_padding(oracle, dit, batch, t, h, w, length):
    x, timestep, text = inputs(batch, (t, 2 * h, 2 * w), length)
    expected = oracle(x, timestep, text).sample
    assert error(dit(x, timestep, text), expected) < 1e-5
    padded = torch.cat([text, 100 * torch.randn(batch, 9, 32)], dim=1)
    assert error(dit(x, timestep, padded, (torch.arange(length + 9) < length).expand(batch, -1)), expected) < 1e-5


def test_temporal_patches_and_odd_sizes(dit, tmp_path):
    oracle = make_oracle(patch_size=(2, 1, 3))
    oracle.save_pretrained(tmp_path)
    batch = inputs(extent=(4, 3, 6))
    assert error(load_dit(tmp_path)(*batch).detach(), oracle(*batch).sample) < 1e-5
    assert dit(*inputs(extent=(1, 5, 7))).shape == (2, 4, 1, 5, 7)


def test_published_size_and_flop_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in DiT(DiTConfig(**PRESETS["16B"])).parameters()) == 16_263_675_968
        model = DiT(config := DiTConfig(**PRESETS["XL"], in_channels=4, text_dim=768))
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 4, 1, 32, 32), torch.zeros(1), torch.zeros(1, 32, 768))
    assert config.flops(256, 32) == pytest.approx(counter.get_total_flops(), rel=0.002)


def test_dropped_tokens_go_around_the_middle_blocks(dit):
    batch, seen = inputs(), []
    assert error(dit(*batch, keep=torch.tensor([[5, 1, 0, 3, 2, 4]] * 2)), dit(*batch)) < 1e-5
    hooks = [block.register_forward_hook(lambda _, a, out: seen.append((a[0], out[0]))) for block in dit.double_blocks]
    dit(*batch, keep=torch.tensor([[0, 2], [1, 5]]))
    for hook in hooks:
        hook.remove()
    expected = seen[0][1].clone()
    expected[0, [0, 2]], expected[1, [1, 5]] = seen[1][1]
    assert torch.equal(seen[2][0], expected)


def test_blocks_compile_without_graph_breaks(dit):
    batch = (*inputs(), torch.ones(2, 5, dtype=torch.bool))
    assert error(torch.compile(dit, fullgraph=True, backend="eager")(*batch), dit(*batch)) < 1e-6


@pytest.mark.parametrize("form", ["sharded", "file", "pt", "wrapped", "ours"])
def test_every_checkpoint_form_loads(form, oracle, dit, tmp_path, monkeypatch):
    path = tmp_path
    if form == "sharded":
        oracle.save_pretrained(tmp_path / "transformer", max_shard_size="200KB")
    elif form == "file":
        save_file(dit.state_dict(), path := tmp_path / "a.safetensors")
    elif form == "ours":
        monkeypatch.setattr(dit_files, "FILE_BYTES", 200_000)
        save_dit(tmp_path / "model", dit.config, dit.state_dict(), {})
        assert len(list(tmp_path.glob("model/*.safetensors"))) > 3
    else:
        torch.save(
            {"model": dit.state_dict(), "step": 3} if form == "wrapped" else oracle.state_dict(),
            path := tmp_path / "a.pt",
        )
    assert torch.equal(load_dit(path)(*inputs()), dit(*inputs()))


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
    wide, (x, *rest) = load_dit(tmp_path, dataclasses.replace(dit.config, in_channels=7)), inputs()
    assert error(wide(torch.cat([x, x[:, :3]], 1), *rest).detach(), dit(x, *rest)) < 1e-6
    said = capsys.readouterr().out
    assert "from 4 to 7" in said and f"{sum(p.numel() for p in wide.parameters()):,} parameters" in said


def test_sampling_equals_diffusers_euler_and_replays(dit):
    noise, _, text = inputs()
    scheduler, x = FlowMatchEulerDiscreteScheduler(shift=3.0), noise
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, 8)[:-1])
    for t in scheduler.timesteps:
        without, with_text = dit(x, t.expand(2), -text), dit(x, t.expand(2), text)
        x = scheduler.step(without + 2.5 * (with_text - without), t, x).prev_sample
    flow, graphed = FlowScheduler(shift=3.0), Graphed(dit, capture)
    assert error(flow.sample(dit, noise, [text], [-text], 7, 2.5), x) < 1e-4
    for prompt in (text, text.flip(0)):
        masked = [prompt, prompt[..., 0] > 0]
        assert torch.equal(
            flow.sample(graphed, noise, masked, masked, 4, 2), flow.sample(dit, noise, masked, masked, 4, 2)
        )
    assert len(graphed.graphs) == 1


def test_a_host_read_fails_the_capture_and_names_the_flag():
    graphed = Graphed(lambda x: x * x.sum().item(), capture)
    graphed(torch.ones(2))
    with pytest.raises(UserError, match="--no-cuda-graph"):
        graphed(torch.ones(2))


def test_decoder_models_encode_text(tmp_path):
    config = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    stock = transformers.Qwen3ForCausalLM(config).eval()
    stock.save_pretrained(tmp_path)
    models.word_tokenizer().save_pretrained(tmp_path)
    encoder = TextEncoder(str(tmp_path), 8, None, 0, torch.device("cpu"), torch.float32)
    tokens = encoder.tokenize(["a red cat"])
    text, mask = encoder(tokens)
    expected = stock.model(tokens["t5_ids"][mask][None]).last_hidden_state[0]
    assert error(stock.model.norm(text[mask]).detach(), expected.detach()) < 1e-5


def test_pictures_depend_on_neither_batch_nor_ranks(trained, tmp_path):
    (tmp_path / "p.txt").write_bytes("a cat\r\n\r\n  red\xa0dog \r\ncafé </s> 100% {x}\r\n".encode("utf-16"))
    flags = f"--model {trained} --prompts {tmp_path}/p.txt --steps 4 --seed 7 --height 30 --width 50"
    flags += f" --device cpu --out {tmp_path}"
    call(sample_dit, f"{flags}/one --batch 3")
    run_ranks(2, sample, f"{flags}/two --batch 1")
    run_ranks(2, sample, f"{flags}/sharded --batch 1 --shard")
    assert pngs(tmp_path / "one").shape == (3, 30, 50, 3)
    for name in ("two", "sharded"):
        assert np.abs(pngs(tmp_path / name) - pngs(tmp_path / "one")).max() <= 1
    notes = Image.open(tmp_path / "two/00002.png").info
    assert (notes["prompt"], notes["seed"], notes["steps"]) == ("café </s> 100% {x}", "9", "4")
    pipeline = load_pipeline(trained)
    alone = pipeline(["red dog"], [8], (1, 30, 50), steps=4)
    assert np.abs((alone[0, :, 0].permute(1, 2, 0).numpy() + 1) * 127.5 - pngs(tmp_path / "one")[1]).max() <= 1
    assert not torch.equal(alone, pipeline(["red dog"], [8], (1, 30, 50), steps=4, negative_prompt="cat"))


def sample(flags):
    call(sample_dit, flags)


def test_clips_are_mp4(trained, tmp_path):
    sample(f"--model {trained} --prompt cat --steps 2 --frames 5 --fps 10 --out {tmp_path}")
    with av.open(tmp_path / "00000.mp4") as video:
        assert json.loads(video.metadata["comment"])["prompt"] == "cat"
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_each_part_has_its_precision(trained):
    pipeline = load_pipeline(trained, dit_dtype=torch.bfloat16, vae_dtype=torch.float16, text_dtype=torch.bfloat16)
    found = pipeline.dit.proj_out.weight.dtype, pipeline.vae.model.dtype, pipeline.text_encoder.model.dtype
    assert found == (torch.bfloat16, torch.float32, torch.bfloat16)  # this VAE has force_upcast


def test_sampler_refusals(trained, tmp_path, capsys):
    sample(flags := f"--model {trained} --prompt cat --per-prompt 3 --steps 1 --out {tmp_path}/a")
    assert "--overwrite" in refusal(capsys, sample, flags)
    sample(f"{flags} --per-prompt 1 --overwrite")
    assert f"2 files of an earlier run, from {tmp_path}/a/00001.png on" in capsys.readouterr().err
    (tmp_path / "empty.txt").write_text("\n \n")
    shutil.copy(trained / "model.safetensors", tmp_path)
    for flags, cause in {
        f"--model {trained} --prompts {tmp_path}/empty.txt": "no prompts",
        f"--model {trained} --prompts {tmp_path}/absent.txt": "absent.txt",
        f"--model {trained} --prompt a --steps 0": "--steps",
        f"--model {trained} --prompt a --vae pixels": "channels",
        f"--model {tmp_path}/absent --prompt a": "no model at",
        "--model nobody/nothing --prompt a": "cannot load the DiT",
        f"--model {tmp_path}/model.safetensors --prompt a": "--vae and --t5",
    }.items():
        assert cause in refusal(capsys, sample, f"{flags} --out {tmp_path}/b")
