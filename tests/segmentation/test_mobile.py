import pytest
import torch

from hazardnb.segmentation.marked import DISTRACTOR_ID, IGNORE_ID
from hazardnb.segmentation.mobile import (
    NO_COPY_PASTE,
    BrightnessRefinement,
    MobileSegmenter,
    MobileSegmenterObjective,
    apply_copy_paste,
    normalize_local_contrast,
    sample_random_crops,
)


def create_batch(instance_ids, paste_groups):
    """Return black images, each of which is filled by one instance id."""
    count = len(instance_ids)
    return {
        "image": torch.zeros(count, 64, 64, 3, dtype=torch.uint8),
        "instance_map": torch.tensor(instance_ids)[:, None, None].expand(-1, 64, 64),
        "paste_group": torch.tensor(paste_groups),
        "is_upright": torch.zeros(count, dtype=torch.bool),
    }


def test_crops_and_copy_paste_keep_labels_aligned():
    torch.manual_seed(0)
    instance_maps = torch.zeros(8, 160, 240, dtype=torch.int8)
    instance_maps[:, 30:90, 40:120] = 1
    instance_maps[:, 100:150, 130:220] = DISTRACTOR_ID
    images = torch.where(instance_maps > 0, 1.0, -2.0)[:, None].expand(-1, 3, -1, -1)
    is_odd = torch.arange(8) % 2 == 1
    images, instance_maps = apply_copy_paste(*sample_random_crops(images, instance_maps, 160, is_odd), is_odd)
    assert set(instance_maps.unique().tolist()) == {DISTRACTOR_ID, 0, 1}
    assert ((images[:, 0] > -0.9) != (instance_maps > 0)).float().mean() < 0.01


@pytest.mark.parametrize("is_upright", [True, False])
def test_only_upright_crops_keep_the_top_at_the_top(is_upright):
    torch.manual_seed(0)
    row_indices = torch.arange(200.0)[:, None].expand(16, 3, 200, 200)
    crops, _ = sample_random_crops(row_indices, torch.zeros(16, 200, 200), 32, torch.full((16,), is_upright))
    assert (crops[:, 0, 20, 16] > crops[:, 0, 12, 16]).all() == is_upright


@pytest.mark.parametrize(
    ("paste_groups", "expects_pasting"),
    [([0, 0] * 4, True), ([0, 1] * 4, False), ([NO_COPY_PASTE] * 8, False)],
    ids=["same_dataset", "other_dataset", "pseudo_masks"],
)
def test_objects_are_pasted_only_within_a_dataset_with_masks(paste_groups, expects_pasting):
    torch.manual_seed(0)
    batch = create_batch([1, 0] * 4, paste_groups)
    _, targets = MobileSegmenterObjective(use_copy_paste=True).preprocess_batch(batch, augment=True)
    assert (targets["masks"].mean() > 0.5) == expects_pasting


def test_objective_has_no_loss_in_ignore_regions():
    torch.manual_seed(0)
    objective = MobileSegmenterObjective(use_copy_paste=True)
    _, targets = objective.preprocess_batch(create_batch([IGNORE_ID] * 2, [0, 0]), augment=True)
    assert objective.compute_loss(torch.ones_like(targets["masks"]), targets) == pytest.approx(0, abs=1e-6)


def test_local_contrast_depends_little_on_exposure():
    intensity = torch.ones(1, 3, 64, 64)
    intensity[..., 30:34, 30:34] = 1.3
    dark, bright = (normalize_local_contrast(exposure * intensity - 2)[0, 0] for exposure in (1, 3))
    assert 1 < (bright[32, 32] - bright[32, 26]) / (dark[32, 32] - dark[32, 26]) < 1.25


def test_brightness_refinement_resolves_a_crack_of_one_pixel():
    images = torch.zeros(1, 3, 32, 32)
    images[..., 13] = 2
    logits = BrightnessRefinement(4)(torch.zeros(1, 4, 4, 4), images)
    assert torch.equal(logits > 0, images[:, :1] > 0)


@pytest.mark.parametrize("is_luminous", [False, True])
def test_training_changes_neither_frozen_weights_nor_their_statistics(is_luminous):
    torch.manual_seed(0)
    model = MobileSegmenter(is_luminous=is_luminous).train()
    model(torch.randn(2, 3, 64, 64)).sum().backward()
    for name, is_frozen in (
        ("encoder.bn1", True),
        ("encoder.blocks.1.1.bn3", True),
        ("encoder.blocks.2.0.bn1", False),
    ):
        layer = model.get_submodule(name)
        assert (layer.weight.grad is None) == is_frozen
        assert (layer.num_batches_tracked == 0) == is_frozen
