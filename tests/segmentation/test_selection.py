import math
from dataclasses import replace

import numpy as np
import pytest

from hazardnb.segmentation.marked import Marked, SampleEntry
from hazardnb.segmentation.selection import ACCEPTABLE_ERROR_RATES, build_criterion, score_on_validation


def create_entries(has_boxes=False):
    """Return one image with a large and a small object."""
    instance_map = np.zeros((60, 100), np.int32)
    instance_map[10:40, 10:40] = 1
    instance_map[10:16, 60:66] = 2
    sample = Marked(np.zeros((60, 100, 3), np.uint8), instance_map, ["large", "small"], [False, False])
    if has_boxes:
        sample = replace(sample, boxes=np.array([[10, 10, 40, 40], [60, 10, 66, 16]]))
    return [SampleEntry("image", "group", "val", lambda: sample)]


def predict_probabilities(image):
    """At 0.35 both objects are found, with too wide a border. At 0.2 there is also a false region."""
    probabilities = np.zeros((60, 100))
    probabilities[7:43, 7:43] = 0.4
    probabilities[10:40, 10:40] = 0.9
    probabilities[10:16, 60:66] = 0.4
    probabilities[50:56, 80:86] = 0.3
    return probabilities


def predict_nothing(image):
    return np.zeros(image.shape[:2], bool)


def test_validation_scores_of_a_worked_example():
    entries = create_entries()
    criterion = build_criterion(entries, predict_nothing, None)
    scores = score_on_validation(entries, criterion, predict_probabilities, None, None)
    assert scores == {"foreground_iou": 900 / 936, "misses": 0.5, "false_objects": 0, "threshold": 0.5}


@pytest.mark.parametrize(("baseline_threshold", "expected_threshold"), [(1, 0.5), (0.7, 0.65)])
def test_default_threshold_is_kept_unless_it_loses_to_the_baseline(baseline_threshold, expected_threshold):
    entries = create_entries()
    probabilities = np.where(entries[0].read().mask, 0.9, 0.0)
    probabilities[9, 10:40] = 0.6
    criterion = build_criterion(entries, lambda image: probabilities > baseline_threshold, None)
    scores = score_on_validation(entries, criterion, lambda image: probabilities, None, None)
    assert scores["threshold"] == expected_threshold


def test_threshold_does_not_trade_the_starting_models_objects_for_iou():
    entries = create_entries()
    criterion = build_criterion(entries, predict_nothing, lambda image: predict_probabilities(image) > 0.2)
    start_scores = score_on_validation(entries, criterion, predict_probabilities, 0.2, None)
    assert (start_scores["threshold"], start_scores["misses"], start_scores["false_objects"]) == (0.2, 0, 1)
    scores = score_on_validation(entries, criterion, predict_probabilities, None, start_scores)
    assert (scores["threshold"], scores["misses"], scores["false_objects"]) == (0.35, 0, 0)


def test_threshold_on_boxes_has_the_fewest_misses_within_the_limit_on_false_objects():
    entries = create_entries(has_boxes=True)
    criterion = build_criterion(entries, predict_nothing, None)
    scores = score_on_validation(entries, criterion, predict_probabilities, None, None)
    assert scores == {"object_f_score": 1, "misses": 0, "false_objects": 0, "threshold": 0.35}


@pytest.mark.parametrize(("start_threshold", "is_usable"), [(0.5, True), (-1, False), (1, False)])
def test_only_a_usable_starting_model_limits_the_error_rates(start_threshold, is_usable):
    criterion = build_criterion(
        create_entries(), predict_nothing, lambda image: predict_probabilities(image) > start_threshold
    )
    expected = ACCEPTABLE_ERROR_RATES if is_usable else {"misses": math.inf, "false_objects": math.inf}
    assert criterion.error_limits == expected
