"""The core of a service: the first rank takes requests from a queue, and all ranks draw each picture together.

torchrun --nproc-per-node 2 -m examples.draw_from_queue MODEL OUT < prompts.txt
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from diffusion_stages.errors import UserError
from diffusion_stages.runtime import launch
from diffusion_stages.sampling import load_pipeline

STOP = "stop"


def serve(model: str, requests: queue.Queue[Any], answer: Callable[[dict[str, Any], Any], object]) -> None:
    """Draws until it meets STOP. A request holds a call's arguments, and its answer is pictures or an error."""
    with launch() as world:
        pipeline = load_pipeline(model, device=world.device, ranks_per_picture=world.size)
        while True:
            box: list[Any] = [None]
            if world.rank == 0:
                with contextlib.suppress(queue.Empty):  # an empty turn keeps the waiting ranks from timing out
                    box = [requests.get(timeout=10)]
            dist.broadcast_object_list(box, 0)
            if box[0] == STOP:
                pipeline.close()
                return
            if box[0]:
                try:
                    result: Any = pipeline(**box[0], output_type="pil")
                except UserError as error:  # all ranks refuse alike, so they stay in step
                    result = error
                if world.rank == 0:
                    answer(box[0], result)


def main(model: str, out: str) -> None:
    requests: queue.Queue[Any] = queue.Queue()

    def read_prompts() -> None:
        for seed, line in enumerate(sys.stdin):
            requests.put({"prompts": [line.strip()], "seeds": [seed]})
        requests.put(STOP)

    def save(request: dict[str, Any], result: Any) -> None:
        if isinstance(result, UserError):
            print(f"refused: {result}")
        else:
            result[0].save(Path(out, f"{request['seeds'][0]:05d}.png"))

    Path(out).mkdir(parents=True, exist_ok=True)
    if os.environ.get("RANK", "0") == "0":
        threading.Thread(target=read_prompts, daemon=True).start()
    serve(model, requests, save)


if __name__ == "__main__":
    main(*sys.argv[1:])
