"""Tokenizers and encoders, against transformers."""

import numpy as np
import torch
import transformers

from common.models.load import load_text_encoder
from common.models.spec import ModelSpec
from common.models.tokens import Tokenizer
from testbed import models
from tests.helpers import error, picture, prep, write_pictures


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
    encoder = load_text_encoder(ModelSpec(t5=str(tmp_path), t5_len=8), False, torch.device("cpu"), torch.float32)
    tokens = encoder.tokenize(["a red cat"])
    encoded = encoder(tokens)
    text, mask = encoded.text, encoded.mask
    expected = stock.model(tokens["t5_ids"][mask][None]).last_hidden_state[0]
    assert error(stock.model.norm(text[mask]).detach(), expected.detach()) < 1e-5


def test_tokens_equal_transformers(t5, clip):
    texts = ["a red cat", "a " * 30, "zebra", ""]
    for name, counts in ((t5, (1, 1)), (str(clip), (1, 0))):
        ours = Tokenizer(name, 12)(texts)
        stock = transformers.AutoTokenizer.from_pretrained(name)(
            texts, padding="max_length", max_length=12, truncation=True
        )
        assert (ours.ids.tolist(), ours.mask.tolist(), ours[2:]) == (stock.input_ids, stock.attention_mask, counts)


def test_teacher_features_equal_dinov2(t5, dino, tmp_path):
    shard = prep(write_pictures(tmp_path / "src", [(32, 32)]), tmp_path / "out", t5, f"--dino {dino}").shards[0]
    x = (np.asarray(picture(0, 32, 32).resize((56, 56))) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    wanted = transformers.AutoModel.from_pretrained(dino)(
        torch.tensor(x).float().permute(2, 0, 1)[None]
    ).last_hidden_state
    assert error(shard["dino"], wanted[:, 1:].detach().view(1, 1, 4, 4, 12)) < 0.02


def test_a_fingerprint_ignores_precision_and_sees_a_fine_tune(joyai):
    encoders = [
        load_text_encoder(ModelSpec(t5=str(joyai), t5_len=8), False, torch.device("cpu"), dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]
    (fingerprint,) = {encoder.fingerprint() for encoder in encoders}
    weight = encoders[0].model.layers[-1].mlp.up_proj.weight
    weight += 0.05 * weight.std() * torch.randn_like(weight)
    assert encoders[0].fingerprint() != fingerprint
