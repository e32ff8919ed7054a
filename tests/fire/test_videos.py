"""`evaluate` and `predict` on a user's directories of videos."""

import csv
from pathlib import Path

import numpy as np
import pytest

from hazardnb import api
from hazardnb.errors import HazardError
from hazardnb.fire.inference import label_videos
from hazardnb.fire.simulator import FireScene


@pytest.fixture(scope="module")
def fire_frame():
    return FireScene(900_013, flames=1, night=True, decoys=["lamps"]).frame()[0]


@pytest.fixture
def video_directory(tmp_path, save_video, fire_frame):
    """At 10 frames per second: a flickering fire, a fire that is never visible, and a dark scene."""
    dark_frame = np.zeros_like(fire_frame)
    videos = {
        "Fire/a.avi": [fire_frame] * 8 + [dark_frame] * 5 + [fire_frame] * 8,
        "Fire/b.avi": [dark_frame] * 2,
        "no_fire/a.avi": [dark_frame] * 3,
    }
    for name, frames in videos.items():
        (tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        save_video(tmp_path / "videos" / name, frames)
    return tmp_path / "videos"


@pytest.mark.parametrize(
    ("root", "names", "expected"),
    [
        (
            "clips",
            ["fire/a", "Fire videos/day/a", "positive/a", "no-fire/a", "NonFire/a"],
            [True] * 3 + [False] * 2,
        ),
        ("clips", ["fire/no_fire/a", "fire-free/a", "fireworks/a", "a"], [False, False, None, None]),
        ("no-fire", ["a", "day/a"], [False, None]),
        ("fire", ["a", "no-fire/a"], [None, False]),
    ],
)
def test_videos_are_labeled_by_their_directories(root, names, expected):
    assert list(label_videos(Path(root), [Path(root, name) for name in names]).values()) == expected


def test_evaluate_scores_each_video_and_reports_the_unusable_ones(video_directory):
    (video_directory / "Fire/broken.mp4").write_bytes(b"junk")
    (video_directory / "unsorted.mp4").write_bytes(b"junk")
    metrics = api.evaluate("fire", video_directory)
    assert list(metrics["clips"]) == ["Fire/a.avi", "Fire/b.avi", "no_fire/a.avi"]
    assert (metrics["clip_misses"], metrics["clip_false_alarms"], metrics["longest_wait"]) == (50, 0, 0.6)
    assert metrics["frame_misses"] == pytest.approx(100 * 7 / 23)
    problems = " ".join(metrics["problems"])
    assert "broken.mp4: not a readable video" in problems
    assert "unsorted.mp4: video outside a directory named fire or no-fire" in problems


def test_fire_free_videos_alone_have_no_miss_rate(video_directory):
    metrics = api.evaluate("fire", video_directory / "no_fire")
    assert (metrics["clip_misses"], metrics["frame_false_alarms"]) == (None, 0)


def test_unlabeled_videos_are_refused(video_directory):
    directory = (video_directory / "Fire").rename(video_directory / "monday")
    with pytest.raises(HazardError, match="directory named fire or no-fire"):
        api.evaluate("fire", directory)


def test_images_beside_videos_are_scored_separately(video_directory, save_frames, fire_frame):
    save_frames(video_directory / "stills", [0 * fire_frame])
    metrics = api.evaluate("fire", video_directory)
    assert (metrics["images"], metrics["videos"]["clip_misses"]) == (1, 50)
    assert not any("left out" in line for line in metrics["problems"])


def test_flickering_fire_is_one_event_unless_the_threshold_excludes_it(video_directory, tmp_path):
    def read_rows(path):
        with path.open(newline="") as file:
            return list(csv.DictReader(file))

    api.predict("fire", video_directory, tmp_path / "default", overlays=False)
    alarm_states = "".join(row["alarm"] for row in read_rows(tmp_path / "default/results.csv"))
    assert alarm_states.count("01") == 2
    (event,) = read_rows(tmp_path / "default/events.csv")
    assert (event["source"], float(event["start_s"]), float(event["end_s"])) == ("Fire/a.avi", 0.7, 2.0)

    api.predict("fire", video_directory / "Fire/a.avi", tmp_path / "strict", threshold=1, overlays=False)
    assert read_rows(tmp_path / "strict/events.csv") == []
    assert '"box":' not in (tmp_path / "strict/results.json").read_text()
