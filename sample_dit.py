"""Draws pictures or clips with a DiT from train_dit.py, FLUX.1, Qwen-Image or Wan, and edits with JoyAI-Image.

    python sample_dit.py --model run/model --prompt "a red fox in snow"
    python sample_dit.py --model black-forest-labs/FLUX.1-dev --lora lora/lora.safetensors --prompt "sks dog on a beach"
    python sample_dit.py --model jdopensource/JoyAI-Image-Edit-Diffusers --image fox.jpg --prompt "make it summer"
    python sample_dit.py --model run/model --prompt "a cat" --init-image fox.jpg --mask fox-mask.png --fast
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompt "a fox"         # one picture over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompts prompts.csv    # prompts over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model big --prompt "a fox" --shard       # and the weights too
    python sample_dit.py --model run/model --prompt "a fox" --engine engines             # after build_trt.py

Leaves 00000.png, ... (.mp4 for clips), index.jsonl and a labelled sheet.png. Run the same command again to draw what
is missing. docs/sample-dit.md has the details.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import cli
from common.console import warn
from common.errors import UserError, memory_advice, require
from common.models import joyai
from common.models.descriptions import read_settings
from common.models.dit_files import Weights, sharding
from common.models.known import EULER
from common.models.settings import DEFAULT_FPS, DEFAULT_GUIDANCE, DEFAULT_STEPS, Settings
from common.models.tokens import companion_folder
from common.pixels import to_pil, to_uint8
from common.runtime import ranks, slurm
from common.runtime.compiling import can_compile, prepare_compiler
from common.runtime.graphs import Graphed, default_capture
from common.runtime.hashes import combine
from common.runtime.teams import check_team_size, form_teams
from common.sampling import prompts, redraw
from common.sampling.batching import plan
from common.sampling.jobs import Job, open_job
from common.sampling.loading import load_pipeline
from common.sampling.pipeline import DiTPipeline
from common.sampling.requests import Request, naming, read_requests
from common.sampling.shortcuts import Shortcuts
from common.trt.engines import Engine, engine_dtype, load_engine

# The flags that shape every picture, which its notes keep.
NOTED = "model config lora vae vae_config t5 t5_len clip editing dit_dtype text_dtype vae_dtype compile engine"
NOTED += " other_encoders solver forecast guidance_interval"


@dataclass(frozen=True)
class Flags(prompts.SamplerFlags):
    model: str
    config: str | None
    lora: Sequence[str]
    vae: str | None
    vae_config: str | None
    t5: str | None
    t5_len: int | None
    clip: str | None
    other_encoders: bool | None
    shift: float | None
    image: Sequence[Path]
    editing: str | None
    init_image: Path | None
    strength: float | None
    mask: Path | None
    cpu_offload: bool
    shard: bool
    hsdp_shard_dim: int | None
    dit_dtype: str | None
    text_dtype: str | None
    vae_dtype: str | None
    frames: int | None
    fps: float | None


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME|DIR", help="a run, a checkpoint, a pipeline, weights or a hub name")
    add("--lora", action="append", default=[], metavar="PATH[:SCALE]", help="repeat it for more")
    add("--config", metavar="PRESET|CONFIG.json", help="for weights that have no config.json beside them")
    for name in ("vae", "t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="if the model doesn't name its own, or it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for, if not this one")
    add("--other-encoders", action="store_const", const=True, help="take a --vae, --t5 or --clip that is not its own")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a prompt; as in training by default")
    add("--shift", type=cli.number(float, 0.01), help="sigma shift; as in training by default")
    add = parser.add_argument_group("editing").add_argument
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="a reference; repeat it for Edit-Plus")
    add("--editing", choices=list(joyai.PIPELINES.values()), help="which model it is, if its layout doesn't say")
    add = parser.add_argument_group("starting from a picture").add_argument
    add("--init-image", type=Path, metavar="FILE", help="its size is the default size")
    add("--strength", type=cli.fraction, help="how much of it is redrawn; by default 0.6, or 1 within a --mask")
    add("--mask", type=Path, metavar="FILE", help="white is redrawn, and black is kept")
    add = parser.add_argument_group("memory").add_argument
    add("--cpu-offload", action="store_true", help="keep the weights in host memory: the 16B model on a 24 GB GPU")
    add("--shard", action="store_true", help="spread the weights over the ranks, for a model too large for one GPU")
    add("--hsdp-shard-dim", type=cli.positive, help="--shard over this many ranks, such as a node, and replicate")
    for part, words in (("dit", "the DiT"), ("text", "the text encoder"), ("vae", "the VAE")):
        add(f"--{part}-dtype", choices=list(cli.DTYPES), help=f"the precision of {words}; --dtype by default")
    add = parser.add_argument_group("clips").add_argument
    add("--frames", type=cli.number(int, 1, 1024), help="above 1 makes MP4s; as in training by default")
    add("--fps", type=cli.number(float, 0.01, 1000), help="playback rate; as in training, or 16")
    prompts.add_flags(parser, steps=DEFAULT_STEPS, guidance=DEFAULT_GUIDANCE, batch=None)
    parser.epilog = "FLUX.1, Qwen-Image and Wan have their own defaults for --steps and --guidance: docs/families.md"
    return parser


def parse_flags(argv: Sequence[str] | None) -> Flags:
    """They are read a second time, over the defaults of the model's own pipeline."""
    parser = make_parser()
    settings = read_settings(parser.parse_args(argv).model)
    parser.set_defaults(steps=settings.usual_steps, guidance=settings.usual_guidance)
    parsed = parser.parse_args(argv)
    if settings.guidance_rule == "none" and parsed.guidance:
        warn("--guidance is not applied: this model was distilled to need none")
    if settings.guidance_rule in ("none", "embedded") and parsed.guidance_interval:
        warn("--guidance-interval is not applied: this model runs no negative prompt")
    parsed.lora = tuple(parsed.lora)  # an empty one is left out of the notes
    given = Flags(**vars(parsed))
    return prompts.settle_shortcuts(given, keeps_solver=given.solver == "euler")


