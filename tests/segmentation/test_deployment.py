import shutil
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from hazardnb import api
from hazardnb.coal.chapter import COAL
from hazardnb.data.augment import normalize_images
from hazardnb.deploy.bundle import Bundle, read_model_card, write_model_card
from hazardnb.deploy.export import load_pretrained_weights
from hazardnb.errors import HazardError
from hazardnb.ladle.chapter import LADLE
from hazardnb.ladle.model import build_lightweight_pspnet
from hazardnb.ladle.task import LadleTask
from hazardnb.segmentation import deployment
from hazardnb.segmentation.deployment import (
    DeploymentConfig,
    ExportWrapper,
    ThresholdGraph,
    export_segmenter,
    mix_datasets,
    resize_frames,
)
from hazardnb.segmentation.inference import create_mask_function
from hazardnb.segmentation.layers import Segmenter
from hazardnb.segmentation.marked import resize_image
from hazardnb.segmentation.mobile import NO_COPY_PASTE, MobileSegmenter
from hazardnb.segmentation.thresholds import Otsu, Threshold
from hazardnb.training.recipe import Recipe


def save_dataset(directory, border_value):
    """Save ten dark images with a bright object, whose mask has a border of `border_value`."""
    mask = np.zeros((120, 160), np.uint8)
    mask[45:85, 35:105] = border_value
    mask[50:80, 40:100] = 1
    for index in range(10):
        image = np.random.default_rng(index).integers(20, 60, (120, 160, 3), np.uint8)
        image[47:83, 37:103] = (200, 170, 110)
        for name, pixels in {"images": image, "masks": mask}.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


@pytest.mark.parametrize("ratio", [1, 2, 4, 6])
def test_resize_frames_equals_area_averaging_at_even_ratios(ratio):
    frame = np.random.default_rng(0).integers(0, 256, (32 * ratio, 48 * ratio, 3), np.uint8)
    resized = resize_frames(torch.from_numpy(frame)[None], (32, 48))[0].numpy()
    assert np.abs(resized - resize_image(frame, (32, 48))).max() <= 1.5


@pytest.mark.parametrize("frame_shape", [(108, 192), (165, 250), (301, 333)])
def test_resize_frames_does_not_alias(frame_shape):
    frame = np.random.default_rng(0).integers(0, 256, (*frame_shape, 3), np.uint8)
    resized = resize_frames(torch.from_numpy(frame)[None], (32, 48))[0].numpy()
    expected = resize_image(frame, (32, 48)).astype(float)
    bilinear_error = np.abs(cv2.resize(frame, (48, 32)) - expected).mean()
    assert np.abs(resized - expected).mean() < bilinear_error / 3


def test_mix_datasets_gives_each_dataset_its_fraction():
    def create_samples(count, value):
        images = np.full((count, 32, 32, 3), value, np.uint8)
        return {"image": images, "instance_map": np.zeros((count, 32, 32), np.int8)}

    box_samples = create_samples(4, 1) | {"boxes": np.zeros((4, 1, 4))}
    samples = mix_datasets(
        [(box_samples, 0.75), (create_samples(3, 2), 0.25)], DeploymentConfig(is_upright=True)
    )
    assert samples["image"][:, 0, 0, 0].tolist() == [1] * 9 + [2] * 3
    assert samples["paste_group"].tolist() == [NO_COPY_PASTE] * 9 + [1] * 3
    assert samples["is_upright"].tolist() == [True] * 9 + [False] * 3


@pytest.mark.parametrize("polarity", [1, -1])
def test_threshold_graph_matches_the_baseline(polarity):
    baseline = Threshold()
    baseline.polarity.fill_(polarity)
    frame = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    probabilities = ThresholdGraph(baseline)(torch.from_numpy(frame)[None])[0].numpy()
    assert np.array_equal(probabilities, baseline.predict_mask(frame))


@pytest.mark.parametrize("chapter", [COAL, LADLE], ids=["coal", "ladle"])
def test_shipped_graph_matches_shipped_weights(chapter):
    bundle = Bundle(chapter.shipped, chapter.name)
    wrapper = ExportWrapper(
        MobileSegmenter(is_luminous=chapter.is_luminous), tuple(bundle.card["working_shape"])
    ).eval()
    load_pretrained_weights(wrapper, chapter.shipped)
    image = chapter.simulated().get_split("val")[1].read().picture
    frame = resize_image(image, bundle.card["working_shape"])
    expected = wrapper(torch.from_numpy(frame)[None])[0].detach().numpy()
    assert np.abs(bundle(frame) - expected).max() < 1e-2
    # ONNX Runtime and torch round resized uint8 pixels differently, by up to two gray levels.
    for frame in (image[:133, :77], image[:1, :1], np.tile(image, (3, 3, 1))):
        expected = wrapper(torch.from_numpy(frame.copy())[None])[0].detach().numpy()
        assert np.abs(bundle(frame) - expected).mean() < 2e-3


