"""Segmentation metrics. Each image yields additive counts, and the metrics come from their sum.

Masks are Boolean arrays. Pixels in an ignore region count as neither foreground nor background. A sample that
is annotated with bounding boxes yields counts of objects only, and none of pixels.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

import cv2
import numpy as np

from hazardnb.segmentation.boxes import match_regions_to_boxes
from hazardnb.segmentation.marked import Marked

BOUNDARY_TOLERANCE = 0.005  # As a fraction of the image's diagonal.
MIN_REGION_FRACTION = 2e-4  # Of the image's area. A smaller predicted region is noise, not an object.
Statistics = Counter[str]


def divide_safely(numerator: float, denominator: float) -> float:
    """Divide, with 0/0 defined as 1: where no error is possible, the score is perfect."""
    return numerator / denominator if denominator else 1.0


def count_confusion(
    target: np.ndarray, prediction: np.ndarray, ignore_mask: np.ndarray | None = None
) -> Statistics:
    """Count the pixels of the confusion matrix ("tp", "fp", "fn", "tn") outside `ignore_mask`."""
    if ignore_mask is not None and ignore_mask.any():
        target = target[~ignore_mask]
        prediction = prediction[~ignore_mask]
    tp = int(np.count_nonzero(target & prediction))
    fp = int(np.count_nonzero(prediction)) - tp
    fn = int(np.count_nonzero(target)) - tp
    return Counter(tp=tp, fp=fp, fn=fn, tn=target.size - tp - fp - fn)


def compute_pixel_metrics(statistics: Statistics) -> dict[str, float]:
    """Compute the metrics of a confusion matrix, each from 0 to 1."""
    tp, fp, fn, tn = (statistics[name] for name in ("tp", "fp", "fn", "tn"))
    foreground_iou = divide_safely(tp, tp + fp + fn)
    background_iou = divide_safely(tn, tn + fp + fn)
    recall = divide_safely(tp, tp + fn)
    specificity = divide_safely(tn, tn + fp)
    return {
        "foreground_iou": foreground_iou,
        "miou": (foreground_iou + background_iou) / 2,
        "precision": divide_safely(tp, tp + fp),
        "recall": recall,
        "f_score": divide_safely(2 * tp, 2 * tp + fp + fn),  # Also called the Dice coefficient.
        "mpa": (recall + specificity) / 2,  # Mean pixel accuracy over the two classes.
        "accuracy": divide_safely(tp + tn, tp + tn + fp + fn),
    }


def compute_iou(target: np.ndarray, prediction: np.ndarray, ignore_mask: np.ndarray | None = None) -> float:
    """Compute the foreground's intersection over union, pooled over all pixels outside `ignore_mask`."""
    return compute_pixel_metrics(count_confusion(target, prediction, ignore_mask))["foreground_iou"]


def extract_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the pixels of `mask` (H, W) that have a neighbor outside it."""
    return mask & ~cv2.erode(mask.view(np.uint8), None).view(bool)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Dilate `mask` (H, W) with a disk of `radius` pixels, or of 1 pixel if that is larger."""
    diameter = 2 * max(1, round(radius)) + 1
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return cv2.dilate(mask.view(np.uint8), disk).view(bool)


def count_boundary_matches(target: np.ndarray, prediction: np.ndarray) -> Statistics:
    """Count the boundary pixels of both masks (H, W), and those within the tolerance of the other's."""
    tolerance = BOUNDARY_TOLERANCE * np.hypot(*target.shape)
    target_boundary = extract_boundary(target)
    predicted_boundary = extract_boundary(prediction)
    matched_target = target_boundary & dilate_mask(predicted_boundary, tolerance)
    matched_prediction = predicted_boundary & dilate_mask(target_boundary, tolerance)
    return Counter(
        boundary_pixels=int(target_boundary.sum() + predicted_boundary.sum()),
        matched_boundary_pixels=int(matched_target.sum() + matched_prediction.sum()),
    )


def count_instance_matches(sample: Marked, prediction: np.ndarray) -> Statistics:
    """Count the instances, the detected instances and the false regions of one image.

    An instance is detected if `prediction` (H, W) covers at least half of it. A false region is a connected
    component of the prediction that overlaps no instance; only its area outside ignore regions counts.

    Returns:
        "false_regions", and "objects/SUBSET" and "found/SUBSET" for the subsets "all", "kind/CLASS",
        "stacked" (occluded) and "free".
    """
    statistics = Counter[str]()
    instance_ids = sample.objects.clip(0)
    areas = np.bincount(instance_ids[sample.mask], minlength=len(sample.kinds) + 1)[1:]
    covered_areas = np.bincount(instance_ids[prediction], minlength=len(sample.kinds) + 1)[1:]
    for class_name, is_occluded, area, covered_area in zip(
        sample.kinds, sample.stacked, areas, covered_areas, strict=True
    ):
        if area == 0:
            continue
        for subset in ("all", f"kind/{class_name}", "stacked" if is_occluded else "free"):
            statistics[f"objects/{subset}"] += 1
            statistics[f"found/{subset}"] += int(2 * covered_area >= area)

    region_count, region_map = cv2.connectedComponents(prediction.view(np.uint8))
    region_areas = np.bincount(region_map[prediction & ~sample.ignore_mask], minlength=region_count)
    is_false_region = region_areas >= MIN_REGION_FRACTION * prediction.size
    is_false_region[region_map[sample.mask]] = False
    statistics["false_regions"] = int(is_false_region.sum())
    return statistics


