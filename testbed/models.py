"""Random-weight models of the real classes, made offline, for the tests, the benchmarks and the demo."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from common.sdxl import linfusion

WORDS = "a an the of and in on red green blue black white square circle dot cat dog photo moving left right up down"
# Channels, layers a block, transformer depths, heads, text width and the VAE's channels.
SDXL_SIZES: dict[str, tuple[Any, ...]] = {
    "tiny": ((16, 32, 32), 1, (1, 1, 1), (1, 2, 2), 32, (8, 8, 16, 16)),
    "small": ((32, 64, 128), 2, (1, 2, 4), (1, 2, 4), 128, (16, 32, 32, 32)),
    "full": ((320, 640, 1280), 2, (1, 2, 10), (5, 10, 20), 2048, (128, 256, 512, 512)),
}


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def word_tokenizer(words: str = WORDS) -> Any:
    """One token for each of `words`, closed by </s> as T5's are."""
    vocabulary = {word: i for i, word in enumerate(["<pad>", "</s>", "<unk>", *words.split()])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def save_t5(folder: Path, width: int = 32, layers: int = 1, words: str = WORDS) -> str:
    """Width 768 with 12 layers is the encoder of flan-t5-base."""
    torch.manual_seed(0)
    shape = {"d_model": width, "d_ff": width * 8 // 3, "num_layers": layers, "num_heads": max(width // 64, 1)}
    config = transformers.T5Config(vocab_size=64, feed_forward_proj="gated-gelu", **shape)
    transformers.T5EncoderModel(config).save_pretrained(folder)
    word_tokenizer(words).save_pretrained(folder)
    return str(folder)


def clip_tokenizer() -> Any:
    """One token for each character."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab={t: i for i, t in enumerate(tokens)}, merges=[], model_max_length=77)


def clip_config(width: int, pooled: int) -> Any:
    ids = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.CLIPTextConfig(projection_dim=pooled, **ids, **shape)


def sdxl_unet(size: str, **changes: Any) -> Any:
    channels, layers, depths, heads, text, _ = SDXL_SIZES[size]
    pooled, time_ids = (1280, 256) if size == "full" else (text // 2, 8)
    config = dict(
        sample_size=128 if size == "full" else 16,
        block_out_channels=channels,
        layers_per_block=layers,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=depths,
        attention_head_dim=heads,
        norm_num_groups=32 if size == "full" else 8,
        cross_attention_dim=text,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=time_ids,
        projection_class_embeddings_input_dim=pooled + 6 * time_ids,
    )
    return diffusers.UNet2DConditionModel(**config | changes).eval()


def sdxl_vae(size: str, **changes: Any) -> Any:
    config = {
        "block_out_channels": SDXL_SIZES[size][5],
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2 if size == "full" else 1,
        "norm_num_groups": 32 if size == "full" else 4,
        "sample_size": 1024 if size == "full" else 128,
        "scaling_factor": 0.13025,
    }
    return diffusers.AutoencoderKL(**config | changes).eval()


def sdxl(size: str) -> Any:
    """A StableDiffusionXLPipeline. "full" has SDXL's UNet and VAE, with two-layer text encoders."""
    torch.manual_seed(0)
    text = SDXL_SIZES[size][4]
    pooled = 1280 if size == "full" else text // 2
    pipe = diffusers.StableDiffusionXLPipeline(
        unet=sdxl_unet(size),
        vae=sdxl_vae(size),
        text_encoder=transformers.CLIPTextModel(clip_config(text - pooled, pooled)).eval(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip_config(pooled, pooled)).eval(),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        scheduler=diffusers.EulerDiscreteScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            timestep_spacing="leading",
            steps_offset=1,
        ),
        add_watermarker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sdxl_refiner() -> Any:
    """A tiny StableDiffusionXLImg2ImgPipeline of the refiner's shape: four levels, one encoder and five sizes."""
    parts = sdxl("tiny").components | {"text_encoder": None, "tokenizer": None}
    parts["unet"] = sdxl_unet(
        "tiny",
        block_out_channels=(16, 32, 32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=16,
        projection_class_embeddings_input_dim=16 + 5 * 8,
    )
    how = {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False, "add_watermarker": False}
    return diffusers.StableDiffusionXLImg2ImgPipeline(**parts, **how)


def controlnet(small: bool = False) -> Any:
    """For the tiny SDXL, with no layer at zero. A `small` one has no attention, like diffusers' own."""
    plain = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D",) * 3}
    unet = sdxl_unet("tiny", **plain | {"mid_block_type": "UNetMidBlock2D"} if small else {})
    net = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 8, 8))
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return net.eval()


def add_linfusion(unet: Any, hidden: int | None = None, folder: Path | None = None) -> None:
    """Gives every self-attention random LinFusion networks, and saves them in the published format."""
    modules = [(name, module) for name, module in unet.named_modules() if name.endswith("attn1")]
    for _, module in modules:
        linfusion.convert(module, hidden)
    if folder:
        folder.mkdir(parents=True)
        entries = [
            {"module_name": name, "dim_n": m.to_q.in_features, "heads": m.heads, "projection_mid_dim": hidden}
            for name, m in modules
        ]
        (folder / "config.json").write_text(json.dumps({"modules_list": entries}))
        weights = {f"{i}.{key}": value for i, (_, m) in enumerate(modules) for key, value in m.state_dict().items()}
        save_file(weights, folder / linfusion.WEIGHTS)
