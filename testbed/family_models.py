"""The published families with random weights, as diffusers' own pipelines with the published schedulers."""

import re
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

from common.models.families.wan import NEGATIVE_PROMPT
from common.models.picture_text import PICTURE
from testbed import joyai_models, models

TEXT_WIDTH = 32
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def _t5(kind: str) -> Any:
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=64, d_model=TEXT_WIDTH, d_ff=32, num_layers=1, num_heads=1
    )
    return getattr(transformers, f"{kind}EncoderModel")(config)


def _finish(pipe: Any) -> Any:
    """As initialised, the text and the timestep would barely reach the output."""
    for part in filter(None, map(pipe.components.get, ("transformer", "transformer_2"))):
        for parameter in part.parameters():
            parameter.data += torch.randn_like(parameter) * 0.05
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def flux(dev: bool = True, **shape: Any) -> Any:
    torch.manual_seed(0)
    fields = {"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (4, 6, 6)} | HEADS | shape
    transformer = diffusers.FluxTransformer2DModel(
        joint_attention_dim=TEXT_WIDTH, pooled_projection_dim=24, guidance_embeds=dev, **fields
    )
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae=models.sdxl_vae("tiny", scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.CLIPTextModel(models.clip_config(24, 16)),
        tokenizer=models.clip_tokenizer(),
        text_encoder_2=_t5("T5"),
        tokenizer_2=models.word_tokenizer(),
        transformer=transformer,
    )
    return _finish(pipe)


def full_size_flux(t5_layers: int = 24) -> Any:
    """FLUX.1 dev's shapes, in bf16 on the default device. The weights are as initialised, which keeps it stable."""
    torch.manual_seed(0)
    t5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    clip = models.clip_config(768, 768)
    clip.update({"intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12})
    latents = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
    with models.default_dtype(torch.bfloat16):
        pipe = diffusers.FluxPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
            vae=models.sdxl_vae("full", scaling_factor=0.3611, shift_factor=0.1159, **latents),
            text_encoder=transformers.CLIPTextModel(clip).eval(),
            tokenizer=models.clip_tokenizer(),
            text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(num_layers=t5_layers, **t5)).eval(),
            tokenizer_2=models.word_tokenizer(),
            transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True).eval(),
        )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def kontext() -> Any:
    return _finish(diffusers.FluxKontextPipeline(**flux().components))


def qwen_image(kind: str = "", **shape: Any) -> Any:
    """kind: "Edit" or "EditPlus", for those pipelines."""
    torch.manual_seed(0)
    pipeline = getattr(diffusers, f"QwenImage{kind}Pipeline")
    template = pipeline(*[None] * (6 if kind else 5)).prompt_template_encode
    texts = [*re.split(r"<\|\w+\|>|{}", template), f" {models.WORDS}", *models.WORDS.split()]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator([texts], 1000, show_progress=False)
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<|im_start|>", "<|im_end|>", *(PICTURE if kind else ())]}
    )
    text = {"vocab_size": len(tokenizer), "hidden_size": TEXT_WIDTH, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": TEXT_WIDTH}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id") if kind else ()
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(list(PICTURE))))
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | rope, vision_config={**vision, "fullatt_block_indexes": []}, **ids
    )
    schedule = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    pipe = pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **schedule),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=2, num_res_blocks=1),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        transformer=diffusers.QwenImageTransformer2DModel(
            num_layers=2, joint_attention_dim=TEXT_WIDTH, axes_dims_rope=(4, 6, 6), **HEADS, **shape
        ),
        **({"processor": qwen_processor(tokenizer)} if kind else {}),
    )
    if kind:
        for parameter in pipe.text_encoder.parameters():  # so that the pictures' positions show
            parameter.data += torch.randn_like(parameter) * 0.1
        mark_pictures(pipe.text_encoder)
    return _finish(pipe)


