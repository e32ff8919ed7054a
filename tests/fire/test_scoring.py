import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hazardnb.fire.scoring import (
    AP_METRICS,
    adjust_threshold,
    calibrate_threshold,
    compute_alarm_metrics,
    compute_average_precision,
    compute_recall_at_false_alarm_rate,
    evaluate_samples,
    find_highest_threshold,
    find_lowest_threshold,
    score_clips,
    select_operating_threshold,
    summarize_clips,
)
from hazardnb.fire.sources import DetectionSample, VideoClip

NO_BOXES = np.zeros((0, 4))
LARGE_BOX = np.array([[5.0, 5, 150, 150]])
GROUND_TRUTH = [np.array([[0.0, 0, 10, 10], [20, 20, 70, 70]]), NO_BOXES, LARGE_BOX]


def add_scores(boxes, score=1.0):
    return np.c_[boxes, np.full(len(boxes), score)]


def detect_large_box(score):
    """A detector whose input "image" is the score that it returns."""
    return add_scores(LARGE_BOX, score)


def create_sample(score, boxes=NO_BOXES, ignore_boxes=NO_BOXES, scene="a"):
    return DetectionSample(
        "image", scene, "test", (200, 200), boxes, lambda: score, ignore_boxes=ignore_boxes
    )


def test_ap_is_one_for_ground_truth_and_zero_without_detections():
    perfect = compute_average_precision(GROUND_TRUTH, [add_scores(boxes) for boxes in GROUND_TRUTH])
    assert perfect == pytest.approx(dict.fromkeys(AP_METRICS, 1))
    assert compute_average_precision(GROUND_TRUTH, [add_scores(NO_BOXES)] * 3) == dict.fromkeys(AP_METRICS, 0)


def test_size_range_without_ground_truth_has_no_metric():
    assert compute_average_precision([LARGE_BOX], [add_scores(LARGE_BOX)]).keys() == {
        "ap",
        "ap50",
        "ap75",
        "apl",
    }
    assert compute_average_precision([NO_BOXES], [add_scores(LARGE_BOX)]) == {}


@pytest.mark.parametrize(
    ("ignore_box", "expected"),
    [(None, 0.5), ([0, 0, 400, 400], 1.0), ([300, 300, 400, 400], 0.5)],
    ids=["no_region", "inside_region", "outside_region"],
)
def test_confident_false_positive_halves_ap_unless_it_is_in_an_ignore_region(ignore_box, expected):
    detections = [add_scores(LARGE_BOX, 0.9), add_scores(LARGE_BOX, 0.8)]
    ignore_boxes = [np.array([ignore_box], float), NO_BOXES] if ignore_box else None
    metrics = compute_average_precision([NO_BOXES, LARGE_BOX], detections, ignore_boxes)
    assert metrics["ap"] == pytest.approx(expected)


def test_image_with_only_ignore_regions_is_neither_positive_nor_negative():
    samples = [create_sample(0.8, LARGE_BOX), create_sample(0.2), create_sample(0.9, ignore_boxes=LARGE_BOX)]
    assert calibrate_threshold(detect_large_box, samples) == 0.5
    metrics = evaluate_samples(detect_large_box, 0.5, samples)
    assert [metrics[name] for name in ("ap", "misses", "false_alarms", "images")] == [1, 0, 0, 3]


@given(
    scores=st.lists(st.integers(1, 99), min_size=1, max_size=60), rate=st.sampled_from([0, 0.02, 0.25, 0.5])
)
def test_extreme_thresholds_are_the_last_that_satisfy_the_error_rate(scores, rate):
    scores = np.array(scores) / 100
    lowest = find_lowest_threshold(scores, rate)
    assert np.mean(scores > lowest) <= rate < np.mean(scores > lowest - 0.005)
    highest = find_highest_threshold(scores, rate)
    assert np.mean(scores <= highest) <= rate < np.mean(scores <= highest + 0.005)


@pytest.mark.parametrize(
    ("positive_scores", "expected"),
    [([0.3, 0.9, 0.9], 0.49), ([0.89, 0.95], 0.69)],
    ids=["overlapping_classes", "separated_classes"],
)
def test_operating_threshold_allows_two_percent_false_alarms(positive_scores, expected):
    negative_scores = np.arange(1, 51) / 100
    assert select_operating_threshold(positive_scores, negative_scores) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("negative_score", "threshold", "expected"),
    [(0.3, 0.5, 0.5), (0.3, 0.1, 0.3), (0.3, 0.9, 0.7), (0.8, 0.5, 0.7)],
    ids=["kept", "raised", "lowered", "misses_take_precedence"],
)
def test_adjust_threshold_moves_as_little_as_possible(negative_score, threshold, expected):
    adjusted = adjust_threshold([0.7], [negative_score], threshold, miss_rate=0, false_alarm_rate=0)
    assert adjusted == pytest.approx(expected, abs=1e-3)


def test_recall_at_a_false_alarm_rate_counts_scores_above_the_threshold():
    negative_scores = np.arange(1, 101) / 100
    assert compute_recall_at_false_alarm_rate([0.5, 0.98, 0.985, 1], negative_scores, 0.02) == 0.5


def test_error_rates_are_reported_for_each_scene():
    samples = [create_sample(score, LARGE_BOX, scene="fire") for score in (0.9, 0.9, 0.9, 0.1)]
    samples += [create_sample(score, scene="lamp") for score in (0.6, 0.1)]
    scenes = evaluate_samples(detect_large_box, 0.5, samples)["scenes"]
    assert {name: (metrics["misses"], metrics["false_alarms"]) for name, metrics in scenes.items()} == {
        "fire": (0.25, None),
        "lamp": (None, 0.5),
    }


def test_video_metrics_count_frames_clips_and_alarm_delay():
    clips = [
        VideoClip("late", True, 10, lambda: [0] * 5 + [1] * 15),
        VideoClip("missed", True, 10, lambda: [0] * 20),
        VideoClip("flash", False, 10, lambda: [1] * 5 + [0] * 15),
        VideoClip("lamp", False, 10, lambda: [1] * 20),
    ]
    frame_table = score_clips(detect_large_box, 0.5, clips)
    assert summarize_clips(frame_table)["first_alarm"].dropna().to_dict() == {"late": 1.1, "lamp": 0.6}
    assert compute_alarm_metrics(frame_table) == {
        "frame_precision": 37.5,
        "frame_false_alarms": 62.5,
        "frame_misses": 62.5,
        "clip_precision": 50,
        "clip_false_alarms": 50,
        "clip_misses": 50,
        "median_wait": 1.1,
        "longest_wait": 1.1,
    }
