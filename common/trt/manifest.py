"""A manifest, which is a TOML list of ONNX files to build, and its summary. docs/tensorrt.md has the format."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import parse_nested, read_text
from .engine import record_path

OUTCOMES = ("built", "skipped", "missing", "failed")
SUMMARY_FILE = "manifest.summary.json"
SUMMARY_VERSION = 1


@dataclass(frozen=True)
class Component:
    name: str
    onnx: Path
    engine: Path
    shapes: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, Any] = field(default_factory=dict)


def summarise(components: list[Component], outcomes: dict[str, str], errors: dict[str, str]) -> dict[str, Any]:
    """Returns the summary of a manifest's build. outcomes: one of OUTCOMES for each component's name."""
    entries = {
        each.name: {"status": outcomes[each.name], "onnx": str(each.onnx), "engine": str(each.engine)}
        | ({"error": errors[each.name]} if each.name in errors else {})
        for each in components
    }
    names = {outcome: [name for name in outcomes if outcomes[name] == outcome] for outcome in OUTCOMES}
    return {"format_version": SUMMARY_VERSION, **names, "components": entries}


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    """Flattens nested tables into dotted keys, since TOML reads an input name such as `input.1` as a nested table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= {f"{key}.{k}": v for k, v in _flat(value).items()} if isinstance(value, dict) else {key: value}
    return flat


def read_manifest(path: Path, root: Path, wanted: str) -> list[Component]:
    text = read_text(path, 1 << 20)
    try:
        document = parse_nested(text, tomllib.loads)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    tables = document.get("components")
    if set(document) != {"components"} or not isinstance(tables, dict) or not tables:
        raise UserError(f"{path} must hold [components.NAME] tables and nothing else")
    kinds, components = {"onnx": str, "engine": str, "shapes": dict, "axes": dict}, list[Component]()
    for name, table in tables.items():
        if not (isinstance(table, dict) and "onnx" in table and "engine" in table):
            raise UserError(f"{path}: component '{name}' needs an `onnx` and an `engine` path")
        if wrong := [key for key, value in table.items() if not isinstance(value, kinds.get(key, ()))]:
            raise UserError(f"{path}: '{wrong[0]}' of '{name}' is not a path (onnx, engine) or a table (shapes, axes)")
        onnx, engine = (root / table[key].strip().replace("\\", "/") for key in ("onnx", "engine"))
        if engine.suffix not in (".plan", ".engine", ".trt"):
            raise UserError(f"{path}: the engine of '{name}' must end in .plan, .engine or .trt")
        if twin := next((c for c in components if record_path(c.engine) == record_path(engine)), None):
            raise UserError(f"{path}: '{twin.name}' and '{name}' would write the same engine or record: rename one")
        components.append(Component(name, onnx, engine, _flat(table.get("shapes", {})), _flat(table.get("axes", {}))))
    if wanted != "all" and wanted not in tables:
        raise UserError(f"{path} has no component '{wanted}': choose all, {', '.join(tables)}")
    return [component for component in components if wanted in ("all", component.name)]
