"""Running the model on some steps only, and forecasting its predictions on the others. It suits any solver.

A gap is crossed twice. The line through the last two predictions leads to the next step that is evaluated. With that
one known, the gap is crossed again on the parabola through all three. That costs no evaluation, and matters most.
"""

import collections
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

State = TypeVar("State")
CROWDING = 2.0  # above 1, evaluations lie closer together at the start, where the composition is decided


def through(points: Sequence[tuple[float, Any]], at: float) -> Any:
    """The polynomial through `points`, in Lagrange's form."""
    places = [place for place, _ in points]
    return sum(value * math.prod((at - b) / (a - b) for b in places if b != a) for a, value in points)


def evaluated_steps(steps: int, share: float) -> list[int]:
    """The steps that run the model if `share` of them are forecast. No data decides, so all ranks agree."""
    count = max(round(steps * (1 - share)), min(steps, 3))
    spare = steps - count
    return [i + round(spare * (i / (count - 0.5)) ** CROWDING) for i in range(count)]


def forecast(
    evaluate: Callable[[State, int], Tensor],
    advance: Callable[[State, int, Tensor], State],
    state: State,
    steps: range,
    evaluated: Sequence[int],
    on_step: Callable[[], object] = lambda: None,
) -> State:
    """The state after `steps`, of which the first and those among `evaluated` run the model.

    evaluate: the model's prediction at a step.
    advance: the solver's step with a prediction. It may change the state that it is given.
    """
    known: collections.deque[tuple[float, Tensor]] = collections.deque(maxlen=3)

    def cross(state: State, gap: range, points: int) -> State:
        for step in gap:
            state = advance(state, step, through(list(known)[-points:], step))
        return state

    gap = range(0)
    for step in steps:
        if known and step not in evaluated:
            gap = range(gap.start, step + 1)
        else:
            prediction = evaluate(cross(copy.deepcopy(state), gap, 2) if gap else state, step)
            known.append((step, prediction))
            state = advance(cross(state, gap, 3), step, prediction)
            gap = range(step + 1, step + 1)
        on_step()
    return cross(state, gap, 2)
