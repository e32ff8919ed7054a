"""`check`, `evaluate` and `predict` for the smoke chapter. Nothing here imports torch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from hazardnb.data.datasets import LoaderOptions, get_public_dataset, is_builtin_data
from hazardnb.data.frames import read_picture
from hazardnb.data.inputs import InputFileError, summarize_problems
from hazardnb.data.inspection import DatasetIndex, SamplePreview
from hazardnb.data.splits import describe_training_overlap
from hazardnb.deploy.alarm import AlarmFilter
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.predict import GROUND_TRUTH_COLOR, FramePrediction, draw_boxes
from hazardnb.errors import HazardError
from hazardnb.smoke import CHAPTER_NAME
from hazardnb.smoke.background import BackgroundFilter
from hazardnb.smoke.labeller import Labeller
from hazardnb.smoke.photos import PHOTO_DATASET_NAMES, list_photos
from hazardnb.smoke.sources import ClipDataset, ClipSource, SimulatedClipSource, identify_frames, index_clips
from hazardnb.smoke.structures import DENSITY_THRESHOLD, MAX_FRAME_SIDE, Clip

VIDEO_DATASET_NAME = "alarm-clips"
FRAME_DATASET_NAMES = (*PHOTO_DATASET_NAMES, VIDEO_DATASET_NAME)  # These say only whether a frame has smoke.
UNUSABLE_BACKGROUND_WARNING = (
    "the camera moved or the whole view changed, so frames whose `background` is `unusable` were judged alone"
)
SUPPRESSION_WARNING = (
    "a region looked like smoke but did not change, and was suppressed. If smoke was present from the first "
    "frame, read `single_frame_max_density`"
)


class SmokePredictor:
    """Runs a bundle on one frame at a time, for `predict`.

    Attributes:
        columns: The maximum and the mean of the density map. If the model card has `uses_background`, a
            video's maps pass through a `BackgroundFilter`, and two more columns hold the maximum before
            that filter and the filter's status.
        threshold: A frame is flagged if its maximum density exceeds this.
    """

    def __init__(self, model: Bundle) -> None:
        model.require_output("density")
        self.model = model
        self.threshold = model.card.get("threshold", DENSITY_THRESHOLD)
        self.uses_background = "uses_background" in model.card and model.get_field(
            "uses_background", lambda value: isinstance(value, bool), "true or false"
        )
        self.columns: Sequence[str] = ("max_density", "mean_density")
        if self.uses_background:
            self.columns = (*self.columns, "single_frame_max_density", "background")
        self.background_filter = BackgroundFilter()
        self.alarm_filter = AlarmFilter()

    def __call__(self, frame: np.ndarray, elapsed: float | None) -> FramePrediction:
        """Predict for an (H, W, 3) uint8 frame. A large frame is downscaled first, as in training."""
        height, width = frame.shape[:2]
        scale = min(1, MAX_FRAME_SIDE / max(height, width))
        input_size = (max(2, round(scale * width)), max(2, round(scale * height)))
        input_frame = cv2.resize(frame, input_size, interpolation=cv2.INTER_AREA)
        density = self.model(input_frame)
        single_frame_max_density = round(float(density.max()), 4)
        status = None
        if self.uses_background and elapsed is not None:
            if elapsed == 0:  # the first frame of a video
                self.background_filter = BackgroundFilter()
            density, status = self.background_filter.filter_density(input_frame, density, elapsed)

        max_density = round(float(density.max()), 4)
        row = [max_density, round(float(density.mean()), 4), single_frame_max_density, status]
        warning = None
        if status == "unusable":
            warning = UNUSABLE_BACKGROUND_WARNING
        elif max_density <= self.threshold < single_frame_max_density:
            warning = SUPPRESSION_WARNING
        return FramePrediction(
            row[: len(self.columns)],
            lambda: draw_density_overlay(frame, cv2.resize(density, (width, height))),
            alarm=self.alarm_filter.update(max_density, self.threshold, elapsed),
            warning=warning,
        )


def draw_density_overlay(frame: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Tint an (H, W, 3) uint8 frame by an (H, W) float32 density: purple for low, yellow for high."""
    colors = cv2.applyColorMap(np.uint8(255 * density), cv2.COLORMAP_PLASMA)
    opacity = np.minimum(2.5 * density, 0.7)
    return cv2.blendLinear(cv2.cvtColor(colors, cv2.COLOR_BGR2RGB), frame, opacity, 1 - opacity)


def build_dataset_index(data: str, options: LoaderOptions, split: bool) -> DatasetIndex:
    """Index the clips of `data` for `check`. The index's `problems` grows as its previews are loaded."""
    dataset = index_clips(data, options, split)
    load_preview = partial(_load_preview, dataset)
    return DatasetIndex.from_samples(dataset.split_method, dataset.sources, load_preview, dataset.problems)


