import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hazardnb import api
from hazardnb.deploy.bundle import WEIGHTS_FILENAME, Bundle, read_model_card
from hazardnb.deploy.export import IMAGENET_TERMS, load_pretrained_weights
from hazardnb.deploy.selection import Criterion
from hazardnb.deploy.training import copy_weights
from hazardnb.fire import deployment
from hazardnb.fire.chapter import FIRE
from hazardnb.fire.deployment import mine_hard_negatives, score_validation_samples
from hazardnb.fire.mobile_detector import ExportWrapper, MobileDetector, MobileDetectorObjective, apply_cutmix
from hazardnb.fire.simulator import FireScene
from hazardnb.fire.sources import DetectionSample, synthetic
from hazardnb.training.hardware import CPU_FLOAT32
from hazardnb.training.loop import fit
from hazardnb.training.recipe import Recipe


def test_shipped_weights_match_the_shipped_graph():
    image, _ = FireScene(900_013, flames=1, night=True, decoys=["lamps"]).frame()
    bundle = Bundle(FIRE.shipped, "fire")
    wrapper = ExportWrapper(MobileDetector()).eval()
    load_pretrained_weights(wrapper, FIRE.shipped)
    for size in ((224, 224), (640, 360), (150, 131)):
        frame = cv2.resize(image, size)
        expected = wrapper(torch.from_numpy(frame)[None])[0, 0].detach().numpy()
        assert bundle(frame)[0, :4] == pytest.approx(expected[:4], abs=1)
        assert bundle(frame)[0, 4] == pytest.approx(expected[4], abs=0.01)


@given(seed=st.integers(0, 2**31))
def test_cutmix_joins_two_images_and_clips_their_boxes_at_the_cut(seed):
    torch.manual_seed(seed)
    images = torch.stack([torch.zeros(3, 64, 64), torch.ones(3, 64, 64)])
    boxes = torch.tensor([[[0, 0, 1, 0.5]], [[0, 0.5, 1, 1]]])
    mixed_images, targets = apply_cutmix(images, {"boxes": boxes, "ignore_boxes": boxes})
    cut_column = int((mixed_images[0, 0, 0] == 0).sum())
    assert 16 <= cut_column < 48
    assert mixed_images[0, ..., cut_column:].all()
    assert mixed_images[1].all()
    cut = cut_column / 64
    for mixed_boxes in targets.values():
        assert mixed_boxes[0].tolist() == [[0, 0, cut, 0.5], [cut, 0.5, 1, 1]]
        assert mixed_boxes[1, 0].tolist() == [0, 0.5, 1, 1]


def create_sample(image, boxes=()):
    return DetectionSample("image", "scene", "val", (224, 224), np.reshape(boxes, (-1, 4)), lambda: image)


def detect_with_input_as_score(score):
    return np.array([[10, 10, 50, 50, score]])


def test_frozen_layers_and_statistics_do_not_change_during_training():
    torch.manual_seed(0)
    model = MobileDetector()
    model.freeze_early_layers()
    model.freeze_batch_norm_statistics()
    start_weights = copy_weights(model)
    samples = {
        "image": np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8),
        "boxes": np.tile(np.float32([0.2, 0.2, 0.8, 0.8]), (2, 1, 1)),
    }
    list(fit(model, samples, MobileDetectorObjective(model, 64), Recipe(1, 2, 1e-2), CPU_FLOAT32))
    changed_keys = {key for key, tensor in model.state_dict().items() if not tensor.equal(start_weights[key])}
    assert {"backbone.stages.0.4.1.conv_pw.weight", "classifier.layers.3.bias"} <= changed_keys
    early_prefixes = tuple(f"backbone.stages.0.{name}." for name in ("0", "1", "2", "3", "4.0"))
    assert not [key for key in changed_keys if key.startswith(early_prefixes) or "running_" in key]


def test_classifier_learns_from_boxes_and_skips_an_image_with_only_ignore_regions():
    model = MobileDetector().eval()
    output = model(torch.zeros(3, 3, 64, 64))
    box = [[8.0, 8, 40, 40]]
    padding = [[0.0, 0, 0, 0]]
    loss = model.compute_loss(
        output, torch.tensor([box, padding, padding]), torch.tensor([box, padding, box])
    )
    (gradient,) = torch.autograd.grad(loss, output.image_logits)
    assert gradient.sign().tolist() == [-1, 1, 0]


