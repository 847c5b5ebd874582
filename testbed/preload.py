"""The imports that `local_ranks` and `forked_commands` pay for once."""

import gc
import os

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")

import av  # noqa: F401
import diffusers
import hypothesis.strategies  # noqa: F401
import pytest  # noqa: F401
import transformers

import distill_dit  # noqa: F401
import prep_latents  # noqa: F401
import sample_dit  # noqa: F401
import sample_sdxl  # noqa: F401
import train_dit  # noqa: F401

# Both libraries import a class when it is first named.
for name in ("StableDiffusionXLPipeline", "FluxPipeline", "QwenImagePipeline", "WanPipeline", "JoyImageEditPipeline"):
    getattr(diffusers, name)
for name in ("AutoModelForTextEncoding", "AutoTokenizer", "T5EncoderModel"):
    getattr(transformers, name)

gc.set_threshold(20_000)  # tracing and compiling make objects by the million
gc.freeze()  # or each fork would copy the pages of these objects to collect among them
