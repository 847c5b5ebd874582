"""What each picture of a job is to show: the flags, and over them the rows of a prompts file."""

import argparse
import contextlib
import io
import math
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import cli
from ..cli import Flags
from ..console import warn
from ..defaults import MAX_FRAMES, MAX_SIDE, MAX_STEPS
from ..errors import UserError
from ..files import NAME_THE_ENCODING, parse_nested, read_text
from ..sources.tables import Records, column, csv_records, find_header, json_lines
from .shortcuts import Shortcuts, fast_forecast, fast_steps

T = TypeVar("T")

MAX_BYTES = 64 << 20
PROMPT_COLUMNS = ("prompt", "text", "caption")
Cells = list[tuple[str, Any]]  # (column, value); a CSV may repeat a column
Rows = Iterator[tuple[str, Cells]]  # each row comes with its place, for messages

MAX_PROMPT_CHARS = 20_000
MAX_PICTURES = 10_000_000
SPELLINGS = {"lora": "loras", "negative": "negative_prompt", "num_frames": "frames", "mask_image": "mask"}
SPELLINGS |= {"num_inference_steps": "steps"} | dict.fromkeys(("guidance_scale", "cfg_scale", "cfg"), "guidance")
SPELLINGS["guidance_scale_2"] = "guidance_2"
# Other tools' two scales, which `_with_scales` turns into this model's flags.
CFG, EITHER, EMBEDDED = "--cfg_scale", "--l", "--g"
KOHYA_OPTIONS = {"w": "width", "h": "height", "d": "seed", "s": "steps", "n": "negative_prompt", "f": "frames"}
KOHYA_OPTIONS |= {"l": EITHER, "g": EMBEDDED, "i": "image", "ci": "image"}
KOHYA_UNAPPLIED = ("ss", "cn", "fs", "ei", "mk")
MIDJOURNEY_OPTIONS = ("ar", "v", "niji", "stylize", "chaos", "sref")  # its --s is no count of steps
A1111_OPTIONS = {"cfg_scale": CFG, "distilled_cfg_scale": EMBEDDED}
SEVERAL = ("image", "control_image", "loras")  # columns that hold any number of files


def _kohya_cells(line: str) -> Cells | None:
    """Reads a line such as `a fox --w 768 --n blurry`. One without any of kohya's options is all prompt."""
    prompt, *options = re.split(r"\s--(?=[A-Za-z]+(?:\s|$))", line)
    pairs = [[*option.split(None, 1), ""][:2] for option in options]
    names = {name.lower() for name, _ in pairs}
    if names.isdisjoint({*KOHYA_OPTIONS, *KOHYA_UNAPPLIED}) or not names.isdisjoint(MIDJOURNEY_OPTIONS):
        return None
    cells = [(KOHYA_OPTIONS.get(name.lower(), f"--{name}"), value.strip(" ,")) for name, value in pairs]
    return [("prompt", prompt), *cells]


def _a1111_cells(line: str, where: str) -> Cells | None:
    """Reads a line such as `--prompt "a fox" --steps 20`, in which a text need not be quoted."""
    if not re.match(r"\s*--\w", line) or not re.search(r"(^|\s)--(negative_)?prompt\s", line):
        return None
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UserError(f"{where} has an open quote: put each text within double quotes") from error
    options: list[list[str]] = []
    for word in words:
        if re.fullmatch(r"--\w+", word) or not options:
            options.append([word[2:]])
        else:
            options[-1].append(word)
    return [(A1111_OPTIONS.get(name, name), " ".join(value)) for name, *value in options]


def _line_rows(path: Path, text: str) -> Rows:
    if re.match(r'\s*\[?\s*\{.{0,1000}?"prompt"\s*:', text, re.DOTALL):  # some models take JSON as a prompt
        warn(f"{path} looks like JSON, and is drawn as literal text: name it .jsonl to have its fields read")
    for number, line in enumerate(map(str.strip, io.StringIO(text)), start=1):
        where = f"{path}:{number}"
        if re.match(r"#+\w", line):
            warn(
                f"{where} is taken for a comment: to draw a prompt that begins with #, put it in a .jsonl or .csv file"
            )
        if line and not line.startswith("#"):
            cells = _a1111_cells(line, where) or _kohya_cells(line) or [("prompt", line)]
            yield where, [cell for cell in cells if cell != ("seed", "-1")]  # which asks for any seed


