"""Detection metrics: COCO average precision, image-level error rates, and the paper's video test."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from faster_coco_eval import COCO, COCOeval_faster

from hazardnb.fire.alarm import apply_temporal_filter, compute_frame_score, select_score_threshold
from hazardnb.fire.sources import DetectionSample, VideoClip

AP_METRICS = ("ap", "ap50", "ap75", "aps", "apm", "apl")
COCO_SIZE_THRESHOLDS = (32, 96)  # between small, medium and large: the square root of the area, in pixels
TARGET_FALSE_ALARM_RATE = 0.02  # of the images without fire
TARGET_MISS_RATE = 0.1  # of the images with fire
THRESHOLD_MARGIN = 1e-4  # Keeps a threshold off the score that determines it.
RATE_TOLERANCE = 1e-5  # Rates are rounded to five decimals.

# Maps an (H, W, 3) uint8 RGB image to (K, 5) rows of x0, y0, x1, y1 in its pixels and a score.
DetectFunction = Callable[[np.ndarray], np.ndarray]


def to_coco(stills: Sequence[DetectionSample]) -> dict[str, Any]:
    """Return the content of a COCO annotation file for the samples. Ignore regions have `iscrowd` 1."""
    images = [
        {"file_name": sample.name, "width": sample.size[0], "height": sample.size[1], "scene": sample.scene}
        for sample in stills
    ]
    boxes = [sample.boxes for sample in stills]
    return _build_coco_dataset(images, boxes, [sample.ignore_boxes for sample in stills])


def _build_coco_dataset(
    images: Sequence[dict[str, Any]], boxes: Sequence[np.ndarray], ignore_boxes: Sequence[np.ndarray] = ()
) -> dict[str, Any]:
    """`boxes` has (n, 4) boxes or (n, 5) detections for each image. Ids start at 1, as 0 means unmatched."""
    annotations: list[dict[str, Any]] = []
    for is_crowd, rows_by_image in enumerate((boxes, ignore_boxes)):
        for image_id, rows in enumerate(rows_by_image, start=1):
            for x0, y0, x1, y1, *scores in rows.tolist():
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 1,
                    "iscrowd": is_crowd,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                }
                if scores:
                    annotation["score"] = scores[0]
                annotations.append(annotation)
    return {
        "images": [{"id": image_id} | image for image_id, image in enumerate(images, start=1)],
        "annotations": annotations,
        "categories": [{"id": 1, "name": "fire"}],
    }


def compute_average_precision(
    ground_truth: Sequence[np.ndarray],
    detections: Sequence[np.ndarray],
    ignore_boxes: Sequence[np.ndarray] | None = None,
) -> dict[str, float]:
    """Compute COCO's average precision for one class.

    Args:
        ground_truth: For each image, (n, 4) boxes as x0, y0, x1, y1 in its own pixels.
        detections: For each image, (k, 5) boxes with a score.
        ignore_boxes: For each image, (m, 4) regions in which an unmatched detection is not counted.

    Returns:
        The AP_METRICS as fractions. A metric with no ground truth box in its size range is omitted.
    """
    if not any(len(boxes) for boxes in ground_truth):
        return {}
    images: list[dict[str, Any]] = [{} for _ in zip(ground_truth, detections, strict=True)]
    coco_ground_truth = COCO(_build_coco_dataset(images, ground_truth, ignore_boxes or ()))
    coco_detections = COCO(_build_coco_dataset(images, detections))  # loadRes fails on an empty list
    evaluator = COCOeval_faster(coco_ground_truth, coco_detections, "bbox", print_function=lambda *_: None)
    evaluator.run()
    return {
        name: float(value) for name, value in zip(AP_METRICS, evaluator.stats, strict=False) if value >= 0
    }


def split_frame_scores(
    samples: Sequence[DetectionSample], detections: Sequence[np.ndarray]
) -> tuple[list[float], list[float]]:
    """Return the highest score of each image with fire, and that of each image without fire."""
    pairs = list(zip(samples, map(compute_frame_score, detections), strict=True))
    positive_scores = [score for sample, score in pairs if sample.is_positive]
    negative_scores = [score for sample, score in pairs if sample.is_negative]
    return positive_scores, negative_scores


def calibrate_threshold(detect: DetectFunction, samples: Sequence[DetectionSample]) -> float:
    """Return the threshold of `select_score_threshold`. `samples` need images with and without fire."""
    detections = [detect(sample.load_image()) for sample in samples]
    return round(select_score_threshold(*split_frame_scores(samples, detections)), 3)


def find_lowest_threshold(negative_scores: Sequence[float], false_alarm_rate: float) -> float:
    """Return the lowest threshold that at most `false_alarm_rate` of `negative_scores` exceed."""
    allowed_count = math.floor((false_alarm_rate + RATE_TOLERANCE) * len(negative_scores))
    return [*sorted(negative_scores, reverse=True), 0.0][allowed_count]


def find_highest_threshold(positive_scores: Sequence[float], miss_rate: float) -> float:
    """Return the highest threshold, less a margin, that misses at most `miss_rate` of `positive_scores`."""
    allowed_count = math.floor((miss_rate + RATE_TOLERANCE) * len(positive_scores))
    return max(0.0, [*sorted(positive_scores), 1.0][allowed_count] - THRESHOLD_MARGIN)


def select_operating_threshold(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Return the midpoint of the thresholds that satisfy TARGET_FALSE_ALARM_RATE and TARGET_MISS_RATE.

    If none satisfies both, return the lowest that satisfies TARGET_FALSE_ALARM_RATE.
    """
    lowest = find_lowest_threshold(negative_scores, TARGET_FALSE_ALARM_RATE) + THRESHOLD_MARGIN
    highest = find_highest_threshold(positive_scores, TARGET_MISS_RATE)
    return min(1.0, max(lowest, (lowest + highest) / 2))


