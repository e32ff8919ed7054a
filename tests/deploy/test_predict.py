import csv
import json
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from hazardnb.data.frames import read_picture
from hazardnb.data.inputs import walk_files
from hazardnb.data.video import read_video
from hazardnb.deploy.alarm import AlarmFilter
from hazardnb.deploy.predict import FramePrediction, predict_files, set_threshold
from hazardnb.errors import HazardError

# Runs MeanPredictor, and sends itself a signal without a handler at the 31st frame.
SIGNAL_SCRIPT = """
import os, runpy, sys
from pathlib import Path
from hazardnb.deploy.predict import predict_files

def send_signal(frame_index):
    if frame_index == 30:
        os.kill(os.getpid(), int(sys.argv[4]))

predictor = runpy.run_path(sys.argv[1])["MeanPredictor"](send_signal)
predict_files(predictor, Path(sys.argv[2]), Path(sys.argv[3]), print)
"""


class MeanPredictor:
    """Reports each frame's mean value. `callback` receives the frame's index first."""

    columns = ("mean",)

    def __init__(self, callback=None):
        self.callback = callback
        self.frame_count = 0

    def __call__(self, frame, elapsed):
        if self.callback:
            self.callback(self.frame_count)
        self.frame_count += 1
        return FramePrediction([int(frame.mean())], frame, {"elapsed": elapsed})


def create_frames(*values):
    return [np.full((32, 48, 3), value, np.uint8) for value in values]


def read_rows(directory):
    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_entries(directory):
    return json.loads((directory / "results.json").read_bytes())


def interrupt_third_frame(frame_index):
    if frame_index == 2:
        raise KeyboardInterrupt


@pytest.fixture
def source(tmp_path, save_frames):
    return save_frames(tmp_path / "input", create_frames(0, 10, 20, 30))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


def test_every_file_is_used_or_reported(source, output_directory, save_video):
    pages = [Image.fromarray(frame) for frame in create_frames(40, 50)]
    pages[0].save(source / "stack.tif", save_all=True, append_images=pages[1:])
    save_video(source / "video.avi", create_frames(60, 70))
    (source / "lost+found").mkdir()
    for index in range(200):
        (source / f"{index}.raw").touch()
    lines = []
    assert predict_files(MeanPredictor(), source, output_directory, lines.append) == 8
    rows = read_rows(output_directory)
    assert [int(row["mean"]) for row in rows] == list(range(0, 80, 10))
    assert [int(row["frame"]) for row in rows] == [0, 1, 2, 3, 4, 5, 0, 1]
    assert [entry["elapsed"] for entry in read_entries(output_directory)] == [None] * 6 + [0, 0.1]
    assert {path.name for path in output_directory.iterdir()} == {"results.csv", "results.json", "overlays"}
    assert (output_directory / "overlays/stack.tif.page2.jpg").is_file()
    assert len(lines) == 2
    assert "lost+found: skipped" in lines[0]
    assert "200 like this" in lines[1]


def test_unreadable_files_do_not_stop_the_others(source, output_directory):
    (source / "dangling.png").symlink_to("missing.png")
    (source / "broken.mp4").write_bytes(b"junk")
    for index in range(50):
        (source / f"empty{index}.jpg").touch()
    predictor = MeanPredictor(lambda _: (source / "frame2.png").unlink(missing_ok=True))
    lines = []
    with pytest.raises(HazardError, match=r"frame2\.png: .*No such file.*The other 3 frames"):
        predict_files(predictor, source, output_directory, lines.append)
    assert [row["mean"] for row in read_rows(output_directory)] == ["0", "10", "30"]
    assert len(lines) == 3
    assert "dangling.png: cannot be read" in lines[0]
    assert "broken.mp4: not a readable video" in lines[1]
    assert "50 like this" in lines[2]


def test_overlay_names_are_unique(tmp_path, output_directory):
    expected_overlays = {
        "b.png": "b.png.2.jpg",
        "b.png.jpg": "b.png.jpg",
        "c.png": "c.png.2.jpg",
        "c.png.jpg/d.jpg": "c.png.jpg/d.jpg",
        "e" * 251 + ".png": "e" * 230 + ".jpg",
    }
    for index, name in enumerate(expected_overlays):
        (tmp_path / "input" / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8), 40 * index).save(tmp_path / "input" / name)
    predict_files(MeanPredictor(), tmp_path / "input", output_directory, print)
    overlays = [read_picture(output_directory / "overlays" / name) for name in expected_overlays.values()]
    assert [overlay.mean() for overlay in overlays] == [0, 40, 80, 120, 160]


