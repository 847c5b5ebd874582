"""SampleLogger, judged by the files and events that it leaves."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image

from common.sample_logger import SampleLogger
from testbed.local_ranks import run_ranks


def test_logger_counts_each_tag_and_tells_clips_by_rank(tmp_path):
    logger, rgb = SampleLogger(tmp_path, every=2), torch.ones(3, 3, 3, 3)
    assert [bool(logger.log(tag, rgb)) for tag in "abaab"] == [True, True, False, True, False]
    pair = np.asarray(Image.open(logger.log("../pair", rgb[:1] * 0, -rgb[:1])))
    assert pair[2, 2:8, 0].tolist() == [0, 0, 0, 128, 128, 128] and (tmp_path / "___pair_0000000.png").exists()
    with av.open(logger.log("clip", torch.zeros(2, 3, 5, 7, 7))) as video:
        assert len(list(video.decode(video=0))) == 5


def log_once(out):
    logger = SampleLogger(out)
    return logger.should_log("x"), logger.log("x", torch.zeros(1, 3, 4, 4))


def test_logger_writes_from_rank_0_only(tmp_path):
    assert run_ranks(2, log_once, tmp_path) == [(True, tmp_path / "x_0000000.png"), (False, None)]


def test_trackers_receive_pictures_clips_and_numbers(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = SampleLogger(tmp_path, trackers=["tensorboard", "wandb"])
    still = logger.log("still", torch.rand(2, 3, 8, 8), step=3)
    logger.log("clip", torch.rand(1, 3, 4, 8, 8))
    logger.scalars({"loss": 0.5}, 3)
    logger.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    shown = {tag: Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)) for tag in ("still", "clip")}
    assert np.array_equal(shown["still"], Image.open(still)) and shown["clip"].n_frames == 4
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(3, 0.5)]
    assert sorted(p.suffix for p in tmp_path.glob("wandb/offline-run-*/files/media/*/*")) == [".mp4", ".png"]


@pytest.mark.parametrize("way", ["unasked", "guarded", "asked anyway"])
def test_asking_first_logs_the_same_calls(way, tmp_path):
    logger = SampleLogger(tmp_path, every=3)
    for call in range(7):
        if way != "unasked":
            assert logger.should_log("a") == (call % 3 == 0)
        if way != "guarded" or call % 3 == 0:
            logger.log("a", torch.zeros(1, 3, 4, 4))
    assert [int(path.stem[2:]) for path in sorted(tmp_path.iterdir())] == [0, 3, 6]


@pytest.mark.parametrize("value_range", [(-1, 1), (0, 1), (0, 255)])
def test_the_value_range_says_what_is_black_and_white(value_range, tmp_path):
    logger = SampleLogger(tmp_path, value_range=value_range)
    ramp = torch.linspace(*value_range, 4).expand(1, 3, 1, 4)
    assert np.asarray(Image.open(logger.log("a", ramp, ramp)))[2, 2:10, 0].tolist() == [0, 85, 170, 255] * 2
    assert np.asarray(Image.open(logger.log("b", torch.full((1, 1, 1, 1), 9, dtype=torch.uint8))))[2, 2, 0] == 9


def test_lists_of_different_sizes(tmp_path):
    logger = SampleLogger(tmp_path, max_items=2)
    samples = [torch.zeros(3, 4, 6), torch.zeros(1, 9, 3), torch.zeros(3, 50, 50)]
    sheet = np.asarray(Image.open(logger.log("a", samples, [item - 1 for item in samples])))[..., 0]
    assert (sheet == 128).sum() == (sheet == 0).sum() == 4 * 6 + 9 * 3
    with av.open(logger.log("b", [torch.zeros(3, 8, 8), torch.zeros(3, 5, 6, 10)])) as video:
        assert len(list(video.decode(video=0))) == 5
    for wrong in ([], [torch.zeros(4, 4, 3)], torch.zeros(3, 4, 4)):
        with pytest.raises(ValueError, match="a batch or a list"):
            logger.log("c", wrong)


def test_a_forced_call_is_logged_and_doubtful_input_is_named(tmp_path):
    logger, x = SampleLogger(tmp_path, every=5), torch.zeros(2, 3, 4, 4)
    assert [logger.log("a", x, force=True).name for _ in range(2)] == ["a_0000000.png", "a_0000001.png"]
    with pytest.warns(match="put C before T"):
        logger.log("b", x[:, None])
    with pytest.warns(match="only pairs"):
        logger.log("c", x, x[:1])
    with pytest.raises(ValueError, match=r"an item of \(4, 4, 3\)"):
        logger.log("d", x, x.movedim(1, -1))