def qwen_processor(tokenizer: Any) -> Any:
    size = {"shortest_edge": 56**2, "longest_edge": 3584**2}
    return joyai_models.PictureProcessor(transformers.Qwen2VLImageProcessorPil(size=size), tokenizer)


def mark_pictures(encoder: Any) -> None:
    """Passes on what Qwen's editing pipelines drop, and transformers 5 needs (huggingface/diffusers#14194)."""

    def mark(_: Any, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {"mm_token_type_ids": (kwargs["input_ids"] == encoder.config.image_token_id).int()}

    encoder.register_forward_pre_hook(mark, with_kwargs=True)


def wan(**shape: Any) -> Any:
    torch.manual_seed(0)
    schedule = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    fields = {"num_layers": 2, "ffn_dim": 64} | HEADS | shape
    pipe = diffusers.WanPipeline(
        scheduler=diffusers.UniPCMultistepScheduler(**schedule),
        vae=diffusers.AutoencoderKLWan(base_dim=2, num_res_blocks=1),
        text_encoder=_t5("UMT5"),
        tokenizer=models.word_tokenizer(),
        transformer=diffusers.WanTransformer3DModel(text_dim=TEXT_WIDTH, **fields),
    )
    return _finish(pipe)


def wan_22(from_picture: bool = False) -> Any:
    """A14B, with its two experts."""
    parts = wan(in_channels=36 if from_picture else 16).components
    parts["transformer_2"] = diffusers.WanTransformer3DModel.from_config(parts["transformer"].config)
    kind = diffusers.WanImageToVideoPipeline if from_picture else diffusers.WanPipeline
    return _finish(kind(**parts, boundary_ratio=0.9 if from_picture else 0.875))


def wan_from_picture(**shape: Any) -> Any:
    """Wan 2.1's, with its CLIP."""
    parts = wan(in_channels=36, image_dim=24, added_kv_proj_dim=32, **shape).components
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes)
    parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config)
    parts["image_processor"] = transformers.CLIPImageProcessorPil(
        size={"height": 32, "width": 32}, do_center_crop=False
    )
    return _finish(diffusers.WanImageToVideoPipeline(**parts))


def wan_5b() -> Any:
    parts = wan(in_channels=6, out_channels=6).components
    shape = {"base_dim": 4, "decoder_base_dim": 4, "z_dim": 6, "num_res_blocks": 1, "is_residual": True}
    patches = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    parts["vae"] = diffusers.AutoencoderKLWan(latents_mean=[0.1] * 6, latents_std=[0.7] * 6, **shape, **patches)
    parts["scheduler"] = type(parts["scheduler"]).from_config(parts["scheduler"].config, flow_shift=5.0)
    return _finish(diffusers.WanPipeline(**parts, expand_timesteps=True))


def _qwen3(layers: int) -> dict[str, Any]:
    """Returns a text encoder, and a tokenizer whose chat template has Qwen3's shape."""
    texts = ["user\n", "assistant\n", "\n\n", f" {models.WORDS}", *models.WORDS.split()]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator([texts], 1000, show_progress=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (
        "{{ '<|im_start|>user\n' + messages[0].content + '<|im_end|>\n<|im_start|>assistant\n' }}"
        "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}"
    )
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": layers}
    config = transformers.Qwen3Config(num_attention_heads=1, num_key_value_heads=1, head_dim=8, **sizes)
    return {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": tokenizer}


def z_image(turbo: bool = False) -> Any:
    torch.manual_seed(0)
    shape = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1, "axes_dims": [4, 6, 6]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=16, **shape)
    for filler in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(filler)
    pipe = diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if turbo else 6.0),
        vae=models.sdxl_vae("tiny", scaling_factor=0.3611, shift_factor=0.1159),
        transformer=transformer,
        **_qwen3(3),
    )
    return _finish(pipe)


