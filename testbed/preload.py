"""The imports that `local_ranks` and `forked_commands` pay for once."""

import gc
import os

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")

from diffusers import StableDiffusionXLPipeline  # noqa: F401
from transformers import AutoModelForTextEncoding, AutoTokenizer, T5EncoderModel  # noqa: F401

import distill_dit  # noqa: F401
import prep_latents  # noqa: F401
import sample_dit  # noqa: F401
import sample_sdxl  # noqa: F401
import train_dit  # noqa: F401

gc.freeze()  # or each fork would copy the pages of these objects to collect among them