def count_box_matches(boxes: np.ndarray, class_names: Sequence[str], prediction: np.ndarray) -> Statistics:
    """Count the boxes (n, 4), the found boxes and the false regions of one image.

    See `match_regions_to_boxes` for the rule, and `count_instance_matches` for the keys.
    """
    is_found, false_count = match_regions_to_boxes(prediction, boxes, MIN_REGION_FRACTION * prediction.size)
    statistics = Counter(frames=1, false_regions=false_count)
    for class_name, is_box_found in zip(class_names, is_found, strict=False):  # Arrays pad the class names.
        for subset in ("all", f"kind/{class_name}"):
            statistics[f"objects/{subset}"] += 1
            statistics[f"found/{subset}"] += int(is_box_found)
    return statistics


def count_primary_statistics(sample: Marked, prediction: np.ndarray) -> Statistics:
    """Count only what `compute_primary_metric` needs, which is faster than `count_statistics`."""
    if sample.boxes is not None:
        return count_box_matches(sample.boxes, sample.kinds, prediction)
    return count_confusion(sample.mask, prediction, sample.ignore_mask)


def get_primary_metric_name(metrics: Container[str]) -> str:
    """Return the key of `compute_primary_metric` among the keys of `compute_metrics`."""
    return "foreground_iou" if "foreground_iou" in metrics else "object_f_score"


def compute_primary_metric(statistics: Statistics) -> float:
    """Compute the foreground IoU, or for samples with boxes the F-score of the objects."""
    if "tp" in statistics:
        return compute_pixel_metrics(statistics)["foreground_iou"]
    found_count = statistics["found/all"]
    predicted_count = found_count + statistics["false_regions"]
    return divide_safely(2 * found_count, statistics["objects/all"] + predicted_count)


def count_object_statistics(sample: Marked, prediction: np.ndarray) -> Statistics:
    """Count the primary statistics, the found objects and the false regions of one sample."""
    statistics = count_primary_statistics(sample, prediction)
    if sample.boxes is None:
        statistics.update(count_instance_matches(sample, prediction), frames=1)
    return statistics


def count_statistics(sample: Marked, prediction: np.ndarray) -> Statistics:
    """Count all that `compute_metrics` needs for one sample and its predicted mask (H, W)."""
    statistics = count_object_statistics(sample, prediction)
    if sample.boxes is None:
        statistics.update(absolute_area_error=abs(statistics["fp"] - statistics["fn"]))
        statistics.update(count_boundary_matches(sample.mask, prediction & ~sample.ignore_mask))
    if not (sample.mask.any() if sample.boxes is None else len(sample.boxes)):
        statistics.update(empty_frames=1, false_alarm_frames=int(statistics["false_regions"] > 0))
    return statistics


def count_statistics_by_group(results: Iterable[tuple[str, Marked, np.ndarray]]) -> dict[str, Statistics]:
    """Sum the statistics of (group, sample, predicted mask) triples within each group."""
    statistics_by_group: dict[str, Statistics] = {}
    for group, sample, prediction in results:
        statistics_by_group.setdefault(str(group), Counter()).update(count_statistics(sample, prediction))
    return statistics_by_group


def sum_statistics(addends: Iterable[Statistics]) -> Statistics:
    """Add the statistics of several images or groups, keeping the counts that are zero."""
    total = Counter[str]()
    for statistics in addends:
        total.update(statistics)
    return total


def compute_metrics(statistics: Statistics) -> dict[str, float]:
    """Compute all metrics from summed statistics.

    Returns:
        Fractions, except for "false_objects" (regions per image) and the counts "objects/SUBSET". For
        samples with boxes, "object_f_score" replaces the metrics of pixels.
    """
    if "tp" in statistics:
        metrics = compute_pixel_metrics(statistics)
        target_area = statistics["tp"] + statistics["fn"]
        metrics["boundary_f"] = divide_safely(
            statistics["matched_boundary_pixels"], statistics["boundary_pixels"]
        )
        metrics["area_error"] = statistics["absolute_area_error"] / max(1, target_area)
    else:
        metrics = {"object_f_score": compute_primary_metric(statistics)}
    metrics["false_objects"] = statistics["false_regions"] / max(1, statistics["frames"])
    subsets = sorted(key.removeprefix("objects/") for key in statistics if key.startswith("objects/"))
    for subset in subsets:
        metrics[f"found/{subset}"] = statistics[f"found/{subset}"] / statistics[f"objects/{subset}"]
    for subset in subsets:
        metrics[f"objects/{subset}"] = statistics[f"objects/{subset}"]
    return metrics
