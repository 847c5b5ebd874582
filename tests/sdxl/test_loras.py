"""LoRAs and their relatives, against the forward passes of the libraries that train them."""

import copy
import shutil

import diffusers
import lycoris
import peft
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from safetensors.torch import load_file, save_file

from common.errors import UserError
from common.runtime.hashes import hash_tensors
from common.sdxl.load import hash_before_own_merge, load_sdxl
from common.sdxl.lora import _original_name
from common.sdxl.pipeline import SDXLPipeline
from testbed import models
from tests.helpers import LDM_UNET, error, rename, seeded, write_lora

TO_Q = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


@torch.no_grad()
def outputs(pipe):
    g = seeded()
    extra = {"text_embeds": torch.randn(1, 16, generator=g), "time_ids": torch.ones(1, 6)}
    x, text, ids = torch.randn(1, 4, 8, 8, generator=g), torch.randn(1, 3, 32, generator=g), torch.tensor([[5, 9, 513]])
    return [pipe.unet(x, 500, text, added_cond_kwargs=extra)[0], pipe.text_encoder(ids)[0], pipe.text_encoder_2(ids)[0]]


def check(found, trained, sdxl, changed=(0, 1, 2)):
    for i, (ours, theirs, base) in enumerate(zip(outputs(found), outputs(trained), outputs(load_sdxl(sdxl)))):
        assert error(ours, theirs) < 2e-5 and (error(base, theirs) > 0.01) == (i in changed), i


def train(parameters):
    torch.manual_seed(1)
    for parameter in parameters:
        parameter.data += 0.1 * torch.randn_like(parameter)


LYCORIS = {
    "locon": {},
    "locon, tucker, rank-stabilised, norms": {"use_tucker": True, "rs_lora": True, "train_norm": True},
    "locon, dora on inputs": {"dora_wd": True, "wd_on_output": False},
    "locon, dora on outputs": {"dora_wd": True, "wd_on_output": True},
    "loha": {},
    "loha, tucker, dora": {"use_tucker": True, "dora_wd": True},
    "lokr": {"factor": 2},
    "lokr, both, tucker": {"decompose_both": True, "use_tucker": True, "linear_dim": 1, "conv_dim": 1},
    "lokr, full": {"full_matrix": True},
}


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_under_kohyas_names(kind, sdxl, tmp_path):
    trained, tensors = load_sdxl(sdxl), {}
    how = {"linear_dim": 2, "linear_alpha": 3, "conv_dim": 3, "conv_alpha": 1, "algo": kind.partition(",")[0]}
    prefixes = {"unet": "lora_unet_", "text_encoder": "lora_te1_text_model_", "text_encoder_2": "lora_te2_"}
    for component, prefix in prefixes.items():
        model = getattr(trained, component)
        names = {f"lycoris_{name}".replace(".", "_"): name for name, _ in model.named_modules()}
        network = lycoris.create_lycoris(model, 1.0, **how | LYCORIS[kind])
        network.apply_to()
        train(network.parameters())
        for key, value in network.state_dict().items():
            layer, _, part = key.partition(".")
            name = rename(names[layer], LDM_UNET) if component == "unet" else names[layer]
            tensors[f"{prefix}{name.replace('.', '_')}.{part}"] = value.detach().contiguous()
    assert {"lora_unet_input_blocks_2_0_op.alpha", "lora_unet_label_emb_0_0.alpha"} < set(tensors)
    save_file(tensors, tmp_path / "a.safetensors")
    check(load_sdxl(sdxl, lora=[f"{tmp_path}/a.safetensors"]), trained, sdxl)


def test_stabilitys_names_at_full_size_are_those_that_diffusers_converts():
    with torch.device("meta"):
        full = models.sdxl_unet("full")
    for unet in (full, models.sdxl_refiner().unet):
        keys = {}
        for key in unet.state_dict():
            layer, _, part = key.rpartition(".")
            keys[f"model.diffusion_model.{_original_name(unet, layer)}.{part}"] = key
        assert convert_ldm_unet_checkpoint(keys, unet.config) == {key: key for key in unet.state_dict()}


