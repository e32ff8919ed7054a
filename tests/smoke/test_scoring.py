import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hazardnb.smoke.scoring import (
    collect_patch_predictions,
    compute_box_metrics,
    compute_frame_metrics,
    compute_patch_metrics,
    compute_roc_auc,
    compute_subset_metrics,
    evaluate_density_model,
)
from hazardnb.smoke.structures import Clip

SCORES = st.lists(st.integers(0, 4), min_size=1, max_size=9)


def test_compute_patch_metrics():
    metrics = compute_patch_metrics(np.array([0.05, 0.38, 0.18, 0.3]), np.array([0, 0.5, 0, 0]))
    assert metrics == pytest.approx({"mae": 0.1625, "k10": 25, "k15": 50, "k20": 75})


def test_compute_subset_metrics_by_kind_and_camera():
    samples = {
        "density": np.zeros(3),
        "kind": np.array(["van", "van", "clear"]),
        "camera": np.array(list("abb")),
    }
    metrics = compute_subset_metrics(np.array([0.05, 0.25, 0.75]), samples)
    expected = {"van/mae": 0.15, "van/k10": 50, "clear/mae": 0.75, "camera/a/mae": 0.05, "camera/b/mae": 0.5}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@given(SCORES, SCORES)
def test_roc_auc_equals_the_fraction_of_ordered_pairs(positive_scores, negative_scores):
    expected = (np.sign(np.subtract.outer(positive_scores, negative_scores)).mean() + 1) / 2
    auc = compute_roc_auc(np.array([*positive_scores, np.nan]), np.array(negative_scores))
    assert auc == pytest.approx(expected)


@pytest.mark.parametrize(("has_ignore_region", "expected_auc"), [(True, 1.0), (False, 0.75)])
def test_ignore_region_is_neither_smoke_nor_background(has_ignore_region, expected_auc):
    frames = np.zeros((11, 40, 400, 3), np.uint8)
    frames[10, :, :40] = 128
    frames[10, :, 320:] = 255
    ignore_boxes = {10: np.array([[320, 0, 400, 40]])} if has_ignore_region else {}
    clip = Clip("a", "a", "test", frames, 10, {10: np.array([[0, 0, 40, 40]])}, ignore_boxes=ignore_boxes)
    metrics = compute_box_metrics(collect_patch_predictions(clip, lambda frame: frame[..., 0] / 255))
    assert metrics["box_patches"] == 1
    assert metrics["auc_away"] == pytest.approx(expected_auc, abs=0.04)


def test_frame_metrics_treat_the_threshold_itself_as_no_smoke():
    metrics = compute_frame_metrics([0.2, 0.21, 0.9, 0.9], [0.2, 0.21])
    assert metrics == {"frame_misses": 25, "frame_false_alarms": 50}
    assert compute_frame_metrics([], [0.1]) == {"frame_misses": None, "frame_false_alarms": 0}


def test_evaluation_counts_frame_errors():
    frames = np.zeros((18, 128, 128, 3), np.uint8)
    frames[[10, 15, 16, 17], 5, 5] = 255  # one of four smoke-free frames, and three of four smoke frames
    boxes = {index: np.array([[0, 0, 60, 60]]) for index in range(14, 18)}
    clip = Clip("clip", "camera", "test", frames, 14, boxes)
    metrics = evaluate_density_model(lambda frame: frame[..., 0] / 255, [clip])
    assert (metrics["frame_misses"], metrics["frame_false_alarms"]) == (25, 25)
