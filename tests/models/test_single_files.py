"""Transformers, text encoders and VAEs in single files, against diffusers' converters and the formats' formulas."""

import functools
import importlib
import json
import re
import shutil

import diffusers
import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import export_model
import prep_latents
import sample_dit
import train_dit
from common.errors import UserError
from common.models.families import FLUX, FLUX2_KLEIN, QWEN_IMAGE, WAN, Z_IMAGE
from common.models.key_names import Renamed, shapes_of
from common.models.load import load_text_encoder, open_model
from common.models.tensor_files import open_tensors
from common.runtime import fsdp, ranks
from common.sampling import load_pipeline
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.local_ranks import run_ranks
from testbed.single_files import FP8, in_original_names, save_gguf, save_scaled_fp8, without_weights
from tests.helpers import LDM_VAE, ROOT, call, error, metric, picture, pngs, refusal, rename, seeded, write_pictures

KINDS = {"flux": FLUX, "klein": FLUX2_KLEIN, "qwen-image": QWEN_IMAGE, "wan": WAN, "z-image": Z_IMAGE}
CPU = torch.device("cpu")
DRAW = "--prompt cat --height 32 --width 32 --frames 1 --steps 2 --t5-len 16"


def prefixed(prefix, state):
    return {prefix + key: value.clone() for key, value in state.items()}


def original(name, transformer):
    return in_original_names(transformer.state_dict(), KINDS[name].original_names, scale=name in ("flux", "klein"))


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("flux", converters.convert_flux_transformer_checkpoint_to_diffusers),
        ("klein", converters.convert_flux2_transformer_checkpoint_to_diffusers),
        ("wan", converters.convert_wan_transformer_to_diffusers),
        ("z-image", converters.convert_z_image_transformer_checkpoint_to_diffusers),
    ],
)
def test_every_row_of_a_full_size_model_goes_where_diffusers_converter_puts_it(name, convert, tmp_path):
    """The classes' default sizes are the published ones. Only rows move, so one column stands for all."""
    family = KINDS[name]
    with torch.device("meta"):
        shapes = shapes_of(family.build(family.config_of({"guidance_embeds": True})))
    shapes = {key: (shape[0], *[1] * len(shape[1:])) for key, shape in shapes.items()}
    ours = {key: torch.randn(shape) for key, shape in shapes.items()}
    theirs = in_original_names(ours, family.original_names, scale=name in ("flux", "klein"))
    assert len(theirs.keys() & ours.keys()) < len(ours) * (0.7 if name == "z-image" else 0.01)
    save_file(theirs, tmp_path / "a.safetensors")
    found = Renamed([open_tensors(tmp_path / "a.safetensors")], shapes, family.original_names)
    expected = convert(dict(theirs))
    assert not found.problems and expected.keys() == ours.keys()
    assert all(torch.equal(found.read(key), value) for key, value in expected.items())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A format -> its file, and the values that it stands for. The matrices' rows are shorter than a GGUF block."""
    folder = tmp_path_factory.mktemp("formats")
    state = {"a.weight": torch.randn(16, 64, generator=seeded()), "b.weight": torch.randn(16, 6, generator=seeded(1))}
    state["a.bias"] = torch.randn(16, generator=seeded(2))
    files = {}
    for kind in ("marker", "tensor", "header"):
        files[kind] = (path := folder / f"{kind}.safetensors"), save_scaled_fp8(state, path, kind)
    for kind in ("Q8_0", "Q4_0", "Q5_1", "BF16", "F16"):
        files[kind] = (path := folder / f"{kind}.gguf"), save_gguf(state, path, kind)
    for dtype in (FP8, torch.float8_e5m2, torch.bfloat16):
        save_file(plain := {key: value.to(dtype) for key, value in state.items()}, path := folder / f"{dtype}.sft")
        files[str(dtype)] = path, plain
    scales = torch.rand(16, 1, generator=seeded(3))
    torch.save({"a.weight": state["a.weight"].to(FP8), "a.scale_weight": scales}, folder / "rows.pt")
    return files | {"rows": (folder / "rows.pt", {"a.weight": state["a.weight"].to(FP8).float() * scales})}


