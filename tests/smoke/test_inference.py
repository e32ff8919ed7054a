import csv
import shutil
import weakref

import numpy as np
import onnx
import pytest
from PIL import Image

from hazardnb import api
from hazardnb.data.datasets import get_public_dataset
from hazardnb.deploy.bundle import read_model_card, write_model_card
from hazardnb.errors import HazardError
from hazardnb.smoke import sources
from hazardnb.smoke.chapter import SMOKE
from hazardnb.smoke.inference import SUPPRESSION_WARNING, UNUSABLE_BACKGROUND_WARNING


def generate_frames(frame_count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (frame_count, 128, 128, 3), np.uint8)


def test_check_reports_as_broken_what_train_refuses(tmp_path, save_video):
    save_video(tmp_path / "short.avi", generate_frames(13))
    message = "to be split, a clip needs 5 frames of smoke, and it has 3"
    [broken_line] = api.check("smoke", tmp_path)["broken"]
    assert message in broken_line
    with pytest.raises(HazardError, match=message):
        api.train("smoke", tmp_path, tmp_path / "model")


def test_check_refuses_directories_named_after_splits(tmp_path, save_frames):
    save_frames(tmp_path / "train", generate_frames(15))
    report = api.check("smoke", tmp_path)
    assert report["images"] == 15
    assert "each subdirectory is one camera" in report["broken"][0]


def test_check_counts_unreadable_frames_once_in_one_line(tmp_path, save_frames):
    save_frames(tmp_path, generate_frames(20))
    for index in (3, 4, 5, 6):
        (tmp_path / f"frame{index}.png").write_bytes(b"damaged")
    report = api.check("smoke", tmp_path)
    assert (report["images"], report["broken"]) == (16, [])
    [problem] = report["problems"]
    assert "not a readable image: left out (4 " in problem


def test_evaluate_holds_one_clip_at_a_time(tmp_path, save_video, monkeypatch):
    for seed in range(3):
        save_video(tmp_path / f"{seed}.avi", generate_frames(11, seed))
    read_clip = sources.read_clip
    references = []
    live_clip_counts = []

    def read_tracked_clip(source, problems):
        live_clip_counts.append(sum(reference() is not None for reference in references))
        clip = read_clip(source, problems)
        references.append(weakref.ref(clip.frames))
        return clip

    monkeypatch.setattr(sources, "read_clip", read_tracked_clip)
    assert list(api.evaluate("smoke", tmp_path)["cameras"]) == ["0.avi", "1.avi", "2.avi"]
    assert live_clip_counts == [0, 0, 0]


def test_evaluate_continues_after_an_unreadable_video(tmp_path, save_video):
    (tmp_path / "a.avi").write_bytes(b"damaged")
    with pytest.raises(HazardError, match=r"a\.avi"):
        api.evaluate("smoke", tmp_path)
    save_video(tmp_path / "b.avi", generate_frames(11))
    metrics = api.evaluate("smoke", tmp_path)
    assert list(metrics["cameras"]) == ["b.avi"]
    [problem] = metrics["problems"]
    assert "a.avi" in problem


def test_evaluate_recognizes_training_frames_of_the_shipped_model(smoke_dataset, tmp_path):
    dataset = get_public_dataset(smoke_dataset)
    entries = [
        entry for entry in dataset.read_manifest() if entry.split == "train" and ".xml" not in entry.file
    ]
    for index, entry in enumerate(entries[:11]):
        shutil.copyfile(dataset.directory / entry.file, tmp_path / f"{index}.jpg")
    [problem] = api.evaluate("smoke", tmp_path)["problems"]
    assert "trained on 11 of these 11" in problem


def test_shipped_model_matches_its_card_on_the_public_test_split(smoke_dataset):
    metrics = api.evaluate("smoke", smoke_dataset)
    expected = read_model_card(SMOKE.shipped)["scores"]["test"]
    assert metrics.keys() == expected.keys()
    assert metrics["cameras"].keys() == expected["cameras"].keys()
    for name, tolerance in {"auc": 0.002, "auc_before": 0.002, "mae": 0.002, "false_alarms": 0.05}.items():
        assert metrics[name] == pytest.approx(expected[name], abs=tolerance)
    assert metrics["frame_misses"] == pytest.approx(expected["frame_misses"], abs=1.5)


@pytest.mark.parametrize("dataset_name", ["hard-negatives", "fire-photos"])
def test_shipped_model_matches_its_card_on_photos(smoke_dataset, dataset_name):
    expected = read_model_card(SMOKE.shipped)["scores"][dataset_name]
    assert api.evaluate("smoke", dataset_name) == pytest.approx(expected, abs=1.5)


