import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hazardnb import api
from hazardnb.data.datasets import get_public_dataset
from hazardnb.deploy.bundle import WEIGHTS_FILENAME, Bundle, read_model_card
from hazardnb.deploy.export import IMAGENET_TERMS, create_frame_model, load_pretrained_weights
from hazardnb.errors import HazardError
from hazardnb.smoke import deployment, scoring, sources
from hazardnb.smoke.chapter import SMOKE
from hazardnb.smoke.deployment import (
    ExportWrapper,
    StagedModel,
    ValidationFrames,
    load_shipped_density_network,
)
from hazardnb.smoke.simulator import simulate_clip
from hazardnb.smoke.sources import ClipDataset, SimulatedClipSource


def load_wrapper(bundle_directory):
    wrapper = ExportWrapper()
    load_pretrained_weights(wrapper, bundle_directory)
    return wrapper


def assert_graph_matches_weights(bundle_directory, frame):
    torch_model = create_frame_model(load_wrapper(bundle_directory))
    bundle = Bundle(bundle_directory, "smoke")
    for image in (frame, frame[:133, :77], frame[:, ::-1]):
        # Both have float16 kernels, but the graph's are rounded after batch normalization is folded in.
        assert np.abs(bundle(image) - torch_model(image)).max() < 0.01


def test_shipped_graph_matches_its_weights(simulated_clip):
    assert_graph_matches_weights(SMOKE.shipped, simulated_clip.frames[-1])


def test_shipped_card_states_its_terms():
    terms = read_model_card(SMOKE.shipped)["terms"]
    assert "research and teaching only" in terms
    assert terms.endswith(IMAGENET_TERMS)


def test_shipped_model_detects_a_plume_but_not_its_scene(simulated_clip):
    bundle = Bundle(SMOKE.shipped, "smoke")
    assert bundle(simulated_clip.frames[0]).max() < 0.2
    assert bundle(simulated_clip.frames[-1]).max() > 0.5


def test_loading_the_shipped_density_network_leaves_the_gate_untrained():
    shipped_wrapper = load_wrapper(SMOKE.shipped)
    wrapper = ExportWrapper()
    record = load_shipped_density_network(wrapper)
    torch.testing.assert_close(
        wrapper.network.state_dict(), shipped_wrapper.network.state_dict(), rtol=0, atol=0
    )
    assert not wrapper.gate.head.classifier.weight.equal(shipped_wrapper.gate.head.classifier.weight)
    assert record["recipe"]["epochs"] == deployment.DENSITY_RECIPE.epochs


@pytest.mark.parametrize("freeze_statistics", [False, True])
def test_training_step_changes_only_unfrozen_statistics(freeze_statistics):
    model = StagedModel(ExportWrapper(), freeze_statistics).train()
    model(torch.randn(2, 3, 64, 64))
    model.trains_gate = True
    model(torch.randn(2, 194, 10, 14))
    updated_names = [name for name, count in model.named_buffers() if name.endswith("tracked") and count]
    assert bool(updated_names) != freeze_statistics
    assert not [name for name in updated_names if "gate.encoder" in name or "semantic_stage" in name]


def test_validation_rejects_a_model_that_reports_nothing_or_everything(monkeypatch):
    monkeypatch.setattr(deployment, "VALIDATION_FRAME_COUNT", 4)
    validation_frames = ValidationFrames(ClipDataset([SimulatedClipSource(1, "val")], "by camera"), [])
    criterion = validation_frames.build_validation(calibrate=False).criterion
    start_scores = validation_frames.score_model(Bundle(SMOKE.shipped, "smoke"))
    assert criterion.list_violations(start_scores, start_scores) == []
    for density, error_name in ((0, "frame_misses"), (1, "frame_false_alarms")):
        scores = validation_frames.score_model(lambda frame, value=density: np.full(frame.shape[:2], value))
        assert f"{error_name} is 100" in " ".join(criterion.list_violations(scores, start_scores))


def test_public_training_names_a_missing_photo_dataset(smoke_dataset, tmp_path, monkeypatch):
    (tmp_path / smoke_dataset).symlink_to(get_public_dataset(smoke_dataset).directory)
    monkeypatch.setenv("HAZARDNB_DATA", str(tmp_path))
    with pytest.raises(HazardError, match="hazardnb fetch hard-negatives"):
        api.train("smoke", smoke_dataset, tmp_path / "model")


def test_fine_tuning_writes_a_format_1_bundle_that_is_no_worse_than_the_shipped_one(
    tmp_path, monkeypatch, save_video, simulated_clip
):
    settings = {
        "DATASET_CROP_COUNT": 120,
        "SIMULATED_SCENE_COUNT": 0,
        "DATASET_VIEW_COUNT": 40,
        "GATE_SIMULATED_SCENE_COUNT": 0,
        "VALIDATION_FRAME_COUNT": 4,
    }
    for name, value in settings.items():
        monkeypatch.setattr(deployment, name, value)
    monkeypatch.setattr(scoring, "COMPOSITES_PER_CLIP", 4)
    monkeypatch.setattr(sources, "SIMULATED_CAMERA_COUNTS", {"test": 1})
    (tmp_path / "data").mkdir()
    for seed in range(3):
        save_video(tmp_path / "data" / f"{seed}.avi", simulate_clip(seed, shape=(128, 160)).frames)
    bundle_directory = tmp_path / "model"

    card = api.train("smoke", tmp_path / "data", bundle_directory, device="cpu", epochs=6)

    for stage in (card["training"], *card["training"]["later_stages"]):
        assert stage["loss"][-1] < stage["loss"][0]
    for name in ("combined_error", "mae", "frame_misses", "frame_false_alarms"):
        assert card["validation"]["after"][name] <= card["validation"]["before"][name]
    assert card.keys() | {"density_training"} == read_model_card(SMOKE.shipped).keys()
    weights, shipped_weights = (
        load_file(path / WEIGHTS_FILENAME) for path in (bundle_directory, SMOKE.shipped)
    )
    assert weights.keys() == shipped_weights.keys()
    frozen_keys = [key for key in weights if "encoder" in key or "running" in key or "semantic_stage" in key]
    assert all(weights[key].equal(shipped_weights[key]) for key in frozen_keys)
    assert b"site-packages" not in (bundle_directory / "model.onnx").read_bytes()
    assert_graph_matches_weights(bundle_directory, simulated_clip.frames[-1])

    [problem] = api.evaluate("smoke", tmp_path / "data", bundle_directory)["problems"]
    assert "trained on 22 of these 66" in problem
    assert "problems" not in api.evaluate(
        "smoke", tmp_path / "data" / card["cameras"]["test"][0], bundle_directory
    )
