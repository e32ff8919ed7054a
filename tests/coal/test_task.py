import cv2
import numpy as np
import pytest
import torch

from hazardnb.coal.chapter import COAL
from hazardnb.coal.simulator import Shift
from hazardnb.coal.task import CoalTask, compute_edge_fractions, scale_hsv, tune_crf
from hazardnb.errors import HazardError
from hazardnb.segmentation.marked import IGNORE_ID, Marked, convert_to_arrays


def test_scale_hsv_matches_opencv():
    image = np.random.default_rng(0).uniform(0.2, 0.8, (5, 7, 3)).astype(np.float32)
    hsv_image = cv2.cvtColor(image, cv2.COLOR_RGB2HSV) * np.float32([1, 1.1, 0.9])
    expected = cv2.cvtColor(hsv_image, cv2.COLOR_HSV2RGB)
    normalized_images = 4 * torch.from_numpy(image).movedim(2, 0)[None] - 2
    actual = scale_hsv(normalized_images, exposure=0.9, saturation=1.1)
    np.testing.assert_allclose(actual[0].movedim(0, 2) / 4 + 0.5, expected, atol=1e-5)


def test_tune_crf_selects_larger_weight_for_noisy_logits():
    sample = Shift(1).frame(0, ["plate", "rope"], stacked=False).resize((64, 128))
    samples = convert_to_arrays(sample, "shift")
    clean_logits = np.where(sample.mask[None], 2, -2).astype(np.float32)
    noise = np.random.default_rng(0).normal(0, 1.5, clean_logits.shape).astype(np.float32)
    clean_config, _ = tune_crf(samples, clean_logits)
    noisy_config, _ = tune_crf(samples, clean_logits + noise)
    assert clean_config.bilateral_weight < noisy_config.bilateral_weight


def test_edge_fractions_count_false_positives_on_edges():
    image = np.zeros((40, 80, 3), np.uint8)
    image[:, 40:] = 200
    samples = convert_to_arrays(Marked(image, np.zeros((40, 80), np.int32)), "shift")
    logits = np.full((1, 40, 80), -1, np.float32)
    assert "edges/false" not in compute_edge_fractions(samples, logits)
    logits[0, 10, [40, 5, 6, 7]] = 1
    assert compute_edge_fractions(samples, logits)["edges/false"] == 0.25


def test_crf_scores_exclude_ignore_regions_and_use_recorded_keys():
    instance_map = np.zeros((32, 48), np.int32)
    instance_map[8:24, 4:16] = 1
    instance_map[8:24, 30:44] = IGNORE_ID
    image = np.zeros((32, 48, 3), np.uint8)
    image[instance_map != 0] = 200
    samples = convert_to_arrays(Marked(image, instance_map, ["plate"], [False]), "shift")
    logits = np.where(instance_map[None] != 0, 9, -9).astype(np.float32)
    task = CoalTask({"val": samples, "test": samples}, COAL.size("quick"))
    scores = task.score_logits({"val": logits, "test": logits})

    expected = {
        "crf/0/foreground_iou": 1,
        "crf/10/miou": 1,
        "crf/chosen/foreground_iou": 1,
        "crf/chosen/false_objects": 0,
        "crf/chosen/found/kind/plate": 1,
        # All configurations tie, so the first of the grid is selected.
        "field/appearance": 0.5,
        "field/reach": 4,
        "field/tolerance": 5,
        "field/smoothness": 0.25,
        "field/radius": 1,
        "field/iterations": 1,
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert "edges/false" not in scores


def test_notebooks_reject_a_dataset_without_masks():
    with pytest.raises(HazardError, match="coal-belt has boxes and no masks"):
        COAL.check_data("coal-belt")