def test_ambiguous_bit_depth_is_refused_before_any_output(tmp_path, output_directory):
    Image.fromarray(np.full((8, 8), 160, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(HazardError, match="--bit-depth"):
        predict_files(MeanPredictor(), tmp_path / "a.png", output_directory, print)
    assert not output_directory.exists()
    predict_files(MeanPredictor(), tmp_path / "a.png", output_directory, print, bit_depth=12)
    assert read_rows(output_directory)[0]["mean"] == "10"


def test_interrupted_job_is_marked_partial_and_can_be_repeated(source, output_directory):
    lines = []
    with pytest.raises(KeyboardInterrupt):
        predict_files(MeanPredictor(interrupt_third_frame), source, output_directory, lines.append)
    assert "partial: 2 frames" in lines[0]
    assert (output_directory / "PARTIAL.txt").is_file()
    with pytest.raises(HazardError, match="partial results of another input"):
        predict_files(MeanPredictor(), source / "frame0.png", output_directory, print)
    assert len(read_rows(output_directory)) == len(read_entries(output_directory)) == 2

    assert predict_files(MeanPredictor(), source, output_directory, print) == 4
    assert len(read_rows(output_directory)) == len(read_entries(output_directory)) == 4
    assert not (output_directory / "PARTIAL.txt").exists()
    with pytest.raises(HazardError, match="not an empty directory"):
        predict_files(MeanPredictor(), source, output_directory, print)


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_killed_job_leaves_valid_files(tmp_path, output_directory, save_video, signal_name):
    video_path = save_video(tmp_path / "a.avi", create_frames(*range(40)))
    signal_number = getattr(signal, signal_name).value
    command = [
        sys.executable,
        "-c",
        SIGNAL_SCRIPT,
        __file__,
        video_path,
        output_directory,
        str(signal_number),
    ]
    assert subprocess.run(command).returncode == -signal_number
    assert (output_directory / "PARTIAL.txt").is_file()
    assert len(read_rows(output_directory)) == len(read_entries(output_directory)) == 30
    overlay_path = output_directory / "overlays/a.avi.mp4"
    assert 25 <= len(list(read_video(overlay_path))) <= 30  # the encoder holds the last frames

    assert predict_files(MeanPredictor(), video_path, output_directory, print) == 40
    assert [seconds for seconds, _ in read_video(overlay_path)] == pytest.approx(np.arange(40) / 10)


def test_second_job_on_one_output_directory_is_refused(source, output_directory):
    def start_second_job(frame_index):
        with pytest.raises(HazardError, match="Another hazardnb command"):
            predict_files(MeanPredictor(), source, output_directory, print)

    assert predict_files(MeanPredictor(start_second_job), source, output_directory, print) == 4


class BrightnessAlarmPredictor(MeanPredictor):
    """Flags frames whose mean is over half of 200. Its overlay cannot be drawn."""

    def __init__(self, callback=None):
        super().__init__(callback)
        self.alarm_filter = AlarmFilter()

    def __call__(self, frame, elapsed):
        row = super().__call__(frame, elapsed).row
        alarm = self.alarm_filter.update(frame.mean() / 200, 0.5, elapsed)
        return FramePrediction(row, lambda: pytest.fail("The overlay was drawn."), alarm=alarm)


def read_events(directory):
    return (directory / "events.csv").read_text(encoding="utf-8").splitlines()[1:]


def test_events_are_separate_for_each_file_and_replaced_after_an_interruption(
    tmp_path, output_directory, save_frames, save_video
):
    source = save_frames(tmp_path / "input", create_frames(200, 0, 150, 150))
    save_video(source / "video1.avi", create_frames(*[120] * 9, 180, 120, 120))
    save_video(source / "video2.avi", create_frames(*[120] * 9, 0))
    expected = [
        "frame0.png,0,0,,,0,1.0000",
        "frame2.png,2,2,,,2,0.7500",
        "frame3.png,3,3,,,3,0.7500",
        "video1.avi,7,11,0.7000,1.1000,9,0.9000",
        "video2.avi,7,8,0.7000,0.8000,7,0.6000",
    ]

    def interrupt_first_video(frame_index):
        if frame_index == 13:
            # The open event is already on disk, as it would be after SIGKILL.
            assert read_events(output_directory) == [*expected[:3], "video1.avi,7,8,0.7000,0.8000,7,0.6000"]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_files(
            BrightnessAlarmPredictor(interrupt_first_video),
            source,
            output_directory,
            print,
            write_overlays=False,
        )
    predict_files(BrightnessAlarmPredictor(), source, output_directory, print, write_overlays=False)
    assert read_events(output_directory) == expected
    assert not (output_directory / "overlays").exists()
    assert walk_files(tmp_path) == walk_files(source)


@pytest.mark.parametrize("threshold", [-0.1, 1.5, float("nan"), "0.5", True])
def test_invalid_threshold_is_refused(threshold):
    predictor = MeanPredictor()
    predictor.threshold = 0.5
    with pytest.raises(HazardError, match="--threshold must be a number from 0 to 1"):
        set_threshold(predictor, threshold, "fire")


@pytest.mark.parametrize("failing_index", [0, 2])
def test_error_in_the_encoding_thread_leaves_the_results_partial(
    tmp_path, output_directory, save_video, failing_index
):
    def draw_on_full_disk():
        raise OSError("No space left on device")

    class FailingPredictor(MeanPredictor):
        def __call__(self, frame, elapsed):
            overlay = draw_on_full_disk if self.frame_count == failing_index else frame
            return FramePrediction(super().__call__(frame, elapsed).row, overlay)

    video_path = save_video(tmp_path / "a.avi", create_frames(0, 10, 20))
    threads = set(threading.enumerate())
    with pytest.raises(OSError, match="No space left"):
        predict_files(FailingPredictor(), video_path, output_directory, print)
    assert (output_directory / "PARTIAL.txt").is_file()
    assert not [thread for thread in set(threading.enumerate()) - threads if "Executor" in thread.name]


def test_predictor_warning_is_reported_once_for_a_file(tmp_path, output_directory, save_video):
    class WarningPredictor(MeanPredictor):
        def __call__(self, frame, elapsed):
            return FramePrediction([0], frame, warning="the camera moves" if elapsed else None)

    video_path = save_video(tmp_path / "a.avi", create_frames(0, 10, 20))
    lines = []
    predict_files(WarningPredictor(), video_path, output_directory, lines.append)
    assert lines == [f"{video_path}: the camera moves"]
