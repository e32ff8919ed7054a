import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hazardnb.data.samples import concatenate_samples
from hazardnb.segmentation.boxes import (
    create_pseudo_mask,
    draw_random_text,
    erase_rectangles,
    match_regions_to_boxes,
)
from hazardnb.segmentation.marked import IGNORE_ID, Marked, convert_to_arrays, iterate_samples
from hazardnb.segmentation.scoring import compute_metrics, count_statistics

SHAPE = (100, 120)
BOXES = np.array([[10, 10, 50, 30], [52, 10, 92, 30]], np.float32)


def create_mask(*rectangles):
    return ~erase_rectangles(np.ones(SHAPE, bool), rectangles)


def create_sample(boxes):
    class_names = ["rod", "stone"][: len(boxes)]
    image = np.zeros((*SHAPE, 3), np.uint8)
    return Marked(image, create_pseudo_mask(boxes, SHAPE), class_names, [False] * len(boxes), boxes)


@pytest.mark.parametrize(
    ("rectangles", "expected_found", "expected_false_count"),
    [
        ([], [False, False], 0),
        ([(10, 10, 50, 30), (60, 15, 80, 25)], [True, True], 0),
        ([(0, 0, 120, 100)], [False, False], 1),
        ([(10, 10, 50, 50)], [True, False], 0),
        ([(10, 10, 50, 51)], [False, False], 1),
        ([(20, 20, 24, 24)], [False, False], 1),
        ([(10, 20, 50, 21)], [True, False], 0),
        ([(20, 20, 22, 22)], [False, False], 0),
        ([(10, 10, 25, 30), (30, 10, 50, 30)], [True, False], 1),
        ([(10, 10, 80, 30)], [True, False], 0),
    ],
    ids=[
        "empty",
        "both",
        "whole_frame",
        "twice_the_box",
        "over_twice_the_box",
        "speck",
        "thin_rod",
        "below_min_area",
        "duplicate",
        "one_region_for_two_boxes",
    ],
)
def test_matching_rule(rectangles, expected_found, expected_false_count):
    is_found, false_count = match_regions_to_boxes(create_mask(*rectangles), BOXES, min_area=5)
    assert (is_found.tolist(), false_count) == (expected_found, expected_false_count)


@given(arrays(bool, (10, 12)))
def test_each_region_is_matched_once_or_is_false(blocks):
    mask = blocks.repeat(10, axis=0).repeat(10, axis=1)
    _, region_count = match_regions_to_boxes(mask, np.zeros((0, 4)), min_area=1)
    is_found, false_count = match_regions_to_boxes(mask, np.tile(BOXES, (2, 1)), min_area=1)
    assert is_found.sum() + false_count == region_count


@given(st.integers(0, 60), st.integers(0, 50), st.integers(12, 60), st.integers(12, 50))
def test_pseudo_mask_fills_its_box_and_matches_it(left, top, width, height):
    boxes = np.array([[left, top, left + width, top + height]])
    instance_map = create_pseudo_mask(boxes, SHAPE)
    assert np.array_equal(instance_map != 0, create_mask(boxes[0]))
    assert instance_map[top, left] == IGNORE_ID
    assert (instance_map > 0).sum() / (width * height) == pytest.approx(np.pi / 4 * 0.7**2, abs=0.05)
    assert match_regions_to_boxes(instance_map > 0, boxes, min_area=1)[0].all()


def test_ignore_region_of_a_later_box_keeps_earlier_foreground():
    boxes = np.array([[10, 10, 30, 30], [10, 10, 110, 90]])
    assert create_pseudo_mask(boxes, SHAPE)[18, 18] == 1


def test_boxes_are_scored_without_pixel_metrics():
    metrics = compute_metrics(
        count_statistics(create_sample(BOXES), create_mask((10, 10, 50, 30), (0, 60, 9, 69)))
    )
    assert metrics == {
        "object_f_score": 0.5,
        "false_objects": 1,
        "found/all": 0.5,
        "found/kind/rod": 1,
        "found/kind/stone": 0,
        "objects/all": 2,
        "objects/kind/rod": 1,
        "objects/kind/stone": 1,
    }


def test_boxes_follow_resizing_and_conversion_to_arrays():
    samples = [create_sample(boxes).resize((50, 240)) for boxes in (BOXES, BOXES[:0])]
    first, second = iterate_samples(concatenate_samples([convert_to_arrays(item, "") for item in samples]))
    assert first.boxes.tolist() == [[20, 5, 100, 15], [104, 5, 184, 15]]
    assert second.boxes.shape == (0, 4)


def test_random_text_is_seeded_and_leaves_its_input_unchanged():
    image = np.zeros((320, 320, 3), np.uint8)
    first, second = (draw_random_text(image, np.random.default_rng(0)) for _ in range(2))
    assert not image.any()
    assert np.array_equal(first, second)
    assert 0 < first.any(axis=2).mean() < 0.15
