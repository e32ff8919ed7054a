"""`check`, `evaluate` and `predict` for segmentation, at each image's own resolution and without torch."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hazardnb.data.inspection import DatasetIndex, SamplePreview, summarize_problems
from hazardnb.data.splits import describe_training_overlap, hash_image
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.predict import FramePrediction
from hazardnb.segmentation.boxes import draw_boxes
from hazardnb.segmentation.marked import Collection, SampleEntry
from hazardnb.segmentation.regions import draw_contours, draw_grasp_points, draw_outlines, regions_of
from hazardnb.segmentation.scoring import (
    compute_metrics,
    compute_primary_metric,
    count_statistics_by_group,
    sum_statistics,
)

PROBABILITY_THRESHOLD = 0.5
IGNORE_REGION_GRAY = 128
MaskFunction = Callable[[np.ndarray], np.ndarray]  # From a uint8 RGB image (H, W, 3) to a Boolean (H, W).


def read_threshold(model: Bundle) -> float:
    """Return the card's probability threshold, or the default. Raise HazardError for another task's model."""
    model.require_output("foreground")
    return model.card.get("threshold", PROBABILITY_THRESHOLD)


def create_mask_function(model: Bundle) -> MaskFunction:
    """Return a function that thresholds the model's foreground probabilities."""
    threshold = read_threshold(model)
    return lambda image: model(image) > threshold


def evaluate_entries(predict_mask: MaskFunction, entries: Sequence[SampleEntry]) -> dict[str, Any]:
    """Evaluate `predict_mask` on `entries`, decoding one sample at a time.

    Returns:
        The pooled `compute_metrics`, the number of "images", and each group's primary metric in "groups".
        If some images have no object, "false_alarms" is the fraction of those that have a false region.
    """
    samples = ((entry.group, entry.read()) for entry in entries)
    statistics_by_group = count_statistics_by_group(
        (group, sample, predict_mask(sample.picture)) for group, sample in samples
    )
    totals = sum_statistics(statistics_by_group.values())
    metrics = compute_metrics(totals)
    if totals["empty_frames"]:
        metrics["false_alarms"] = totals["false_alarm_frames"] / totals["empty_frames"]
    group_scores = {
        group: round(compute_primary_metric(statistics), 5)
        for group, statistics in statistics_by_group.items()
    }
    rounded_metrics = {name: round(value, 5) for name, value in metrics.items()}
    return rounded_metrics | {"images": len(entries), "groups": group_scores}


def evaluate_bundle(model: Bundle, dataset: Collection, data: str) -> dict[str, Any]:
    """Return the report of `evaluate` for the test split of `dataset`, whose name or path is `data`."""
    entries = dataset.get_split("test")
    predict_mask = create_mask_function(model)
    image_hashes = []

    def hash_and_predict(image: np.ndarray) -> np.ndarray:
        image_hashes.append(hash_image(image))
        return predict_mask(image)

    scores = evaluate_entries(hash_and_predict, entries)
    images = list(zip(image_hashes, (entry.image_path for entry in entries), strict=True))
    problems = summarize_problems(dataset.problems) + describe_training_overlap(model.card, data, images)
    return scores | {"foreground": dataset.foreground, "problems": problems}


def build_dataset_index(dataset: Collection) -> DatasetIndex:
    """Adapt `dataset` to `check`. A preview outlines the foreground, and fills ignore regions with gray."""
    return DatasetIndex.from_samples(
        dataset.split_method, dataset.entries, _load_preview, dataset.problems, dataset.errors
    )


class MaskPredictor:
    """Converts each frame's predicted mask to a table row, an overlay and a list of regions.

    Args:
        model: The model.
        columns: The row's columns, of "objects" (the number of regions) and "area_px".
        show_grasp_points: If False, the overlay has only the regions' outlines.
    """

    def __init__(self, model: Bundle, columns: Sequence[str], show_grasp_points: bool) -> None:
        self.model = model
        self.columns = columns
        self.threshold = read_threshold(model)
        self.draw_regions = draw_grasp_points if show_grasp_points else draw_outlines

    def __call__(self, frame: np.ndarray, elapsed_seconds: float | None) -> FramePrediction:
        mask = self.model(frame) > self.threshold
        regions = regions_of(mask)
        values = {"objects": len(regions), "area_px": int(np.count_nonzero(mask))}
        row = [values[name] for name in self.columns]
        geometry = {"objects": [vars(region) for region in regions]}
        return FramePrediction(row, partial(self.draw_regions, frame, regions), geometry)


def _load_preview(entry: SampleEntry) -> SamplePreview:
    sample = entry.read()
    if sample.boxes is not None:
        return SamplePreview(draw_boxes(sample.picture, sample.boxes), 1, Counter(sample.kinds))
    image = np.where(sample.ignore_mask[..., None], np.uint8(IGNORE_REGION_GRAY), sample.picture)
    return SamplePreview(draw_contours(image, sample.mask), 1, Counter(sample.kinds))