def write_red_channel_bundle(directory, **card_fields):
    """Write a format-1 bundle whose density is the red channel divided by 255."""
    graph = """<ir_version: 8, opset_import: ["": 18]>
    model (uint8[1, H, W, 3] frames) => (float[1, H, W] density) <int64 index = {0}, float scale = {255}> {
        pixels = Cast <to = 1> (frames)
        red = Gather <axis = 3> (pixels, index)
        density = Div (red, scale)
    }"""
    directory.mkdir()
    onnx.save(onnx.parser.parse_model(graph), directory / "model.onnx")
    write_model_card(directory, "smoke", {"data": "none", **card_fields})
    return directory


def draw_scene(red_level, seed=0):
    """Return a textured frame whose red channel is 0, but for a square of `red_level`."""
    frame = np.random.default_rng(seed).integers(0, 256, (32, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frame[..., 0] = 0
    frame[40:80, 40:80, 0] = red_level
    return frame


def run_predict(source, bundle_directory, **arguments):
    """Return the rows of results.csv and of events.csv, and the warnings as one string."""
    output_directory = bundle_directory.parent / "results"
    messages = []
    api.predict(
        "smoke", source, output_directory, bundle_directory, messages.append, overlays=False, **arguments
    )
    result_rows, event_rows = (
        list(csv.DictReader((output_directory / name).read_text("utf-8").splitlines()))
        for name in ("results.csv", "events.csv")
    )
    return result_rows, event_rows, " ".join(messages)


def test_model_without_uses_background_keeps_its_two_columns_and_static_detections(tmp_path, save_video):
    video_path = save_video(tmp_path / "static.avi", [draw_scene(153)] * 30)
    rows, _, warnings = run_predict(video_path, write_red_channel_bundle(tmp_path / "model"))
    assert list(rows[0]) == ["source", "frame", "time_s", "max_density", "mean_density"]
    assert {(row["max_density"], row["mean_density"]) for row in rows} == {("0.6", "0.0469")}
    assert not warnings


def test_static_detection_is_suppressed_with_a_warning_after_it_has_raised_an_event(tmp_path, save_video):
    video_path = save_video(tmp_path / "static.avi", [draw_scene(153)] * 30)
    bundle_directory = write_red_channel_bundle(tmp_path / "model", uses_background=True)
    rows, events, warnings = run_predict(video_path, bundle_directory)
    assert list(rows[0].values())[3:] == ["0.6", "0.0469", "0.6", "learning"]
    assert list(rows[-1].values())[3:] == ["0.114", "0.0089", "0.6", "used"]
    assert len(events) == 1
    assert warnings.count(SUPPRESSION_WARNING) == 1


def test_moving_camera_is_judged_frame_by_frame_with_a_warning(tmp_path, save_video):
    video_path = save_video(tmp_path / "moving.avi", [draw_scene(153, seed) for seed in range(30)])
    bundle_directory = write_red_channel_bundle(tmp_path / "model", uses_background=True)
    rows, _, warnings = run_predict(video_path, bundle_directory)
    assert {(row["max_density"], row["background"]) for row in rows[1:]} == {("0.6", "unusable")}
    assert warnings.count(UNUSABLE_BACKGROUND_WARNING) == 1


def test_background_is_not_shared_between_files(tmp_path, save_video):
    (tmp_path / "input").mkdir()
    save_video(tmp_path / "input" / "a.avi", [draw_scene(153)] * 25)
    Image.fromarray(draw_scene(153)).save(tmp_path / "input" / "b.png")
    save_video(tmp_path / "input" / "c.avi", [draw_scene(153)] * 2)
    bundle_directory = write_red_channel_bundle(tmp_path / "model", uses_background=True)
    rows, _, _ = run_predict(tmp_path / "input", bundle_directory)
    actual = [(row["max_density"], row["background"]) for row in rows[24:27]]
    assert actual == [("0.114", "used"), ("0.6", ""), ("0.6", "learning")]


@pytest.mark.parametrize(("threshold", "expected_end_frames"), [(None, ["69"]), (0.7, [])])
def test_intermittent_smoke_is_one_event_if_it_exceeds_the_threshold(
    tmp_path, save_video, threshold, expected_end_frames
):
    red_levels = [0] * 25 + [153] * 20 + [0] * 5 + [153] * 20 + [0] * 5
    video_path = save_video(tmp_path / "smoke.avi", [draw_scene(level) for level in red_levels])
    bundle_directory = write_red_channel_bundle(tmp_path / "model", uses_background=True)
    _, events, _ = run_predict(video_path, bundle_directory, threshold=threshold)
    assert [event["end_frame"] for event in events] == expected_end_frames


def test_invalid_uses_background_field_is_rejected(tmp_path, save_video):
    video_path = save_video(tmp_path / "video.avi", [draw_scene(0)])
    with pytest.raises(HazardError, match="uses_background must be true or false"):
        run_predict(video_path, write_red_channel_bundle(tmp_path / "model", uses_background="no"))
