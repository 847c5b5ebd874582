"""The shape of the code that docs/architecture.md describes."""

import ast
import graphlib
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SCRIPTS

LIBRARY = ROOT / "common"
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imported(path):
    """The whole name of all that a file imports, also within functions."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def level(part):
    """The modules at the top come before every folder."""
    return FOLDERS.index(part) if part in FOLDERS else -1


def test_the_top_is_small_and_each_folder_says_what_it_holds():
    assert len(list(LIBRARY.glob("*.py"))) <= 11
    assert sorted(FOLDERS) == sorted(path.parent.name for path in LIBRARY.glob("*/__init__.py"))
    for folder in FOLDERS:
        assert 1 <= len(importlib.import_module(f"common.{folder}").__doc__.splitlines()) <= 2
        assert list(ROOT.glob(f"tests/{folder}/test_*.py")), folder


def test_imports_run_one_way():
    for path in LIBRARY.rglob("*.py"):
        own = level(path.relative_to(LIBRARY).parts[0])
        for name in imported(path):
            root, *inner = name.split(".")
            assert root not in (*SCRIPTS, "tests", "testbed", "benchmarks"), (path, name)
            assert root != "common" or level(inner[0]) <= own, (path, name)


def test_no_modules_import_each_other():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in LIBRARY.rglob("*.py")}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(path)} - {module}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > len(modules)  # a circle raises


def test_every_flag_that_the_code_reads_is_declared():
    readers = {
        "training": ["train_dit"],
        "distillation": ["distill_dit"],
        "prep": ["prep_latents"],
        "sampling": ["sample_dit", "sample_sdxl"],
    } | {f"../{script}.py": [script] for script in SCRIPTS}
    for place, scripts in readers.items():
        paths = [LIBRARY / place] if place.endswith(".py") else (LIBRARY / place).glob("*.py")
        paths = [
            path for path in paths if place != "sampling" or path.stem not in ("memory", "compare")
        ]  # only the DiT's
        read = {name for path in paths for name in re.findall(r"\bflags\.(\w+)", path.read_text())}
        for script in scripts:
            declared = {action.dest for action in importlib.import_module(script).make_parser()._actions}
            assert read - declared <= {
                "pick",
                "replace",
                "pairs",
                "template",
                "sizes",
                "lora_start",
                "first_frame",
                "patch",
            }, (place, script)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_a_mistyped_flag_are_answered_without_torch(script):
    for flag, status, answer in [("--help", 0, "--vae"), ("--vaee", 1, "did you mean --vae?")]:
        command = [sys.executable, "-X", "importtime", ROOT / f"{script}.py", flag]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status and answer in done.stdout + done.stderr
        assert re.search(r"\| +common\.cli\n", done.stderr) and not re.search(r"\| +(torch|numpy)\n", done.stderr)


def test_the_library_does_not_depend_on_its_name():
    for path in LIBRARY.rglob("*.py"):
        assert not re.search(r"^\s*(from|import) (common|diffusion_stages)\b", path.read_text(), re.MULTILINE), path


def test_scripts_and_tests_stand_alone():
    for script in SCRIPTS:
        assert {name.split(".")[0] for name in imported(ROOT / f"{script}.py")}.isdisjoint([*SCRIPTS, "testbed"])
    for path in [*ROOT.glob("tests/**/*.py"), *ROOT.glob("testbed/*.py")]:
        for name in imported(path):
            assert not re.match(r"benchmarks\b|tests\.(?!helpers\b)", name), (path, name)


def test_the_manual_has_every_name_that_is_offered():
    manual = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md") if path.stem != "architecture")
    modules = [importlib.import_module(found.name) for found in pkgutil.iter_modules([str(LIBRARY)], "common.")]
    offered = [name for module in modules for name in getattr(module, "__all__", ())]
    assert "SampleLogger" in offered and [name for name in offered if not re.search(rf"[`.]{name}\b", manual)] == []