@given(st.integers(0, 15), st.integers(1, 16))
def test_any_rows_of_any_format_equal_its_formula(stored, start, count):
    for kind, (path, values) in stored.items():
        file, rows = open_tensors(path), slice(start, start + count)
        assert file.shapes == {key: value.shape for key, value in values.items()}, kind
        assert all(torch.equal(file.read(key, rows).float(), x.float()[rows]) for key, x in values.items()), kind


def test_a_k_quant_of_many_chunks_equals_the_packages_reading(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_K
    data = np.random.default_rng(0).integers(0, 100, (700, 3 * 144), dtype=np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "test")
    writer.add_tensor("a.weight", data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    found = open_tensors(tmp_path / "a.gguf").read("a.weight", slice(5, 699))
    assert np.array_equal(found, gguf.dequantize(data, kind)[5:699])


def described(**layer):
    return {"a.comfy_quant": torch.tensor([*json.dumps(layer).encode()], dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        (described(format="mxfp8"), "mxfp8"),
        (described(format="nvfp4"), "nvfp4"),
        (described(format="float8_e4m3fn", convrot=True), "rotated"),
        ({"a.weight.quant_state.bitsandbytes__nf4": torch.zeros(2)}, "bitsandbytes"),
        ({"a.wscales": torch.zeros(2)}, "Nunchaku"),
        ({"a.scale_weight": torch.ones(4, 2, 1)}, "FP8 in blocks"),
        ({"a.weight": torch.ones(4, 4, dtype=torch.int8), "a.weight_scale": torch.ones(())}, "int8"),
    ],
)
def test_other_quantisations_are_refused_by_name(tensors, name, tmp_path):
    save_file({"a.weight": torch.ones(4, 4).to(FP8)} | tensors, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=f"is quantised as .*{name}"):
        open_tensors(tmp_path / "a.safetensors")


def comfy_encoder(model):
    """A text encoder's tensors as ComfyUI's files name them, which is as transformers 4 did."""
    old = [("^model.language_model", "model"), ("^model.visual", "visual")]
    return {rename(key, old): value.clone() for key, value in model.state_dict().items()}


def write_parts(name, stock, folder):
    """Writes each part as one file, with the matrices in scaled FP8, and gives `stock` the values that they hold."""
    state = prefixed("model.diffusion_model.", original(name, stock.transformer))
    values = save_scaled_fp8(state, folder / "transformer.safetensors", "marker" if name == "wan" else "tensor")
    save_file(values, folder / "values.safetensors")
    exact = Renamed(
        [open_tensors(folder / "values.safetensors")], shapes_of(stock.transformer), KINDS[name].original_names
    )
    stock.transformer.load_state_dict({key: exact.read(key) for key in exact.shapes})
    encoders = [part for part in ("text_encoder", "text_encoder_2") if part in stock.components]
    for part in encoders:
        state = comfy_encoder(getattr(stock, part))
        state = prefixed("text_model.", state) if (name, part) == ("flux", "text_encoder") else state
        save_file(state, folder / f"{part}.safetensors")
    vae = stock.vae.state_dict()
    if name in ("flux", "z-image", "klein"):
        inner = [("^quant_conv", "encoder.quant_conv"), ("^post_quant", "decoder.post_quant")] * (name == "klein")
        vae = {rename(key, LDM_VAE + inner): value for key, value in vae.items()}
    save_file(vae, folder / "vae.safetensors")
    files = {part: folder / f"{part}.safetensors" for part in ("transformer", "vae")}
    return files | {"text_encoder": [folder / f"{part}.safetensors" for part in reversed(encoders)]}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_base_without_weights_and_single_files_draw_what_the_pipeline_does(name, families, tmp_path, capsys):
    stock = MAKERS[name]()
    ours = load_pipeline(without_weights(families(name), tmp_path / "base"), **write_parts(name, stock, tmp_path))
    expected = run_upstream(stock, "a red cat", 0, (1, 32, 48), "pt", num_inference_steps=2)
    assert error(ours("a red cat", [0], (1, 32, 48), 2)[0], expected) < 1e-4
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "architecture"), [("flux", "T5ENCODER"), ("wan", "T5ENCODER"), ("qwen-image", "QWEN2"), ("klein", "QWEN3")]
)
def test_an_encoder_in_gguf_under_llama_cpps_names(name, architecture, families, tmp_path):
    model = getattr(MAKERS[name](), "text_encoder_2" if name == "flux" else "text_encoder")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 28)
    state = {key: x for key, x in comfy_encoder(model).items() if not re.match("visual|encoder.embed", key)}
    renamed = {key: names.get_name(key, (".weight", ".bias")) for key in state}
    values = save_gguf({renamed[key]: x for key, x in state.items()}, tmp_path / "a.gguf")
    save_file({key: values[renamed[key]] for key in state}, tmp_path / "a.safetensors")

    def encoded(*files):
        spec = open_model(families(name), text_encoder=files).spec
        return load_text_encoder(spec, False, CPU, torch.float32).encode(["a red cat"]).text

    assert torch.equal(encoded(tmp_path / "a.gguf"), encoded(tmp_path / "a.safetensors"))
    assert 0 < error(encoded(tmp_path / "a.gguf"), encoded()) < 0.05


