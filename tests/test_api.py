"""From a user's files to results, through the Python calls and the commands."""

import csv
import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from hazardnb import api
from hazardnb.coal.chapter import COAL
from hazardnb.coal.simulator import Shift
from hazardnb.data.frames import read_picture
from hazardnb.data.video import read_video
from hazardnb.deploy.bundle import Bundle
from hazardnb.errors import HazardError
from hazardnb.files import lock_directory
from hazardnb.fire.simulator import FireScene
from hazardnb.ladle.chapter import LADLE
from hazardnb.ladle.simulator import Heat
from hazardnb.segmentation.regions import GRASP_COLOR

COLUMNS = {
    "smoke": ["max_density", "mean_density", "single_frame_max_density", "background"],
    "fire": ["score", "alarm"],
    "coal": ["objects", "area_px"],
    "ladle": ["area_px"],
}
BLACK_FRAME = np.zeros((33, 47, 3), np.uint8)


def read_result_rows(directory):
    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def save_video_with_timestamps(path, frames, milliseconds):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", 1000)
        codec = stream.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt = "bgr0"
        for image, time in zip(frames, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("chapter", COLUMNS)
def test_predict_writes_a_row_per_frame_and_an_overlay_per_file(tmp_path, save_video, chapter):
    directory = tmp_path / "煤 é"
    directory.mkdir()
    for name, size in {
        "f10.PNG": (1, 1),
        "f2.jpg": (900, 70),
        "=1+1.png": (40, 30),
        "f2.png": (9, 9),
    }.items():
        Image.new("L", size).save(directory / name)
    save_video(directory / "v.avi", [BLACK_FRAME[:32, :46]] * 3)
    (directory / "Thumbs.db").write_bytes(b"x")
    messages = []
    assert api.predict(chapter, directory, tmp_path / "out", tell=messages.append) == 7
    rows = read_result_rows(tmp_path / "out")
    assert list(rows[0]) == ["source", "frame", "time_s", *COLUMNS[chapter]]
    assert [row["source"] for row in rows] == ["./=1+1.png", "f2.jpg", "f2.png", "f10.PNG", *["v.avi"] * 3]
    assert [(row["frame"], row["time_s"]) for row in rows[3:6]] == [("3", ""), ("0", "0.0"), ("1", "0.1")]
    assert len(list((tmp_path / "out/overlays").iterdir())) == 5
    assert read_picture(tmp_path / "out/overlays/f2.jpg").shape == (70, 900, 3)
    assert len(messages) == 1
    assert "trained on" in messages[0]


def test_the_alarm_and_the_overlay_follow_a_variable_frame_rate(tmp_path):
    fire = FireScene(3, flames=1, night=True).frame()[0][:-1, :-1]
    times = [0, 100, 200, 300, 400, 900, 1000, 2000]
    api.predict(
        "fire",
        save_video_with_timestamps(tmp_path / "a.mkv", [fire] * 7 + [0 * fire], times),
        tmp_path / "out",
    )
    rows = read_result_rows(tmp_path / "out")
    assert [round(1000 * float(row["time_s"])) for row in rows] == times
    assert [row["alarm"] for row in rows] == list("00000110")
    overlay = tmp_path / "out/overlays/a.mkv.mp4"
    assert [round(1000 * seconds) for seconds, _ in read_video(overlay)] == times
    with av.open(str(overlay)) as file:
        assert (file.streams[0].codec_context.name, file.streams[0].codec_context.pix_fmt) == (
            "h264",
            "yuv420p",
        )


def test_shapes_use_the_coordinates_of_the_upright_image(tmp_path):
    sample = Heat(30_001, plugs=1).frame(0.8).resize((900, 1200))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(sample.picture)).save(tmp_path / "a.jpg", exif=exif)
    api.predict("ladle", tmp_path / "a.jpg", tmp_path / "out")
    eye = json.loads((tmp_path / "out/results.json").read_bytes())[0]["objects"][0]
    assert sample.mask[tuple(eye["pick"][::-1])]
    assert int(read_result_rows(tmp_path / "out")[0]["area_px"]) == pytest.approx(sample.mask.sum(), rel=0.06)


