"""JoyAI-Image on editing pairs, against its pipeline's own call of the transformer."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import prep_latents
import sample_dit
import train_dit
from common.runtime import ranks
from common.training.objective import Recipe
from common.training.setup import set_up
from testbed import joyai_models
from tests.helpers import call, encoded, metric, picture, pngs, refusal, same_arrays, write_files, write_tar

WORDS = ["red", "a blue cat", "red"]


def prepared(joyai, out, flags):
    call(prep_latents, f"--model {joyai} --size 32 --out {out} {flags}")
    return [dict(np.load(path)) for path in out.glob("*.npz")]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, joyai):
    root = tmp_path_factory.mktemp("pairs")
    for n, words in enumerate(WORDS):
        files = {
            f"before/{n}.BMP": encoded(picture(n, 32, 32), "BMP"),
            f"after/{n}.png": encoded(picture(9 + n, 32, 32)),
        }
        write_files(root, files | {f"after/{n}.txt": words.encode()})
    write_files(root, {"after/alone.png": encoded(picture(5)), "after/alone.txt": b"cat"})
    return root, prepared(joyai, root / "data", f"--src {root}/after --references {root}/before")


def test_folders_a_table_and_parquet_give_the_same_pairs(pairs, joyai, tmp_path, capsys):
    root, expected = pairs
    assert expected[0]["keys"].tolist() == list("012") and "no reference" in (root / "data/skipped.jsonl").read_text()
    assert np.array_equal(expected[0]["references"][1], picture(1, 32, 32))
    rows = "".join(f"before/{n}.BMP,{words},after/{n}.png\n" for n, words in enumerate(WORDS))
    (root / "t.csv").write_text(f"source,instruction,result\n{rows}")
    flags = f"--src {root}/after --captions {root}/t.csv --reference-field source"
    assert same_arrays(prepared(joyai, tmp_path / "table", flags), expected)

    def stored(pattern):
        return [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(root.glob(pattern))]

    columns = {"original_image": stored("before/*"), "edit_prompt": WORDS, "edited_image": stored("after/?.png")}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    flags = f"--src {tmp_path}/a.parquet --reference-field original_image"
    assert same_arrays(prepared(joyai, tmp_path / "parquet", flags), expected)
    columns["original_image"][0] = columns["original_image"][1]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (again,) = prepared(joyai, tmp_path / "parquet", flags)
    assert "encoded 1 samples" in capsys.readouterr().out.splitlines()[-1]
    assert np.array_equal(again["references"], expected[0]["references"][[1, 1, 2]])


def test_a_tar_follows_its_references_and_parquet_refuses_a_folder_of_them(pairs, joyai, tmp_path, capsys):
    root, _ = pairs
    write_tar(tmp_path / "a.tar", [(name, (root / "after" / name).read_bytes()) for name in ("0.png", "0.txt")])
    references = f"--references {tmp_path}/before"
    for seed in (3, 4):
        write_files(tmp_path, {"before/0.png": encoded(picture(seed, 32, 32))})
        (shard,) = prepared(joyai, tmp_path / "tar", f"--src {tmp_path}/a.tar {references}")
        assert np.array_equal(shard["references"][0], picture(seed, 32, 32))
    pq.write_table(pa.table({"image": [{"bytes": encoded(picture(0)), "path": "0.png"}]}), tmp_path / "a.parquet")
    flags = f"--src {tmp_path}/a.parquet {references}"
    assert "as --reference-field" in refusal(capsys, prepared, joyai, tmp_path / "parquet", flags)


def test_references_as_people_name_them_and_bad_ones(joyai, families, tmp_path, capsys):
    square, wide = encoded(picture(0, 32, 32)), encoded(picture(0, 32, 64))
    references = {
        "CAFE\u0301/a.PNG": square,
        "wide.png": wide,
        "bad.png": b"junk",
        "small.png": encoded(picture(0, 4, 4)),
    }
    results = dict.fromkeys(["cafe\u0301/a.png", "wide.png", "bad.png", "small.png"], square)
    write_files(tmp_path / "before", references)
    write_files(tmp_path / "after", results)
    shutil.make_archive(str(tmp_path / "after"), "zip", tmp_path, "after")
    for source in ("after", "after.zip"):
        out = tmp_path / f"{source}-out"
        (shard,) = prepared(joyai, out, f"--src {tmp_path}/{source} --references {tmp_path}/before --caption red")
        assert len(shard["keys"]) == 2 and "1 references have another aspect" in capsys.readouterr().err
        skipped = (out / "skipped.jsonl").read_text()
        assert "before/bad.png: corrupt" in skipped and "before/small.png: too small" in skipped
    flags = f"--src {tmp_path}/after --references {tmp_path}"
    assert "--src itself" in refusal(capsys, prepared, joyai, tmp_path / "x", f"{flags}/after")
    assert "can't learn from" in refusal(capsys, prepared, families("flux"), tmp_path / "x", f"{flags}/before")


@pytest.mark.parametrize("kept", [True, False])
def test_the_loss_is_that_of_the_pipelines_own_call(kept, pairs, joyai, upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("common.training.text_cache.MOST_BYTES", 1 << 30 if kept else 0)
    flags = train_dit.parse_flags(f"--data {pairs[0]}/data --init {joyai} --out {tmp_path}".split())
    with ranks.launch("cpu") as world, torch.no_grad():
        run = set_up(flags, world)
        (batch,) = run.load(np.arange(3), 1, Recipe())
        found = float(run.losses(batch)["loss"])
        losses, calls = [], []
        for n, words in enumerate(WORDS):
            clean, noise, sigma = (batch[key][n, None].float() for key in ("latents", "noise", "sigma"))
            calls.clear()
            with upstream.transformer.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
                joyai_models.run_upstream(upstream, words, noise, 1, [picture(n, 32, 32)], guidance_scale=1.0)
            inputs = calls[0] | {"timestep": 1000 * sigma, "hidden_states": calls[0]["hidden_states"].clone()}
            inputs["hidden_states"][:, -1] = (1 - sigma) * clean + sigma * noise  # the reference comes first
            losses.append((upstream.transformer(**inputs)[0][:, -1] - (noise - clean)).square().mean())
    assert found == pytest.approx(np.mean(losses), rel=1e-3)


def test_a_lora_learns_pairs_and_other_models_refuse_them(pairs, joyai, tmp_path, capsys):
    flags = f"--data {pairs[0]}/data --batch 3 --out {tmp_path}"
    call(train_dit, f"{flags}/run --init {joyai} --lora-rank 4 --steps 30 --lr 0.02 --caption-dropout 0.1")
    losses = metric(tmp_path / "run")
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5]) and list(tmp_path.glob("run/previews/*.png"))
    assert "only a model that edits" in refusal(capsys, call, train_dit, f"{flags}/other --model tiny")


def test_a_preview_prompt_edits_the_first_reference(pairs, joyai, tmp_path):
    flags = f"--data {pairs[0]}/data --init {joyai} --lora-rank 2 --steps 1 --lr 0 --preview-prompt dog"
    call(train_dit, f"{flags} --out {tmp_path}")
    job = f"--prompt dog --image {pairs[0]}/before/0.BMP --height 32 --width 32 --steps 20 --guidance 2"
    call(sample_dit, f"--model {joyai} {job} --out {tmp_path}/s")
    tile = np.asarray(Image.open(tmp_path / "previews/prompts_0000001.png"))[2:258:8, 2:258:8]
    assert np.abs(tile - pngs(tmp_path / "s")[0]).max() <= 1
