"""The stand-in for CUDA: it refuses what CUDA does, and counts waits and bytes as a formula gives them."""

import contextlib
import threading

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from common.runtime.graphs import Graphed, default_capture
from common.training import text_cache
from testbed.local_ranks import run_ranks
from tests.helpers import MICRO, on_pretend_gpu

MIB = 2**20


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(function):
    graphed = Graphed(function, default_capture(torch.device("cuda")))
    return [graphed(ones(2) * i) for i in range(4)]


def in_a_thread(function):
    def swallowing():
        with contextlib.suppress(RuntimeError):
            function()

    thread = threading.Thread(target=swallowing)
    thread.start()
    thread.join()


FAULTS = {
    "mixes cuda and cpu": lambda: ones(2) + torch.ones(2),
    "mixes cuda and cpu tensors [(3,)]": lambda: torch.ones(3)[ones(1).long()],
    "mixes cuda and cpu tensors [(4,)]": lambda: in_a_thread(lambda: ones(4) * torch.ones(4)),
    "mixes cuda and cpu tensors [(5,)]": lambda: pad_sequence([ones(5)], batch_first=True) * torch.ones(5),
    "numpy() of a cuda tensor": lambda: ones(2).numpy(),
    "pinning a cuda tensor": lambda: ones(2).pin_memory(),
    "randn has a generator of another device": lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
    "generator of another device": lambda: torch.ones(2).uniform_(generator=torch.Generator("cuda")),
    "upload during graph capture": lambda: captured(lambda x: x + torch.arange(2).to(x.device)),
    "read during graph capture": lambda: captured(lambda x: x * x.tolist()[0]),
    "indexing by a mask or from the host during graph capture": lambda: captured(lambda x: x[x > -1]),
}


def commit_every_fault():
    from testbed.pretend_gpu import pretend_gpu

    with pytest.raises(RuntimeError, match="CUDA would have refused"), pretend_gpu() as gpu:
        assert (ones(2) * torch.tensor(3.0))[torch.tensor([1])].tolist() == [3] and not gpu.faults  # CUDA allows these
        for fault in FAULTS.values():
            with contextlib.suppress(RuntimeError, ValueError):
                fault()
    return gpu.faults


def test_each_fault_is_refused_even_if_its_error_is_swallowed():
    (faults,) = run_ranks(1, commit_every_fault)
    assert len(faults) == len(FAULTS)
    for found, wanted in zip(faults, FAULTS):
        assert wanted in found and "tests/test_pretend_gpu.py" in found


def count_waits_and_bytes():
    from testbed.pretend_gpu import pretend_gpu

    with pretend_gpu(gib=10 / 1024) as gpu:
        x = torch.zeros(3 * MIB, dtype=torch.uint8).pin_memory().to("cuda", non_blocking=True)
        assert int((x + x)[1:].cpu().sum()) == 0 and x[0].item() == 0
        del x
        first = gpu.take_record()
        assert sorted(where.split()[0] for where in first.waits.elements()) == ["download", "read"]
        assert (first.gpu_bytes, first.pinned_bytes) == (6 * MIB, 4 * MIB)

        def chain(x):
            y = x.repeat(MIB // 8)
            for _ in range(20):
                y = y + 1
            return y[:2]

        assert [y[0].item() for y in captured(lambda x: chain(x).clone())] == [20, 21, 22, 23]
        second = gpu.take_record()
        assert second.replays == 3 and 2 * MIB <= second.gpu_bytes < 2.01 * MIB and second.pinned_bytes == 0
        with pytest.raises(torch.OutOfMemoryError):
            ones(3, MIB)


def test_waits_and_peak_bytes_are_those_of_the_formula():
    run_ranks(1, count_waits_and_bytes)


def train_without_uploading_the_batch(folder, flags):
    text_cache.on_device = lambda batch, device: batch
    on_pretend_gpu(folder, [("train_dit", flags)])


def test_a_fault_in_a_script_fails_its_run(latents, tmp_path):
    with pytest.raises(RuntimeError, match=r"mixes cuda and cpu .* at common/"):
        run_ranks(1, train_without_uploading_the_batch, tmp_path, f"--data {latents} --model {MICRO} --steps 1")
