"""Which of a DiT job's pictures are drawn together, and by which ranks."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..cli import Flags
from ..models.families import text_family
from ..models.load import Model
from ..runtime import ranks
from ..trt.engine import Engine
from ..trt.ranges import Span
from . import img2img
from .job import Job
from .pipeline import DiTPipeline
from .prompts import Request
from .rounds import Round, group_by, plan_rounds

BATCH = 8
BATCH_VALUES = 2**26  # tokens times width in a default batch: about 4.5 GiB of activations in bf16


def count_tokens(pipeline: DiTPipeline, texts: Sequence[str]) -> dict[str, int]:
    distinct = list(set(texts))
    lengths = []
    for start in range(0, len(distinct), 1024):
        lengths += pipeline.text_encoder.tokenizer.lengths(distinct[start : start + 1024])
    return dict(zip(distinct, lengths))


class Kind(NamedTuple):
    """What the pictures of a batch have in common."""

    request: Request  # without its prompt and seed
    length_class: int  # so that no short prompt is padded to a long one's length


def with_sizes(pipeline: DiTPipeline, job: Job, request: Request) -> Request:
    """Gives a request the size and strength that the model has by default. Refuses a size that it can't draw."""
    seen = job.inputs.seen
    references, sizes = [seen[path] for path in request.image], (request.frames, request.height, request.width)
    frames, height, width = pipeline.choose_shape(references, *sizes, seen.get(request.init_image))
    pipeline.check_length(frames, seen.get(request.init_image))
    pipeline.vae.latent_shape(frames, 0, 0)  # refuses a frame count that this VAE can't take
    pipeline.reference_sizes(references, (frames, height, width))  # and an edit that the model can't
    strength = img2img.choose_strength(request.strength, bool(request.mask)) if request.init_image else None
    return request._replace(frames=frames, height=height, width=width, strength=strength)


def negative_of(model: Model, request: Request) -> str:
    own = model.family.negative_prompt(model.spec, len(request.image))
    return own if request.negative_prompt is None else request.negative_prompt


def texts_of(model: Model, job: Job) -> list[str]:
    """Returns each of the job's prompts and negative prompts once."""
    return list(dict.fromkeys(text for each in job.requests for text in (negative_of(model, each), each.prompt)))


def picture_tokens(pipeline: DiTPipeline, job: Job, request: Request) -> int:
    """Returns the tokens of one picture and its references."""
    frames, height, width = request.shape
    pixels = (1 + (frames - 1) // pipeline.vae.temporal) * height * width
    pixels += sum(
        map(math.prod, pipeline.reference_sizes([job.inputs.seen[path] for path in request.image], request.shape))
    )
    return pixels // pipeline.vae.spatial**2 // math.prod(pipeline.model.config.patch_size)


def default_batch(pipeline: DiTPipeline, tokens: int, room: float = math.inf) -> int:
    """Returns a batch size for pictures of so many tokens. A very large one fills a GPU alone.

    room: the tokens of a batch for which there is memory.
    """
    if isinstance(pipeline.dit, Engine):
        allowed = Span(*pipeline.dit.record["ranges"]["batch"])
        return min(max(BATCH, allowed.min), allowed.max)
    if not pipeline.blocks:
        return BATCH
    return min(max(int(min(BATCH_VALUES / pipeline.model.config.hidden_size, room) / tokens), 1), BATCH)


def plan(flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World, sharded: bool, room: float) -> list[Round]:
    """Plans the rounds. By default each rank has its own pictures, and ranks that would idle at the end form teams."""
    tokens = count_tokens(pipeline, texts_of(pipeline.model, job))
    largest = 2 if flags.engine else world.size
    team_sizes = [size for size in range(1, largest + 1) if world.size % size == 0]
    team_sizes = [flags.ranks_per_picture] if flags.ranks_per_picture else team_sizes

    def kind_of(number: int) -> Kind:
        request = job.request(number)
        return Kind(request._replace(prompt="", seed=0), pipeline.length_class(tokens[request.prompt], request.shape))

    # With --shard, the teams of a round must call the model equally often.
    alike = collections.defaultdict(list)
    for (request, prompt_class), numbers in group_by(job.missing, kind_of).items():
        negative = tokens[negative_of(pipeline.model, request)]
        longest = max(negative, *(tokens[job.request(number).prompt] for number in numbers))
        longest = pipeline.settings.t5_len if text_family(pipeline.settings).reads_padding else longest
        limit = flags.batch or default_batch(pipeline, picture_tokens(pipeline, job, request) + longest, room)
        together = prompt_class == pipeline.length_class(negative, request.shape)
        scales = pipeline.scheduler.scales(request.guidance, request.guidance_2)
        guided = [pipeline.scheduler.is_guided(each, request.true_cfg_scale) for each in scales]
        calls = (together, request.strength, request.steps, *guided)
        alike[request.loras, calls if sharded else ()].append((numbers, limit))  # changing the LoRAs takes seconds
    rounds = [each for groups in alike.values() for each in plan_rounds(groups, world.size, team_sizes)]

    if isinstance(pipeline.dit, Engine):
        text_len = pipeline.padded_length(max(tokens.values()))
        for size, shape in {(len(batch), job.request(batch[0]).shape) for each in rounds for batch in each.batches}:
            pipeline.dit.admit(batch=size, text_len=text_len, **dict(zip(("frames", "height", "width"), shape)))
        pipeline.dit.admit_references(max(len(request.image) for request in job.requests))
    return rounds