@pytest.mark.parametrize("name", ["frame1.png", "frame1.mp4"])
def test_unreadable_file_is_reported_and_the_others_are_processed(tmp_path, run_cli, save_frames, name):
    directory = save_frames(tmp_path / "in", [BLACK_FRAME] * 3)
    (directory / "frame1.png").unlink()
    (directory / name).write_bytes((directory / "frame0.png").read_bytes()[:45] if "png" in name else b"junk")
    process = run_cli("predict", "coal", directory, "--out", tmp_path / "out")
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert f"{name}: not a readable" in process.stderr
    assert [row["source"] for row in read_result_rows(tmp_path / "out")] == ["frame0.png", "frame2.png"]
    assert len(json.loads((tmp_path / "out/results.json").read_bytes())) == 2


def test_existing_output_and_oversized_image_are_rejected(tmp_path, save_frames):
    directory = save_frames(tmp_path / "in", [BLACK_FRAME])
    with pytest.raises(HazardError, match="not an empty directory"):
        api.predict("coal", directory, directory)
    with pytest.raises(HazardError, match="name a new"):
        api.check("fire", directory, sheet=directory / "frame0.png")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(HazardError, match="9000×9000 it is over the limit"):
        api.predict("coal", tmp_path / "huge.png", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["frame0.png", "huge.png", "in"]


def test_predict_does_not_import_torch(tmp_path, save_frames):
    code = (
        "import sys; from hazardnb import api;"
        f"[api.predict(name, 'in', name) for name in {list(COLUMNS)}]; print('torch' in sys.modules)"
    )
    save_frames(tmp_path / "in", [BLACK_FRAME])
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "False"


@pytest.fixture
def coal_directory(tmp_path, save_frames):
    frames = [Shift(1).frame(index, ["plate"]).resize((96, 192)) for index in range(10)]
    save_frames(tmp_path / "belt/images", [sample.picture for sample in frames])
    save_frames(tmp_path / "belt/masks", [sample.mask for sample in frames])
    return tmp_path / "belt"


def test_check_reports_counts_and_unreadable_files(coal_directory, run_cli):
    report = json.loads(run_cli("check", "coal", "--data", coal_directory, "--json").stdout)
    assert (report["images"], report["problems"], report["splits"]["train"]) == (10, [], 6)
    assert "blocks" in report["split"]
    assert Image.open(report["sheet"]).size == (1600, 900)
    image_path = coal_directory / "images/frame3.png"
    image_path.write_bytes(image_path.read_bytes()[:2000])
    process = run_cli("check", "coal", "--data", coal_directory, "--json")
    assert process.returncode == 1
    assert "images/frame3.png" in json.loads(process.stdout)["problems"][0]


def test_train_on_a_directory_fine_tunes_the_shipped_model(coal_directory, tmp_path, shorten_fine_tuning):
    card = api.train("coal", coal_directory, tmp_path / "model", "cpu")
    assert "CC BY-NC-SA" in card["terms"]
    record = card["validation"]
    assert record["after"][record["metric"]] >= record["before"][record["metric"]]
    assert api.evaluate("coal", coal_directory, tmp_path / "model")["images"] == 10
    with pytest.raises(HazardError, match="a model for 'coal'"):
        api.predict("ladle", coal_directory, tmp_path / "out", tmp_path / "model")


def test_model_and_result_directories_are_not_read_as_data(coal_directory):
    shutil.copytree(COAL.shipped, coal_directory / "model")
    (coal_directory / "images/a.HEIC").write_bytes(b"x")
    messages = []
    assert [
        api.predict("coal", coal_directory, coal_directory / out, tell=messages.append)
        for out in ("one", "two")
    ] == [20, 20]
    report = api.check("coal", coal_directory)
    assert report["images"] == 10
    (problem,) = report["problems"]
    assert "a.HEIC: skipped" in problem
    assert "a.HEIC: skipped" in messages[0]


def test_ambiguous_dataset_name_and_unsupported_option_are_rejected(coal_directory, monkeypatch):
    monkeypatch.chdir(coal_directory.parent)
    coal_directory.rename("conveyor")
    with pytest.raises(HazardError, match=r"write \./conveyor"):
        api.evaluate("coal", "conveyor")
    assert api.evaluate("coal", "./conveyor")["images"] == 10
    with pytest.raises(HazardError, match="no use for the option unit"):
        api.evaluate("coal", "./conveyor", unit="km")


def test_smoke_reads_camera_directories_and_reports_unused_images(tmp_path, save_video, save_frames):
    for camera in "abc":
        frames = np.full((3, 128, 128, 3), ord(camera), np.uint8)
        save_video(save_frames(tmp_path / camera, frames[:1], "background.png") / "clip.avi", frames)
    save_frames(tmp_path, frames[:1])
    report = api.check("smoke", tmp_path)
    assert (report["images"], report["split"]) == (9, "by camera")
    assert report["problems"] == [f"{tmp_path / 'frame0.png'}: image outside any camera's frames: left out"]


def test_truncated_video_is_reported(tmp_path, save_video):
    video = save_video(
        tmp_path / "a.avi", np.random.default_rng(0).integers(0, 255, (40, 64, 64, 3), np.uint8)
    )
    video.write_bytes(video.read_bytes()[:200_000])
    messages = []
    assert 0 < api.predict("ladle", video, tmp_path / "out", tell=messages.append) < 40
    assert "may be truncated" in " ".join(messages)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_video_whose_name_is_not_utf8_is_read(tmp_path, save_video, run_cli):
    video = save_video(tmp_path / "a.avi", [np.zeros((48, 64, 3), np.uint8)] * 2)
    process = run_cli(
        "predict", "fire", video.rename(tmp_path / os.fsdecode(b"caf\xe9.avi")), "--out", tmp_path / "out"
    )
    assert "2 frames" in process.stdout, process.stderr


def test_check_reports_data_that_train_would_refuse(tmp_path, run_cli, save_frames):
    save_frames(tmp_path / "images", [np.full((40, 40, 3), 9, np.uint8)])
    save_frames(tmp_path / "masks", [np.ones((40, 40), bool)])
    process = run_cli("check", "coal", "--data", tmp_path, "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["broken"]
    with pytest.raises(HazardError):
        api.train("coal", tmp_path, tmp_path / "model")


def test_train_refuses_an_output_directory_that_is_in_use(coal_directory, tmp_path):
    with lock_directory(tmp_path / "model"), pytest.raises(HazardError, match="Another hazardnb command"):
        api.train("coal", coal_directory, tmp_path / "model")


def test_threshold_and_no_overlays_options_reach_the_segmenter(tmp_path, run_cli):
    Image.fromarray(Heat(30_001, plugs=1).frame(0.8).picture).save(tmp_path / "a.png")
    api.predict("ladle", tmp_path / "a.png", tmp_path / "default")
    process = run_cli(
        "predict",
        "ladle",
        tmp_path / "a.png",
        "--out",
        tmp_path / "strict",
        "--threshold",
        0.95,
        "--no-overlays",
    )
    assert process.returncode == 0, process.stderr
    default_area, strict_area = (
        int(read_result_rows(tmp_path / name)[0]["area_px"]) for name in ("default", "strict")
    )
    assert strict_area < default_area
    assert sorted(path.name for path in (tmp_path / "strict").glob("[!.]*")) == [
        "results.csv",
        "results.json",
    ]


@pytest.mark.parametrize(("chapter", "expected"), [(COAL, True), (LADLE, False)], ids=["coal", "ladle"])
def test_only_coal_overlays_show_grasp_points(chapter, expected):
    predictor = chapter.predictor(Bundle(chapter.shipped, chapter.name))
    predictor.threshold = -1  # The whole frame is then one region.
    overlay = predictor(BLACK_FRAME, None).draw_overlay()
    assert overlay.any()
    assert (overlay == GRASP_COLOR).all(axis=2).any() == expected
