"""`check`, `evaluate` and `predict` for the fire chapter. This module does not import torch."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions, is_builtin_data
from hazardnb.data.inputs import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    InputFileError,
    Problem,
    summarize_problems,
    walk_files,
)
from hazardnb.data.inspection import DatasetIndex, SamplePreview, summarize_errors
from hazardnb.data.splits import describe_training_overlap, hash_image
from hazardnb.deploy.alarm import Alarm, AlarmFilter
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.predict import (
    GROUND_TRUTH_COLOR,
    PREDICTION_COLOR,
    FramePrediction,
    draw_boxes,
    draw_caption,
)
from hazardnb.errors import HazardError
from hazardnb.fire.alarm import compute_frame_score
from hazardnb.fire.sources import ALARM_DATASET, DetectionSample, load_dataset_with_errors, load_public_clips

if TYPE_CHECKING:
    import pandas as pd

OUTPUT_NAME = "flames"  # of the ONNX graph
IGNORE_COLOR = (160, 160, 160)
ALARM_COLOR = (200, 0, 0)
# Directory names that label the videos in them, in lower case and without separators.
FIRE_DIRECTORY_PATTERN = re.compile(r"(with)?(fire|flame)s?|pos(itives?)?")
FIRE_FREE_DIRECTORY_PATTERN = re.compile(r"(no|non|not|without)(fire|flame)s?|firefree|neg(atives?)?")


def build_dataset_index(data: str, options: LoaderOptions, split: bool) -> DatasetIndex:
    """Return the dataset as `check` reads it. The arguments are those of `load_stills`."""
    dataset = load_dataset_with_errors(data, split, options)
    return DatasetIndex.from_samples(
        dataset.split_method, dataset.samples, _load_preview, dataset.problems, dataset.errors
    )


def _load_preview(sample: DetectionSample) -> SamplePreview:
    image = draw_boxes(sample.load_image(), sample.ignore_boxes, IGNORE_COLOR)
    image = draw_boxes(image, sample.boxes, GROUND_TRUTH_COLOR)
    return SamplePreview(image, frame_count=1, label_counts=Counter(fire=len(sample.boxes)))


def _read_threshold(bundle: Bundle) -> float:
    """Return the card's score threshold. Raise HazardError if `bundle` is not a flame detector."""
    bundle.require_output(OUTPUT_NAME)
    return bundle.get_field("threshold")


def evaluate_bundle(
    bundle: Bundle, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
) -> dict[str, Any]:
    """Score a model on the alarm clips, on a named dataset's test split, or on all of a directory.

    Returns:
        For videos, `compute_alarm_metrics` and a summary of each under "clips". For images,
        `evaluate_detections`. A directory that has both gets the videos' result under "videos". "problems"
        lists unreadable files, and images that the model was trained on.
    """
    from hazardnb.fire import scoring  # `predict` starts faster without pandas and the COCO library

    threshold = _read_threshold(bundle)
    if data == ALARM_DATASET:
        return _summarize_frame_table(scoring.score_clips(bundle, threshold, load_public_clips()))
    directory = Path(data)
    paths = walk_files(directory) if not is_builtin_data(data) and directory.is_dir() else []
    labels = label_videos(directory, [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES])
    if labels and not any(path.suffix.lower() in IMAGE_SUFFIXES for path in paths):
        return _evaluate_videos(bundle, directory, labels, options)
    if all(has_fire is None for has_fire in labels.values()):
        return _evaluate_images(bundle, data, options)
    video_names = {path.relative_to(directory).as_posix() for path in labels}
    metrics = _evaluate_images(bundle, data, options, video_names)
    return metrics | {"videos": _evaluate_videos(bundle, directory, labels, options)}


def label_videos(directory: Path, paths: Sequence[Path]) -> dict[Path, bool | None]:
    """Return whether each video shows fire, by its innermost directory that says so, or else None.

    The name of `directory` itself counts only if no subdirectory labels a video, and only for its own files.
    """

    def parse_names(names: Sequence[str]) -> bool | None:
        for name in reversed(names):
            key = re.sub(r"[\W_]+|(video|clip)s?", "", name.lower())
            if FIRE_DIRECTORY_PATTERN.fullmatch(key):
                return True
            if FIRE_FREE_DIRECTORY_PATTERN.fullmatch(key):
                return False
        return None

    labels = {path: parse_names(path.parent.relative_to(directory).parts) for path in paths}
    if all(has_fire is None for has_fire in labels.values()):
        return {
            path: parse_names([directory.resolve().name]) if path.parent == directory else None
            for path in paths
        }
    return labels


