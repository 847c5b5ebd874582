"""Two things are the same if their contents are, and a job that would mix different ones stops."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import export_model
import sample_dit
from common.runtime import ranks
from common.sampling import load_pipeline
from common.sdxl.pipeline import SDXLPipeline
from testbed import models
from testbed.local_ranks import run_ranks
from tests.helpers import (
    call,
    encoded,
    error_of,
    overwrite,
    picture,
    pngs,
    prep,
    refusal,
    same_arrays,
    train,
    write_files,
    write_pictures,
    write_tar,
    write_zip,
)


def draw(model, out, flags=""):
    call(sample_dit, f"--model {model} --prompt cat --steps 2 --out {out} {flags}")
    return pngs(out)


def test_a_vae_may_move_but_not_be_replaced(vae, t5, tmp_path, capsys):
    own = shutil.copytree(vae, tmp_path / "vae")
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    prep(src, data := tmp_path / "data", t5, f"--vae {own}")
    train(data, run := tmp_path / "run", "--steps 2")
    wanted = draw(run, tmp_path / "before")
    torch.manual_seed(1)
    models.sdxl_vae("tiny", scaling_factor=4.0).save_pretrained(own)
    write_pictures(src, [(32, 32)] * 4)
    for flags in ("", "--verify"):
        assert "now has other weights" in refusal(capsys, prep, src, data, t5, f"--vae {own} {flags}")
    assert "has changed since" in refusal(capsys, train, data, tmp_path / "new")
    assert "has changed since" in refusal(capsys, draw, run, tmp_path / "after")
    assert "has changed since" in refusal(capsys, call, export_model, f"--model {run} --out {tmp_path}/export")
    assert "gives other latents" in refusal(capsys, train, data, tmp_path / "new", f"--vae {own}")
    assert "is not the VAE" in refusal(capsys, draw, run, tmp_path / "after", f"--vae {own}")
    prep(src, tmp_path / "other", t5, f"--vae {own}")
    assert "now has other weights" in refusal(capsys, train, data, tmp_path / "new", f"--data {tmp_path}/other")
    assert "the shards hold" in refusal(capsys, train, tmp_path / "other", tmp_path / "new", f"--init {run}")

    assert np.array_equal(draw(run, tmp_path / "after", f"--vae {vae}"), wanted)
    assert len(prep(src, data, t5, f"--vae {vae}").captions) == 4
    train(data, tmp_path / "new", f"--steps 1 --vae {vae}")
    assert "encoder_hash was" in refusal(capsys, draw, run, tmp_path / "after", f"--vae {own} --other-encoders")


def test_another_text_encoder_is_refused_unless_it_is_meant(latents, t5, tmp_path, capsys):
    train(latents, run := tmp_path / "run", "--steps 2 --lr 0.05")
    other = shutil.copytree(t5, tmp_path / "t5")
    tensors = load_file(other / "model.safetensors")
    save_file({name: torch.randn_like(x) for name, x in tensors.items()}, other / "model.safetensors", {"format": "pt"})
    assert "--other-encoders" in refusal(capsys, draw, run, tmp_path / "a", f"--t5 {other}")
    assert "--other-encoders" in refusal(capsys, call, export_model, f"--model {run} --t5 {other} --out {tmp_path}/e")
    assert not np.array_equal(draw(run, tmp_path / "a", f"--t5 {other} --other-encoders"), draw(run, tmp_path / "b"))


@pytest.mark.parametrize("kind", ["folder", "tar", "parquet"])
def test_verify_finds_pictures_that_changed_with_their_size_and_time(kind, t5, tmp_path):
    (src := tmp_path / "src").mkdir()
    first, second = (encoded(picture(i), "BMP") for i in range(2))
    changed, offset = src / "a.bmp", 0
    changed.write_bytes(first)
    if kind == "tar":
        changed = src = write_tar(tmp_path / "a.tar", [("a.bmp", first)])
        offset = changed.read_bytes().index(first)
    elif kind == "parquet":
        pictures = pa.array([{"bytes": None, "path": "a.bmp"}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
        pq.write_table(pa.table({"image": pictures}), src := src / "a.parquet")
    before = prep(src, out := tmp_path / "out", t5, "--caption cat").shards
    stamp = (out / "shard_0000.npz").stat().st_mtime_ns
    prep(src, out, t5, "--caption cat --verify")
    assert (out / "shard_0000.npz").stat().st_mtime_ns == stamp
    overwrite(changed, offset, second)
    after = prep(src, out, t5, "--caption cat --verify").shards
    assert same_arrays(after, prep(src, tmp_path / "fresh", t5, "--caption cat").shards) and not same_arrays(
        after, before
    )


def test_a_caption_edited_beyond_preps_length_is_new_data(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 2)
    (src / "000.txt").write_text("a " * 10 + "cat")
    train(prep(src, tmp_path / "data", t5).out, tmp_path / "run", "--t5-len 16 --steps 1")
    (src / "000.txt").write_text("a " * 10 + "dog")
    job = (prep(src, tmp_path / "data", t5).out, tmp_path / "run")
    assert "pass --new-data" in refusal(capsys, train, *job, "--t5-len 16 --steps 2")
    train(*job, "--t5-len 16 --steps 2 --new-data")


def test_nested_sources_give_each_picture_once(t5, tmp_path):
    for name in ("all", "all/inner", "all/.hidden"):
        write_pictures(tmp_path / name, [(32, 32)])
    found = prep(tmp_path / "all/inner", tmp_path / "out", t5, f"--src {tmp_path}/all {tmp_path}/all/.hidden")
    assert [list(shard["keys"]) for shard in found.shards] == [["000", "inner/000"], ["000"]]


@pytest.fixture
def lora(latents, tmp_path):
    train(latents, tmp_path / "base", "--steps 4 --lr 0.05")
    train(latents, tmp_path / "lora", f"--init {tmp_path}/base/model --lora-rank 2 --lr 0.1 --steps 4 --save-every 2")
    return tmp_path / "lora"


def test_a_lora_is_not_stacked_on_itself(lora, latents, tmp_path):
    base, earlier = tmp_path / "base", lora / "checkpoints/step_000000002"
    wanted = draw(base, tmp_path / "wanted", f"--lora {earlier}")
    assert np.array_equal(draw(lora, tmp_path / "checkpoint", f"--lora {earlier}"), wanted)
    copy = shutil.copy(lora / "lora.safetensors", tmp_path / "copy.safetensors")
    wanted = draw(base, tmp_path / "once", f"--lora {copy}")
    train(latents, lora, f"--init {base}/model --lora-rank 2 --lr 0.1 --steps 6")
    assert np.array_equal(draw(lora, tmp_path / "copied", f"--lora {copy}"), wanted)

    train(latents, other := tmp_path / "other", f"--init {base}/model --lora-rank 2 --lr 0.05 --steps 4")
    both = draw(base, tmp_path / "both", f"--lora {other} --lora {copy}")
    assert np.array_equal(draw(other, tmp_path / "stacked", f"--lora {copy}"), both) and not np.array_equal(
        both, wanted
    )


def test_a_lora_in_a_models_folder_leaves_it_that_model(lora, tmp_path):
    base = tmp_path / "base"
    wanted, adapted = draw(base, tmp_path / "plain"), draw(lora, tmp_path / "adapted")
    for folder in (base, base / "model"):
        for name in ("lora.safetensors", "lora.paths.json"):
            shutil.copy(lora / name, folder)
    for i, folder in enumerate((base, base / "model")):
        assert np.array_equal(draw(folder, tmp_path / str(i)), wanted)
    assert np.array_equal(draw(lora, tmp_path / "again"), adapted) and not np.array_equal(adapted, wanted)


def test_a_changed_base_stops_the_run_and_is_one_line_for_the_file(lora, latents, tmp_path, capsys):
    draw(tmp_path / "base", tmp_path / "a", f"--lora {lora}")
    assert "warning" not in capsys.readouterr().err
    train(latents, tmp_path / "base", "--steps 8 --lr 0.05")
    assert "has changed since the LoRA" in refusal(capsys, draw, lora, tmp_path / "b")
    draw(tmp_path / "base", tmp_path / "b", f"--lora {lora}")
    assert capsys.readouterr().err.count("which has other weights") == 1


def test_a_finished_run_says_so_and_a_resumed_one_names_what_changed(lora, latents, tmp_path, capsys):
    for out, flags in ((tmp_path / "base", ""), (lora, f"--init {tmp_path}/base/model --lora-rank 2")):
        stamps = {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}
        capsys.readouterr()
        train(latents, out, f"{flags} --steps 4 --lr 0.007 --new-data")
        said = capsys.readouterr()
        assert "is finished at step 4" in said.out and "raise --steps" in said.out and "now 0.007" in said.err
        assert "at a rate of" not in said.out and " is in " not in said.out
        assert stamps == {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}
    train(latents, lora, f"{flags} --steps 5 --lr 0.007 --ema 0.5")
    changes = "--steps was 4, now 5; --lr was 0.1, now 0.007; --ema was 0.9999, now 0.5"
    assert f"resuming after step 4, with changes: {changes}\n" in capsys.readouterr().out


def test_a_config_that_contradicts_the_weights_stops_every_script(latents, tmp_path, capsys):
    train(latents, tmp_path / "run", "--steps 1")
    config = (model := tmp_path / "run/model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"theta": 7}))
    jobs = [
        (draw, model, tmp_path / "drawn"),
        (train, latents, tmp_path / "tuned", f"--init {model}"),
        (call, export_model, f"--model {model} --out {tmp_path}/export"),
    ]
    assert all("theta was 100, now 7" in refusal(capsys, *job) for job in jobs)


def test_threads_take_turns_with_a_pipeline(families, sdxl):
    dit = load_pipeline(families("qwen-image"))
    with SDXLPipeline.from_pretrained(sdxl, device="cpu") as unet:
        calls = [
            lambda i: dit(["a red cat " * i + "dog"], [i], (1, 32, 32 + 16 * i), 3 + i),
            lambda i: unet("a cat", seed=i, height=32, width=32, num_inference_steps=3 + i, output_type="pt").images,
        ]
        for each in calls:
            wanted = [each(i) for i in range(4)]
            with ThreadPoolExecutor(4) as pool:
                assert all(map(torch.equal, pool.map(each, range(4)), wanted))


def ask_for_different_pictures(trained, sdxl):
    with ranks.launch("cpu") as world, SDXLPipeline.from_pretrained(sdxl, device="cpu") as unet:
        dit = load_pipeline(trained, ranks_per_picture=2)
        latents = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(world.rank))
        said = [
            error_of(lambda: dit(["cat"], [world.rank], steps=2)),
            error_of(lambda: dit(["cat"], [0], steps=2, init_image=picture(world.rank))),
            error_of(lambda: unet(["cat", "dog"][world.rank], num_inference_steps=2)),
            error_of(lambda: unet("cat", latents=latents, num_inference_steps=2)),
        ]
        dit(["cat"], [0], steps=2)  # they are still in step
    return [line.rpartition("different ")[2] for line in said]


def test_a_team_that_is_given_different_requests_gets_an_error(trained, sdxl):
    assert run_ranks(2, ask_for_different_pictures, trained, sdxl) == [["seeds", "images", "prompt", "latents"]] * 2


def test_shards_without_a_digest_are_not_stamped_with_another_vaes(vae, t5, tmp_path, capsys, monkeypatch):
    own, src = shutil.copytree(vae, tmp_path / "vae"), write_pictures(tmp_path / "src", [(32, 32)] * 5)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("common.models.vae._digest", lambda vae: None)
        before = prep(src, tmp_path / "data", t5, f"--vae {own}").shards
    same = prep(src, shutil.copytree(tmp_path / "data", tmp_path / "copy"), t5, f"--vae {own} --verify").shards
    assert "vae_digest" in str(same[0]["meta"]) and np.allclose(same[0]["latents"], before[0]["latents"], atol=0.01)
    torch.manual_seed(1)
    models.sdxl_vae("tiny", scaling_factor=4.0).save_pretrained(own)
    assert "gives other latents" in refusal(capsys, prep, src, tmp_path / "data", t5, f"--vae {own} --verify")


def test_a_folder_within_another_gives_its_archives_and_no_picture_twice(t5, tmp_path):
    outer, linked = write_pictures(tmp_path / "outer", [(32, 32)] * 2), write_pictures(tmp_path / "far", [(40, 40)] * 3)
    (outer / "link").symlink_to(linked)
    (outer / "zips").mkdir()
    write_zip(outer / "zips/a.zip", [("z.png", encoded(picture(9))), ("z.txt", "dog")])
    found = prep(linked, tmp_path / "data", t5, f"--src {outer} {outer}/zips").shards
    assert sum(len(shard["latents"]) for shard in found) == 2 + 3 + 1


def test_training_refuses_shards_in_which_one_row_captioned_several_pictures(t5, tmp_path, capsys):
    for name in "ab":
        write_files(tmp_path / name, {"0.png": encoded(picture(ord(name)))})
    (tmp_path / "t.csv").write_text("file_name,caption\n0.png,cat\n")
    flags = f"--src {tmp_path}/b --captions {tmp_path}/t.csv"
    assert "several sources" in refusal(capsys, prep, tmp_path / "a", tmp_path / "data", t5, flags)
    assert "went to several pictures" in refusal(capsys, train, tmp_path / "data", tmp_path / "run")


def test_a_copy_of_a_pipeline_draws_the_same(trained):
    pipeline = load_pipeline(trained)
    assert torch.equal(copy.deepcopy(pipeline).denoise("cat", [0], steps=2), pipeline.denoise("cat", [0], steps=2))
