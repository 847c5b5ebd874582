"""Attention gets a mask only if something is padded, and then a length that every kernel of a GPU takes."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import prep_latents
from common.models.tokens import spare_keys
from common.runtime import ranks
from common.runtime.teams import Team
from common.sampling import load_pipeline
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.local_ranks import run_ranks
from tests.helpers import MICRO, call, dit_inputs, error, extra_waits, on_pretend_gpu, pngs, shared_by, write_pictures


class Attentions(torch.overrides.TorchFunctionMode):
    """The number of keys in each attention, by whether it had a mask."""

    def __init__(self):
        super().__init__()
        self.masked, self.unmasked = set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args)) | (kwargs or {})
            (self.unmasked if given.get("attn_mask") is None else self.masked).add(given["key"].shape[2])
        return func(*args, **kwargs or {})


def is_safe(keys):
    return keys % 8 == 0 and keys % 128 != 64


@example(4096 + 64)
@example(4096 + 192)
@given(st.integers(1, 40_000))
def test_the_spare_keys_are_the_fewest_that_are_safe(keys):
    assert spare_keys(keys) == next(spare for spare in range(17) if is_safe(keys + spare))


@example(7, 8, 8, 3, True)  # 64 tokens in all
@given(st.integers(2, 9), st.integers(2, 9), st.integers(2, 20), st.none() | st.integers(1, 4), st.booleans())
def test_a_masked_dit_equals_each_sample_alone_at_safe_lengths(dit, rows, columns, length, kept, packed):
    x, timestep, text = dit_inputs(2, (1, 2 * rows, 2 * columns), length)
    lengths = [length, 1]
    mask = torch.arange(length) < torch.tensor(lengths)[:, None]
    keep = torch.arange(kept)[None] if kept else None
    runs = -(-length // 4) + 1 if packed else None
    with Attentions() as seen:
        found = dit(x, timestep, text, mask, keep=keep.expand(2, -1) if kept else None, text_runs=runs)
    assert seen.masked and all(map(is_safe, seen.masked))
    for i, own in enumerate(lengths):
        assert error(found[i], dit(x[i, None], timestep[i, None], text[i, None, :own], keep=keep)[0]) < 1e-5


def masked_lengths_in_a_team(folders, dit):
    with ranks.launch("cpu") as world:
        team, found = Team(world.rank, world.size), []
        with Attentions() as seen:
            shared_by(team, dit, *dit_inputs(1, (1, 6, 10)))
        found.append(seen.masked)
        for folder in folders:
            pipeline = load_pipeline(folder, t5_len=18)
            pipeline.team, model, seen = team, pipeline.predict, Attentions()
            pipeline.denoiser = lambda *args, model=model, seen=seen, **options: within(seen, model, *args, **options)
            pipeline.denoise("cat", [0], (1, 48, 80), 1)
            found.append(seen.masked)
    return found


def within(mode, function, *args, **options):
    with mode:
        return function(*args, **options)


def test_a_team_masks_only_padded_texts_and_at_safe_lengths(families, dit):
    folders = [families(name) for name in FAMILIES]
    for name, lengths in zip(["dit", *FAMILIES], run_ranks(2, masked_lengths_in_a_team, folders, dit)[0]):
        assert bool(lengths) == (name in ("qwen-image", "z-image")) and all(map(is_safe, lengths)), name


def test_a_large_qwen_picture_runs_unmasked_and_equals_diffusers(families, monkeypatch):
    pipeline, shape, prompt = load_pipeline(families("qwen-image")), (1, 48, 80), "a red cat"
    wanted = run_upstream(MAKERS["qwen-image"](), prompt, 0, shape, "latent", num_inference_steps=3)
    model = pipeline.predict
    for large in (False, True):
        monkeypatch.setattr("common.sampling.pipeline.FILLS_A_GPU", 15 * 32 + (not large))
        seen = Attentions()
        pipeline.denoiser = lambda *args, seen=seen: within(seen, model, *args)
        assert error(pipeline.denoise(prompt, [0], shape, 3)[0], wanted) < 1e-5
        assert (bool(seen.unmasked), bool(seen.masked)) == (large, not large) and all(map(is_safe, seen.masked))


def sample_as_if_large(folder, commands):
    from common.sampling import pipeline

    pipeline.FILLS_A_GPU = 1
    return on_pretend_gpu(folder, commands)


def test_qwen_image_trains_and_draws_without_a_mask_on_a_gpu(families, tmp_path):
    model, pictures = families("qwen-image"), write_pictures(tmp_path / "src", [(32, 32)] * 4)
    call(prep_latents, f"--model {model} --src {pictures} --size 32 --out {tmp_path}/data")
    train = f"--init {model} --data data --lora-rank 2 --steps 1"
    sample = f"--model {model} --prompt cat --prompt 'a red dog' --prompt dog --height 32 --width 32 --steps 3"
    commands = [
        ("train_dit", f"{train} --micro-batch 1 --preview-prompt cat --out alone"),
        ("train_dit", f"{train} --preview-every 0 --out together"),
        ("sample_dit", f"{sample} --out gpu"),
        ("sample_dit", f"{sample} --device cpu --out cpu"),
    ]
    ((alone, together, drawn, _),) = run_ranks(1, sample_as_if_large, tmp_path, commands)

    def calls(record):
        """The transformer's. The encoder's are longer, since they hold the template's 34 tokens."""
        return [call for call in record.attention if "vae.py" not in call.caller and call.keys < 34]

    assert calls(alone) and calls(drawn) and [call for call in calls(alone) + calls(drawn) if call.masked] == []
    masked = [call.keys for call in calls(together) if call.masked]
    assert masked and all(map(is_safe, masked))
    assert drawn.replays and np.abs(pngs(tmp_path / "gpu") - pngs(tmp_path / "cpu")).mean() < 4


def train_with_the_encoder_in_the_loop(folder, commands):
    from common.training import text_cache

    text_cache.CHEAP_TOKENS = 0
    return on_pretend_gpu(folder, commands)


def test_t5_adds_no_wait_to_a_step(latents, tmp_path):
    flags = f"--data {latents} --model {MICRO} --batch 6 --micro-batch 2 --preview-every 0 --pooled-clip"
    commands = [("train_dit", f"{flags} --steps {steps} --out {steps}") for steps in (1, 3)]
    ((short, long),) = run_ranks(1, train_with_the_encoder_in_the_loop, tmp_path, commands)
    assert any("text.py" in call.caller for call in long.attention - short.attention)
    assert extra_waits(short, long) == {"read at common/runtime/ranks.py": 2}
