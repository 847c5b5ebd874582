"""Judging the student on held-out prompts and seeds, beside the teacher and the teacher at the student's cost."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import log, progress
from ..data.order import split_batch
from ..errors import UserError
from ..files import check_own_json, not_ours, read_json, write_json
from ..pixels import SHEET_MARK, contact_sheet, is_marked_sheet, psnr, save_png, to_float, to_pil, to_uint8
from ..runtime import ranks
from ..sample_logger import SampleLogger
from ..sampling.solvers import draw_noise, make_generators
from ..training import lora
from ..training.evaluate import PREVIEW_PICTURES, Evaluator, decode_enlarged
from ..training.objective import DENOISER
from ..training.run import Run
from ..training.text_cache import Batch
from .teacher import prompts_for

REPORT, SHEET = "report.json", "report.png"
PICTURES, MOST_PROMPTS = 16, 8
TILE_SIDE = 384  # pixels at most, on the sheet
TEACHER, STUDENT, CONTROL = "teacher", "student", "teacher at equal cost"


def check_out(out: Path) -> None:
    check_own_json(out / REPORT, "decibels")
    if (out / SHEET).exists() and not is_marked_sheet(out / SHEET):
        raise not_ours(out / SHEET)


def spread(pictures: Sequence[Tensor]) -> float:
    """Returns the mean distance, as a root mean square, between any two pictures."""
    return statistics.mean(float((a - b).square().mean().sqrt()) for a, b in itertools.combinations(pictures, 2))


class Judge(Evaluator):
    """Draws the previews and the report. Picture i has the prompt i % prompts and the seed i, as in sample_dit.py."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.teacher
        self._teacher_flow = run.teacher
        self._is_held_out = bool(run.order.validation)
        samples = np.sort(np.concatenate(run.order.validation or run.order.buckets))
        self._prompts = samples[:: -(-len(samples) // MOST_PROMPTS)]
        branches = run.teacher.usual_branches
        own = run.flow.spec.usual_steps
        self._steps = {TEACHER: run.teacher.spec.usual_steps, STUDENT: own, CONTROL: max(own // branches, 1)}
        self._evaluations = {way: steps * (1 if way == STUDENT else branches) for way, steps in self._steps.items()}
        self._of_teacher: dict[tuple[str, int], Tensor] = {}

    def _sample(self, number: int) -> np.ndarray:
        return self._prompts[[number % len(self._prompts)]]

    def _draw(self, way: str, number: int) -> Tensor:
        run = self._run
        flow = run.flow if way == STUDENT else self._teacher_flow
        ids, names = self._sample(number), run.texts.dataset.latent_names
        batch = run.texts.complete(run.texts.read(ids, names, np.zeros(1, bool)))
        noise = draw_noise(batch["latents"].shape[1:], make_generators([number])).to(run.world.device)
        denoiser = functools.partial(flow.family.predict, run.model[DENOISER])
        prompts = prompts_for(run, flow, ids, batch["condition"])
        with lora.switched_off(run.model, way != STUDENT):
            return flow.sample(denoiser, noise, prompts, self._steps[way], team=run.team).cpu()

    def _latents(self, count: int, signals: Sequence[int] = ()) -> list[dict[str, Tensor]]:
        """Returns the first pictures, each drawn in every way, or none after a signal. The ranks share them out."""
        place, found, turns = self._run.team.place(), {}, list[tuple[str, int]]()
        for way in self._steps:
            missing = np.array([number for number in range(count) if (way, number) not in self._of_teacher], int)
            turns += [(way, int(ids[0])) for ids, _ in split_batch(missing, *place, 1, pad=True)]
        with self._run.optimizer.averaged():
            for turn in progress(turns, unit="picture"):
                if any(ranks.gather(bool(signals))):
                    return []
                found[turn] = self._draw(*turn)
        found = {key: latents for part in ranks.gather(found) for key, latents in part.items()} | self._of_teacher
        self._of_teacher = {key: latents for key, latents in found.items() if key[0] != STUDENT}
        return [{way: found[way, number] for way in self._steps} for number in range(count)]

    def _caption(self, number: int) -> str:
        return self._run.texts.dataset.captions(self._sample(number))[0]

    def preview(self, step: int, batches: list[Batch], logger: SampleLogger) -> None:
        """Logs the teacher, the student and the teacher at equal cost, from left to right."""

        def work() -> None:
            drawn = self._latents(PREVIEW_PICTURES)
            if vae := self._vae:
                rows = [torch.cat([decode_enlarged(vae, [x])[0] for x in ways.values()], dim=-1) for ways in drawn]
                logger.log("preview", rows, None, step, [f"step {step}: {self._caption(i)}" for i in range(len(rows))])

        self._attempt("preview", work, batches)

    def _write(self, drawn: list[dict[str, Tensor]], out: Path) -> None:
        assert self._vae
        prompts = len(self._prompts)
        decibels: dict[str, list[float]] = {way: [] for way in self._steps}
        spreads, tiles = dict.fromkeys(self._steps, 0.0), dict[tuple[int, str], Any]()
        for first in range(prompts):  # one prompt's pictures are decoded at a time, since clips are large
            numbers = range(first, len(drawn), prompts)
            decoded = {
                way: [to_uint8(self._vae.decode(drawn[n][way])[0]).cpu() for n in numbers] for way in self._steps
            }
            for way, pictures in decoded.items():
                decibels[way] += [psnr(to_float(a), to_float(b)) for a, b in zip(pictures, decoded[TEACHER])]
                spreads[way] += spread(list(map(to_float, pictures)))
                tiles |= {(n, way): to_pil(clip[:, clip.shape[1] // 2]) for n, clip in zip(numbers, pictures)}
        for tile in tiles.values():
            tile.thumbnail((TILE_SIDE, TILE_SIDE))
        places = [(number, way) for number in range(len(drawn)) for way in self._steps]
        labels = [f"{way.removeprefix('teacher at ')}: {self._caption(n)}" for n, way in places]
        save_png(
            out / SHEET, contact_sheet([tiles[place] for place in places], labels, 2 * len(self._steps)), SHEET_MARK
        )

        report: dict[str, Any] = {"step": self._run.flags.steps, "pictures": len(drawn), "held_out": self._is_held_out}
        report |= {"prompts": list(map(self._caption, range(prompts))), "evaluations": self._evaluations}
        report["decibels"] = {way: round(statistics.mean(decibels[way]), 2) for way in (STUDENT, CONTROL)}
        report["diversity"] = {way: round(spreads[way] / max(spreads[TEACHER], 1e-9), 3) for way in (STUDENT, CONTROL)}
        write_json(out / REPORT, report)
        kind = "held-out prompts" if self._is_held_out else "training prompts, since none is held out,"
        log(f"on {kind} and new seeds, against the teacher's {self._evaluations[TEACHER]} evaluations:")
        for way in (STUDENT, CONTROL):
            scores = f"{report['decibels'][way]:.1f} dB, {report['diversity'][way]:.0%} of its diversity"
            log(f"  {way}, {self._evaluations[way]} evaluations: {scores}")
        log(f"the pictures are in {out / SHEET}")

    def report(self, signals: Sequence[int], is_new: bool) -> bool:
        """Writes report.json and report.png, unless they are of this student. Returns False if a signal stopped it."""
        out, step = Path(self._run.flags.out), self._run.flags.steps

        def is_there() -> bool:
            return (out / SHEET).exists() and (out / REPORT).exists() and read_json(out / REPORT).get("step") == step

        if not is_new and ranks.on_rank_zero(is_there):
            return True
        drawn = self._latents(max(PICTURES // len(self._prompts), 2) * len(self._prompts), signals)
        if not drawn:
            log("stopped by a signal before the report: run the same command again for it")
            return False

        def write() -> None:
            if not self._vae:
                raise UserError("the report needs the VAE: run the same command again once it can be loaded")
            with self._vae.tiled(False, self._run.memory.tiles):
                self._write(drawn, out)

        ranks.on_rank_zero(write)
        return True