def is_sharded(flags: Flags) -> bool:
    return bool(flags.shard or flags.hsdp_shard_dim)


def uses_graphs(flags: Flags) -> bool:
    """FSDP's gathers and ONNX Runtime's host calls can't be captured."""
    on_host = flags.engine and flags.runtime == "onnx"
    return not (flags.no_cuda_graph or is_sharded(flags) or flags.cpu_offload or on_host)


def open_engine(flags: Flags, folder: Path, world: ranks.World) -> Engine:
    for flag in ("shard", "hsdp_shard_dim", "cpu_offload", "compile"):
        if getattr(flags, flag):
            raise UserError(f"--engine runs the model as it was built: leave out --{flag.replace('_', '-')}")
    if (flags.ranks_per_picture or 1) > 2:
        raise UserError("an engine can't share its tokens: use --ranks-per-picture 1 or 2, or leave out --engine")
    source = cli.as_flags(
        {
            "dit": flags.model,
            "config": flags.config,
            "vae": flags.vae,
            "vae_config": flags.vae_config,
            "lora": flags.lora,
        }
    )
    weights = Weights(flags.model, flags.lora)
    engine_dtype(folder, "dit", flags.runtime, flags.dit_dtype or flags.dtype, source)
    digest = weights.digest(weights.config(flags.config))
    return load_engine(folder, "dit", flags.runtime, world.device, digest, source)


def load(flags: Flags, world: ranks.World) -> DiTPipeline:
    engine = open_engine(flags, flags.engine, world) if flags.engine else None
    dit_dtype = cli.pick_dtype(flags.dit_dtype or flags.dtype, world.device)
    return load_pipeline(
        flags.model,
        flags.config,
        device=world.device,
        dit_dtype=dit_dtype,
        vae_dtype=read_settings(flags.model).vae_dtype(flags.vae_dtype or flags.dtype, world.device),
        text_dtype=cli.pick_dtype(flags.text_dtype or flags.dtype, world.device),
        shard=sharding(world.device, dit_dtype, flags.hsdp_shard_dim, flags.cpu_offload) if is_sharded(flags) else None,
        dit=engine,
        cpu_offload=flags.cpu_offload,
        lora=flags.lora,
        other_encoders=bool(flags.other_encoders),
        **{name: getattr(flags, name) for name in ("vae", "vae_config", "t5", "t5_len", "clip", "shift", "editing")},
    )


