"""Prompt weights and embeddings, against the formula and against diffusers."""

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from common.errors import UserError
from common.sdxl.load import load_sdxl
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.text import Reading, encode_prompt, parse_emphasis
from tests.helpers import error, seeded

JOB = dict(height=32, width=32, num_inference_steps=2, output_type="latent")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a (cat:1.5) b", [[("a ", 1), ("cat", 1.5), (" b", 1)]]),
        ("((a) [b] c: .5 )", [[("a", 0.55), (" ", 0.5), ("b", 0.5 / 1.1), (" c", 0.5)]]),
        (r"miku \(vocaloid\) :) \\", [[("miku (vocaloid) :) \\", 1)]]),
        ("(open [a", [[("open ", 1.1), ("a", 1)]]),
        ("(a BREAK b:2) BREAKFAST", [[("a ", 2)], [(" b", 2), (" BREAKFAST", 1)]]),
        ("(time: 3:30pm)]", [[("time: 3:30pm", 1.1), ("]", 1)]]),
    ],
)
def test_a1111s_syntax(text, wanted):
    assert parse_emphasis(text) == [[(piece, pytest.approx(weight)) for piece, weight in section] for section in wanted]


@given(st.text("ab ()[]\\:1.", max_size=30))
def test_no_letter_is_lost(text):
    kept = "".join(piece for section in parse_emphasis(text) for piece, _ in section)
    assert [c for c in kept if c in "ab"] == [c for c in text if c in "ab"]


@torch.no_grad()
def test_weights_scale_tokens_and_keep_each_windows_mean(sdxl):
    stock = load_sdxl(sdxl)
    found, pooled = encode_prompt(stock, "a (bc:1.5) d BREAK e", 2, Reading(weights=True))
    first, _, wanted_pooled, _ = stock.encode_prompt("a bc d")
    weights = torch.ones(77, 1)
    weights[2:4] = 1.5  # a token for each letter, after the start
    halves = [z * weights * z.mean() / (z * weights).mean() for z in first.split(16, dim=-1)]
    assert error(found, torch.cat([torch.cat(halves, -1), stock.encode_prompt("e")[0]], 1)) < 1e-4
    assert error(pooled, wanted_pooled) < 1e-6


def test_syntax_that_is_not_read_is_named_once(sdxl, capsys):
    with SDXLPipeline.from_pretrained(sdxl, device="cpu") as pipe:
        pipe("a (small) cat: 2", **JOB)
        assert "warning" not in capsys.readouterr().err
        plain = [pipe("cat <lora:ink:1>", negative_prompt="(dog:1.2)", **JOB).latents for _ in range(2)][0]  # noqa: RUF015
        said = capsys.readouterr().err
        assert said.count("--prompt-weights") == said.count("load it with --lora") == 1
        assert error(pipe("cat <lora:ink:1>", negative_prompt="(dog:1.2)", prompt_weights=True, **JOB)[1], plain) > 1e-4


def test_embeddings_equal_diffusers_from_a_file_a_lora_or_tensors(sdxl_kin, tmp_path):
    sdxl = sdxl_kin / "sdxl"
    vectors = {"clip_l": torch.randn(3, 16), "clip_g": torch.randn(3, 16)}
    save_file(vectors, tmp_path / "Ugly.safetensors")
    lora = load_file(sdxl_kin / "ink.safetensors")
    save_file(lora | {f"bundle_emb.ugly.{key}": x for key, x in vectors.items()}, tmp_path / "bundle.safetensors")

    def as_in_the_manual(pipe):
        for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
            parts = {name: getattr(pipe, name + suffix) for name in ("text_encoder", "tokenizer")}
            pipe.load_textual_inversion(vectors[key], token="ugly", **parts)

    as_in_the_manual(stock := diffusers.StableDiffusionXLPipeline.from_pretrained(sdxl))
    wanted = stock("a ugly, b", negative_prompt="ugly", generator=seeded(), **JOB).images
    for options in ({"embedding": f"{tmp_path}/Ugly.safetensors"}, {"lora": f"{tmp_path}/bundle.safetensors:0"}, {}):
        with SDXLPipeline.from_pretrained(sdxl, device="cpu", **options) as pipe:
            if not options:
                plain = pipe("smugly", **JOB).latents
                as_in_the_manual(pipe)
                assert torch.equal(pipe("smugly", **JOB).latents, plain)
            assert error(pipe.encode_prompt("a ugly")[0], stock.encode_prompt("a ugly")[0].detach()) < 1e-5
            assert error(pipe("a UGLY, b", negative_prompt="ugly", **JOB).latents, wanted) < 1e-5
    save_file({"emb_params": torch.ones(2, 768)}, tmp_path / "old.safetensors")
    with pytest.raises(UserError, match="made for SDXL"):
        SDXLPipeline.from_pretrained(sdxl, embedding=f"{tmp_path}/old.safetensors:word")
