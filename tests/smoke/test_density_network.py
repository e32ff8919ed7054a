from dataclasses import replace

import numpy as np
import pytest
import torch

from hazardnb.smoke.density_network import DensityMapObjective, sample_clip_crops


def test_crops_include_smoke_and_smoke_free_images(simulated_clip):
    crops = sample_clip_crops(simulated_clip, 24)
    assert crops["image"].shape == (24, 256, 256, 3)
    max_densities = crops["target"][..., 0].max(axis=(1, 2))
    assert max_densities.min() == 0
    assert max_densities.max() > 180


def test_crops_include_real_smoke_of_a_clip_without_boxes(simulated_clip):
    targets = sample_clip_crops(replace(simulated_clip, boxes={}), 40)["target"][:10]
    assert targets[..., 1].min() == 0  # only real smoke has cells of unknown density
    assert targets[..., 0].max() > 150
    assert not targets[..., 2].any()


def test_ignore_region_has_no_weight_in_the_targets(simulated_clip):
    boxes = {21: np.array([[0, 0, 8, 8]])}
    clip = replace(simulated_clip, boxes=boxes, ignore_boxes={21: np.array([[0, 0, 320, 240]])})
    weights = sample_clip_crops(clip, 4)["target"][0, ..., 1:].sum(axis=-1)
    assert weights[0, 0] > 250
    assert not weights[2:].any()


@pytest.mark.parametrize(
    ("target", "expected"),
    [((0, 1, 0), 0.1269 + 2 * 0.1192), ((0, 0, 1), 0.5 * 2), ((1, 0, 0), 0)],
    ids=["known_density", "unlabeled_smoke", "ignored"],
)
def test_loss_of_a_cell_with_logit_minus_two(target, expected):
    targets = {"target": torch.tensor([target], dtype=torch.float32)}
    loss = DensityMapObjective().compute_loss(torch.tensor([-2.0]), targets)
    assert loss.item() == pytest.approx(expected, abs=1e-3)
