"""Draws pictures or clips with a model from train_dit.py or a published one, such as FLUX.1, and edits pictures.

    python sample_dit.py --model run/model --prompt "a red fox in snow"
    python sample_dit.py --model black-forest-labs/FLUX.1-dev --lora lora/lora.safetensors --prompt "sks dog on a beach"
    python sample_dit.py --model black-forest-labs/FLUX.1-dev --transformer flux1-dev-Q4_K_S.gguf --prompt "a fox"
    python sample_dit.py --model black-forest-labs/FLUX.1-dev --compare lora --prompts prompts.txt    # every saved step
    python sample_dit.py --model jdopensource/JoyAI-Image-Edit-Diffusers --image fox.jpg --prompt "make it summer"
    python sample_dit.py --model Wan-AI/Wan2.2-I2V-A14B-Diffusers --image fox.jpg --prompt "the fox runs off"
    python sample_dit.py --model run/model --prompt "a cat" --init-image fox.jpg --mask fox-mask.png --fast
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompt "a fox"         # one picture over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompts prompts.csv    # prompts over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model big --prompt "a fox" --shard       # and the weights too
    python sample_dit.py --model run/model --prompt "a fox" --engine engines             # after build_trt.py

Leaves 00000.png, ... (.mp4 for clips), index.jsonl and a labelled sheet.png. Run the same command again to draw what
is missing. docs/sample-dit.md has the details.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from common import cli
from common.defaults import DEFAULT_FPS, DEFAULT_GUIDANCE, DEFAULT_STEPS, MAX_FRAMES


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    cli.add_model_flags(add)
    add("--compare", nargs="+", action="extend", default=[], metavar="LORA[:SCALE]", help="or a run, for all its steps")
    add("--config", metavar="PRESET|CONFIG.json", help="for weights that have no config.json beside them")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a prompt; as in training by default")
    add("--shift", type=cli.number(float, 0.01), help="sigma shift; as in training by default")
    add("--true-cfg-scale", type=cli.number(float, 0), help="above 1, FLUX.1 also runs the negative prompt")
    cli.add_guidance_2(add)
    add = parser.add_argument_group("editing, and image to video").add_argument
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="a first frame, or references to edit")
    add("--editing", choices=["edit", "edit-plus"], help="which JoyAI-Image it is, if its layout doesn't say")
    add = parser.add_argument_group("starting from a picture").add_argument
    add("--init-image", type=Path, metavar="FILE", help="a picture or a clip; its size is the default size")
    add("--strength", type=cli.fraction, help="how much of it is redrawn; by default 0.6, or 1 within a --mask")
    add("--mask", type=Path, metavar="FILE", help="white is redrawn, and black is kept")
    add = parser.add_argument_group("memory").add_argument
    cli.add_memory_flags(add)
    add("--cpu-offload", action="store_true", help="stream every block from the host, and not only as many as needed")
    add("--shard", action="store_true", help="spread the weights over the ranks, for a model too large for one GPU")
    add("--hsdp-shard-dim", type=cli.positive, help="--shard over this many ranks, such as a node, and replicate")
    for part, words in (("dit", "the DiT"), ("text", "the text encoder"), ("vae", "the VAE")):
        add(f"--{part}-dtype", choices=cli.PRECISIONS, help=f"the precision of {words}; --dtype by default")
    add = parser.add_argument_group("faster steps, which change the picture slightly").add_argument
    add("--fp8", action="store_const", const=True, help="the blocks' products in 8 bits, by torchao; add --compile")
    add("--attention", metavar="BACKEND", help="one of diffusers' attention backends, such as sage or _flash_3")
    add = parser.add_argument_group("clips").add_argument
    add("--frames", type=cli.number(int, 1, MAX_FRAMES), help="above 1 makes MP4s; as in training by default")
    add("--fps", type=cli.number(float, 0.01, 1000), help="playback rate; as in training, or 16")
    cli.add_sampler_flags(parser, steps=DEFAULT_STEPS, guidance=DEFAULT_GUIDANCE, batch=None)
    parser.epilog = "Published models have their own defaults for --steps and --guidance: docs/families.md"
    return parser


cli.check_flags_first(__name__, make_parser)

import torch
from PIL import Image
from torch import Tensor

from common.cli import Flags
from common.console import log, warn
from common.errors import UserError, memory_advice, require
from common.models.load import Model, open_model, vae_dtype, without_downloads
from common.models.migrations import former_defaults
from common.models.planner import dry_run_budget, find_budget
from common.pixels import to_pil, to_uint8
from common.runtime import ranks, slurm
from common.runtime.compiling import can_compile
from common.runtime.devices import DTYPES, dtype_name, pick_dtype
from common.runtime.hashes import combine
from common.runtime.teams import check_team_size, form_teams
from common.sampling import img2img
from common.sampling.batching import plan, texts_of, with_sizes
from common.sampling.compare import OwnLoras, columns, leave_room
from common.sampling.flow import Flow, check_student
from common.sampling.job import Job, open_job, take_up
from common.sampling.load import load_pipeline
from common.sampling.memory import Precisions, SamplingMemory, plan_memory
from common.sampling.pipeline import DiTPipeline
from common.sampling.prompts import Request, Scales, check_guidance, naming, read_requests
from common.sampling.shortcuts import Shortcuts, resolve_shortcuts
from common.trt.engine import Engine, engine_dtype, load_engine

OVERRIDES = "vae vae_config t5 t5_len clip shift editing"  # these flags override the model's spec
# The flags that shape every picture, which its metadata keeps.
METADATA_FLAGS = "model config lora vae vae_config t5 t5_len clip editing dit_dtype text_dtype vae_dtype compile engine"
METADATA_FLAGS += " quantize fp8 attention transformer text_encoder other_encoders solver guidance_interval"


def parse_flags(argv: Sequence[str] | None, former: bool = False) -> tuple[Flags, Model]:
    """Opens the model, and reads the flags a second time over its own defaults, which may be its `former` ones."""
    parser = make_parser()
    first = parser.parse(argv)
    first = without_downloads(first) if first.dry_run else first
    model = open_model(
        first.model, first.config, first.lora, former=former, **first.pick(f"transformer text_encoder {OVERRIDES}")
    )
    if first.fast:  # at few steps it would change nothing, and so go unnoticed
        check_student(model.spec, model.spec.usual_steps, Shortcuts("multistep"))
    parser.set_defaults(steps=model.spec.usual_steps, guidance=model.spec.usual_guidance)
    # An empty tuple is left out of the metadata.
    lists = {name: tuple(given) for name, given in first.pick("lora transformer text_encoder").items()}
    flags = parser.parse(argv).replace(**lists, loras=(), takes_clips=model.family.draws_clips)
    return resolve_shortcuts(flags, keeps_solver=flags.solver == "euler"), model


def is_sharded(flags: Flags) -> bool:
    return bool(flags.shard or flags.hsdp_shard_dim)


def uses_graphs(flags: Flags) -> bool:
    """Returns whether to use CUDA graphs, which can't capture the shards' gathers or ONNX Runtime's host calls."""
    on_host = flags.engine and flags.runtime == "onnx"
    return not (flags.no_cuda_graph or is_sharded(flags) or on_host)