def klein(distilled: bool = False) -> Any:
    """Its encoder has 28 layers, since the pipeline reads the states after the 27th."""
    torch.manual_seed(0)
    shape = {"num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": False} | HEADS
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8,) * 4, layers_per_block=1, latent_channels=4, norm_num_groups=4
    )
    vae.bn.running_mean.normal_(std=0.1)
    vae.bn.running_var.uniform_(0.5, 2)
    pipe = diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        transformer=diffusers.Flux2Transformer2DModel(in_channels=16, joint_attention_dim=48, **shape),
        is_distilled=distilled,
        **_qwen3(28),
    )
    return _finish(pipe)


FAMILIES: dict[str, Callable[..., Any]] = {
    "flux": flux,
    "qwen-image": qwen_image,
    "wan": wan,
    "z-image": z_image,
    "klein": klein,
}
DISTILLED = {"schnell": lambda: flux(dev=False), "turbo": lambda: z_image(True), "distilled-klein": lambda: klein(True)}
MAKERS: dict[str, Callable[..., Any]] = FAMILIES | DISTILLED
RELATIVES: dict[str, Callable[..., Any]] = {  # they take references, or have two experts
    "kontext": kontext,
    "qwen-edit": lambda: qwen_image("Edit"),
    "qwen-2511": lambda: qwen_image("EditPlus", zero_cond_t=True),
    "wan-i2v": wan_from_picture,
    "wan-5b": wan_5b,
    "a14b": wan_22,
    "a14b-i2v": lambda: wan_22(from_picture=True),
}


def _with_makers_shift(pipe: Any) -> Any:
    """diffusers' copies of Wan have a shift of 3, which its makers use only for 2.1's image to video."""
    config, options = pipe.scheduler.config, dict(pipe.config)
    key, is_21_from_picture = (
        "flow_shift" if "flow_shift" in config else "shift",
        options.get("image_encoder", [None])[0],
    )
    if config[key] != 3 or is_21_from_picture:
        return pipe
    scheduler = type(pipe.scheduler).from_config(config, **{key: 12.0 if options["boundary_ratio"] == 0.875 else 5.0})
    return _like(pipe, type(pipe), scheduler=scheduler)


def _like(pipe: Any, kind: type, **changes: Any) -> Any:
    options = {name: pipe.config[name] for name in ("boundary_ratio", "expand_timesteps")}
    pipe = kind(**pipe.components | options | changes)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run_upstream(pipe: Any, prompt: str, seed: int, shape: tuple[int, int, int], output: str, **options: Any) -> Any:
    """Latents (C, T, H, W), or pixels in [-1, 1] for the output "pt". Called as each one's model card calls it."""
    frames, height, width = shape
    options = {"height": height, "width": width, "generator": torch.Generator().manual_seed(seed)} | options
    if isinstance(pipe, diffusers.WanPipeline | diffusers.WanImageToVideoPipeline):
        options = {"negative_prompt": NEGATIVE_PROMPT} | options
        pipe = _with_makers_shift(_like(pipe, diffusers.WanImageToVideoPipeline) if "image" in options else pipe)
        (result,) = pipe(prompt=prompt, num_frames=frames, output_type=output, **options).frames
        return result if output == "latent" else 2 * result.transpose(0, 1) - 1
    if isinstance(pipe, diffusers.FluxKontextPipeline):
        options["max_area"] = height * width
    if type(pipe).__name__.startswith("Qwen"):
        options = {"negative_prompt": " ", "true_cfg_scale": options.pop("guidance_scale", 4.0)} | options
    result = pipe(prompt=prompt, output_type=output, **options).images
    if output == "latent" and isinstance(pipe, diffusers.ZImagePipeline):
        return result[0, :, None]
    if output == "latent" and isinstance(pipe, diffusers.Flux2KleinPipeline):  # which gives the VAE's own latents
        return pipe.vae.bn(pipe._patchify_latents(result))[0, :, None]
    if output == "latent":
        return pipe._unpack_latents(result, height, width, 8).reshape(-1, 1, height // 8, width // 8)
    return 2 * result[0, :, None] - 1
