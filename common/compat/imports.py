"""The import hook that answers to released module names, and to the library's second name."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

LIBRARY = __name__.removesuffix(".compat.imports")

# A released module -> the module that it is now, and then "module:names" for what has gone elsewhere.
RELEASED = {
    "bands": ["sdxl.bands"],
    "builder": ["trt.builder"],
    "cache": ["prep.ledger"],
    "checkpoints": ["training.checkpoints"],
    "cli": ["cli", "console:log,progress,warn", "errors:differences,loading,one_line,require"],
    "dataset": ["data.dataset", "data.order:Order,split_batch"],
    "decoding": ["prep.decoding"],
    "dit": ["models.dit"],
    "dit_files": ["models.dit_files"],
    "models.dit_files": [
        "models.dit_files",
        "models.descriptions:FORMAT_VERSION,read_settings",
        "models.model_writer:FILE_BYTES,save_dit",
    ],
    "dit_pipeline": ["sampling.pipeline", "sampling.loading:load_pipeline", "compat.records:UNRECORDED"],
    "encoders": ["models.encoders", "models.tokens:Tokens"],
    "engines": ["trt.engines"],
    "exports": ["export.onnx", "export.models:dit_export,unet_export,vae_export"],
    "flow": ["sampling.flow"],
    "fsdp": ["runtime.fsdp", "compat.training:random_weights", "models.dit:ZERO_AT_START"],
    "graphs": ["runtime.graphs", "runtime.compiling:prepare_compiler"],
    "linfusion": ["sdxl.linfusion"],
    "manifest": ["trt.manifest"],
    "members": ["data.members", "data.tars:list_tar"],
    "metrics": ["training.metrics", "compat.training:memory_plan"],
    "objective": ["training.objective"],
    "optim": ["training.optimizer"],
    "pictures": ["media.pictures", "pixels:contact_sheet,psnr,save_png,to_float,to_pil,to_uint8"],
    "prefetch": ["runtime.prefetch"],
    "prompts": ["sampling.prompts", "compat.sampling:claim_output,read_prompts"],
    "ranges": ["trt.ranges"],
    "ranks": ["runtime.ranks"],
    "records": ["trt.records", "runtime.hashes:hash_files,hash_tensors"],
    "samples": [
        "data.captions",
        "data.fields:NAME_FIELDS",
        "data.members:MemberFile,is_litter,list_folder",
        "data.pairing:pair",
        "data.tables:TABLES",
        "data.tars:list_tar",
    ],
    "sdxl_denoiser": ["sdxl.denoiser"],
    "sdxl_files": ["sdxl.files", "sdxl.schedules:SCHEDULERS,adds_noise,choose_scheduler"],
    "sdxl_layers": ["sdxl.layers", "sdxl.unet:SUPPORTED,UNet,check_unet,text_keys_and_values,transformer_blocks,tune"],
    "sdxl_pipeline": ["sdxl.pipeline"],
    "sdxl_text": ["sdxl.text"],
    "shards": ["data.shards", "data.shard_writer:ShardWriter"],
    "sources": [
        "data.sources",
        "compat.records:DOWNLOAD_TRIES,MAX_SOURCES,Source",
        "data.members:TAR",
        "data.tars:OPENERS",
    ],
    "vae": ["models.vae", "models.vae_files:CLASSES,safe_dtype"],
    "video": ["media.video", "pixels:save_mp4"],
    "workers": ["runtime.workers"],
}
# The scripts' helpers whose parameter `flags` was `args`.
TOOK_ARGS = {
    "build_trt": (
        "build_component build_dit build_engine build_manifest build_model build_sdxl check_flags choose_ranges"
    ),
    "prep_latents": "Encoder.__init__ count_workers describe make_decoder read_batches start_workers",
    "sample_dit": "load",
}
LEFT_THE_SCRIPT = {
    "prep_latents": ["prep.batches:Batch,allocate,count_workers"],
    "sample_dit": ["compat.sampling:write_sheet", "sampling.sheet:SHEET_PICTURES"],
    "sample_sdxl": ["compat.sampling:batches,read_image"],
    "train_dit": [
        "compat.training:Run,build_model,choose_config,data_settings,dry_run,learning_rate,make_run,settle_defaults",
        "training.loop:MAX_BAD_STEPS,preview_vae",
        "training.settings:PIXEL_SHIFT",
    ],
}


def _give_back(namespace: dict[str, Any], gone: Sequence[str]) -> None:
    for entry in gone:
        place, names = entry.split(":")
        home = importlib.import_module(f"{LIBRARY}.{place}")
        for name in names.split(","):
            namespace[name] = getattr(home, name)


class _Alias:
    """Loads nothing: the import gives the very module that `target` is."""

    def __init__(self, target: str, gone: Sequence[str]) -> None:
        self.target, self.gone = target, gone

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        module = importlib.import_module(self.target)
        _give_back(vars(module), self.gone)
        sys.modules[placeholder.__name__] = module


class _StillInPlace(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _give_back(vars(module), RELEASED[self.name.partition(".")[2]][1:])


class _Finder:
    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self.package or not inner:
            return None
        now, *gone = RELEASED.get(inner, [inner])
        real = f"{LIBRARY}.{now}"
        if real != name:
            loader: Any = _Alias(real, gone)
            return ModuleSpec(name, loader) if importlib.util.find_spec(real) else None
        spec = PathFinder.find_spec(name, path)
        if spec and gone:
            spec.loader = _StillInPlace(name, str(spec.origin))
        return spec


def released_module(name: str) -> ModuleType:
    """The package's `__getattr__`: importing one flat module used to make many others its attributes."""
    if name not in RELEASED:
        raise AttributeError(f"module '{LIBRARY}' has no attribute '{name}'")
    return importlib.import_module(f"{LIBRARY}.{name}")


def install(package: str) -> None:
    """Makes `package` a name of the library, under which its modules have both today's and their released names."""
    sys.modules[package] = sys.modules[LIBRARY]
    sys.meta_path.insert(0, _Finder(package))


def _taking_args(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its parameter `flags` under the name `args`."""
    today = inspect.signature(function)
    released = today.replace(
        parameters=[p.replace(name="args") if p.name == "flags" else p for p in today.parameters.values()]
    )

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        return function(*positional, **{"flags" if key == "args" else key: value for key, value in named.items()})

    call.__signature__ = released  # type: ignore[attr-defined]
    return call


def keep_released_helpers(script: str, namespace: dict[str, Any]) -> None:
    """For a script that is imported, not run. Its helpers took the parser's namespace, which has the flags' fields."""
    _give_back(namespace, LEFT_THE_SCRIPT.get(script, ()))
    for owner, name in (path.rpartition(".")[::2] for path in TOOK_ARGS.get(script, "").split()):
        if owner:
            setattr(namespace[owner], name, _taking_args(getattr(namespace[owner], name)))
        else:
            namespace[name] = _taking_args(namespace[name])
    if script == "sample_dit":
        from .sampling import drawing_pictures

        namespace["draw_pictures"] = drawing_pictures(namespace["draw"])