def open_engine(flags: Flags, model: Model, world: ranks.World) -> Engine:
    for flag, given in flags.pick("shard hsdp_shard_dim cpu_offload compile quantize gpu_memory fp8 attention").items():
        if given:
            raise UserError(f"--engine runs the model as it was built: leave out --{flag.replace('_', '-')}")
    if (flags.ranks_per_picture or 1) > 2:
        raise UserError("an engine can't share its tokens: use --ranks-per-picture 1 or 2, or leave out --engine")
    source = cli.as_flags({"dit": flags.model} | flags.pick("transformer config vae vae_config lora"))
    model.own_dit()  # this refuses the other families
    engine_dtype(flags.engine, "dit", flags.runtime, flags.dit_dtype or flags.dtype, source)
    return load_engine(flags.engine, "dit", flags.runtime, world.device, model.digest(), source)


def choose_precisions(flags: Flags, model: Model, usual: torch.dtype) -> Precisions:
    dit, text = (DTYPES.get(given or flags.dtype, usual) for given in (flags.dit_dtype, flags.text_dtype))
    return Precisions(dit, vae_dtype(model.spec, flags.vae_dtype or flags.dtype, usual), text)


def load(
    flags: Flags, model: Model, job: Job, world: ranks.World, precisions: Precisions, memory: SamplingMemory
) -> DiTPipeline:
    return load_pipeline(
        model,
        device=world.device,
        dit=open_engine(flags, model, world) if flags.engine else None,
        other_encoders=bool(flags.other_encoders),
        quantize=flags.quantize,
        fp8=bool(flags.fp8),
        attention=flags.attention,
        memory=memory,
        texts=() if memory.encoder_stays else texts_of(model, job),
        **precisions._asdict(),
    )


