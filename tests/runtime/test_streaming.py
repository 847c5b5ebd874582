"""The order that the streamer asks of its two streams, which the stand-in for CUDA can't see."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

from common.runtime.streaming import SLOTS, Streamer


class Stream:
    """Knows which work is certain to be done before its next, as CUDA's streams and events promise it."""

    def __init__(self, *_):
        self.done = set()

    def record_event(self):
        return set(self.done)

    def wait_event(self, event):
        self.done |= event

    def wait_stream(self, other):
        self.done |= other.done


@pytest.mark.parametrize("count", [1, 2, 5])
def test_no_slot_is_read_before_it_is_filled_or_filled_before_it_is_read(count, monkeypatch):
    streams, touches, holds, numbers, early = [Stream()], [set() for _ in range(SLOTS)], {}, itertools.count(), []

    @contextlib.contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    def touch(block):
        assert touches[block % SLOTS] <= streams[-1].done
        touches[block % SLOTS].add(number := next(numbers))
        streams[-1].done.add(number)

    class Place:
        def copy_(self, block, non_blocking):
            assert len(streams) == 2 and non_blocking
            touch(block)
            holds[block % SLOTS] = block

    class Use(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block):
            ctx.block = block
            touch(block)
            early.append(block + 1 == count or holds[(block + 1) % SLOTS] == block + 1)
            assert holds[block % SLOTS] == block
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            touch(ctx.block)
            early.append(ctx.block == 0 or holds[(ctx.block - 1) % SLOTS] == ctx.block - 1)
            assert holds[ctx.block % SLOTS] == ctx.block
            return grad, None

    for name, value in {"Stream": Stream, "stream": on, "current_stream": lambda: streams[-1]}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    model = nn.Sequential(*(nn.Identity() for _ in range(count)))
    for number, block in enumerate(model):
        block.forward = lambda x, number=number: Use.apply(x, number)
    Streamer({model: list(model)}, [[(number, Place())] for number in range(count)], torch.device("cuda"), None)
    for trains in (True, True, False, False, True):
        with torch.set_grad_enabled(trains):
            output = model(torch.zeros((), requires_grad=True))
        if trains:
            output.backward()
    assert len(early) == 8 * count and all(early)  # the next block was always on its way