def _load_preview(dataset: ClipDataset, source: ClipSource | SimulatedClipSource) -> SamplePreview:
    """Draw the labeller's density and the bounding boxes on the clip's last smoke frame."""
    clip = dataset.load_clip(source)
    index = max(clip.smoke_indices, default=len(clip.frames) - 1)
    frame = clip.frames[index]
    overlay = draw_density_overlay(frame, np.nan_to_num(Labeller(clip.background_frames)(frame)))
    return SamplePreview(
        image=draw_boxes(overlay, clip.boxes.get(index, np.zeros((0, 4))), GROUND_TRUTH_COLOR),
        frame_count=len(clip.frames) - clip.duplicated_frame_count,
        label_counts=Counter(smoke=sum(map(len, clip.boxes.values()))),
    )


def evaluate_bundle(data: str, bundle_directory: Path, options: LoaderOptions) -> dict[str, Any]:
    """Evaluate a model on a named dataset's test split, or on all of a directory, one clip at a time.

    Returns:
        The metrics of `evaluate_density_model` and, if there are any, "problems": a line for each kind of
        file that was left out, and one if the model was trained on some of the frames. For one of
        `FRAME_DATASET_NAMES`, the result of `evaluate_frame_dataset`.
    """
    # Imported here because pandas and SciPy would delay the start of `predict`.
    from hazardnb.smoke.scoring import evaluate_density_model

    bundle = Bundle(bundle_directory, CHAPTER_NAME)
    bundle.require_output("density")
    if data in FRAME_DATASET_NAMES:
        return evaluate_frame_dataset(bundle, data)
    dataset = index_clips(data, options, split=False)
    frame_identifiers: list[tuple[str, Path | None]] = []

    def iterate_readable_clips() -> Iterator[Clip]:
        errors = []
        for source in dataset.sources:
            if source.split != "test":
                continue
            try:
                clip = dataset.load_clip(source)
            except InputFileError as error:
                if is_builtin_data(data):
                    raise
                errors.append(error.problem)
                continue
            frame_identifiers.extend(identify_frames(clip))
            yield clip
            del clip  # release its frames before the next clip is decoded
        if not frame_identifiers:
            raise HazardError(" ".join(f"{line}." for line in summarize_problems(errors)))
        dataset.problems += [(path, f"{reason}: left out") for path, reason in errors]

    metrics = evaluate_density_model(bundle, iterate_readable_clips())
    problems = summarize_problems(dataset.problems)
    problems += describe_training_overlap(bundle.card, data, frame_identifiers)
    return metrics | {"problems": problems} if problems else metrics


def evaluate_frame_dataset(bundle: Bundle, dataset_name: str) -> dict[str, Any]:
    """Evaluate what `predict` reports on the test split of one of `FRAME_DATASET_NAMES`.

    Returns:
        The percentages of `compute_frame_metrics`, and the counts "smoke_frames" and "smoke_free_frames".
        Of the videos, those without fire are used. They add "single_frame_false_alarms", the percentage
        without the background, and the same metrics for each video under "clips".
    """
    from hazardnb.data.video import read_video
    from hazardnb.smoke.scoring import compute_frame_metrics

    predictor = SmokePredictor(bundle)

    def compute_metrics(smoke_maxima: list[Any], smoke_free_maxima: list[Any]) -> dict[str, Any]:
        counts = {"smoke_frames": len(smoke_maxima), "smoke_free_frames": len(smoke_free_maxima)}
        return compute_frame_metrics(smoke_maxima, smoke_free_maxima) | counts

    if dataset_name != VIDEO_DATASET_NAME:
        maxima: dict[bool, list[Any]] = {True: [], False: []}
        for photo in list_photos(dataset_name, "test"):
            maxima[photo.has_smoke].append(predictor(read_picture(photo.path), None).row[0])
        return compute_metrics(maxima[True], maxima[False])

    def compute_video_metrics(rows: list[dict[str, Any]]) -> dict[str, Any]:
        single_frame_maxima = [row.get("single_frame_max_density", row["max_density"]) for row in rows]
        single_frame_rate = compute_frame_metrics([], single_frame_maxima)["frame_false_alarms"]
        metrics = compute_metrics([], [row["max_density"] for row in rows])
        return metrics | {"single_frame_false_alarms": single_frame_rate}

    dataset = get_public_dataset(dataset_name)
    directory = dataset.require_downloaded()
    rows_by_clip = defaultdict(list)
    for entry in dataset.read_manifest():
        if not entry.file.startswith("no-fire/"):
            continue
        previous_seconds = 0.0
        for seconds, frame in read_video(directory / entry.file):
            row = predictor(frame, seconds - previous_seconds).row
            rows_by_clip[entry.group].append(dict(zip(predictor.columns, row, strict=True)))
            previous_seconds = seconds
    clip_metrics = {name: compute_video_metrics(rows) for name, rows in sorted(rows_by_clip.items())}
    return compute_video_metrics([row for rows in rows_by_clip.values() for row in rows]) | {
        "clips": clip_metrics
    }