TARGETS = ["to_q", "to_out.0", "conv1", "conv_shortcut", "conv", "q_proj", "fc2"]
PATTERNS = {"rank_pattern": {"to_q": 4}, "alpha_pattern": {r"mid_block.*conv1": 9, "fc2": 1}}
PEFT = {
    "patterns": peft.LoraConfig(r=2, lora_alpha=3, target_modules=[*TARGETS, "token_embedding"], **PATTERNS),
    "dora, rank-stabilised": peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS, use_dora=True, use_rslora=True),
    "bias": peft.LoraConfig(r=2, lora_alpha=3, target_modules=["to_out.0", "fc2"], lora_bias=True),
    "loha": peft.LoHaConfig(r=2, alpha=3, target_modules=TARGETS, use_effective_conv2d=True, **PATTERNS),
    "lokr": peft.LoKrConfig(r=2, alpha=3, target_modules=TARGETS, **PATTERNS),
}


@pytest.mark.parametrize("kind", PEFT)
def test_peft_adapters_in_a_folder_for_each_model(kind, sdxl, tmp_path):
    trained = load_sdxl(sdxl)
    for component in ("unet", "text_encoder_2"):
        model = peft.get_peft_model(getattr(trained, component), copy.deepcopy(PEFT[kind])).eval()
        train(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.save_pretrained(tmp_path / component, save_embedding_layers=False)
    check(load_sdxl(sdxl, lora=[str(tmp_path)]), trained, sdxl, changed=(0, 2))
    alone = (tmp_path / "unet").rename(tmp_path / "mine")
    assert error(outputs(load_sdxl(sdxl, lora=[str(alone)]))[0], outputs(trained)[0]) < 2e-5


def test_what_diffusers_trainers_save(sdxl, tmp_path):
    trained, parts = load_sdxl(sdxl), {}
    for component in ("unet", "text_encoder", "text_encoder_2"):
        model, config = getattr(trained, component), peft.LoraConfig(r=2, lora_alpha=5, target_modules=TARGETS)
        model.add_adapter(config)
        train(parameter for name, parameter in model.named_parameters() if "lora" in name)
        state = diffusers.utils.convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(model))
        parts |= {f"{component}_lora_layers": state, f"{component}_lora_adapter_metadata": config.to_dict()}
    trained.save_lora_weights(tmp_path, **parts)
    check(load_sdxl(sdxl, lora=[str(tmp_path)]), trained, sdxl)


def test_early_spellings_and_an_alpha_for_each_layer(sdxl, tmp_path):
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1"
    layers = {  # the key's form, the model, its layer, the rank and alpha
        f"unet.{attention}.processor.to_out_lora.{{}}.weight": ("unet", f"{attention}.to_out.0", 2, None),
        "text_encoder.text_model.encoder.layers.0.self_attn.to_k_lora.{}.weight": (
            "text_encoder", "encoder.layers.0.self_attn.k_proj", 2, None
        ),
        f"lora_unet_{TO_Q.replace('.', '_')}.lora_{{}}.weight": ("unet", TO_Q, 3, 6.0),
        "lora_unet_middle_block_1_proj_in.lora_{}.weight": ("unet", "mid_block.attentions.0.proj_in", 5, 1.0),
    }  # fmt: skip
    base, tensors, wanted = load_sdxl(sdxl), {}, {}
    for form, (component, name, rank, alpha) in layers.items():
        weight = getattr(base, component).get_submodule(name).weight
        down, up = torch.randn(rank, weight.shape[1]).half(), torch.randn(len(weight), rank).half()
        tensors |= {form.format("down"): down, form.format("up"): up}
        tensors |= {f"{form.partition('.')[0]}.alpha": torch.tensor(alpha)} if alpha else {}
        wanted[component, name] = weight + 0.5 * (alpha or rank) / rank * up.float() @ down.float()
    torch.save(tensors, tmp_path / "old.bin")
    found = load_sdxl(sdxl, lora=[f"{tmp_path}/old.bin:0.5"])
    assert all(error(getattr(found, c).get_submodule(name).weight, x) < 1e-6 for (c, name), x in wanted.items())


