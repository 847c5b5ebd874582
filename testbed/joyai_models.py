"""JoyAI-Image with random weights, as diffusers' own pipelines, and the means to hold ours against them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from common.models.dit import DiT, DiTConfig
from common.models.families.joyai import JOYAI, PIPELINES, PUBLISHED, JoyTextEncoder, chat_template
from common.models.load import Model
from common.models.picture_text import PICTURE
from common.models.spec import ModelSpec
from common.models.vae import VAE
from common.sampling.pipeline import DiTPipeline
from testbed.models import WORDS, default_dtype

# The published configs, and the same shrunk. A tiny VAE keeps the published depth, which Wan's own key names assume.
SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "full": {
        "dit": {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 40, "rope_dim_list": [16, 56, 56]},
        "text": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936},
        "heads": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
        "rope": {"mrope_section": [24, 20, 20]},
        "vision": {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16},
        "deepstack": {"deepstack_visual_indexes": [8, 16, 24]},
        "vae": {"base_dim": 96},
    },
    "tiny": {
        "dit": {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "rope_dim_list": [4, 6, 6]},
        "text": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
        "heads": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
        "rope": {"mrope_section": [4, 2, 2]},
        "vision": {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2},
        "deepstack": {"deepstack_visual_indexes": [0]},
        "vae": {"base_dim": 2},
    },
}


class PictureProcessor(transformers.Qwen3VLProcessor):
    """The stock processor without its video half, which needs torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any) -> None:
        self.vision_start_token, self.image_token, self.vision_end_token = PICTURE
        self.video_token = "<|video_pad|>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer)

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]


def chat_tokenizer() -> Any:
    """Qwen's kind of tokenizer, in which each word of the template and of WORDS is one token."""
    texts = [*re.split(r"<\|\w+\|>|{}", chat_template()[0]), f" {WORDS}", *WORDS.split()]
    markers = ["<|im_start|>", "<|im_end|>", *PICTURE]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator([texts], 1000, show_progress=False)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": markers})
    return tokenizer


def text_encoder(size: str, tokenizer: Any) -> Any:
    parts = SIZES[size]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True} | parts["rope"]
    text = {"vocab_size": len(tokenizer), "rope_parameters": rope} | parts["text"] | parts["heads"]
    vision = {"out_hidden_size": text["hidden_size"]} | parts["vision"] | parts["deepstack"]
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(list(PICTURE))))
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def picture_processor() -> Any:
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)