@pytest.mark.parametrize(
    ("chapter", "data", "card_key", "metrics"),
    [
        (COAL, "coal-belt", "test", ("images", "found/all", "false_objects", "false_alarms")),
        (COAL, "conveyor", "conveyor", ("images", "foreground_iou")),
        (LADLE, "hot-metal", "test", ("images", "foreground_iou")),
    ],
    ids=["coal-belt", "conveyor", "hot-metal"],
)
def test_shipped_model_scores_as_its_card_states(coal_dataset, chapter, data, card_key, metrics):
    scores = api.evaluate(chapter.name, data)
    expected = read_model_card(chapter.shipped)["scores"][card_key]
    for metric in metrics:  # Another CPU's rounding may change one object or one frame.
        assert scores[metric] == pytest.approx(expected[metric], abs=0.002 if "iou" in metric else 0.025)
    assert scores["problems"] == []


def test_card_without_a_threshold_is_scored_at_one_half(tmp_path):
    """The cards of release 0.1.0 have no threshold."""
    model_directory = shutil.copytree(LADLE.shipped, tmp_path / "model")
    card = read_model_card(model_directory)
    del card["threshold"]
    write_model_card(model_directory, "ladle", card)
    bundle = Bundle(model_directory, "ladle")
    image = LADLE.simulated().get_split("val")[1].read().picture
    probabilities = bundle(image)
    assert ((probabilities > 0.5) & (probabilities < 0.6)).any()
    assert np.array_equal(create_mask_function(bundle)(image), probabilities > 0.5)


def test_evaluate_does_not_score_an_ignored_border(tmp_path):
    scores = api.evaluate("coal", save_dataset(tmp_path / "border", 255))
    reference_scores = api.evaluate("coal", save_dataset(tmp_path / "plain", 0))
    assert scores["objects/all"] == scores["objects/free"] == 10
    assert scores["recall"] == reference_scores["recall"]
    assert scores["precision"] > reference_scores["precision"]
    assert "255 is an ignore region" in scores["problems"][0]


def test_fine_tuning_is_no_worse_than_the_baseline_and_records_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "FINE_TUNING_RECIPE", Recipe(1, 2, 1e-5, most_steps=1))
    card = api.train("coal", save_dataset(tmp_path / "data", 255), tmp_path / "model", "cpu")
    assert card["foreground"] == ["1"]
    assert card["scores"]["baseline"]["foreground_iou"] == 1
    assert card["validation"]["after"]["foreground_iou"] == 1
    scores = api.evaluate("coal", (tmp_path / "data").rename(tmp_path / "renamed"), tmp_path / "model")
    assert "trained on 6 of these 10 images" in scores["problems"][-1]


class BrightnessSegmenter(Segmenter):
    """Predicts the bright pixels. No side of the task's images is a multiple of its `size_divisor`."""

    size_divisor = 50

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(10.0))

    def compute_logits(self, images):
        assert images.shape[-1] % self.size_divisor == 0
        return self.scale * images[:, :1]


class DataDependentSegmenter(Segmenter):
    def compute_logits(self, images):
        return images[:, :1] if images.mean() > 0 else -images[:, :1]


@pytest.fixture
def export_to_tmp_path(tmp_path):
    """Return a function that exports a model to tmp_path/model, for a dataset in tmp_path/data."""
    data = str(save_dataset(tmp_path / "data", 1))
    dataset = LADLE.load(data)
    task = LadleTask.load(dataset, LADLE.size("quick"))
    return partial(
        export_segmenter,
        task=task,
        dataset=dataset,
        output_directory=tmp_path / "model",
        chapter_name="ladle",
        data=data,
    )


def test_exported_segmenter_is_accepted_by_predict_and_evaluate(export_to_tmp_path, tmp_path):
    model = BrightnessSegmenter()
    card = export_to_tmp_path(model)
    assert model.training
    assert (card["parameters"], card["encoder"], card["data"]) == (1, None, "data")
    expected_iou = (36 * 66) / (40 * 70)  # The bright object's area over the mask's.
    assert card["scores"]["test"]["foreground_iou"] == pytest.approx(expected_iou, abs=0.04)

    assert api.predict("ladle", tmp_path / "data" / "images", tmp_path / "results", tmp_path / "model") == 10
    scores = api.evaluate("ladle", tmp_path / "data", tmp_path / "model")
    assert scores["foreground_iou"] == pytest.approx(expected_iou, abs=0.04)
    assert "trained on 6 of these 10 images" in scores["problems"][-1]
    with pytest.raises(HazardError, match="already exists"):
        export_to_tmp_path(model)


@pytest.mark.slow
def test_exported_pspnet_matches_the_network(export_to_tmp_path, tmp_path):
    torch.manual_seed(0)
    model = build_lightweight_pspnet(0.25)
    for _ in range(20):  # With initial batch normalization statistics, the output is nearly constant.
        model(torch.randn(2, 3, 32, 32))
    card = export_to_tmp_path(model)
    frames = torch.randint(256, (1, *card["working_shape"], 3), dtype=torch.uint8)
    expected = model.eval()(normalize_images(frames))[0].sigmoid().detach().numpy()
    assert np.ptp(expected) > 1e-3
    assert np.abs(Bundle(tmp_path / "model", "ladle")(frames[0].numpy()) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [(Otsu(), "must be a Segmenter, not Otsu"), (DataDependentSegmenter(), "cannot be exported to ONNX")],
    ids=["not_a_segmenter", "data_dependent_branch"],
)
def test_failed_export_leaves_no_directory(export_to_tmp_path, tmp_path, model, expected_message):
    with pytest.raises(HazardError, match=expected_message):
        export_to_tmp_path(model)
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith((".partial", "model"))] == []
