"""Other trainers' LoRAs for the published families, against the change that each means, made to the stock model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import export_model
from common.errors import UserError
from common.models.adapter_files import read_adapter
from common.models.families import FLUX, JOYAI
from common.models.load import open_model
from common.models.lora import Merger
from common.sampling import load_pipeline
from testbed.family_models import MAKERS, run_upstream
from tests.helpers import call, error, seeded


class Trainer:
    """Makes a LoRA's tensors, and changes the stock model's parameters as they say."""

    def __init__(self):
        self.tensors = {}

    def low_rank(self, name, *layers, halves=("lora_down", "lora_up"), swapped=False):
        rows = [len(layer.weight) for layer in layers]
        up, down = torch.randn(sum(rows), 2) / 4, torch.randn(2, *layers[0].weight.shape[1:]) / 4
        self.tensors |= {f"{name}.{halves[0]}.weight": down, f"{name}.{halves[1]}.weight": up}
        change = up @ down.flatten(1)
        for layer, part in zip(layers, (torch.cat(change.chunk(2)[::-1]) if swapped else change).split(rows)):
            layer.weight.data += part.view_as(layer.weight)

    def difference(self, key, parameter):
        self.tensors[key] = torch.randn_like(parameter) / 4
        parameter.data += self.tensors[key]


def few_step_wan(stock, trainer):
    model, block = stock.transformer, stock.transformer.blocks[1]
    ends = model.condition_embedder
    layers = {"head.head": model.proj_out, "time_projection.1": ends.time_proj, "blocks.1.ffn.2": block.ffn.net[2]}
    layers |= {"time_embedding.0": ends.time_embedder.linear_1, "text_embedding.2": ends.text_embedder.linear_2}
    for name, layer in layers.items():
        trainer.low_rank(f"diffusion_model.{name}", layer)
        trainer.difference(f"diffusion_model.{name}.diff_b", layer.bias)
    for key, parameter in {
        "blocks.1.norm3.diff": block.norm2.weight,
        "blocks.1.norm3.diff_b": block.norm2.bias,
        "blocks.1.cross_attn.norm_q.diff": block.attn2.norm_q.weight,
        "blocks.1.self_attn.v.diff_b": block.attn1.to_v.bias,
        "blocks.1.diff_m": block.scale_shift_table,
        "head.modulation.diff": model.scale_shift_table,
        "patch_embedding.diff": model.patch_embedding.weight,
    }.items():
        trainer.difference(f"diffusion_model.{key}", parameter)


def flux_outside_its_blocks(stock, trainer):
    model, attention = stock.transformer, stock.transformer.transformer_blocks[0].attn
    trainer.low_rank("lora_unet_final_layer_adaLN_modulation_1", model.norm_out.linear, swapped=True)
    trainer.low_rank("lora_unet_guidance_in_in_layer", model.time_text_embed.guidance_embedder.linear_1)
    trainer.low_rank("lora_unet_vector_in_out_layer", model.time_text_embed.text_embedder.linear_2)
    trainer.difference(
        "diffusion_model.double_blocks.0.txt_attn.norm.key_norm.scale.diff", attention.norm_added_k.weight
    )
    attention.norm_q.weight.data = trainer.tensors["double_blocks.0.img_attn.norm.query_norm.scale"] = torch.rand(16)


def xlabs(stock, trainer):
    double, single = stock.transformer.transformer_blocks[0].attn, stock.transformer.single_transformer_blocks[1]
    for name, layers in {
        "double_blocks.0.processor.qkv_lora1": [double.to_q, double.to_k, double.to_v],
        "double_blocks.0.processor.qkv_lora2": [double.add_q_proj, double.add_k_proj, double.add_v_proj],
        "double_blocks.0.processor.proj_lora1": [double.to_out[0]],
        "double_blocks.0.processor.proj_lora2": [double.to_add_out],
        "single_blocks.1.processor.qkv_lora": [single.attn.to_q, single.attn.to_k, single.attn.to_v],
        "single_blocks.1.processor.proj_lora": [single.proj_out],
    }.items():
        trainer.low_rank(name, *layers, halves=("down", "up"))


def flux_encoders(stock, trainer):
    attention, clip = stock.text_encoder_2.encoder.block[0].layer[0].SelfAttention, stock.text_encoder.encoder.layers[0]
    trainer.low_rank("lora_te2_encoder_block_0_layer_0_SelfAttention_q", attention.q)
    trainer.low_rank("lora_te3_encoder_block_0_layer_0_SelfAttention_v", attention.v)
    trainer.low_rank("text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.o", attention.o)
    trainer.low_rank("text_encoder.text_model.encoder.layers.0.mlp.fc2", clip.mlp.fc2)


def qwens_encoder(stock, trainer):
    layer = stock.text_encoder.model.language_model.layers[0]
    trainer.low_rank("lora_te_model_layers_0_self_attn_v_proj", layer.self_attn.v_proj)


def klein_outside_its_blocks(stock, trainer):
    model = stock.transformer
    trainer.low_rank("diffusion_model.final_layer.adaLN_modulation.1", model.norm_out.linear, swapped=True)
    trainer.low_rank("diffusion_model.single_stream_modulation.lin", model.single_stream_modulation.linear)


def z_image_outside_its_blocks(stock, trainer):
    final = stock.transformer.all_final_layer["2-1"]
    trainer.low_rank("diffusion_model.final_layer.adaLN_modulation.1", final.adaLN_modulation[1])
    trainer.difference(
        "diffusion_model.layers.0.attention.q_norm.diff", stock.transformer.layers[0].attention.norm_q.weight
    )


CASES = [("wan", few_step_wan), ("qwen-image", qwens_encoder), ("z-image", z_image_outside_its_blocks)]
CASES += [("klein", klein_outside_its_blocks), *(("flux", f) for f in (flux_outside_its_blocks, xlabs, flux_encoders))]


@pytest.mark.parametrize(("name", "train"), CASES)
def test_every_tensor_is_applied_as_its_trainer_meant(name, train, families, tmp_path):
    stock, trainer, job = MAKERS[name](), Trainer(), ("a red cat", [0], (1, 32, 32), 2)
    train(stock, trainer)
    save_file(trainer.tensors, tmp_path / "a.safetensors")
    expected = run_upstream(stock, job[0], 0, job[2], "latent", num_inference_steps=2)
    assert error(load_pipeline(families(name), lora=tmp_path / "a.safetensors").denoise(*job)[0], expected) < 1e-5
    if train is flux_encoders:
        call(export_model, f"--model {families(name)} --lora {tmp_path}/a.safetensors --dtype fp32 --out {tmp_path}/e")
        assert error(load_pipeline(tmp_path / "e").denoise(*job)[0], expected) < 1e-5


@given(st.integers(0, 7), st.integers(1, 8), st.booleans())
def test_any_rows_of_the_layer_whose_halves_swap(start, count, dora):
    weight, up, down, lengths = (torch.randn(shape, generator=seeded()) for shape in [(8, 3), (8, 2), (2, 3), (8, 1)])
    parts = {"lora_up.weight": up, "lora_down.weight": down} | ({"dora_scale": lengths} if dora else {})
    adapter = read_adapter({f"final_layer.adaLN_modulation.1.{key}": value for key, value in parts.items()})
    theirs = torch.cat([weight[4:], weight[:4]]) + up @ down
    theirs = theirs * lengths / theirs.norm(dim=1, keepdim=True) if dora else theirs
    merger, rows = (
        Merger([(adapter, 1)], {"norm_out.linear.weight": (8, 3)}, FLUX.original_names),
        slice(start, start + count),
    )
    found = merger.read(lambda _, rows: weight[rows], "norm_out.linear.weight", rows, "cpu")
    assert error(found, torch.cat([theirs[4:], theirs[:4]])[rows]) < 1e-5


@pytest.mark.parametrize(
    ("layer", "down", "cause"),
    [
        ("img_in", torch.ones(2, 32), "is a Control LoRA"),
        ("txt_in", torch.ones(2, 33), "use one made for this model"),
        ("txt_in", torch.full((2, 32), torch.nan), "it is damaged"),
        ("blocks.0.cross_attn.k_img", torch.ones(2, 32), "was made for Wan 2.1's image to video"),
        ("a_new_spelling", torch.ones(2, 32), "or has names that can't be read here"),
    ],
)
def test_only_another_shape_is_blamed_on_another_model(layer, down, cause, families, tmp_path):
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": torch.ones(32, 2)}, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=cause) as caught:
        open_model(families("flux"), lora=[tmp_path / "a.safetensors"]).weights.digest(None)
    assert ("made for this model" in str(caught.value)) == ("use one" in cause)


def test_an_update_counts_once_and_nothing_is_dropped():
    def merged(tensors):
        merger = Merger([(read_adapter(tensors), 1)], {"a.weight": (4, 4)}, ())
        return merger.read(lambda *_: torch.zeros(4, 4), "a.weight", slice(None), "cpu")

    assert merged({f"{prefix}a.diff": torch.ones(4, 4) for prefix in ("transformer.", "lora_unet__")}).mean() == 1
    whole = {"a.lokr_w1": torch.ones(2, 2), "a.lokr_w2": torch.ones(2, 2), "a.alpha": torch.tensor(1e10).half()}
    assert merged(whole).mean() == 1
    with pytest.raises(UserError, match="brings an embedding for 'sks'"):
        merged(whole | {"bundle_emb.sks.t5": torch.ones(1, 4)})


def test_joyais_loras_have_comfyuis_names_and_the_old_ones_still_load(joyai, tmp_path):
    stored = load_file(joyai / "transformer/diffusion_pytorch_model.safetensors")  # ComfyUI has diffusers' names
    plain = open_model(joyai).weights
    layers = [key.removesuffix(".weight") for key, shape in plain.shapes.items() if len(shape) == 2 and "blocks" in key]
    assert layers and all(f"{JOYAI.lora_name(layer).split('diffusion_model.')[1]}.weight" in stored for layer in layers)
    layer = "double_blocks.0.img_attn_qkv"
    rows, columns = plain.shapes[f"{layer}.weight"]
    for name in (JOYAI.lora_name(layer), f"transformer.{layer}"):
        halves = {f"{name}.lora_A.weight": torch.ones(1, columns), f"{name}.lora_B.weight": torch.ones(rows, 1)}
        save_file(halves, tmp_path / "a.safetensors")
        merged, row = open_model(joyai, lora=[tmp_path / "a.safetensors"]).weights, (f"{layer}.weight", slice(1))
        assert error(merged.read(*row), plain.read(*row) + 1) < 1e-6
