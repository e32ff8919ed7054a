import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from hazardnb import api
from hazardnb.deploy.bundle import Bundle
from hazardnb.fire.chapter import FIRE
from hazardnb.fire.inference import FirePredictor
from hazardnb.fire.scoring import compute_average_precision
from hazardnb.fire.simulator import FireScene
from hazardnb.training.records import RecordStore


@pytest.fixture(scope="module")
def bundle():
    return Bundle(FIRE.shipped, "fire")


@pytest.fixture(scope="module")
def fire_frame():
    """A night image with one flame, and its (1, 4) box."""
    return FireScene(900_013, flames=1, night=True, decoys=["lamps"]).frame()


@pytest.mark.parametrize("size", [(224, 224), (1920, 1080), (240, 426)])
def test_detection_is_in_the_pixels_of_the_frame(bundle, fire_frame, size):
    image, boxes = fire_frame
    best_detection = bundle(cv2.resize(image, size))[:1]
    assert best_detection[0, 4] > bundle.card["threshold"]
    metrics = compute_average_precision([boxes * np.tile(size, 2) / 224], [best_detection])
    assert metrics["ap"] > 0.29  # a match at the IoU thresholds 0.5, 0.55 and 0.6


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (255, 120, 0)])
@pytest.mark.parametrize("shape", [(1, 1), (480, 640)])
def test_uniform_frame_raises_no_alarm(bundle, color, shape):
    prediction = FirePredictor(bundle)(np.full((*shape, 3), color, np.uint8), None)
    assert (prediction.row[1], prediction.shapes) == (0, {"boxes": []})


def test_alarm_is_immediate_for_an_image_and_restarts_with_each_video(bundle, fire_frame):
    predictor = FirePredictor(bundle)
    intervals = [None, 0, 0.25, 0.25, 0.25, 0]
    assert [predictor(fire_frame[0], elapsed).row[1] for elapsed in intervals] == [1, 0, 0, 0, 1, 0]


def test_crowd_regions_are_not_false_alarms(tmp_path, save_frames, fire_frame):
    image, boxes = fire_frame
    x0, y0, x1, y1 = boxes[0].tolist()
    save_frames(tmp_path, [image, image])
    annotation = {"category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
    content = {
        "images": [{"id": index, "file_name": f"frame{index}.png"} for index in range(2)],
        "categories": [{"id": 1, "name": "fire"}],
        "annotations": [annotation | {"image_id": 0, "iscrowd": 1}, annotation | {"image_id": 1}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    metrics = api.evaluate("fire", tmp_path)
    assert [metrics[name] for name in ("ap50", "misses", "false_alarms")] == [1, 0, None]


def test_unreadable_images_are_reported_and_the_rest_are_scored(tmp_path, save_frames, fire_frame):
    save_frames(tmp_path, [fire_frame[0]] * 3)
    (tmp_path / "frame0.png").write_bytes(b"")
    (tmp_path / "frame1.png").write_bytes((tmp_path / "frame1.png").read_bytes()[:2000])
    metrics = api.evaluate("fire", tmp_path)
    assert metrics["images"] == 1
    assert [line.count("not a readable image") for line in metrics["problems"]] == [1, 1, 0]


def test_directory_without_fire_is_scored_without_torch(tmp_path, save_frames, fire_frame):
    save_frames(tmp_path, [fire_frame[0], np.zeros_like(fire_frame[0])])
    code = (
        "import json, sys; from hazardnb import api;"
        "print(json.dumps(api.evaluate('fire', sys.argv[1]) | {'torch': 'torch' in sys.modules}))"
    )
    metrics = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert [metrics[name] for name in ("ap", "misses", "false_alarms", "torch")] == [None, None, 0.5, False]


@pytest.mark.parametrize(
    ("data", "card_key"),
    [("fire-photos", "test"), ("flames", "flames"), ("hard-negatives", "hard-negatives")],
)
def test_shipped_model_matches_its_card_on_the_test_split(fire_dataset, bundle, data, card_key):
    metrics = api.evaluate("fire", data)
    expected = bundle.card["scores"][card_key]
    assert metrics["scenes"].keys() == expected["scenes"].keys()
    for name in ("ap", "ap50", "misses", "false_alarms"):
        assert metrics[name] == pytest.approx(expected[name], abs=0.01 if name == "false_alarms" else 0.005)
    assert not any("was trained on" in line for line in metrics["problems"])


def test_shipped_model_matches_its_record_on_the_alarm_clips(fire_dataset):
    metrics = api.evaluate("fire", "alarm-clips")
    expected = RecordStore(FIRE.results / fire_dataset).read_table("alarms")[0].loc["Shipped"]
    assert len(metrics["clips"]) == 14
    for name in ("clip_misses", "clip_false_alarms", "frame_misses", "frame_false_alarms"):
        assert metrics[name] == pytest.approx(expected[name], abs=0.5)
