"""Graph replay, with the CPU's recorder."""

import pytest
import torch

from common.errors import UserError
from common.runtime.graphs import Graphed
from testbed.recorder import capture


def test_a_host_read_fails_the_capture_and_names_the_flag():
    graphed = Graphed(lambda x: x * x.sum().item(), capture)
    graphed(torch.ones(2))
    with pytest.raises(UserError, match="--no-cuda-graph"):
        graphed(torch.ones(2))


def test_a_result_outlives_the_next_replay():
    graphed = Graphed(lambda x: x + 1, capture)
    assert [y.item() for y in [graphed(torch.tensor(float(i))) for i in range(4)]] == [1, 2, 3, 4]