def _evaluate_videos(
    bundle: Bundle, directory: Path, labels: dict[Path, bool | None], options: LoaderOptions
) -> dict[str, Any]:
    import pandas as pd

    problems: list[Problem] = []
    tables = []
    for path, has_fire in labels.items():
        if has_fire is None:
            problems.append((path, "video outside a directory named fire or no-fire: not scored"))
            continue
        try:
            table = pd.DataFrame(_score_video(bundle, path, problems, options.bit_depth))
        except InputFileError as error:
            problems.append((path, f"{error.problem[1]}: not scored"))
            continue
        tables.append(table.assign(clip=path.relative_to(directory).as_posix(), burning=has_fire))
    if not tables:
        raise HazardError(
            f"{directory}: no video could be scored. {'. '.join(summarize_problems(problems))}."
        )
    return _summarize_frame_table(pd.concat(tables, ignore_index=True)) | {
        "problems": summarize_problems(problems)
    }


def _score_video(
    bundle: Bundle, path: Path, problems: list[Problem], bit_depth: int | None
) -> list[dict[str, Any]]:
    """Return the "time", "score", "flagged" and "alarm" of `score_clips`, from each frame's own timestamp."""
    from hazardnb.data.video import read_frame_rate, read_video  # image datasets do not load FFmpeg

    threshold = _read_threshold(bundle)
    alarm = Alarm()
    previous_seconds = -1 / read_frame_rate(path)
    rows = []
    for seconds, frame in read_video(path, problems, bit_depth):
        score = compute_frame_score(bundle(frame))
        is_active = alarm.step(score > threshold, seconds - previous_seconds)
        rows.append({"time": seconds, "score": score, "flagged": score > threshold, "alarm": is_active})
        previous_seconds = seconds
    return rows


def _summarize_frame_table(frame_table: "pd.DataFrame") -> dict[str, Any]:
    from hazardnb.fire import scoring

    clip_rows = scoring.summarize_clips(frame_table).to_dict("index")
    clip_metrics = {name: scoring.round_metrics(row) for name, row in clip_rows.items()}
    return scoring.round_metrics(scoring.compute_alarm_metrics(frame_table)) | {"clips": clip_metrics}


def _evaluate_images(
    bundle: Bundle, data: str, options: LoaderOptions, video_names: Container[str] = ()
) -> dict[str, Any]:
    """Score the images of `data`. The files `video_names` are scored separately, so they are no problem."""
    from hazardnb.fire import scoring

    threshold = _read_threshold(bundle)
    dataset = load_dataset_with_errors(data, split=False, options=options)
    errors = list(dataset.errors)
    samples = []
    detections = []
    image_keys = []
    for sample in dataset.of("test"):
        try:
            image = sample.load_image()
        except HazardError as error:
            errors.append(str(error))
            continue
        samples.append(sample)
        detections.append(bundle(image))
        image_keys.append((hash_image(image), sample.path))
    error_lines = summarize_errors(errors)
    if not samples:
        raise HazardError(error_lines[0])
    problems = describe_training_overlap(bundle.card, data, image_keys)
    problems += [f"Not scored: {line}" for line in error_lines]
    problems += summarize_problems(problem for problem in dataset.problems if problem[0] not in video_names)
    return scoring.evaluate_detections(samples, detections, threshold) | {"problems": problems}


class FirePredictor:
    """Detects flames frame by frame, and keeps the alarm's state within a video."""

    columns: Sequence[str] = ("score", "alarm")

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.threshold = _read_threshold(bundle)
        self.alarm_filter = AlarmFilter()

    def __call__(self, frame: np.ndarray, elapsed: float | None) -> FramePrediction:
        """Process an (H, W, 3) uint8 RGB frame.

        `elapsed` is the seconds since the previous frame: 0 starts a video, and None marks a still image,
        for which one detection activates the alarm.
        """
        detections = self.bundle(frame)
        flames = detections[detections[:, 4] > self.threshold]
        threshold = float(np.float32(self.threshold))  # As in the comparison that selects the boxes.
        alarm = self.alarm_filter.update(compute_frame_score(detections), threshold, elapsed)
        boxes = [
            {"box": [round(coordinate, 1) for coordinate in box], "score": round(score, 4)}
            for *box, score in flames.tolist()
        ]
        row = [round(alarm.score, 4), int(alarm.is_active)]
        draw_overlay = partial(_draw_overlay, frame, flames, alarm.is_active)
        return FramePrediction(row, draw_overlay, {"boxes": boxes}, alarm)


def _draw_overlay(frame: np.ndarray, flames: np.ndarray, is_alarm_active: bool) -> np.ndarray:
    overlay = draw_boxes(frame, flames, PREDICTION_COLOR)
    return draw_caption(overlay, "ALARM", ALARM_COLOR) if is_alarm_active else overlay