def compile_blocks(pipeline: DiTPipeline, job: Job) -> None:
    """Compiles for each shape, except that texts which are not padded to a few lengths share one graph."""
    prepare_compiler()
    any_length = any(pipeline.runs_unpadded(request.shape) for request in job.requests)
    for block in pipeline.blocks:
        block.compile(fullgraph=True, dynamic=None if any_length else False)


def cures_for_weights(flags: Flags, world: ranks.World) -> dict[str, bool]:
    """Returns the ways to keep fewer weights on a GPU, and whether each is still open."""
    movable = not (flags.cpu_offload or flags.engine)
    return {"add --shard": movable and world.size > 1 and not is_sharded(flags), "add --cpu-offload": movable}


def cures_for_drawing(flags: Flags, world: ranks.World, job: Job) -> dict[str, bool]:
    """Returns the ways to draw in less memory, those that keep the pictures first, and whether each is still open."""
    return {
        "try --batch 1": flags.batch != 1 and len(job.missing) > 1,
        **cures_for_weights(flags, world),
        "add --no-cuda-graph": uses_graphs(flags),
        "lower --frames": any(request.shape[0] > 1 for request in job.requests),
        "lower --height and --width": True,
    }


def check_job(flags: Flags, job: Job) -> None:
    """What can be refused before the model is loaded, which takes minutes."""
    check_team_size(flags.ranks_per_picture or 1)
    edits = [request for request in job.requests if request.image]
    if edits:
        settings = read_settings(flags.model).with_flags(t5=flags.t5, editing=flags.editing)
        joyai.is_plus(settings.editing, max(len(request.image) for request in edits))
        companion_folder(str(settings.t5), "processor")
        others = {"frames": any((request.frames or 1) > 1 for request in edits), "t5-len": flags.t5_len}
        for flag, given in others.items():
            if given:
                raise UserError(f"--{flag} does not apply to an edit: leave it out")
    for request in job.requests:
        if request.mask:
            with naming(request):
                redraw.check_mask(job.inputs.seen[request.mask], job.inputs.seen.get(request.init_image))
        if request.init_image:
            with naming(request):
                steps = redraw.steps_run(request.steps, redraw.choose_strength(request.strength, bool(request.mask)))
                Shortcuts(guidance_interval=flags.guidance_interval).phases(steps, request.guidance)
    starts = [request for request in job.requests if request.strength is not None]
    if starts and not any(request.init_image for request in starts):
        warn("--strength is not applied: it needs --init-image")


def check_prompts(pipeline: DiTPipeline, texts: Sequence[str]) -> None:
    tokenizer = pipeline.text_encoder.tokenizer
    truncated = unknown = 0
    for start in range(0, len(texts), 1024):
        tokens = tokenizer(texts[start : start + 1024], trim=True)
        truncated += tokens.truncated
        unknown += tokens.unknown
    if truncated:
        warn(f"{truncated} prompts are cut to {tokenizer.length} tokens: shorten them, or raise --t5-len")
    if unknown:
        warn(f"{unknown} prompts hold characters that the text encoder does not know")


def solver_name(flags: Flags, settings: Settings) -> str:
    own = (settings.scheduler or {}).get("_class_name", EULER)
    if own == EULER or flags.solver or flags.forecast:
        return (flags.solver or "euler").capitalize()
    return own.removesuffix("MultistepScheduler")


