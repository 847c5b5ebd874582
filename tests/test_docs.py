"""The manual and the examples match the code."""

import importlib
import re

import pytest

from tests.helpers import ROOT, SCRIPTS, picture

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = [*PAGES, *ROOT.glob("examples/*.s*"), *(ROOT / f"{script}.py" for script in SCRIPTS)]
OTHER_PROGRAMS = {
    "--nproc-per-node",
    "--standalone",
    "--gib",
    "--count",
    "--small",
    "--shm-size",
    "--master-addr",
    "--master-port",
    "--kill-on-bad-exit",
    "--signals-to-handle",
    *(
        "--w",
        "--h",
        "--d",
        "--s",
        "--l",
        "--n",
        "--f",
        "--g",
        "--i",
        "--ci",
        "--cfg",
        "--negative",
        "--distilled",
    ),  # in prompts files
}


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_flag_exists(path):
    known = {name: set(importlib.import_module(name).make_parser()._option_string_actions) for name in SCRIPTS}
    text = re.sub("#SBATCH.*", "", path.read_text()).replace("\\\n", " ")
    assert flags(text) <= OTHER_PROGRAMS.union(*known.values())
    for script, rest in re.findall(rf"({'|'.join(SCRIPTS)})\.py (--[^#`\n]*)", text):
        assert flags(rest) <= known[script]


@pytest.mark.parametrize("page", ["common.md", "sample-dit.md", "joyai.md", "sdxl-python.md"])
def test_python_examples_run(page, trained, sdxl, joyai, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("fox.jpg")
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    assert "import" in code
    code = code.replace("jdopensource/JoyAI-Image-Edit-Diffusers", str(joyai)).replace("(1, 768, 1024)", "(1, 32, 32)")
    code = code.replace("cuda", "cpu")
    exec(code.replace("run/model", str(trained)).replace("stabilityai/stable-diffusion-xl-base-1.0", str(sdxl)), {})


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in re.findall("^#+ (.*)", path.read_text(), re.M)
                ], (page.name, anchor)