def adjust_threshold(
    positive_scores: Sequence[float],
    negative_scores: Sequence[float],
    threshold: float,
    miss_rate: float,
    false_alarm_rate: float,
) -> float:
    """Return the value nearest to `threshold` at which the scores exceed neither of the two error rates.

    If no value satisfies both, the result satisfies `miss_rate`.
    """
    lowest = find_lowest_threshold(negative_scores, false_alarm_rate) + THRESHOLD_MARGIN
    return min(max(threshold, lowest), find_highest_threshold(positive_scores, miss_rate))


def compute_recall_at_false_alarm_rate(
    positive_scores: Sequence[float], negative_scores: Sequence[float], false_alarm_rate: float
) -> float:
    """Return the fraction of fires that are detected at the lowest threshold with `false_alarm_rate`."""
    threshold = find_lowest_threshold(negative_scores, false_alarm_rate)
    return float(np.mean(np.array(positive_scores) > threshold))


def evaluate_samples(
    detect: DetectFunction, threshold: float, samples: Sequence[DetectionSample]
) -> dict[str, Any]:
    """Run `detect` on `samples`, and return the result of `evaluate_detections`."""
    return evaluate_detections(samples, [detect(sample.load_image()) for sample in samples], threshold)


def evaluate_detections(
    samples: Sequence[DetectionSample], detections: Sequence[np.ndarray], threshold: float
) -> dict[str, Any]:
    """Score each sample's (k, 5) detections, over all samples and under "scenes" for each scene.

    Returns:
        The AP_METRICS; "misses", the fraction of images with fire whose scores are all at most `threshold`;
        "false_alarms", the fraction of images without fire that have a higher score; and the number of
        "images". An undefined metric is None. An image with only ignore regions counts in neither fraction.
    """
    pairs = list(zip(samples, detections, strict=True))
    pairs_by_scene = defaultdict(list)
    for sample, sample_detections in pairs:
        pairs_by_scene[sample.scene].append((sample, sample_detections))
    scene_metrics = {
        scene: _compute_image_metrics(scene_pairs, threshold) for scene, scene_pairs in pairs_by_scene.items()
    }
    return _compute_image_metrics(pairs, threshold) | {"scenes": scene_metrics}