def test_mining_selects_the_image_that_most_resembles_fire():
    model = MobileDetector()
    load_pretrained_weights(ExportWrapper(model), FIRE.shipped)
    flame_image, _ = FireScene(900_013, flames=1, night=True, decoys=[]).frame()
    images = [np.zeros_like(flame_image), flame_image, np.full_like(flame_image, 128)]
    (hardest,) = mine_hard_negatives(model, [create_sample(image) for image in images], 1, CPU_FLOAT32)
    assert hardest.load_image() is flame_image


@pytest.mark.parametrize("negative_count", [0, 30])
@pytest.mark.parametrize("score_shift", [-0.2, 0, 0.2])
def test_threshold_follows_a_shift_in_scores_so_that_no_error_rate_rises(score_shift, negative_count):
    rng = np.random.default_rng(0)
    samples = [create_sample(score, [10, 10, 50, 50]) for score in rng.uniform(0.4, 0.8, 31)]
    samples += [create_sample(score) for score in rng.uniform(0.2, 0.6, negative_count)]
    added_negatives = [create_sample(score) for score in rng.uniform(0.2, 0.55, 70)]
    start_scores = score_validation_samples(samples, added_negatives, detect_with_input_as_score, 0.5, None)
    scores = score_validation_samples(
        samples,
        added_negatives,
        lambda score: detect_with_input_as_score(score + score_shift),
        None,
        start_scores,
    )
    assert start_scores["misses"] > 0
    assert scores["threshold"] == pytest.approx(0.5 + score_shift, abs=0.03 if score_shift else 0)
    error_limits = dict.fromkeys(("misses", "false_alarms", "added_false_alarms"), 0.0)
    criterion = Criterion("ap50", {"name": "zero", "ap50": 0}, error_limits=error_limits)
    assert criterion.list_violations(scores, start_scores) == []


def test_fine_tuning_writes_a_format_1_bundle_that_recognizes_its_training_images(
    tmp_path, monkeypatch, save_frames
):
    monkeypatch.setattr(synthetic, "SIMULATED_SCENE_COUNTS", {"test": 2})
    monkeypatch.setattr(synthetic, "THRESHOLD_NEGATIVE_COUNT", 6)
    monkeypatch.setattr(deployment, "FINE_TUNING_FRACTION", 0.005)
    frames = [FireScene(seed, flames=1).frame() for seed in range(10)]
    data_directory = save_frames(tmp_path / "data", [image for image, _ in frames])
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": int(index == 0)}
        for index, (_, boxes) in enumerate(frames)
        for x0, y0, x1, y1 in boxes.tolist()
    ]
    content = {
        "images": [{"id": index, "file_name": f"frame{index}.png"} for index in range(10)],
        "categories": [{"id": 1, "name": "fire"}],
        "annotations": annotations,
    }
    (data_directory / "boxes.json").write_text(json.dumps(content))

    bundle_directory = tmp_path / "model"
    card = api.train("fire", data_directory, bundle_directory, device="cpu", epochs=1)
    assert card["training"]["pictures"] == 11 + 4 + 1
    assert np.isfinite(card["training"]["loss"]).all()
    assert card["scores"]["test"]["ap50"] > card["scores"]["baseline"]["ap50"]
    assert card.keys() == read_model_card(FIRE.shipped).keys() - {"notes"}
    assert card["validation"]["after"]["ap50"] >= card["validation"]["before"]["ap50"]
    assert card["validation"]["after"]["misses"] <= card["validation"]["before"]["misses"]
    assert IMAGENET_TERMS in card["terms"]
    stored_keys = load_file(bundle_directory / WEIGHTS_FILENAME).keys()
    assert stored_keys == load_file(FIRE.shipped / WEIGHTS_FILENAME).keys()
    assert b"site-packages" not in (bundle_directory / "model.onnx").read_bytes()
    problems = api.evaluate("fire", data_directory, bundle_directory)["problems"]
    assert "trained on 6 of these 10 images" in problems[0]
