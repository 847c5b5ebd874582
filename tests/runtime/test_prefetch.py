"""Work done ahead is in order, and bounded."""

import time

import pytest

from common.runtime.workers import prefetch
from tests.helpers import wait_for


@pytest.mark.parametrize("ahead", [0, 2])
def test_exactly_so_many_items_are_made_ahead(ahead):
    made = []
    for item in prefetch((made.append(i) or i for i in range(5)), ahead):
        wanted = min(item + 1 + ahead, 5)
        wait_for(lambda wanted=wanted: len(made) >= wanted)
        time.sleep(0.02)  # room for a thread that would go on
        assert made == list(range(wanted))
