import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from hazardnb.smoke.gate import GateObjective, PresenceGate
from hazardnb.smoke.gate_samples import (
    GATE_GRID_SHAPE,
    NO_SMOKE,
    SMOKE,
    UNKNOWN,
    compute_cell_labels,
    iterate_clip_views,
    iterate_photo_views,
    iterate_smoke_frames,
)
from hazardnb.smoke.photos import Photo, list_photos
from hazardnb.smoke.structures import DENSITY_THRESHOLD, rasterize_boxes


@pytest.fixture(scope="module")
def gate():
    """A gate whose features are its frame logits."""
    gate = PresenceGate()
    gate.compute_frame_logits = lambda features: features
    return gate


def test_closed_gate_holds_any_density_under_the_threshold_and_open_gate_changes_none(gate):
    gate.offset = torch.tensor(1.0)
    closed_factor, half_open_factor, open_factor = gate(torch.tensor([-20.0, 1.0, 20.0])).tolist()
    assert 0 < closed_factor < DENSITY_THRESHOLD
    assert (half_open_factor, open_factor) == pytest.approx((0.595, 1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("false_alarm_rate", "expected_count"), [(0, 0), (0.02, 4), (0.1, 20)])
def test_calibration_admits_the_requested_number_of_frames(gate, seed, false_alarm_rate, expected_count):
    generator = torch.Generator().manual_seed(seed)
    frame_logits = 3 * torch.randn(200, generator=generator)
    max_densities = torch.rand(200, generator=generator)
    gate.offset = torch.zeros(())
    gate.calibrate_offset(frame_logits, max_densities, false_alarm_rate)
    assert (gate(frame_logits) * max_densities > DENSITY_THRESHOLD).sum() == expected_count


def test_calibration_on_easy_frames_does_not_lower_the_offset(gate):
    gate.offset = torch.zeros(())
    gate.calibrate_offset(torch.tensor([-8.0, 5.0]), torch.tensor([0.9, 0.0]), false_alarm_rate=0)
    assert gate.offset == 0


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ((NO_SMOKE, NO_SMOKE), (math.log(2) + math.log(4)) / 2 + math.log(4)),
        ((SMOKE, UNKNOWN), 1.5 * math.log(2)),
        ((UNKNOWN, UNKNOWN), 0),
    ],
    ids=["smoke_free", "smoke", "unknown"],
)
def test_loss_of_two_cells_with_probabilities_one_half_and_three_quarters(labels, expected):
    targets = {"labels": torch.tensor([[labels]]), "weight": torch.tensor([2.0])}
    loss = GateObjective().compute_loss(torch.tensor([[[0, math.log(3)]]]), targets)
    assert loss.item() == pytest.approx(2 * expected, abs=1e-5)


def test_smallest_box_labels_one_cell_and_its_margin_is_unknown():
    boxes = np.array([[24, 24, 26, 26]])
    labels = compute_cell_labels(rasterize_boxes(boxes, (100, 140)), rasterize_boxes(boxes, (100, 140), 10))
    expected = np.full(GATE_GRID_SHAPE, NO_SMOKE)
    expected[1:4, 1:4] = UNKNOWN
    expected[2, 2] = SMOKE
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("seed", range(12))
def test_labels_follow_the_smoke_through_crops_and_flips(tmp_path, seed):
    image = np.zeros((150, 200, 3), np.uint8)
    image[20:80, 10:70] = 255
    Image.fromarray(image).save(tmp_path / "photo.png")
    photo = Photo(tmp_path / "photo.png", np.array([[10, 20, 70, 80]]))
    [view] = iterate_photo_views(photo, np.random.default_rng(seed))
    brightness = np.asarray(Image.fromarray(view.frame[..., 1]).resize(GATE_GRID_SHAPE[::-1], Image.BOX))
    assert brightness[view.labels == SMOKE].mean() > brightness[view.labels == UNKNOWN].mean() + 100
    assert not (view.labels == NO_SMOKE).any()


def test_smoke_free_photo_appears_with_and_without_a_plume(tmp_path):
    Image.new("RGB", (200, 150), "green").save(tmp_path / "photo.png")
    photo = Photo(tmp_path / "photo.png", np.empty((0, 4), np.int64))
    rng = np.random.default_rng(0)
    views = [view for _ in range(5) for view in iterate_photo_views(photo, rng)]
    assert sum((view.labels == NO_SMOKE).all() for view in views) == 10
    assert any((view.labels == SMOKE).any() for view in views)


def test_real_smoke_of_a_clip_has_the_highest_weight(simulated_clip):
    views = list(iterate_clip_views(replace(simulated_clip, density=None), 10))
    assert [view.weight for view in views] == [3] * 4 + [1] * 6
    assert [(view.labels == SMOKE).any() for view in views] == [True] * 4 + [False, False, True] * 2


def test_labeller_finds_the_smoke_of_a_clip_without_boxes(simulated_clip):
    clip = replace(simulated_clip, boxes={})
    rng = np.random.default_rng(0)
    smoke_frames = list(iterate_smoke_frames(clip, 8, rng))
    assert len(smoke_frames) >= 5
    for frame, smoke_mask, _ in smoke_frames:
        [index] = np.flatnonzero((clip.frames == frame).all(axis=(1, 2, 3)))
        assert clip.density[index][smoke_mask].mean() > DENSITY_THRESHOLD
    assert not list(iterate_smoke_frames(replace(clip, frames=clip.frames[[0] * 22]), 8, rng))


def test_photos_with_fire_and_no_smoke_box_are_left_out(smoke_dataset):
    photos = list_photos("fire-photos", "val")
    assert (sum(photo.has_smoke for photo in photos), len(photos)) == (307, 340)
