"""The validation scores by which `hazardnb train` chooses a segmenter's weights and its threshold."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hazardnb.deploy.selection import Criterion, FrameModel, Scores
from hazardnb.segmentation.inference import PROBABILITY_THRESHOLD, MaskFunction
from hazardnb.segmentation.marked import SampleEntry
from hazardnb.segmentation.scoring import (
    Statistics,
    compute_metrics,
    count_object_statistics,
    get_primary_metric_name,
)

BASELINE_NAME = "the best brightness threshold"
CANDIDATE_THRESHOLDS = (PROBABILITY_THRESHOLD, 0.35, 0.65, 0.2, 0.8)  # Of equal ones, the first is chosen.
# Fine-tuning may raise an error rate up to these values, and beyond them not at all.
ACCEPTABLE_ERROR_RATES = {"misses": 0.1, "false_objects": 0.3}
MIN_USABLE_SCORE = 0.5  # The IoU or F-score below which a starting model's error rates set no limit.
MAX_FALSE_OBJECTS = 0.25  # Per image, when a threshold is chosen on boxes.


def build_criterion(
    entries: Sequence[SampleEntry], baseline: MaskFunction, start: MaskFunction | None
) -> Criterion:
    """Score the baseline on the validation `entries`, and return the rule that a trained model must pass.

    A model that marks every pixel has no misses, and one that marks none has no false objects. So the error
    rates of the starting model are limits only if that model is usable on this data.

    Args:
        entries: The validation samples.
        baseline: The brightness threshold, fitted on the training split.
        start: The model that is being fine-tuned, if any.
    """
    mask_functions = [baseline, start] if start else [baseline]
    baseline_scores, *start_scores = _score_masks(
        entries, lambda image: [predict_mask(image) for predict_mask in mask_functions]
    )
    metric = get_primary_metric_name(baseline_scores)
    error_limits = ACCEPTABLE_ERROR_RATES
    if start_scores and start_scores[0][metric] < max(MIN_USABLE_SCORE, baseline_scores[metric]):
        error_limits = dict.fromkeys(error_limits, math.inf)
    return Criterion(metric, {"name": BASELINE_NAME} | baseline_scores, error_limits=error_limits)


def score_on_validation(
    entries: Sequence[SampleEntry],
    criterion: Criterion,
    model: FrameModel,
    threshold: float | None,
    start_scores: Scores | None,
) -> Scores:
    """Score `model` at `threshold`, or at the best of CANDIDATE_THRESHOLDS if that is None.

    Thresholds that pass `criterion` against `start_scores` are preferred. On boxes, the best of those has the
    fewest misses with at most MAX_FALSE_OBJECTS. On masks it is 0.5 if that passes, and else the one with the
    highest IoU. Tuning it for IoU alone would fit how generously the few validation masks were drawn.
    """
    thresholds = CANDIDATE_THRESHOLDS if threshold is None else (threshold,)

    def predict_masks(image: np.ndarray) -> Iterable[np.ndarray]:
        probabilities = model(image)
        return (probabilities > value for value in thresholds)

    def compute_rank(scores: Scores) -> tuple[float, ...]:
        is_passing = not criterion.list_violations(scores, start_scores)
        if "foreground_iou" in scores:
            is_default = is_passing and scores["threshold"] == PROBABILITY_THRESHOLD
            return is_passing, is_default, scores["foreground_iou"]
        excess = max(0, scores["false_objects"] - MAX_FALSE_OBJECTS)
        return is_passing, -excess, -scores["misses"]

    candidates = zip(thresholds, _score_masks(entries, predict_masks), strict=True)
    return max((scores | {"threshold": value} for value, scores in candidates), key=compute_rank)


def _score_masks(
    entries: Sequence[SampleEntry], predict_masks: Callable[[np.ndarray], Iterable[np.ndarray]]
) -> list[Scores]:
    """Return the pooled scores of each of the masks that `predict_masks` gives for an image."""
    statistics: dict[int, Statistics] = {}
    for entry in entries:
        sample = entry.read()
        for index, mask in enumerate(predict_masks(sample.picture)):
            statistics.setdefault(index, Counter()).update(count_object_statistics(sample, mask))
    results = []
    for metrics in map(compute_metrics, statistics.values()):
        scores = {name: metrics[name] for name in (get_primary_metric_name(metrics), "false_objects")}
        results.append(scores | {"misses": 1 - metrics.get("found/all", 1)})
    return results