def _json_cells(value: object, where: str) -> Cells:
    if isinstance(value, ValueError):
        raise UserError(f"{where} is not valid JSON ({value}): write one object on each line")
    if not isinstance(value, str | dict):
        raise UserError(f'{where} is no prompt: write an object such as {{"prompt": "a fox"}}')
    return [("prompt", value)] if isinstance(value, str) else [(column(name), cell) for name, cell in value.items()]


def _json_rows(path: Path, text: str) -> Rows:
    try:
        whole = parse_nested(text)
    except ValueError as error:
        if text.lstrip().startswith("["):
            raise UserError(f"{path} is not valid JSON: {error}") from error
        return _numbered(f"{path}:", json_lines(text))  # pandas and datasets save JSONL under this suffix
    return _numbered(f"{path}, entry ", enumerate(whole if isinstance(whole, list) else [whole], start=1))


def _numbered(place: str, records: Records) -> Rows:
    return ((f"{place}{number}", _json_cells(value, f"{place}{number}")) for number, value in records)


def _csv_rows(path: Path, text: str) -> Rows:
    lines = io.StringIO(text).readlines()
    first = next((place for place, line in enumerate(lines) if line.strip() and not line.startswith("sep=")), 0)
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    header = find_header(lines[: first + 1], lambda names: bool({*names} & {*PROMPT_COLUMNS}), delimiters)
    if header is None:
        cure = "begin with a header, or name a file of plain lines .txt"
        raise UserError(f"{path} has no `prompt` column in its first line: {cure}")
    for number, cells in csv_records(lines, header):
        if isinstance(cells, Exception):
            raise UserError(f"{path}:{number} {cells}")
        yield f"{path}:{number}", [(column(name), cell) for name, cell in cells if cell.strip()]


def read_rows(path: Path, encoding: str | None) -> Rows:
    """Yields the rows of a prompts file, whose suffix tells its kind."""
    text, kind = read_text(path, MAX_BYTES, encoding, NAME_THE_ENCODING), path.suffix.lower()
    if kind in (".csv", ".tsv"):
        return _csv_rows(path, text)
    if kind == ".json":
        return _json_rows(path, text)
    if kind == ".toml":
        raise UserError(f"{path} is TOML, which is not read: write one prompt on each line of a .txt file")
    return _numbered(f"{path}:", json_lines(text)) if kind in (".jsonl", ".ndjson") else _line_rows(path, text)


class Request(NamedTuple):
    """One prompt's options, named as flags and as a prompts file's columns. A sampler takes those it has flags for."""

    prompt: str
    seed: int  # of a prompt's first picture; the others count on from it
    negative_prompt: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    image: tuple[Path, ...] = ()
    init_image: Path | None = None
    strength: float | None = None
    mask: Path | None = None
    control_image: tuple[Path, ...] = ()
    steps: int = 0  # this and the next are the flags' unless the row has its own
    guidance: float = 0.0
    true_cfg_scale: float | None = None
    guidance_2: float | None = None
    loras: tuple[str, ...] = ()  # PATH[:SCALE] of each, beside those of --lora
    forecast: float = 0.0  # this is no column: --fast derives it from a row's own steps

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns (frames, height, width), once the sampler has resolved them."""
        return self.frames or 1, self.height or 0, self.width or 0

    @property
    def scales(self) -> tuple[float, float | None]:
        """Returns the greater of the experts' guidance, and the true scale. They decide if the negative prompt runs."""
        return max(self.guidance, self.guidance_2 or 0), self.true_cfg_scale

    def pictures(self) -> list[tuple[str, Path]]:
        """Returns (flag, file) for each input picture."""
        named = [*(("--image", path) for path in self.image), ("--init-image", self.init_image), ("--mask", self.mask)]
        named += [("--control-image", path) for path in self.control_image]
        return [(flag, path) for flag, path in named if path]


COLUMNS = Request._fields[:-1]