def test_every_tensor_is_applied_or_named(sdxl, tmp_path):
    write_lora(good := tmp_path / "good.safetensors", TO_Q, 0)
    ones = torch.ones
    with SDXLPipeline.from_pretrained(sdxl, device="cpu") as pipe:
        before = pipe.unet.get_submodule(TO_Q).weight.clone()
        for extra, cause in [
            ({"lora_unet_out_2.oft_blocks": ones(2)}, "lora_unet_out_2.oft_blocks"),
            ({"unet.conv_in.lora_A.weight": ones(2, 4, 3, 3)}, "conv_in .it lacks 'up'"),
            ({"unet.conv_in.lora_A.weight": ones(2, 5), "unet.conv_in.lora_B.weight": ones(16, 2)}, "it makes"),
            ({f"unet.{TO_Q}.hada_t1": ones(2)}, "hada_t1 is left over"),
            ({f"unet.{TO_Q}.alpha": torch.tensor(torch.nan)}, "NaN"),
            ({"lora_te3_x.diff": ones(2)}, "lora_te3_x .it matches no layer"),
            ({"bundle_emb.word.clip_l": ones(1, 768)}, "fits no encoder"),
        ]:
            save_file(load_file(good) | extra, tmp_path / "bad.safetensors")
            with pytest.raises(UserError, match=cause):
                pipe.load_lora_weights(tmp_path, weight_name="bad.safetensors")
        with pytest.raises(UserError, match=r"holds 2 files.*bad.safetensors, good.safetensors"):
            pipe.load_lora_weights(tmp_path)
        assert torch.equal(pipe.unet.get_submodule(TO_Q).weight, before) and not pipe.get_active_adapters()


def test_a_lora_comes_and_goes_through_the_stock_pipeline_too(sdxl_kin, tmp_path):
    job = dict(height=32, width=32, num_inference_steps=2, output_type="latent")
    lora = shutil.copy(sdxl_kin / "ink.safetensors", tmp_path)
    with SDXLPipeline.from_pretrained(sdxl_kin / "sdxl", device="cpu", lora=lora) as pipe:
        wanted = pipe("cat", **job).latents
    with SDXLPipeline.from_pretrained(sdxl_kin / "sdxl", device="cpu") as pipe:
        plain = pipe("cat", **job).latents
        pipe.stock.load_lora_weights(tmp_path)
        assert torch.equal(pipe("cat", **job).latents, wanted) and error(wanted, plain) > 1e-4
        pipe.stock.unload_lora_weights()
        assert torch.equal(pipe("cat", **job).latents, plain)
        pipe.unet.load_lora_adapter(load_file(lora), prefix="unet")
        with pytest.raises(UserError, match="not by load_lora_weights"):
            pipe("cat", **job)


def test_engines_built_with_diffusers_merge_fit_only_if_it_was_right(sdxl_kin):
    sdxl, lora = str(sdxl_kin / "sdxl"), [f"{sdxl_kin}/ink.safetensors:0.5"]
    released = diffusers.StableDiffusionXLPipeline.from_pretrained(sdxl)
    released.load_lora_weights(str(sdxl_kin), weight_name="ink.safetensors", adapter_name="lora0")
    found = [hash_before_own_merge(load_sdxl(sdxl, lora=own).unet, sdxl, torch.float32, lora) for own in (lora, [])]
    assert found == [hash_tensors(released.unet.state_dict(), [0.5]), None]
