"""Which of a DiT job's pictures are drawn together, and by which ranks."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..cli import Flags
from ..models.family import Sized
from ..runtime import ranks
from ..trt.engine import Engine
from ..trt.ranges import Span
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


def default_batch(pipeline: DiTPipeline, shape: Sequence[int], pictures: Sequence[Sized], text: int) -> int:
    """Returns a batch size. A very large picture fills a GPU alone, and more would only take its memory."""
    if isinstance(pipeline.dit, Engine):
        allowed = Span(*pipeline.dit.record["ranges"]["batch"])
        return min(max(BATCH, allowed.min), allowed.max)
    if not pipeline.blocks:
        return BATCH
    config, (frames, height, width) = pipeline.model.config, shape
    pixels = (1 + (frames - 1) // pipeline.vae.temporal) * height * width
    pixels += sum(map(math.prod, pipeline.reference_sizes(pictures, shape)))
    tokens = pixels // pipeline.vae.spatial**2 // math.prod(config.patch_size) + text
    return min(max(BATCH_VALUES // (tokens * config.hidden_size), 1), BATCH)


def plan(flags: Flags, pipeline: DiTPipeline, job: Job, world: ranks.World, sharded: bool) -> list[Round]:
    """Plans the rounds. By default each rank has its own pictures, and ranks that would idle at the end form teams."""

    def negative_of(request: Request) -> str:
        own = pipeline.family.negative_prompt(pipeline.settings, len(request.image))
        return own if request.negative_prompt is None else request.negative_prompt

    tokens = count_tokens(pipeline, [text for r in job.requests for text in (r.prompt, negative_of(r))])
    largest = 2 if flags.engine else world.size
    team_sizes = [size for size in range(1, largest + 1) if world.size % size == 0]
    team_sizes = [flags.ranks_per_picture] if flags.ranks_per_picture else team_sizes

    def kind_of(number: int) -> Kind:
        request = job.request(number)
        return Kind(request._replace(prompt="", seed=0), pipeline.length_class(tokens[request.prompt], request.shape))

    # With --shard, the teams of a round must call the model equally often.
    alike = collections.defaultdict(list)
    for (request, prompt_class), numbers in group_by(job.missing, kind_of).items():
        negative = tokens[negative_of(request)]
        longest = max(negative, *(tokens[job.request(number).prompt] for number in numbers))
        references = [job.inputs.seen[path] for path in request.image]
        limit = flags.batch or default_batch(pipeline, request.shape, references, longest)
        together = prompt_class == pipeline.length_class(negative, request.shape)
        is_guided = pipeline.scheduler.is_guided(request.guidance, request.true_cfg_scale)
        calls = (together, request.strength, request.steps, is_guided)
        alike[calls if sharded else ()].append((numbers, limit))
    rounds = [each for groups in alike.values() for each in plan_rounds(groups, world.size, team_sizes)]

    if isinstance(pipeline.dit, Engine):
        text_len = pipeline.padded_length(max(tokens.values()))
        for size, shape in {(len(batch), job.request(batch[0]).shape) for each in rounds for batch in each.batches}:
            pipeline.dit.admit(batch=size, text_len=text_len, **dict(zip(("frames", "height", "width"), shape)))
        pipeline.dit.admit_references(max(len(request.image) for request in job.requests))
    return rounds