@contextlib.contextmanager
def naming(request: Request) -> Iterator[None]:
    """Adds the request's prompt to any refusal that is raised within the context."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} (for the prompt {request.prompt[:40]!r})") from error


def check_text(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARS:
        raise UserError(f"the prompt {text[:40]!r}... is over {MAX_PROMPT_CHARS} characters: shorten it")
    if "\0" in text:
        raise UserError(f"the prompt {text[:40]!r} holds a NUL character: remove it")
    if text.encode(errors="replace").decode() != text:
        raise UserError(f"the prompt {text[:40]!r} is not valid UTF-8: set the terminal to UTF-8")
    return text


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    return value


def _text(value: object) -> str:
    return check_text(" ".join(_string(value).split()))  # as prep does captions


def _integer(parse: Callable[[str], T]) -> Callable[[object], T]:
    def read(value: object) -> T:
        digits = re.fullmatch(r"(-?\d{1,20})(\.0*)?", str(value).strip())  # pandas writes 7.0 in a column with gaps
        if not digits:
            raise ValueError("must be a whole number")
        return parse(digits[1])

    return read


def _decimal(parse: Callable[[str], float]) -> Callable[[object], float]:
    def read(value: object) -> float:
        try:
            return parse(str(value).replace(",", "."))  # as spreadsheets write it in much of the world
        except ValueError:
            raise ValueError("must be a number") from None

    return read


_side = _integer(cli.number(int, 1, MAX_SIDE))
PARSERS: dict[str, Callable[[object], object]] = {
    "prompt": _text,
    "negative_prompt": _text,
    "seed": _integer(cli.seed),
    "height": _side,
    "width": _side,
    "frames": _integer(cli.number(int, 1, MAX_FRAMES)),
    "steps": _integer(cli.number(int, 1, MAX_STEPS)),
    "strength": _decimal(cli.fraction),
    "guidance": _decimal(cli.number(float, 0)),
    "guidance_2": _decimal(cli.number(float, 0)),
    "true_cfg_scale": _decimal(cli.number(float, 0)),
}


def _fields(key: str, value: object, folder: Path) -> dict[str, Any]:
    """Returns the request's fields that one cell sets. Paths start at the prompts file's folder."""

    def path(name: Any) -> Path:
        if "\0" in _string(name):
            raise ValueError("must be a file's name")
        return folder / name.strip()

    if key == "size":
        sides = re.split("[xX*×]", str(value))
        if len(sides) > 2:
            raise ValueError("must be WIDTHxHEIGHT")
        return {"width": _side(sides[0]), "height": _side(sides[-1])}
    if key == "loras":  # a name that is no file there may be the hub's
        names = [_string(name).strip() for name in (value if isinstance(value, list) else [value])]
        files = (re.sub(r"(@(high|low|both))?(:[^:]*)?$", "", name, count=1) for name in names)
        return {key: tuple(str(path(n)) if path(n).exists() or path(f).exists() else n for n, f in zip(names, files))}
    if key in SEVERAL:
        return {key: tuple(map(path, value if isinstance(value, list) else [value]))}
    return {key: PARSERS.get(key, path)(value)}


class Scales(NamedTuple):
    """How a model counts its guidance."""

    is_embedded: bool = False  # whether --guidance is an input of the model
    unguided: float = 1  # the --guidance at which the prompt's own prediction is taken


USUAL_SCALES = Scales()


def _with_scales(cells: Cells, scales: Scales) -> Cells:
    """Renames other tools' scales to this model's flags."""
    given = dict(cells)
    if not scales.is_embedded:
        names = dict.fromkeys(next(([name] for name in (CFG, EITHER, EMBEDDED) if name in given), []), "guidance")
    else:
        # For FLUX.1, --l is the true scale in kohya's later releases, and the embedded one in its earlier ones.
        is_true = EMBEDDED in given or "negative_prompt" in given or given.get(EITHER) in ("1", "1.0")
        names = {CFG: "true_cfg_scale", EITHER: "true_cfg_scale" if is_true else "guidance", EMBEDDED: "guidance"}
    return [(names.get(name, name), value) for name, value in cells]


def _row_fields(where: str, cells: Cells, flags: Flags, scales: Scales, ignored: dict[str, None]) -> dict[str, Any]:
    """Returns a row's fields. The columns that this sampler doesn't take are added to `ignored`."""
    has_cfg = any(name in (CFG, EITHER, EMBEDDED) for name, _ in cells)
    cells = [(name, value) for name, value in _with_scales(cells, scales) if not (value is None or _is_nan(value))]
    prompt = next((key for key in PROMPT_COLUMNS if any(name == key for name, _ in cells)), None)
    if prompt is None:
        raise UserError(f"{where} has no prompt: give it one, under `prompt`")
    own: dict[str, Any] = {}
    for name, value in cells:
        key = "prompt" if name == prompt else re.sub(r"^((control_)?image)s?_?\d*$", r"\1", SPELLINGS.get(name, name))
        if key != "size" and not (key in COLUMNS and hasattr(flags, key)):
            ignored[name] = None
            continue
        if value == "" and key not in ("prompt", "negative_prompt"):
            continue
        try:
            fields = _fields(key, value, Path(flags.prompts or "").parent)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{where}: {name} is {value!r:.40}, and {error}") from error
        for field, found in fields.items():
            if field in SEVERAL:
                own[field] = own.get(field, ()) + found
            elif own.setdefault(field, found) != found:
                raise UserError(f"{where} gives its {field} twice: keep one")
    if has_cfg and "guidance" in own:  # other tools count it from 1
        own["guidance"] = max(own["guidance"] + (scales.unguided - 1), 0)
    if "steps" in own and flags.fast and flags.solver == "multistep":
        own["steps"] = fast_steps(own["steps"])
    elif "steps" in own and flags.fast and flags.forecast == fast_forecast(flags.steps):
        own["forecast"] = fast_forecast(own["steps"])
    return own


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)  # an empty cell, after pandas


def check_guidance(flags: Flags, requests: list[Request], is_guided: Callable[[Request], bool], cause: str) -> None:
    """Refuses an interval that holds none of the steps, and warns with `cause` of flags that need guidance."""
    shortcuts = Shortcuts(guidance_interval=flags.guidance_interval)
    for steps, guided in {(request.steps, is_guided(request)) for request in requests}:
        shortcuts.phases(steps, guided)
    unguided = [request for request in requests if not is_guided(request)]
    if flags.guidance_interval and len(unguided) == len(requests):
        warn(f"--guidance-interval is not applied: {cause}")
    if any(request.negative_prompt for request in unguided):
        warn(f"--negative-prompt is not applied: {cause}")


def read_requests(flags: Flags, scales: Scales = USUAL_SCALES) -> list[Request]:
    """Returns a request for each prompt, which stands for --per-prompt pictures. Rows may set what the flags have."""
    shared: dict[str, Any] = {name: getattr(flags, name, None) for name in Request._fields}
    shared |= {name: tuple(shared[name] or ()) for name in SEVERAL}
    check_text(shared["negative_prompt"] or "")
    ignored: dict[str, None] = {}
    rows: Iterator[dict[str, Any]] = ({"prompt": check_text(text)} for text in flags.prompt or ())
    if flags.prompts and not flags.prompt:
        table = read_rows(flags.prompts, flags.encoding)
        rows = (_row_fields(where, cells, flags, scales, ignored) for where, cells in table)
    requests: list[Request] = []
    for own in rows:
        number = len(requests) * flags.per_prompt
        if number + flags.per_prompt > MAX_PICTURES:
            job = f"these prompts, times --per-prompt {flags.per_prompt:,}, are"
            raise UserError(f"{job} over the limit of {MAX_PICTURES:,} pictures: split the job")
        requests.append(Request(**shared | {"seed": (shared["seed"] or 0) + number} | own))
    if not requests:
        raise UserError(f"{flags.prompts} holds no prompts: write one on each line")
    if ignored:
        names = ", ".join(repr(name[:40]) for name in list(ignored)[:30])
        taken = ", ".join(name for name in COLUMNS if hasattr(flags, name))
        warn(f"{flags.prompts}: not applied: {names}. A prompt can have its own {taken}")
    return requests