def cures_for_weights(flags: Flags, world: ranks.World) -> dict[str, bool]:
    """Returns the ways to keep fewer weights on a GPU, and whether each is still open."""
    movable = not (flags.cpu_offload or flags.engine)
    return {
        "give a smaller --gpu-memory": movable,
        "add --shard": movable and world.size > 1 and not is_sharded(flags),
        "add --cpu-offload": movable,
    }


def cures_for_drawing(flags: Flags, world: ranks.World, job: Job) -> dict[str, bool]:
    """Returns the ways to draw in less memory, those that keep the pictures first, and whether each is still open."""
    return {
        "try --batch 1": flags.batch != 1 and len(job.missing) > 1,
        **cures_for_weights(flags, world),
        "add --no-cuda-graph": uses_graphs(flags),
        "lower --frames": any(request.shape[0] > 1 for request in job.requests),
        "lower --height and --width": True,
    }


def check_job(flags: Flags, model: Model, job: Job, rank_count: int) -> None:
    """Refuses all that can be refused before the model is loaded, which takes minutes."""
    family, spec = model.family, model.spec

    def is_guided(request: Request) -> bool:
        return family.is_guided(spec, *request.scales)

    for steps, *scales in {(request.steps, request.guidance, request.true_cfg_scale) for request in job.requests}:
        check_student(spec, steps, Shortcuts(flags.solver, flags.forecast), *scales)
    leave_room(model, job.requests, flags)
    check_team_size(flags.ranks_per_picture or 1, count=rank_count)
    if spec.guidance_rule == "none" and any(request.scales[0] for request in job.requests):
        warn("--guidance is not applied: this model was distilled to need none")
    cause = f"it needs a --guidance above {family.unguided_scale}"
    if not spec.runs_negative_prompt:
        cause = "it needs a --true-cfg-scale above 1" if family.takes_true_cfg else "this model runs no negative prompt"
    check_guidance(flags, job.requests, is_guided, cause)
    for guidance_2 in {request.guidance_2 for request in job.requests} - {None}:
        Flow(family, model.config, spec).scales(flags.guidance, guidance_2)  # this refuses it for a single expert
    for count in {len(request.image) for request in job.requests}:
        family.check_references(spec, count)
    if edits := [request for request in job.requests if request.image]:
        family.check_editing_files(spec)
        are_clips = any((request.frames or 1) > 1 for request in edits)
        others = {"frames": are_clips and spec.editing, "t5-len": flags.t5_len and family.max_edit_tokens}
        for flag in filter(others.get, others):
            raise UserError(f"--{flag} does not apply to an edit: leave it out")
    for request in job.requests:
        if request.mask:
            with naming(request):
                img2img.check_mask(job.inputs.seen[request.mask], job.inputs.seen.get(request.init_image))
        if request.init_image:
            with naming(request):
                steps = img2img.steps_run(request.steps, img2img.choose_strength(request.strength, bool(request.mask)))
                Shortcuts(guidance_interval=flags.guidance_interval).phases(steps, is_guided(request))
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


def former_flags(model: Model) -> dict[str, object]:
    """Returns the flags that give a new job the defaults of this one, which an earlier release began."""
    spec = model.spec
    values: dict[str, object] = {"t5_len": spec.t5_len, "negative_prompt": spec.negative_prompt or ""}
    values["shift"] = spec.shift or model.family.shift(spec, 0, None)
    return {name: value for name, value in values.items() if name in former_defaults(model.family.name)}


def resolve(flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World) -> None:
    """Gives the job what only the model knows: each picture's size, and the metadata that identifies it."""
    model, spec = pipeline.model, pipeline.settings

    def identify() -> str:
        place = str(cli.model_name(flags.model))  # a pipeline's parts lie there too
        recorded = {name: str(value).removeprefix(place) for name, value in model.recorded.stored().items() if value}
        return combine([model.digest()], recorded)[:16]

    job.requests = [with_sizes(pipeline, job, request) for request in job.requests]
    clips = any(request.frames != 1 for request in job.requests)
    if clips:
        require("av")
    elif flags.fps:
        warn("--fps is not applied: it needs --frames above 1")
    solver = pipeline.scheduler.own_solver(Shortcuts(flags.solver, flags.forecast))
    job.resolve(
        model_hash=ranks.on_rank_zero(identify),
        encoder_hash=combine([str(spec.vae_digest), pipeline.text_encoder.fingerprint()])[:16],
        model_step=spec.step,
        tiled=pipeline.tiles or None,
        shift=spec.shift,
        fps=flags.fps or spec.fps or DEFAULT_FPS if clips else None,
        dtype=dtype_name(pick_dtype(flags.dtype, world.device)) if not flags.engine else flags.dtype,
        runtime=flags.runtime if flags.engine else None,
        sampler=solver.removesuffix("MultistepScheduler") if solver else (flags.solver or "euler").capitalize(),
    )


