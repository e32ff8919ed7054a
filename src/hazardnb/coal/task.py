"""The segmentation task with the coal paper's augmentation, and its scores after the CRF."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np
from torch import Tensor

from hazardnb.coal.crf import CRFConfig, build_fast_kernels, run_mean_field
from hazardnb.data.augment import INPUT_LIMIT
from hazardnb.data.samples import Samples, subsample_rows
from hazardnb.segmentation.marked import Marked, iterate_samples
from hazardnb.segmentation.scoring import (
    Statistics,
    compute_metrics,
    compute_primary_metric,
    count_object_statistics,
    count_primary_statistics,
    dilate_mask,
    divide_safely,
)
from hazardnb.segmentation.task import (
    ImagesAndMasks,
    MaskTask,
    sample_affine_matrices,
    sample_uniform,
    warp_affine,
)
from hazardnb.segmentation.thresholds import convert_to_grayscale

CRF_SEARCH_GRID = tuple(
    CRFConfig(weight, sigma_xy, sigma_rgb, gaussian_weight=weight / 2, gaussian_sigma_xy=1)
    for weight, sigma_xy, sigma_rgb in product((0.5, 2, 6), (4, 25), (5, 20))
)
TUNING_ITERATION_COUNTS = (1, 2, 5)
SCORED_ITERATION_COUNTS = (0, 1, 2, 5, 10)
MAX_TUNING_IMAGES = 24
CRF_METRIC_PREFIXES = ("foreground_iou", "miou", "false_objects", "found/kind/")
BOX_METRIC_PREFIXES = ("object_f_score", "false_objects", "found/")  # For a dataset with boxes.
# The score key under which a run's record stores each field of the tuned CRFConfig.
CRF_SCORE_KEYS = {
    "bilateral_weight": "field/appearance",
    "bilateral_sigma_xy": "field/reach",
    "bilateral_sigma_rgb": "field/tolerance",
    "gaussian_weight": "field/smoothness",
    "gaussian_sigma_xy": "field/radius",
}


def scale_hsv(images: Tensor, exposure: Tensor | float, saturation: Tensor | float) -> Tensor:
    """Multiply the HSV value of normalized `images` (N, 3, H, W) by `exposure`, and S by `saturation`.

    V is a pixel's largest channel, and S is proportional to the other channels' distance below it, so no
    conversion to HSV is needed.
    """
    intensity = images + INPUT_LIMIT  # black is now 0
    value = intensity.amax(dim=1, keepdim=True)
    intensity = exposure * (value - saturation * (value - intensity))
    return intensity.clamp(0, 2 * INPUT_LIMIT) - INPUT_LIMIT


def augment_batch(images: Tensor, masks: Tensor) -> ImagesAndMasks:
    """Jitter the colors of `images` (N, 3, H, W), then warp them and their `masks` (N, H, W) alike."""
    color_factors = 1 + sample_uniform(0.1, images, 2, 1, 1, 1)
    images = scale_hsv(images, exposure=color_factors[:, 0], saturation=color_factors[:, 1])
    matrices = sample_affine_matrices(images, max_rotation_degrees=25, max_scale=1.25, max_shear=0.15)
    centers = sample_uniform(0.3, images, 2)
    return warp_affine(images, masks, matrices, centers)


def predict_crf_masks(
    samples: Samples, logits: np.ndarray, config: CRFConfig, iteration_counts: Sequence[int]
) -> Iterator[tuple[Marked, int, np.ndarray]]:
    """Yield (sample, iteration count, predicted mask) for each image's `logits` and each iteration count."""
    for sample, image_logits in zip(iterate_samples(samples), logits, strict=True):
        kernels = build_fast_kernels(sample.picture, config)
        history = run_mean_field(image_logits, kernels, config, max(iteration_counts))
        for iteration_count in iteration_counts:
            yield sample, iteration_count, history[iteration_count] > 0


