"""Prompts files as people save them."""

import json

import numpy as np
import pytest
from PIL import Image

import sample_dit
import sample_sdxl
from common.errors import UserError
from common.sampling.prompts import Request, Scales, read_requests
from common.sampling.shortcuts import resolve_shortcuts
from tests.helpers import call, flags_of, picture

ROWS = [
    {"prompt": 'a "café", at night'},
    {"prompt": "007", "seed": 9, "width": 48, "height": 32, "negative_prompt": "blur; grain", "init_image": "a.png"},
]
HEADER = "prompt,seed,width,height,negative_prompt,init_image"
FILES = {
    "p.jsonl": "\n".join(map(json.dumps, ROWS)),
    "p.JSON": json.dumps(ROWS, indent=1),
    "lines.json": "\n\n".join(map(json.dumps, ROWS)),
    "pandas.jsonl": json.dumps(ROWS[0] | {"seed": float("nan"), "width": None, "init_image": ""})
    + f"\n{json.dumps(ROWS[1] | {'seed': 9.0})}",
    "p.csv": f'{HEADER}\n"a ""café"", at night"\n,,,,,\n007,9,48,32,blur; grain,a.png\n',
    "excel.CSV": '\nsep=;\nText;Seed;Size;Negative Prompt;Init-Image;\n"a ""café"",\n at night";;;;\n'
    '007;9.0;48 x 32;"blur; grain"; a.png;\n\n',
    "p.tsv": "\n".join(["\t".join(HEADER.split(",")), 'a "café", at night', "007\t9\t48\t32\tblur; grain\ta.png"]),
}


def read(path, script=sample_dit, flags=""):
    return read_requests(flags_of(script, f"--model m --prompts {path} {flags}"))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_of_a_table_gives_the_same_requests(name, encoding, newline, tmp_path, capsys):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read(tmp_path / name, flags="--seed 3 --height 64 --negative-prompt dull --steps 5 --guidance 2") == [
        Request('a "café", at night', 3, "dull", height=64, steps=5, guidance=2),
        Request("007", 9, "blur; grain", 32, 48, init_image=tmp_path / "a.png", steps=5, guidance=2),
    ]
    assert not capsys.readouterr().err


def test_decimal_commas_bare_quotes_and_fast_rows(tmp_path):
    (tmp_path / "p.csv").write_text('prompt;strength;CFG scale;steps\n"OPEN" in neon;0,5;7,5;60')
    (found,) = read(tmp_path / "p.csv", flags="--fast --solver multistep")
    assert (found.prompt, found.strength, found.guidance, found.steps) == ('"OPEN" in neon', 0.5, 7.5, 20)


@pytest.mark.parametrize("name", ["p.txt", "p.csv"])
def test_a_file_in_another_encoding_needs_the_flag(name, tmp_path):
    (tmp_path / name).write_text("prompt\nрыжая кошка", "cp1251")
    with pytest.raises(UserError, match="--encoding"):
        read(tmp_path / name)
    assert read(tmp_path / name, flags="--encoding cp1251")[-1].prompt == "рыжая кошка"


def test_references_may_be_a_list_or_columns(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "images": ["a.png", "/b.png"]}')
    (tmp_path / "p.csv").write_text("image_1,prompt,image_2,image_3\na.png,a,/b.png,")
    for name in ("p.jsonl", "p.csv"):
        assert [str(path) for path in read(tmp_path / name)[0].image] == [f"{tmp_path}/a.png", "/b.png"]


