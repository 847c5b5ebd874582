"""Builds checked TensorRT engines from a DiT, SDXL, any ONNX file, or a manifest of ONNX files.

    python build_trt.py --dit run/model --batch 1:4:8 --out engines
    python build_trt.py --dit jdopensource/JoyAI-Image-Edit-Diffusers --batch 1 --references 1 --out engines
    python build_trt.py --sdxl stabilityai/stable-diffusion-xl-base-1.0 --height 768:1024:1536 --out engines
    python build_trt.py --onnx model.onnx --axis batch=1:8:32 --shape mask=1:8:32x512
    python build_trt.py --manifest examples/anigen.toml --root /models --component all

A range is N or MIN:OPT:MAX. Engines that are up to date are skipped. docs/tensorrt.md has the details.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from common import cli
from common.errors import UserError, memory_advice
from common.trt.ranges import Span, describe_interface, read_graph, resolve, span

RANGES = ("batch", "frames", "height", "width", "text_len", "references")
USUAL_PROMPT_TOKENS = 64  # what an engine is tuned for where a template allows thousands
USUAL_PICTURE_TOKENS = 1024  # what the text encoder makes of a megapixel


def a_range(text: str) -> Span:
    try:
        return span(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def assignment(text: str) -> list[str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"write it as NAME=RANGE, not '{text}'")
    return text.rsplit("=", 1)


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="engines")
    add = parser.add_argument_group("what to build").add_mutually_exclusive_group(required=True).add_argument
    add("--dit", metavar="NAME|DIR", help="a DiT of train_dit.py, its checkpoint, or JoyAI-Image")
    add("--sdxl", metavar="NAME|DIR", help="SDXL's UNet and VAE decoder")
    add("--onnx", type=Path, metavar="FILE", help="any ONNX file")
    add("--manifest", type=Path, metavar="FILE", help="a TOML list of ONNX files")
    add = parser.add_argument_group("with --dit or --sdxl").add_argument
    add("--batch", type=a_range, help="pictures at once; guidance is allowed for. 1:8:8 for a DiT, 1 for SDXL")
    add("--height", type=a_range, help="in pixels; by default half to 1.5 times the model's own")
    add("--width", type=a_range, help="likewise")
    add("--frames", type=a_range, help="by default 1 up to the DiT's own")
    add("--text-len", type=a_range, help="in tokens; by default up to the DiT's own, or 77:77:231")
    add("--references", type=a_range, help="pictures in an edit; the engine then edits too")
    add("--export-only", action="store_true", help="stop after the checked ONNX file; needs no TensorRT")
    cli.add_sdxl_flags(add)
    add("--transformer", metavar="FILE", help="with --dit: weights in place of the model's")
    add("--vae-config", metavar="NAME|DIR", help="with --dit: the model that a bare --vae file is for")
    add = parser.add_argument_group("with --onnx").add_argument
    add("--shape", type=assignment, action="append", default=[], metavar="INPUT=RANGExRANGE...", help="for one input")
    add("--axis", type=assignment, action="append", default=[], metavar="AXIS=RANGE", help="for a named dynamic axis")
    add = parser.add_argument_group("with --manifest").add_argument
    add("--root", type=Path, default=Path(), metavar="DIR", help="what a manifest's paths are relative to")
    add("--component", default="all", metavar="NAME|all", help="which of a manifest's to build")
    add = parser.add_argument_group("builder").add_argument
    add("--workspace-gib", type=cli.number(float, 0.001), default=16.0, help="scratch memory that a kernel may use")
    add("--opt-level", type=int, choices=range(6), default=4, help="higher builds longer and may run faster")
    add("--target", action="append", default=[], type=str.lower, metavar="smNN", help="for TensorRT-RTX: a GPU")
    add("--force", action="store_true", help="build even what is up to date")
    return parser


cli.check_flags_first(__name__, make_parser)

import torch
from torch import Tensor

from common.cli import Flags
from common.console import escape, log, warn
from common.export.onnx import Export, export_checked
from common.export.onnx_models import dit_export, unet_export, vae_export
from common.files import atomic, check_own_json, sweep, write_json
from common.models.dit import DiT
from common.models.load import open_model
from common.models.vae import VAE
from common.runtime import locks, ranks
from common.runtime.devices import DTYPES, dtype_name, pick_device, pick_dtype
from common.runtime.hashes import hash_files
from common.sdxl.conditions import size_count
from common.sdxl.load import load_sdxl
from common.trt.build import Builder, Reference, Runner, verify
from common.trt.engine import (
    FORMAT_VERSION,
    TYPES,
    OnnxEngine,
    check_own_files,
    onnx_path,
    read_record,
    record_path,
    stale,
)
from common.trt.manifest import SUMMARY_FILE, Component, read_manifest, summarise


def check_flags(flags: Flags) -> None:
    """Refuses a flag that does not apply: it would be ignored, and the engine would not be what was asked for."""
    is_model = flags.dit or flags.sdxl
    applies: dict[str, object] = dict.fromkeys((*RANGES, "export_only", "config", "vae"), is_model)
    applies |= dict.fromkeys(("frames", "transformer", "vae_config", "references"), flags.dit)
    applies |= {"unet": flags.sdxl, "lora": is_model, "linfusion": flags.sdxl, "shape": flags.onnx, "axis": flags.onnx}
    if ignored := [name for name, fits in applies.items() if getattr(flags, name) and not fits]:
        raise UserError(f"--{ignored[0].replace('_', '-')} does not apply to this kind of source (see --help)")
    if flags.dtype != "auto" and not is_model:
        raise UserError("--dtype does not apply: an engine has the precision of its ONNX file")


def build_engine(
    flags: Flags, builder: Builder, onnx: Path, plan: Path, record: dict[str, Any], reference: Reference
) -> bool:
    """Builds and verifies the engine unless it is up to date. Returns whether it was built."""
    record = {"format_version": FORMAT_VERSION} | record | builder.settings
    decisive = {key: value for key, value in record.items() if key not in ("onnx_check", "outputs")}
    needed = stale(plan, decisive, flags.force)
    if needed:
        sweep(plan)
        with atomic(plan, follow=True) as draft:
            began = time.perf_counter()
            builder.build(onnx, record["inputs"], draft, plan.parent / "timing.cache", graphed="ranges" in record)
            record |= {"seconds": round(time.perf_counter() - began, 2), "bytes": draft.stat().st_size}
            record |= builder.platform | {"engine_hash": hash_files([draft])}
            record["engine_check"] = verify(draft, record, reference, flags.device)
            write_json(record_path(plan), record)  # the record goes first, or the engine would look like another tool's
        log(f"{plan}: {record['bytes'] / 1e6:.1f} MB for {', '.join(record['targets'])}, in {record['seconds']} s")
    else:
        record = read_record(plan) or {}
        if "skipped" in record["engine_check"]:  # built elsewhere, perhaps for this GPU
            record["engine_check"] = verify(plan, record, reference, flags.device)
            write_json(record_path(plan), record)
    if "skipped" in record["engine_check"]:
        log(f"the engine has not been run: {record['engine_check']['skipped']}")
    return needed


def build_component(flags: Flags, builder: Builder, component: Component) -> bool:
    graph = read_graph(component.onnx)
    interface = describe_interface(graph, resolve(graph, component.shapes, component.axes))
    record: dict[str, Any] = {"source_hash": hash_files(graph.files)} | interface

    def reference() -> tuple[list[Tensor], Runner, str]:
        # Zero is the one integer that is a valid index into anything.
        kinds = [(entry["opt"], TYPES[entry["type"]]) for entry in record["inputs"].values()]
        inputs = [
            torch.randn(s).to(t) if t.is_floating_point else torch.full(s, t == torch.bool).to(t) for s, t in kinds
        ]
        return inputs, OnnxEngine(component.onnx).run, "ONNX Runtime on the CPU"

    with locks.hold(component.engine.with_name(f".{component.engine.stem}.lock"), component.engine):
        return build_engine(flags, builder, component.onnx, component.engine, record, reference)


def build_manifest(flags: Flags, builder: Builder) -> None:
    """Builds each component. The summary is the last line of the standard output, whether or not the run fails."""
    components = read_manifest(flags.manifest, flags.root, flags.component)
    outcomes, errors = {}, {}
    for component in components:
        name = component.name
        if not component.onnx.is_file():
            warn(f"{name} is not built: {component.onnx} is missing")
            outcomes[name] = "missing"
            continue
        try:
            outcomes[name] = "built" if build_component(flags, builder, component) else "skipped"
        except Exception as error:  # whatever it is, the others are built and the summary is written
            print(escape(f"error: {name}: {error}"), file=sys.stderr)
            outcomes[name] = "failed"
            errors[name] = str(error)
    summary = summarise(components, outcomes, errors)
    print(json.dumps(summary), flush=True)
    write_json(Path(flags.out) / SUMMARY_FILE, summary)
    ready = len(summary["built"] + summary["skipped"])
    if errors:
        raise UserError(f"{', '.join(errors)} failed; {ready} others are ready")
    if not ready:
        raise UserError(f"nothing was built: none of the ONNX files is under --root {flags.root}")


def build_model(flags: Flags, builder: Builder | None, name: str, export: Export, record: dict[str, Any]) -> None:
    """Exports a model to ONNX and, given a builder, builds its engine. Either step is skipped if it is up to date."""
    onnx = onnx_path(Path(flags.out), name)
    plan = Path(flags.out) / f"{name}.plan"

    def reference() -> tuple[list[Tensor], Runner, str]:
        export.model.to(flags.device)
        return export.example(export.units("opt")), lambda inputs: [export.run(*inputs)], "PyTorch"

    with locks.hold(plan.with_name(f".{name}.lock"), plan):
        if builder:
            check_own_files(plan)
        if stale(onnx, record, flags.force):
            export_checked(export, onnx, record, flags.device)
        if builder:
            build_engine(flags, builder, onnx, plan, read_record(onnx) or {}, reference)
    export.model.cpu()


def choose_ranges(
    flags: Flags, height: int, width: int, multiples: dict[str, int], **defaults: Span
) -> dict[str, Span]:
    """Returns each axis's range from its flag or its default. Sides default to 0.5 to 1.5 times the model's own."""
    for name, size in (("height", height), ("width", width)):
        unit = multiples[name]
        defaults[name] = Span(*(max(round(size * scale / unit), 1) * unit for scale in (0.5, 1, 1.5)))
    return {name: getattr(flags, name) or defaults[name] for name in RANGES if name in defaults}


def build_dit(flags: Flags, builder: Builder | None, dtype: str) -> None:
    model = open_model(
        flags.dit, flags.config, flags.lora, flags.transformer, flag="--dit", **flags.pick("vae vae_config")
    )
    family, config, spec = model.family, model.own_dit(), model.spec
    if flags.vae or (spec.vae and not spec.spatial):
        spec = spec.measured(spec.load_vae())
    if not spec.spatial:
        raise UserError(f"'{flags.dit}' does not record its VAE, which turns pixels into latent sizes: give --vae")
    frames, height, width = spec.shape
    multiples = {name: spec.spatial * p for name, p in zip(("height", "width"), config.patch_size[1:])}
    frame_range = Span(1 if config.patch_size[0] == 1 else frames, frames, frames)
    usual = min(USUAL_PROMPT_TOKENS, spec.t5_len) if spec.text_family else spec.t5_len
    text_len = Span(1, usual, spec.t5_len)
    if flags.references:
        if not spec.editing:
            raise UserError("--references does not apply: this model was not trained to edit")
        family.check_references(spec, flags.references.max)
        most = family.max_edit_tokens
        text_len = Span(1, min(usual + flags.references.opt * USUAL_PICTURE_TOKENS, most), most)
    ranges = choose_ranges(flags, height, width, multiples, batch=Span(1, 8, 8), frames=frame_range, text_len=text_len)
    ranges |= {"references": flags.references} if flags.references else {}
    dit = cast(DiT, model.load_transformer(torch.device("cpu"), DTYPES[dtype]))
    export = dit_export(dit, ranges, spec.spatial, spec.temporal, family.max_reference_pixels)
    record = {"source_hash": model.digest(), "dtype": dtype, "ranges": ranges, "multiples": multiples}
    build_model(flags, builder, "dit", export, record)


def build_sdxl(flags: Flags, builder: Builder | None, dtype: str) -> None:
    parts = flags.pick("config unet vae lora linfusion")
    hashes: dict[str, str] = {}
    pipe = load_sdxl(flags.sdxl, DTYPES[dtype], hashes=hashes, **parts)
    if size_count(pipe) != 6:
        raise UserError("the refiner can't be exported: run it without an engine")
    spatial, window = VAE(pipe.vae).spatial, pipe.tokenizer_2.model_max_length
    native, multiples = pipe.unet.config.sample_size * spatial, {"height": spatial, "width": spatial}
    text_len = Span(window, window, 3 * window)
    ranges = choose_ranges(flags, native, native, multiples, batch=Span(1, 1, 1), text_len=text_len)
    for name, make in (("unet", unet_export), ("vae", vae_export)):
        record = {"source_hash": hashes[name], "dtype": dtype, "ranges": ranges, "multiples": multiples}
        build_model(flags, builder, name, make(getattr(pipe, name), ranges, spatial), record)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    flags = make_parser().parse(argv)
    if flags.manifest:  # remove the old summary before anything can fail, so that a wrapper never reads it
        check_own_json(Path(flags.out, SUMMARY_FILE), "built")
        Path(flags.out, SUMMARY_FILE).unlink(missing_ok=True)
    device = pick_device(flags.device)
    flags = flags.replace(device=device)
    check_flags(flags)
    dtype = dtype_name(pick_dtype(flags.dtype, device, half=torch.bfloat16 if flags.dit else torch.float16))
    ranks.announce(device, dtype if flags.dit or flags.sdxl else "each ONNX file's precision")
    builder = None if flags.export_only else Builder(flags.device, flags.target, flags.workspace_gib, flags.opt_level)
    if flags.dit or flags.sdxl:
        with memory_advice({"lower the largest --batch, --height and --width": True}):
            (build_dit if flags.dit else build_sdxl)(flags, builder, dtype)
    elif builder and flags.manifest:
        build_manifest(flags, builder)
    elif builder:
        name = flags.onnx.stem
        plan = Path(flags.out) / f"{name}.plan"
        build_component(flags, builder, Component(name, flags.onnx, plan, dict(flags.shape), dict(flags.axis)))


if __name__ == "__main__":
    main()