def _compute_image_metrics(
    pairs: Sequence[tuple[DetectionSample, np.ndarray]], threshold: float
) -> dict[str, Any]:
    samples = [sample for sample, _ in pairs]
    detections = [sample_detections for _, sample_detections in pairs]
    metrics = compute_average_precision(
        [sample.boxes for sample in samples], detections, [sample.ignore_boxes for sample in samples]
    )
    is_flagged = np.array([compute_frame_score(rows) > threshold for rows in detections])
    is_positive = np.array([sample.is_positive for sample in samples])
    is_negative = np.array([sample.is_negative for sample in samples])
    if is_positive.any():
        metrics["misses"] = np.mean(~is_flagged[is_positive])
    if is_negative.any():
        metrics["false_alarms"] = np.mean(is_flagged[is_negative])
    undefined_metrics = dict.fromkeys([*AP_METRICS, "misses", "false_alarms"])
    return undefined_metrics | round_metrics(metrics) | {"images": len(samples)}


def round_metrics(metrics: Mapping[str, float]) -> dict[str, Any]:
    """Round to five decimals for JSON output. NaN becomes None."""
    return {name: round(float(value), 5) if np.isfinite(value) else None for name, value in metrics.items()}


def score_clips(detect: DetectFunction, threshold: float, clips: Sequence[VideoClip]) -> pd.DataFrame:
    """Run `detect` and the alarm on every frame of `clips`.

    Returns:
        One row for each frame: "clip", "burning" (the ground truth), "time" in seconds, the highest "score",
        "flagged" if that exceeds `threshold`, and "alarm" after the temporal filter.
    """
    tables = []
    for clip in clips:
        scores = np.array([compute_frame_score(detect(frame)) for frame in clip.read_frames()])
        columns = {
            "clip": clip.name,
            "burning": clip.has_fire,
            "time": np.arange(len(scores)) / clip.frame_rate,
            "score": scores,
            "flagged": scores > threshold,
            "alarm": list(apply_temporal_filter(scores, threshold, clip.frame_rate)),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def summarize_clips(frame_table: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the result of `score_clips`.

    Returns:
        One row for each clip: "burning" (0 or 1), the "peak" score, "flagged" and "alarm" as percentages of
        the frames, and "first_alarm" in seconds, or NaN.
    """
    frames_by_clip = frame_table.groupby("clip", sort=False)
    clip_table = frames_by_clip.agg(burning=("burning", "first"), peak=("score", "max")).astype(float)
    clip_table[["flagged", "alarm"]] = 100 * frames_by_clip[["flagged", "alarm"]].mean()
    alarm_frames = frame_table[frame_table["alarm"]]
    return clip_table.assign(first_alarm=alarm_frames.groupby("clip")["time"].min())


def compute_alarm_metrics(frame_table: pd.DataFrame) -> dict[str, float]:
    """Compute the paper's video metrics from the result of `score_clips`.

    Returns:
        Precision, false alarms and misses in percent, for single frames and for clips after the temporal
        filter; and "median_wait" and "longest_wait", the seconds until the alarm in clips with fire.
    """
    clip_table = summarize_clips(frame_table)
    clip_has_fire = clip_table["burning"] > 0
    outcomes = {
        "frame": (frame_table["burning"], frame_table["flagged"]),
        "clip": (clip_has_fire, clip_table["first_alarm"].notna()),
    }
    metrics = {}
    for level, (has_fire, is_detected) in outcomes.items():
        metrics[f"{level}_precision"] = 100 * has_fire[is_detected].mean()
        metrics[f"{level}_false_alarms"] = 100 * is_detected[~has_fire].mean()
        metrics[f"{level}_misses"] = 100 * (~is_detected[has_fire]).mean()
    alarm_delays = clip_table["first_alarm"][clip_has_fire].dropna()
    return metrics | {"median_wait": alarm_delays.median(), "longest_wait": alarm_delays.max()}
