"""The plot of a run's losses."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..files import own_line
from ..pixels import SHEET_MARK, is_marked_sheet, save_png

PLOT = "losses.png"
WIDTH, HEIGHT, MARGIN = 720, 400, 56
POINTS = 100  # of the training loss, each the mean of some steps
COLOURS = {"loss": "#4477aa", "val_loss": "#cc3311"}


def _curve(rows: list[dict], name: str) -> np.ndarray:
    """Returns the points (step, loss), of which a noisy curve gets few."""
    points = np.array([(row["step"], row[name]) for row in rows if row.get(name)]).reshape(-1, 2)
    return (
        np.array([part.mean(0) for part in np.array_split(points, min(len(points), POINTS))]) if len(points) else points
    )


def write_plot(metrics: Path) -> None:
    """Draws losses.png beside metrics.jsonl, on a logarithmic axis. Another program's file of that name stays."""
    path = metrics.with_name(PLOT)
    with open(metrics, "rb") as file:
        rows = [
            {name: row.get(name) for name in ("step", *COLOURS)}
            for line in file
            if (row := own_line(line, ["step", "loss"]))
        ]
    curves = {name: curve for name in COLOURS if len(curve := _curve(rows, name))}
    if not curves or (path.exists() and not is_marked_sheet(path)):
        return
    last, values = int(rows[-1]["step"] or 1), np.abs(np.concatenate([curve[:, 1] for curve in curves.values()]))
    low, high = math.log(values.min() * 0.98), math.log(values.max() * 1.02)

    def place(step: float, loss: float) -> tuple[float, float]:
        across, up = step / last, (math.log(abs(loss)) - low) / (high - low)
        return MARGIN + across * (WIDTH - 2 * MARGIN), HEIGHT - MARGIN - up * (HEIGHT - 2 * MARGIN)

    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    for share in np.linspace(0, 1, 5):
        loss, step = math.exp(low + share * (high - low)), round(share * last)
        draw.line([place(0, loss), place(last, loss)], "#dddddd")
        draw.text((MARGIN - 6, place(0, loss)[1]), f"{loss:.3g}", "black", font, "rm")
        draw.text((place(step, loss)[0], HEIGHT - MARGIN + 8), f"{step:,}", "black", font, "ma")
    draw.text((WIDTH / 2, HEIGHT - 22), "step", "black", font, "ma")
    for number, (name, curve) in enumerate(curves.items()):
        points = [place(*point) for point in curve]
        draw.line(points, COLOURS[name], 2)
        for point in points if len(points) < POINTS / 2 else ():
            draw.circle(point, 3, COLOURS[name])
        draw.text((MARGIN + 120 * number, 20), name, COLOURS[name], font)
    save_png(path, image, SHEET_MARK)