def test_what_is_not_applied_is_named(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("caption,prompt,author,frames\nx,a cat,5,9")
    assert read(tmp_path / "p.csv", sample_sdxl)[0].prompt == "a cat"
    assert "not applied: 'caption', 'author', 'frames'" in capsys.readouterr().err
    (tmp_path / "p.txt").write_text(FILES["p.jsonl"])
    assert read(tmp_path / "p.txt")[0].prompt == json.dumps(ROWS[0])
    assert "drawn as literal text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}', "p.jsonl:3 is not valid JSON"),
        ("p.jsonl", "[" * 100_000, "p.jsonl:1 is not valid JSON"),
        ("p.jsonl", "7", "is no prompt"),
        ("p.jsonl", '{"seed": 1}', "has no prompt"),
        ("p.jsonl", '{"prompt": ["a"]}', "must be text"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "p.jsonl:1: the prompt"),
        ("p.jsonl", '{"prompt": "a", "seed": true}', "whole number"),
        ("p.jsonl", '{"prompt": "a", "seed": -1}', "seed is -1, and must be between"),
        ("p.jsonl", '{"prompt": "a", "size": "8x8", "width": 16}', "width twice"),
        ("p.json", '["a", "b"', "not valid JSON"),
        ("p.json", "[]", "no prompts"),
        ("p.csv", "a cat\na dog", "no `prompt` column"),
        ("p.csv", "prompt\na cat\na cat, sitting", "p.csv:3 has more cells"),
        ("p.csv", 'prompt,seed\n"a cat,1\na dog,2', "p.csv:2 is not valid CSV"),
        ("p.csv", "prompt,seed\na,1.23457E+12", "whole number"),
        ("p.csv", "prompt,guidance\na,high", "guidance is 'high', and must be a number"),
        ("p.csv", "prompt,seed\n,4", "p.csv:2 has no prompt"),
        ("p.csv", "prompt,height\na,99999", "between 1 and 16384"),
    ],
)
def test_a_bad_row_is_named_with_its_place(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


def test_kohyas_and_a1111s_lines_give_the_requests_of_a_table(tmp_path, capsys):
    lines = [
        "# previews",
        "a red cat, -- asleep --n blue dog, low-res --w 48, --H 32 --d 7 --s 2 --l 4.5 --ss euler",
        """--prompt "a red cat, -- asleep" --negative_prompt blue dog, low-res --width 48 --height 32""",
        "--prompt 'a 3\" nail' --seed -1",
        "a fox, no. #1 --ar 16:9 --s 250",
    ]
    lines[2] += " --seed 7 --steps 2 --cfg_scale 4.5 --sampler_name 'DPM++ 2M'"
    (tmp_path / "p.txt").write_text("\n".join(lines))
    wanted = Request("a red cat, -- asleep", 7, "blue dog, low-res", 32, 48, steps=2, guidance=4.5)
    *both, nail, fox = read(tmp_path / "p.txt")
    assert both == [wanted] * 2 and (nail.prompt, nail.seed, fox.prompt) == ('a 3" nail', 2, lines[-1])
    assert "not applied: '--ss', 'sampler_name'" in capsys.readouterr().err


def test_other_tools_scales_become_the_models(tmp_path):
    (tmp_path / "p.txt").write_text("a --l 3\nb --l 2 --g 3.5\nc --l 3 --n d\n--prompt e --cfg_scale 1")
    flags = flags_of(sample_dit, f"--model m --prompts {tmp_path}/p.txt")
    for scales, wanted in {
        Scales(): [(3, None), (2, None), (3, None), (1, None)],
        Scales(is_embedded=True): [(3, None), (3.5, 2), (4, 3), (4, 1)],
        Scales(unguided=0): [(2, None), (1, None), (2, None), (0, None)],
    }.items():
        assert [(each.guidance, each.true_cfg_scale) for each in read_requests(flags, scales)] == wanted


def test_a_row_draws_what_its_flags_would(joyai, sdxl, tmp_path):
    picture(0).save(tmp_path / "a.png")
    for script, model, column in ((sample_dit, joyai, "image"), (sample_sdxl, sdxl, "init_image")):
        rows = [{"prompt": "cat"}, {"prompt": "dog", "seed": 9, "size": "48x32", "negative": "red", column: "a.png"}]
        rows[1] |= {"steps": 5, "guidance_scale": 1.5}
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
        out = tmp_path / column
        job = f"--model {model} --steps 3 --per-prompt 2 --height 16 --width 16"
        call(script, f"{job} --prompts {tmp_path}/p.jsonl --out {out}/rows")
        own = "--steps 5 --guidance 1.5 "
        own += f"--prompt dog --seed 9 --width 48 --height 32 --negative-prompt red --{column.replace('_', '-')}"
        call(script, f"{job} {own} {tmp_path}/a.png --out {out}/flags")
        assert Image.open(out / "rows/00001.png").size == (16, 16)
        assert np.array_equal(Image.open(out / "rows/00003.png"), Image.open(out / "flags/00001.png"))


def test_fast_follows_each_rows_steps_and_a_tsvs_quotes_swallow_no_rows(tmp_path):
    (path := tmp_path / "p.tsv").write_text('prompt\tsteps\n"half open\t6\ncat\t30\ndog\t\n')
    flags = sample_dit.make_parser().parse(f"--model x --prompts {path} --steps 12 --fast".split())
    found = [(each.prompt, each.forecast) for each in read_requests(resolve_shortcuts(flags, keeps_solver=True))]
    assert found == [('"half open', 0), ("cat", 0.6667), ("dog", 0.3333)]
    path.write_text(path.read_text().replace("dog", 'a disk of 12"'))
    with pytest.raises(UserError, match=r"p\.tsv:2 opens a quote that spans lines"):
        read_requests(flags)