def test_wans_own_names_for_its_encoder(families, tmp_path):
    names = [("shared", "token_embedding"), ("encoder.final_layer_norm", "norm"), ("encoder.block", "blocks")]
    names += [(r"layer.(\d).layer_norm", lambda m: f"norm{int(m[1]) + 1}"), ("layer.1.DenseReluDense", "ffn")]
    names += [("layer.0.SelfAttention.relative_attention_bias", "pos_embedding.embedding")]
    names += [("layer.0.SelfAttention", "attn"), ("wi_0", "gate.0"), ("wi_1", "fc1"), ("wo", "fc2")]
    state = MAKERS["wan"]().text_encoder.state_dict()
    torch.save({rename(key, names): x for key, x in state.items() if "embed_tokens" not in key}, tmp_path / "a.pth")
    found = load_pipeline(families("wan"), text_encoder=tmp_path / "a.pth").text_encoder.model.state_dict()
    assert all(torch.equal(found[key], value) for key, value in state.items())


def sharded_weights(base, file):
    with ranks.launch("cpu") as world:
        shard = functools.partial(fsdp.shard, blocks=(), mesh=fsdp.make_mesh(world), dtype=torch.float32)
        model = open_model(base, transformer=file).load_transformer(CPU, torch.float32, shard)
        return {key: fsdp.gather(value).numpy() for key, value in model.named_parameters()}


def test_three_ranks_read_their_rows_of_fused_and_swapped_layers_in_gguf(families, tmp_path):
    save_file(save_gguf(original("flux", MAKERS["flux"]().transformer), tmp_path / "a.gguf"), tmp_path / "a.sft")
    whole = open_model(families("flux"), transformer=tmp_path / "a.sft").weights
    for found in run_ranks(3, sharded_weights, families("flux"), tmp_path / "a.gguf"):
        assert all(np.array_equal(value, whole.read(key, slice(None))) for key, value in found.items())


