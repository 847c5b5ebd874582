import functools
import gc
import os

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import transformers

from common.models.load import load_dit
from testbed import family_models, joyai_models, models
from tests.helpers import make_oracle, prep, train, write_lora, write_pictures

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(20_000)  # tracing and exporting make objects by the million
gc.freeze()  # collections need not walk the libraries' objects


class Seeding:
    """Random weights must not depend on which tests the process has run before."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self):
        torch.manual_seed(0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self):
        torch.manual_seed(0)


def pytest_configure(config):
    config.pluginmanager.register(Seeding())  # this file's own hooks are not called for a session's fixtures


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def t5(shared):
    return models.save_t5(shared / "t5")


@pytest.fixture(scope="session")
def clip(shared):
    """A whole CLIP model, as the default one is."""
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.CLIPConfig(text_config=models.clip_config(24, 16).to_dict(), vision_config=vision)
    transformers.CLIPModel(config).save_pretrained(shared / "clip")
    models.clip_tokenizer().save_pretrained(shared / "clip")
    return shared / "clip"


@pytest.fixture(scope="session")
def dino(shared):
    config = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(shared / "dino")
    return shared / "dino"


@pytest.fixture(scope="session")
def vae(shared):
    torch.manual_seed(0)
    models.sdxl_vae("tiny", scaling_factor=4.0).save_pretrained(shared / "vae")
    return shared / "vae"


@pytest.fixture(scope="session")
def sdxl(shared):
    models.sdxl("tiny").save_pretrained(shared / "sdxl")
    return shared / "sdxl"


@pytest.fixture(scope="session")
def sdxl_kin(shared, sdxl):
    """The folder that holds `sdxl`, with its relatives and what people add to it."""
    models.sdxl_refiner().save_pretrained(shared / "refiner")
    for name, changes in {"inpainting": {"in_channels": 9}, "lcm": {"time_cond_proj_dim": 16}}.items():
        pipe = models.sdxl("tiny")
        pipe.unet = models.sdxl_unet("tiny", **changes)
        pipe.save_pretrained(shared / name)
    for name in ("canny", "small"):
        models.controlnet(small=name == "small").save_pretrained(shared / name)
    for seed, name in enumerate(("ink", "pixel")):
        write_lora(shared / f"{name}.safetensors", "mid_block.attentions.0.transformer_blocks.0.attn1.to_v", seed)
    return shared


@pytest.fixture(scope="session")
def upstream():
    return joyai_models.joyai("tiny")


@pytest.fixture(scope="session")
def joyai(shared, upstream):
    upstream.save_pretrained(shared / "joyai")
    return shared / "joyai"


@pytest.fixture(scope="session")
def original(shared, upstream):
    joyai_models.save_original(upstream, shared / "original")
    return shared / "original"


@pytest.fixture(scope="session")
def linfusion(shared):
    torch.manual_seed(1)
    models.add_linfusion(models.sdxl_unet("tiny"), 8, shared / "linfusion")
    return shared / "linfusion"


@pytest.fixture(scope="session")
def latents(shared, t5, clip, vae, dino):
    """22 samples in three uneven buckets and three shards."""
    write_pictures(shared / "pictures", [(40, 40)] * 13 + [(40, 110)] * 8 + [(110, 40)])
    flags = f"--vae {vae} --clip {clip} --dino {dino} --buckets --shard-size 8 --device cpu"
    return prep(shared / "pictures", shared / "latents", t5, flags).out


@pytest.fixture(scope="session")
def trained(shared, latents):
    train(latents, shared / "trained", "--steps 12 --lr 0.02 --ema 0 --pooled-clip --device cpu")
    return shared / "trained" / "model"


@pytest.fixture(scope="session")
def oracle():
    return make_oracle()


@pytest.fixture(scope="session")
def dit(oracle, tmp_path_factory):
    oracle.save_pretrained(folder := tmp_path_factory.mktemp("oracle"))
    return load_dit(folder).requires_grad_(False)


@pytest.fixture(scope="session")
def families(shared):
    """A name -> the folder of that published family's small pipeline, which is made when it is first asked for."""

    @functools.cache
    def folder(name):
        (family_models.MAKERS | family_models.RELATIVES)[name]().save_pretrained(shared / name)
        return shared / name

    return folder