def joyai(size: str, plus: bool = False, tokenizer: Any = None) -> Any:
    """A JoyImageEditPipeline or a JoyImageEditPlusPipeline. Both get the same weights."""
    torch.manual_seed(0)
    tokenizer = tokenizer or chat_tokenizer()
    parts, kind = SIZES[size], "JoyImageEditPlus" if plus else "JoyImageEdit"
    encoder = text_encoder(size, tokenizer)
    vae = diffusers.AutoencoderKLWan(**parts["vae"]).eval()
    shape = {"in_channels": 16, "text_dim": parts["text"]["hidden_size"], "theta": 10000} | parts["dit"]
    dit = getattr(diffusers, f"{kind}Transformer3DModel")(**shape).eval()
    if size == "tiny":  # as initialised, the text and the references would barely reach the output
        for parameter in (*dit.parameters(), *encoder.parameters()):
            parameter.data += torch.randn_like(parameter) * 0.1
    with torch.device("cpu"):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=4.0)
    pipe = getattr(diffusers, f"{kind}Pipeline")(
        scheduler=scheduler,
        vae=vae,
        text_encoder=encoder,
        tokenizer=tokenizer,
        transformer=dit,
        processor=PictureProcessor(picture_processor(), tokenizer),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def in_bf16(size: str, device: torch.device, plus: bool = False) -> Any:
    """`joyai`, made on `device` in bf16: in fp32 the full size would not fit on one GPU."""
    with default_dtype(torch.bfloat16), device:
        return joyai(size, plus)


def share_weights(pipe: Any, folder: Path) -> DiTPipeline:
    """Our pipeline on the very tensors of `pipe`, so that both fit on one GPU. `folder` gets the tokenizer."""

    class SharedEncoder(JoyTextEncoder):
        def _load_decoder_model(self, dtype: torch.dtype) -> Any:
            return self._without_last_norm(pipe.text_encoder.model)  # upstream reads the states before it too

    for part in (pipe.tokenizer, pipe.processor.image_processor, pipe.text_encoder.config):
        part.save_pretrained(folder)
    spec = ModelSpec.from_stored(PUBLISHED | {"t5": str(folder), "editing": PIPELINES[type(pipe).__name__]})
    names = ("hidden_size", "num_attention_heads", "num_layers", "text_dim", "rope_dim_list")
    with torch.device("meta"):
        dit = DiT(DiTConfig(**{name: pipe.transformer.config[name] for name in names}))
    dit.load_state_dict(_original_dit(pipe), assign=True)
    encoder = SharedEncoder(spec, JOYAI.load_tokenizer(str(folder), spec.t5_len), False, pipe.device, pipe.dtype)
    model = Model("shared", JOYAI, JOYAI.store_config(dit.config), spec, spec, (), None)
    return DiTPipeline(model, VAE(pipe.vae), encoder, dit, blocks=JOYAI.blocks(dit))


def _original_dit(pipe: Any) -> dict[str, Tensor]:
    return {key.replace(".attn.", "."): value for key, value in pipe.transformer.state_dict().items()}


def wan_name(key: str) -> str:
    """diffusers' name for a weight of Wan's VAE -> Wan's own."""
    key = re.sub(r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}", key)
    key = re.sub(r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}", key)
    names = {
        "down_blocks": "downsamples",
        "mid_block.resnets.0": "middle.0",
        "mid_block.attentions.0": "middle.1",
        "mid_block.resnets.1": "middle.2",
        ".norm1": ".residual.0",
        ".conv1": ".residual.2",
        ".norm2": ".residual.3",
        ".conv2": ".residual.6",
        "conv_shortcut": "shortcut",
        "conv_in": "conv1",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
    }
    for ours, theirs in names.items():
        key = key.replace(ours, theirs)
    return key


def save_original(pipe: Any, folder: Path) -> None:
    """The layout of the original repository."""
    for part in ("transformer", "vae"):
        (folder / part).mkdir(parents=True)
    torch.save(_original_dit(pipe), folder / "transformer/transformer.pth")
    torch.save({wan_name(key): value for key, value in pipe.vae.state_dict().items()}, folder / "vae/Wan2.1_VAE.pth")
    for part in (pipe.text_encoder, pipe.tokenizer, pipe.processor.image_processor):
        part.save_pretrained(folder / "JoyAI-Image-Und")
    (folder / "infer_config.py").write_text("raise SystemExit('this file is code, and must not be run')\n")


def _posterior_mean(module: Any, inputs: Any, moments: Tensor) -> Tensor:
    """The least log-variance that diffusers allows, so that Edit's sample of the posterior is its mean."""
    mean, log_variance = moments.chunk(2, dim=1)
    return torch.cat([mean, torch.full_like(log_variance, -30)], dim=1)


def run_upstream(
    pipe: Any, prompt: str, noise: Tensor, steps: int, pictures: Sequence[Image.Image] = (), **options: Any
) -> Tensor:
    """One picture by diffusers from noise (1, C, 1, h, w), on the original repository's schedule.

    Returns latents of that shape or, with output_type="pt", pixels (1, 3, H, W) in [0, 1].
    """
    h, w = noise.shape[3:]
    options = {"output_type": "latent", "height": 8 * h, "width": 8 * w} | options
    options |= {"prompt": prompt, "sigmas": np.linspace(1, 0, steps + 1)[:-1].tolist()}
    latent = options["output_type"] == "latent"
    if isinstance(pipe, diffusers.JoyImageEditPlusPipeline):
        out = pipe(images=list(pictures) or None, latents=noise, **options).images
        if not latent:
            return out
        patches = out[0, : h * w // 4].view(h // 2, w // 2, -1, 2, 2)
        return patches.permute(2, 0, 3, 1, 4).reshape(noise.shape)
    pipe.vae_image_processor.get_default_height_width = lambda _, height, width: (height, width)  # no snapping
    with pipe.vae.quant_conv.register_forward_hook(_posterior_mean):
        out = pipe(image=pictures[0] if pictures else None, latents=noise[:, None], **options).images
    return out[:, :, None] if latent else out