def test_the_manuals_commands_go_from_photographs_to_a_chosen_lora_and_its_student(families, tmp_path, monkeypatch):
    """They run as written, but on a small model, at a small size, and for a 250th of the steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.distillation.report.PICTURES", 2)
    write_parts("flux", MAKERS["flux"](), tmp_path)
    parts = {"transformer": "flux1-dev", "text_encoder_2": "t5xxl_fp16", "text_encoder": "clip_l", "vae": "ae"}
    for part, name in parts.items():
        (tmp_path / f"{part}.safetensors").rename(f"{name}.safetensors")
    (tmp_path / "photos").mkdir()
    for number in range(20):
        (exif := Image.Exif())[0x0112] = 6 if number % 2 else 1
        picture(number, 48, 64).save(f"photos/IMG_{number:04d}.JPG", exif=exif)
    for name in ("prompts.txt", "many-prompts.txt"):
        (tmp_path / name).write_text("a red dog\n")
    page = re.search(r"```sh\n(.*?)```", (ROOT / "docs/lora.md").read_text(), re.DOTALL)[1]
    base, files = without_weights(families("flux"), tmp_path / "base"), re.search('FILES="(.*)"', page)[1]
    page = page.replace("$MODEL", str(base)).replace("$FILES", files).replace("step_000000750", "step_000000003")
    small = {"prep_latents": "--size 16 32", "train_dit": "--steps 4 --save-every 1 --t5-len 8"}
    small |= {"sample_dit": "--height 32 --width 32 --t5-len 8 --steps 4"}
    small |= {"distill_dit": "--steps 1 --batch 1 --height 32 --width 32"}
    for script, flags in re.findall(r"python (\w+)\.py (.*)", page):
        call(importlib.import_module(script), f"{flags} {small[script]}")
    assert len(pngs(tmp_path / "compared")) == 5 and len(pngs(tmp_path / "snow")) == 1
    assert len(metric(tmp_path / "lora", "val_loss")) == 1 and (tmp_path / "latents/crops_0000000.png").exists()


@pytest.fixture(scope="module")
def all_in_one(tmp_path_factory):
    stock, path = MAKERS["flux"](), tmp_path_factory.mktemp("one") / "all.safetensors"
    state = prefixed("model.diffusion_model.", original("flux", stock.transformer))
    state |= prefixed("vae.", {rename(key, LDM_VAE): value for key, value in stock.vae.state_dict().items()})
    state |= prefixed("text_encoders.clip_l.transformer.text_model.", stock.text_encoder.state_dict())
    state |= prefixed("text_encoders.t5xxl.transformer.", stock.text_encoder_2.state_dict())
    save_file(state | {"text_encoders.clip_l.logit_scale": torch.ones(())}, path)
    return path


def test_an_all_in_one_checkpoint_goes_through_every_script_as_the_folder_does(all_in_one, families, tmp_path, capsys):
    photos = write_pictures(tmp_path / "photos", [(32, 32)] * 3)
    single = f"{without_weights(families('flux'), tmp_path / 'base')} --transformer {all_in_one}"
    for way, model in {"folder": families("flux"), "file": single}.items():
        out = tmp_path / way
        call(prep_latents, f"--model {model} --src {photos} --size 32 --out {out}/data")
        recipe = "--lora-rank 2 --steps 2 --batch 2 --lr 0.05 --t5-len 8"
        call(train_dit, f"--init {model} --data {out}/data {recipe} --out {out}/run")
        call(sample_dit, f"--model {out}/run {DRAW} --out {out}/drawn")
    assert "warning" not in capsys.readouterr().err
    assert metric(tmp_path / "file/run") == pytest.approx(metric(tmp_path / "folder/run"), rel=1e-6)
    assert np.array_equal(pngs(tmp_path / "file/drawn"), pngs(tmp_path / "folder/drawn"))
    lora = tmp_path / "file/run/lora.safetensors"
    assert str(all_in_one.parent).encode() not in lora.read_bytes() + (tmp_path / "file/drawn/00000.png").read_bytes()

    call(export_model, f"--model {single} --lora {lora} --dtype fp32 --out {tmp_path}/exported")
    stock = diffusers.FluxPipeline.from_pretrained(tmp_path / "exported")
    found = load_pipeline(tmp_path / "folder/run")("cat", [0], (1, 32, 32), 2)[0]
    assert (
        error(found, run_upstream(stock, "cat", 0, (1, 32, 32), "pt", num_inference_steps=2, max_sequence_length=8))
        < 1e-4
    )

    # The run takes its base in another precision, with a warning, and then needs the checkpoint only for the rest.
    save_gguf(original("flux", MAKERS["flux"]().transformer), tmp_path / "a.gguf")
    call(sample_dit, f"--model {tmp_path}/file/run --transformer {tmp_path}/a.gguf {DRAW} --out {tmp_path}/gguf")
    assert "which has other weights" in capsys.readouterr().err
    assert 0 < np.abs(pngs(tmp_path / "gguf") - pngs(tmp_path / "file/drawn")).mean() < 2


def test_an_encoder_without_its_head_is_exported(families, tmp_path):
    state = comfy_encoder(MAKERS["qwen-image"]().text_encoder)
    save_file({key: value for key, value in state.items() if key != "lm_head.weight"}, tmp_path / "a.safetensors")
    call(
        export_model,
        f"--model {families('qwen-image')} --text-encoder {tmp_path}/a.safetensors --dtype fp32 --out {tmp_path}/e",
    )
    pipes = (diffusers.QwenImagePipeline.from_pretrained(tmp_path / "e"), MAKERS["qwen-image"]())
    assert torch.equal(*(pipe.encode_prompt("a cat")[0] for pipe in pipes))


def test_joyai_takes_a_file_too(joyai, tmp_path):
    state = prefixed("model.diffusion_model.", load_file(joyai / "transformer/diffusion_pytorch_model.safetensors"))
    values = save_scaled_fp8(state, tmp_path / "a.safetensors", "header")
    found = open_model(without_weights(joyai, tmp_path / "base"), transformer=tmp_path / "a.safetensors")
    loaded = found.load_transformer(CPU, torch.float32).state_dict()
    assert all(
        torch.equal(x, values[f"model.diffusion_model.{found.family.exported_name(k)}"]) for k, x in loaded.items()
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bare_file_is_answered_with_the_command(name, tmp_path, capsys):
    transformer = MAKERS[name]().transformer
    save_gguf(original(name, transformer), tmp_path / "a b.gguf")
    save_file(transformer.state_dict(), tmp_path / "a b.safetensors")
    for file in (tmp_path / "a b.gguf", tmp_path / "a b.safetensors"):
        said = refusal(capsys, call, sample_dit, f"--model '{file}' {DRAW} --out {tmp_path}/out")
        assert f"give --model {KINDS[name].bases[0]} --transformer '{file}'" in said
    assert f"give --init {KINDS[name].bases[0]} " in refusal(capsys, call, train_dit, f"--init '{file}' --dry-run")


def test_files_that_do_not_fit_are_refused(all_in_one, families, tmp_path, capsys):
    def said(flags, name="flux"):
        return refusal(capsys, call, sample_dit, f"--model {families(name)} {flags} {DRAW} --out {tmp_path}/out")

    files = write_parts("flux", MAKERS["flux"](), tmp_path)
    transformer, (t5, clip) = files["transformer"], files["text_encoder"]
    assert "guidance_in.in_layer.bias is absent from the model" in said(f"--transformer {transformer}", "schnell")
    assert "is absent from the file" in said(f"--transformer {transformer}", "wan")
    assert "holds no text encoder" in said(f"--text-encoder {transformer}")
    assert "holds no VAE" in said(f"--vae {t5}")
    assert "does not fit the model's AutoencoderKLWan" in said(f"--vae {files['vae']}", "wan")
    assert "two files for one encoder" in said(f"--text-encoder {t5} --text-encoder {all_in_one}")
    assert "is a CLIP, and this model has none" in said(f"--text-encoder {clip}", "wan")
    assert "does not fit the model's UMT5EncoderModel" in said(f"--text-encoder {t5}", "wan")
    assert "does not exist" in said(f"--transformer {tmp_path}/none.gguf")
    (tmp_path / "cut.safetensors").write_bytes(transformer.read_bytes()[:-99])
    save_gguf(load_file(tmp_path / "values.safetensors"), tmp_path / "cut.gguf")
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "cut.gguf").read_bytes()[:-99])
    assert all("check that it is complete" in said(f"--transformer {file}") for file in tmp_path.glob("cut.*"))
    assert "give it as --text-encoder" in said(f"--t5 {t5}")
    relative = shutil.copytree(families("qwen-image"), tmp_path / "edit") / "transformer/config.json"
    relative.write_text(json.dumps(json.loads(relative.read_text()) | {"zero_cond_t": True}))
    assert "zero_cond_t" in said(f"--transformer {relative.parent}", "qwen-image")
    assert "zero_cond_t" in said(f"--transformer {shutil.copytree(relative.parent, tmp_path / 'alone')}", "qwen-image")
    other = shutil.copy(families("z-image") / "vae/diffusion_pytorch_model.safetensors", tmp_path / "b.safetensors")
    save_file({key: value * 2 for key, value in load_file(other).items()}, tmp_path / "c.safetensors")
    assert "is not the VAE that the model was trained with" in said(f"--vae {tmp_path}/c.safetensors")