def draw(
    flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World, memory: SamplingMemory, loras: OwnLoras
) -> None:
    rounds = plan(flags, pipeline, job, world, is_sharded(flags), memory.room)
    teams = {size: form_teams(size) for size in sorted({each.team_size for each in rounds})}

    def draw_batch(team_size: int, batch: list[Request], on_step: Callable[[], object]) -> list[Image.Image | Tensor]:
        first = batch[0]
        pipeline.use_loras(loras(first.loras))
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
            forecast=first.forecast,
            true_cfg_scale=first.true_cfg_scale,
            guidance_2=first.guidance_2,
            **flags.pick("solver guidance_interval"),
        )
        return [to_pil(clip[:, 0]) if first.frames == 1 else to_uint8(clip).cpu() for clip in clips]

    job.draw(rounds, draw_batch, in_step=is_sharded(flags))
    pipeline.close()  # this is skipped after a failure, when the GPU may be waiting for a peer


def run(flags: Flags, model: Model, job: Job, world: ranks.World) -> None:
    check_job(flags, model, job, world.size)
    loras = OwnLoras(model)
    job.requests, job.lora_digests = loras.check(job.requests, flags), loras.digests
    compiles = flags.compile and can_compile(world.device)
    precisions = choose_precisions(flags, model, pick_dtype("auto", world.device))
    budget = find_budget(world.device, flags.gpu_memory)
    has_graphs = uses_graphs(flags) and world.device.type == "cuda"
    memory = plan_memory(flags, model, job, world.size, budget, precisions, has_graphs, loras.change_text)
    with memory_advice(cures_for_weights(flags, world)):
        pipeline = load(flags, model, job, world, precisions, memory)
    cut = [request for request in job.requests if not (request.image and model.family.max_edit_tokens)]
    check_prompts(pipeline, list({text for r in cut for text in (r.prompt, r.negative_prompt or "")}))
    resolve(flags, pipeline, job, world)
    if compiles:
        pipeline.compile({request.shape for request in job.requests})
    with memory_advice(cures_for_drawing(flags, world, job)):
        draw(flags, pipeline, job, world, memory, loras)


def requests_for(flags: Flags, model: Model) -> list[Request]:
    """Returns a request for each prompt and, with --compare, one more for each of its LoRAs."""
    requests = read_requests(flags, Scales(model.spec.guidance_rule == "embedded", model.family.unguided_scale))
    ways = columns(flags.compare, model)
    return [request._replace(loras=request.loras + way) for request in requests for way in ways]


def print_plan(flags: Flags, model: Model) -> None:
    """Prints the plan for one GPU or, with --hsdp-shard-dim or --ranks-per-picture, for so many."""
    if flags.engine:
        raise UserError("--dry-run does not apply to --engine, whose memory is not planned")
    job = Job("sample_dit.py", flags, requests_for(flags, model), {})
    count = max(flags.hsdp_shard_dim or 1, flags.ranks_per_picture or 1)
    check_job(flags, model, job, count)
    precisions = choose_precisions(flags, model, torch.bfloat16)
    log(f"{job.count:,} to draw with {model.family.title}, in {dtype_name(precisions.dit_dtype)}")
    if flags.shard and count == 1:
        warn("--shard is planned for one GPU: give their number as --hsdp-shard-dim")
    plan_memory(flags, model, job, count, dry_run_budget(flags.gpu_memory), precisions, uses_graphs(flags))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = make_parser().parse(argv)
    if flags.dry_run:
        print_plan(*parse_flags(argv))
        return
    with ranks.launch(flags.device) as world:
        dtype = dtype_name(pick_dtype(flags.dit_dtype or flags.dtype, world.device))
        ranks.announce(world.device, "the engine's precision" if flags.engine else dtype)
        begun = take_up(flags)
        former = bool(begun) and ("format_version" not in begun or "former_defaults" in begun)
        flags, model = parse_flags(argv, former)
        with open_job("sample_dit.py", flags, requests_for(flags, model), METADATA_FLAGS) as job:
            job.settings["former_defaults"] = former_flags(model) if former else None
            job.compared = list(columns(flags.compare, model).values()) if flags.compare else ()
            run(flags, model, job, world)


if __name__ == "__main__":
    main()