def tune_crf(validation_samples: Samples, logits: np.ndarray) -> tuple[CRFConfig, int]:
    """Grid-search the configuration and the iteration count with the best `compute_primary_metric`.

    Args:
        validation_samples: The validation split, of which at most MAX_TUNING_IMAGES images are used.
        logits: The network's output for all of its images, (N, H, W).
    """
    samples = subsample_rows(validation_samples | {"logits": logits}, MAX_TUNING_IMAGES)
    statistics: dict[tuple[CRFConfig, int], Statistics] = {}
    for config in CRF_SEARCH_GRID:
        predictions = predict_crf_masks(samples, samples["logits"], config, TUNING_ITERATION_COUNTS)
        for sample, iteration_count, prediction in predictions:
            counts = statistics.setdefault((config, iteration_count), Counter())
            counts.update(count_primary_statistics(sample, prediction))
    return max(statistics, key=lambda key: compute_primary_metric(statistics[key]))


def evaluate_crf(samples: Samples, logits: np.ndarray, config: CRFConfig) -> dict[int, dict[str, float]]:
    """Return the main metrics after each of SCORED_ITERATION_COUNTS iterations."""
    statistics: dict[int, Statistics] = {count: Counter() for count in SCORED_ITERATION_COUNTS}
    predictions = predict_crf_masks(samples, logits, config, SCORED_ITERATION_COUNTS)
    for sample, iteration_count, prediction in predictions:
        statistics[iteration_count].update(count_object_statistics(sample, prediction))
    prefixes = BOX_METRIC_PREFIXES if "boxes" in samples else CRF_METRIC_PREFIXES
    return {
        iteration_count: {
            name: value for name, value in compute_metrics(counts).items() if name.startswith(prefixes)
        }
        for iteration_count, counts in statistics.items()
    }


def detect_edges(image: np.ndarray) -> np.ndarray:
    """Return the mask (H, W) of the 20% of pixels with the largest gradient in the uint8 RGB `image`."""
    smoothed = cv2.GaussianBlur(convert_to_grayscale(image), (0, 0), 1)
    gradient_magnitude = np.hypot(*cv2.spatialGradient(smoothed), dtype=np.float32)
    return gradient_magnitude > np.quantile(gradient_magnitude, 0.8)


def compute_edge_fractions(samples: Samples, logits: np.ndarray) -> dict[str, float]:
    """Measure how often background pixels more than 3 px from any object lie on an image edge.

    Returns:
        The fraction for all such pixels as "edges/all", and for the false positives among them, if there
        are any, as "edges/false".
    """
    counts = Counter[str]()
    for sample, image_logits in zip(iterate_samples(samples), logits, strict=True):
        background = ~dilate_mask(sample.mask, 3) & ~sample.ignore_mask
        false_positives = background & (image_logits > 0)
        edges = detect_edges(sample.picture)
        counts["background"] += int(background.sum())
        counts["background_on_edges"] += int((background & edges).sum())
        counts["false_positives"] += int(false_positives.sum())
        counts["false_positives_on_edges"] += int((false_positives & edges).sum())
    fractions = {"edges/all": divide_safely(counts["background_on_edges"], counts["background"])}
    if counts["false_positives"]:
        fractions["edges/false"] = counts["false_positives_on_edges"] / counts["false_positives"]
    return fractions


class CoalTask(MaskTask):
    """A MaskTask with the coal paper's augmentation, which also scores the masks after a tuned CRF."""

    augment = augment_batch

    def score_logits(self, logits_by_split: dict[str, np.ndarray]) -> dict[str, float]:
        """Score the logits (N, H, W) of "val" and "test", before and after the CRF.

        Returns:
            MaskTask's scores; "crf/N/..." after N iterations and "crf/chosen/..." after the tuned count; the
            tuned hyperparameters as "field/..."; and, given true masks, the "edges/..." of
            `compute_edge_fractions`.
        """
        scores = super().score_logits(logits_by_split)
        if "boxes" not in self.splits["test"]:
            scores |= compute_edge_fractions(self.splits["test"], logits_by_split["test"])

        config, best_iteration_count = tune_crf(self.splits["val"], logits_by_split["val"])
        crf_metrics = evaluate_crf(self.splits["test"], logits_by_split["test"], config)
        for iteration_count, metrics in crf_metrics.items():
            scores |= {f"crf/{iteration_count}/{name}": value for name, value in metrics.items()}
        scores |= {f"crf/chosen/{name}": value for name, value in crf_metrics[best_iteration_count].items()}
        scores |= {score_key: getattr(config, name) for name, score_key in CRF_SCORE_KEYS.items()}
        scores["field/iterations"] = best_iteration_count
        return scores
