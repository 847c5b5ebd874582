"""Text encoders in single files, as ComfyUI and llama.cpp keep them: which a file holds, and loading one."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError, loading
from . import hub
from .key_names import VAE_PREFIXES, Renamed, Rule, rules, shapes_of, within_blocks
from .stored import peek
from .tensor_files import open_tensors

# Keys that tell the parts of a checkpoint, by the spec's field for each. "t5" is any text encoder but CLIP.
MARKS = {
    "t5": r"(^|\.)(shared|embed_tokens|token_embd)\.weight$|^token_embedding\.weight$",
    "clip": r"embeddings\.token_embedding\.weight$",
    "vision": r"embeddings\.patch_embedding\.weight$",
    "vae": f"^({'|'.join(map(re.escape, VAE_PREFIXES))})",
}
# Heads, vision towers, T5's decoder, copies of tied weights and tokenizers.
UNREAD = (
    r"(^|\.)(lm_head|output|visual|vision_model|decoder|dec|embed_tokens|(text|visual)_projection)(\.|$)"
    r"|logit_scale|position_ids|inv_freq|spiece_model"
)

T5_IN_GGUF = {
    **{f"layer.0.SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi(?:_1)?": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
    "layer.1.layer_norm": "ffn_norm",
}
T5_OF_WAN = {
    **{f"layer.0.SelfAttention.{part}": f"attn.{part}" for part in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.layer_norm": "norm1",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
    "layer.1.layer_norm": "norm2",
}
T5_NAMES = (
    *within_blocks("encoder.block", "enc.blk", T5_IN_GGUF),
    *within_blocks("encoder.block", "blocks", T5_OF_WAN),
    *(Rule("shared", name) for name in ("encoder.embed_tokens", "token_embd", "token_embedding")),
    *(Rule("encoder.final_layer_norm", name) for name in ("enc.output_norm", "norm")),
)

NESTING = r"(?:model\.)?(?:language_model\.)?"  # around a decoder model's layers, by transformers' class and version
DECODER_NAMES = (
    *(Rule(rf"{NESTING}(?!visual|lm_head)(.+)", rf"{outer}\1") for outer in ("model.", "model.language_model.")),
    *(Rule(r"(?:model\.)?(visual\..+)", rf"{outer}\1") for outer in ("", "model.")),
)
QWEN_LAYERS = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
# These are for Qwen alone, since llama.cpp reorders or shifts the weights of other decoder models.
QWEN_IN_GGUF = (
    *within_blocks(f"{NESTING}layers", "blk", QWEN_LAYERS),
    *rules({f"{NESTING}embed_tokens": "token_embd", f"{NESTING}norm": "output_norm", "lm_head": "output"}),
)


def parts_in(name: str, usual: str | None = None) -> list[str]:
    """Returns which of MARKS a file holds, without fetching it. `usual` is taken if that hides it."""
    if not hub.is_weights_file(name):
        cure = "give a .safetensors or .gguf file, or give a folder or a repository as --t5 or --clip"
        raise UserError(f"'{name}' is no single file: {cure}")
    hub.check_exists(name)
    with loading("file", name):
        keys = peek(name)
    if not keys:
        return [usual] if usual else []
    parts = [part for part, mark in MARKS.items() if any(re.search(mark, key) for key in keys)]
    return parts if parts == ["vision"] else [part for part in parts if part != "vision"]  # else a text encoder's own


def _names(kind: str) -> tuple[Rule, ...]:
    if kind.endswith("t5"):
        return T5_NAMES
    return DECODER_NAMES + (QWEN_IN_GGUF if kind.startswith("qwen") else ())


def load(build: Callable[..., Any], config: Any, name: str, dtype: torch.dtype) -> Any:
    """Returns `build(config, dtype=dtype)` with the weights of a file, which are read one at a time."""
    from accelerate import init_empty_weights

    with loading("text encoder", name, "--text-encoder"):
        file = open_tensors(Path(hub.locate(name)))
    if not any(re.search(r"(^|\.)(lm_head|output)\.weight$", key) for key in file.shapes):
        config.tie_word_embeddings = True  # ComfyUI leaves out the head, which an export must have and nothing runs
    with init_empty_weights(include_buffers=False):
        model = build(config, dtype=dtype)
    model.tie_weights()
    tensors = Renamed([file], shapes_of(model), _names(config.model_type), UNREAD)
    tensors.check(name, f"model's {type(model).__name__}")
    for key, parameter in model.named_parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(tensors.read(key).to(dtype), requires_grad=False))
    return model.eval()