def settle(flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World) -> None:
    """Gives the job what only the model knows: each picture's size, and the notes that identify it."""
    seen = job.inputs.seen
    settings = pipeline.settings

    def sized(request: Request) -> Request:
        references = [seen[path] for path in request.image]
        sizes = (request.frames, request.height, request.width)
        frames, height, width = pipeline.choose_shape(references, *sizes, seen.get(request.init_image))
        settings.check_frames(frames)
        pipeline.vae.latent_shape(frames, 0, 0)  # refuses a frame count that this VAE can't take
        pipeline.reference_sizes(references, (frames, height, width))  # and an edit that the model can't
        strength = redraw.choose_strength(request.strength, bool(request.mask)) if request.init_image else None
        return request._replace(frames=frames, height=height, width=width, strength=strength)

    def identify() -> str:
        assert pipeline.weights
        place = str(cli.model_name(flags.model))  # where a pipeline's parts lie too
        recorded = {name: str(value).removeprefix(place) for name, value in pipeline.recorded.items() if value}
        return combine([pipeline.weights.digest(pipeline.config)], recorded)[:16]

    job.requests = [sized(request) for request in job.requests]
    if settings.guidance_rule in ("none", "embedded") and any(request.negative_prompt for request in job.requests):
        warn("--negative-prompt is not applied: this model runs none")
    clips = any(request.frames != 1 for request in job.requests)
    if clips:
        require("av")
    elif flags.fps:
        warn("--fps is not applied: it needs --frames above 1")
    job.settle(
        model_hash=ranks.on_first(identify),
        encoder_hash=combine([str(settings.vae_digest), pipeline.text_encoder.fingerprint()])[:16],
        model_step=settings.step,
        shift=settings.shift,
        fps=flags.fps or settings.fps or DEFAULT_FPS if clips else None,
        dtype=cli.dtype_name(cli.pick_dtype(flags.dtype, world.device)) if not flags.engine else flags.dtype,
        runtime=flags.runtime if flags.engine else None,
        sampler=solver_name(flags, settings),
    )


def draw(flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World) -> None:
    rounds = plan(flags, pipeline, job, world, is_sharded(flags))
    teams = {size: form_teams(size) for size in sorted({each.team_size for each in rounds})}
    dit = pipeline.dit
    graphed: dict[Hashable, Graphed] = {}  # for the present shapes alone, since a job may have thousands

    def close_graphs() -> None:
        while graphed:
            graphed.popitem()[1].close()

    def draw_batch(team_size: int, batch: list[Request], on_step: Callable[[], object]) -> list[Any]:
        first = batch[0]
        (tokens,) = pipeline.text_encoder.tokenizer.lengths([first.prompt])
        shapes = (first.shape, pipeline.length_class(tokens, first.shape))
        if shapes not in graphed:
            close_graphs()
            pipeline.dit = graphed[shapes] = Graphed(dit, default_capture(world.device, uses_graphs(flags)))
        pipeline.team = teams[team_size]
        clips = pipeline(
            [request.prompt for request in batch],
            [request.seed for request in batch],
            first.shape,
            first.steps,
            first.guidance,
            first.negative_prompt,
            on_step,
            [job.inputs.read(path) for path in first.image],
            init_image=job.inputs.read_optional(first.init_image),
            mask=job.inputs.read_optional(first.mask),
            strength=first.strength,
            solver=flags.solver,
            forecast=flags.forecast,
            guidance_interval=flags.guidance_interval,
        )
        return [to_pil(clip[:, 0]) if first.frames == 1 else to_uint8(clip).cpu() for clip in clips]

    job.draw(rounds, draw_batch, in_step=is_sharded(flags))
    close_graphs()  # not after a failure, when the GPU may be waiting for a peer


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = parse_flags(argv)
    requests = read_requests(flags)
    with ranks.launch(flags.device) as world, open_job("sample_dit.py", flags, requests, NOTED.split()) as job:
        dtype = cli.dtype_name(cli.pick_dtype(flags.dit_dtype or flags.dtype, world.device))
        ranks.announce(world.device, "the engine's precision" if flags.engine else dtype)
        check_job(flags, job)
        compiles = flags.compile and can_compile(world.device)
        with memory_advice(cures_for_weights(flags, world)):
            pipeline = load(flags, world)
        drawn = [request for request in requests if not request.image]  # an edit's prompt is not cut
        check_prompts(pipeline, list({text for r in drawn for text in (r.prompt, r.negative_prompt or "")}))
        settle(flags, pipeline, job, world)
        if compiles:
            compile_blocks(pipeline, job)
        with memory_advice(cures_for_drawing(flags, world, job)):
            draw(flags, pipeline, job, world)


if __name__ == "__main__":
    main()
