"""The deployment model: a ridge regression on image contrast, fused with the sensor by autoregression."""

import copy
import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hazardnb.chapter import TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions, get_license_terms, is_builtin_data
from hazardnb.data.inputs import summarize_problems
from hazardnb.data.samples import Samples
from hazardnb.data.splits import record_training_images
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.export import BundleWriter, Card, Validation, export_best_candidate, write_bundle
from hazardnb.deploy.progress import report_progress
from hazardnb.deploy.selection import Criterion, FrameModel, Scores
from hazardnb.fog import CHAPTER_NAME, FogProfileConfig
from hazardnb.fog.baselines import (
    BLOCKS_PER_SIDE,
    FEATURE_BATCH_SIZE,
    AutoregressiveForecaster,
    compute_block_contrast,
)
from hazardnb.fog.inference import evaluate_sequence, summarize_reports
from hazardnb.fog.model import compute_image_size, resize_to_grayscale
from hazardnb.fog.scoring import FOG_THRESHOLD_M
from hazardnb.fog.sources import VisibilityDataset, load_dataset
from hazardnb.fog.task import ForecastTask
from hazardnb.fog.time_series import (
    LOG10_LIMITS,
    Forecast,
    compute_median_interval,
    fit_autoregression,
    repeat_for_horizons,
)
from hazardnb.fog.watch import MIN_SIMILARITY, Watch, build_reference_descriptors, compute_scene_descriptor
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import EpochMetrics
from hazardnb.training.recipe import Recipe
from hazardnb.training.runs import collect_provenance

LOGGER = logging.getLogger("hazardnb")
RIDGE_PENALTIES = (0.1, 0.3, 1, 3, 10)  # Per feature. Cross-validation chooses one.
FOLD_COUNT = 10
MAX_DESCRIPTOR_FRAME_COUNT = 160
OUTPUT_NAME = "log10_metres"  # of the ONNX graph
BASELINE_NAME = "the training frames' mean"


def extract_features(images: Tensor) -> Tensor:
    """Return the log contrasts and the brightness of each block: (N, S, S) to (N, 3 × BLOCKS_PER_SIDE²)."""
    blocks = compute_block_contrast(images)
    log_contrasts = torch.log(blocks[:, :2] + 1e-3)
    return torch.cat([log_contrasts, blocks[:, 2:]], dim=1).flatten(1)


def fit_ridge(features: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Fit a ridge regression on standardized `features` (N, F), skipping rows whose target is NaN.

    Returns:
        (F + 1,): the coefficients of the unstandardized features, followed by the intercept.
    """
    features = features[~np.isnan(targets)]
    targets = targets[~np.isnan(targets)]
    feature_count = features.shape[1]
    mean = features.mean(axis=0)
    std = features.std(axis=0) + 1e-3
    standardized = (features - mean) / std
    gram_matrix = standardized.T @ standardized + penalty * feature_count * np.eye(feature_count)
    coefficients = np.linalg.solve(gram_matrix, standardized.T @ targets) / std
    return np.append(coefficients, targets.mean() - mean @ coefficients)


class VisibilityRegressor(nn.Module):
    """A linear model of block contrasts: gray images (N, S, S) in 0..255 to log10 meters (N,)."""

    def __init__(self) -> None:
        super().__init__()
        # The last element is the intercept.
        self.coefficients = nn.Parameter(torch.zeros(3 * BLOCKS_PER_SIDE**2 + 1), requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        predictions = extract_features(images) @ self.coefficients[:-1] + self.coefficients[-1]
        return predictions.clamp(*LOG10_LIMITS)

    def fit(self, images: Tensor, readings: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Choose the ridge penalty by cross-validation over days, then fit on all days.

        Args:
            images: (N, S, S) gray levels.
            readings: (N,) log10 meters, or NaN.
            days: (N,) each frame's day. At least two days must have readings.

        Returns:
            (N,) out-of-fold predictions: each comes from a model that was not fitted on that frame's day.
        """
        batches = images.split(FEATURE_BATCH_SIZE)
        features = torch.cat([extract_features(batch) for batch in batches]).double().numpy()
        labeled_days = np.unique(days[~np.isnan(readings)])
        folds = np.searchsorted(labeled_days, days) % FOLD_COUNT

        out_of_fold = np.zeros((len(RIDGE_PENALTIES), len(features)))
        for penalty_index, penalty in enumerate(RIDGE_PENALTIES):
            for fold in np.unique(folds):
                is_held_out = folds == fold
                coefficients = fit_ridge(features[~is_held_out], readings[~is_held_out], penalty)
                predictions = features[is_held_out] @ coefficients[:-1] + coefficients[-1]
                out_of_fold[penalty_index, is_held_out] = np.clip(predictions, *LOG10_LIMITS)

        best_index = np.nanmean((out_of_fold - readings) ** 2, axis=1).argmin()
        self.coefficients.copy_(torch.from_numpy(fit_ridge(features, readings, RIDGE_PENALTIES[best_index])))
        return out_of_fold[best_index]


class FusionForecaster(AutoregressiveForecaster):
    """The autoregression, with a `VisibilityRegressor` as a second sensor. It is not part of the paper."""

    def __init__(self, width: float) -> None:
        super().__init__(width)
        self.regressor = VisibilityRegressor()

    def estimate_from_images(self, samples: Samples) -> np.ndarray:
        """Return the regressor's estimates, (N,) in log10 meters."""
        batches = torch.from_numpy(samples["image"]).split(FEATURE_BATCH_SIZE)
        return torch.cat([self.regressor(batch) for batch in batches]).numpy()

    def fit(self, samples: Samples, recipe: Recipe, hardware: Hardware) -> Iterator[EpochMetrics]:
        """Fit the regressor, then fit the autoregression to the regressor's out-of-fold predictions."""
        images = torch.from_numpy(samples["image"])
        out_of_fold_estimates = self.regressor.fit(images, samples["reading"], samples["day"])
        self.weights.copy_(torch.from_numpy(fit_autoregression(samples, out_of_fold_estimates)))
        yield from ()


class ImageOnlyForecaster(FusionForecaster):
    """The regressor alone. It uses the current frame, and no reading."""

    def forecast(self, samples: Samples, hardware: Hardware) -> Forecast:
        return repeat_for_horizons(self.estimate_from_images(samples))


class ExportWrapper(nn.Module):
    """The exported graph: a uint8 RGB frame (1, H, W, 3) to log10 meters (1,)."""

    stored_key_prefixes: ClassVar = {"regressor.coefficients": "gauge.line"}

    def __init__(self, regressor: VisibilityRegressor, image_size: int) -> None:
        super().__init__()
        self.regressor = regressor
        self.image_size = image_size

    def forward(self, frames: Tensor) -> Tensor:
        return self.regressor(resize_to_grayscale(frames, self.image_size))


def export_forecaster(
    forecaster: FusionForecaster,
    dataset: VisibilityDataset,
    width: float,
    data: str,
    bundle_directory: Path,
) -> None:
    """Write a fitted forecaster as a bundle that `Watch` loads.

    Args:
        forecaster: The model, fitted on the training split of `dataset`.
        dataset: Supplies the frame interval and the reference descriptors of the camera's view.
        width: The width that `forecaster` was fitted at, which sets the image size.
        data: The dataset's name or path.
        bundle_directory: The directory to write to.
    """
    wrapper = ExportWrapper(forecaster.regressor, compute_image_size(width))
    card = _create_card(forecaster, dataset, data)
    write_bundle(wrapper, CHAPTER_NAME, data, bundle_directory, OUTPUT_NAME, card)


def _create_card(forecaster: FusionForecaster, dataset: VisibilityDataset, data: str) -> Card:
    table = dataset.table
    training_rows = table.query("split == 'train'")
    indices_by_visibility = training_rows.dropna(subset="reading").sort_values("reading").index
    stride = math.ceil(len(indices_by_visibility) / MAX_DESCRIPTOR_FRAME_COUNT)
    descriptors = [
        compute_scene_descriptor(dataset.read_frame(index)) for index in indices_by_visibility[::stride]
    ]
    card = {
        "output": "log10_metres: (1,) float32, the visibility from this frame alone",
        "terms": get_license_terms(data),
        "days": {split: sorted(set(days)) for split, days in table.groupby("split")["day"]},
        "step_seconds": compute_median_interval(table["time"]).total_seconds(),
        "provenance": collect_provenance("CPU"),
        "blend": forecaster.weights.tolist(),
        "views": np.round(build_reference_descriptors(descriptors), 4).tolist(),
    }
    if "image_hash" in table:
        card |= record_training_images(training_rows["image_hash"])
    return card


def train_deployment_model(
    data: str,
    bundle_directory: Path,
    profile_config: FogProfileConfig,
    train_options: TrainOptions,
    options: LoaderOptions = DEFAULT_LOADER_OPTIONS,
) -> None:
    """Fit a `FusionForecaster` on the training days of `data`, export it and score it on the other days.

    If its regressor is worse on the validation days than the training mean, that constant replaces it, with a
    warning. The forecasts then rest on the sensor alone.
    """
    if train_options.epochs is not None:
        LOGGER.warning(
            f"--epochs {train_options.epochs} has no effect: a fog model is fitted in closed form."
        )
    if not train_options.fine_tune and not is_builtin_data(data):
        LOGGER.warning("--from-imagenet has no effect: a fog model has no pretrained weights.")
    hardware = Hardware.from_device_name(train_options.device)
    dataset = load_dataset(data, profile_config.frames_per_day, options=options)
    for line in summarize_problems(dataset.problems):
        LOGGER.warning(line)
    report_progress(
        f"{len(dataset.table)} frames, split {dataset.split_method}. "
        "Fitting in closed form, without pretrained weights."
    )
    task = ForecastTask.from_dataset(dataset, profile_config)
    forecaster = FusionForecaster(task.width)
    list(task.train(forecaster, task.recipe, hardware))

    wrapper = ExportWrapper(forecaster.regressor, compute_image_size(task.width))
    training_mean = float(dataset.table.query("split == 'train'")["reading"].mean())
    constant_wrapper = copy.deepcopy(wrapper)
    constant_wrapper.regressor.coefficients.zero_()
    constant_wrapper.regressor.coefficients[-1] = training_mean
    card = _create_card(forecaster, dataset, data)
    rows = _select_validation_rows(dataset, np.array(card["views"]))
    baseline = {"name": BASELINE_NAME} | _score_estimates(np.full(len(rows), training_mean), rows)
    criterion = Criterion("rmse_log10", baseline, False, error_limits={"misses": 0, "false_alarms": 0})

    def score_model(model: FrameModel, threshold: float | None, start_scores: Scores | None) -> Scores:
        return _score_estimates(np.array([model(dataset.read_frame(index)) for index in rows.index]), rows)

    writer = BundleWriter(CHAPTER_NAME, data, bundle_directory, OUTPUT_NAME, card)
    export_best_candidate(
        {"the ridge regression": wrapper}, Validation(score_model, criterion, constant_wrapper), writer
    )
    if writer.card["validation"]["selected"] == BASELINE_NAME:
        samples = task.splits["train"]
        constant_estimates = np.full(len(samples["reading"]), training_mean)
        writer.update_card({"blend": fit_autoregression(samples, constant_estimates).tolist()})
    writer.add_test_scores(partial(_score_bundle, dataset))


def _select_validation_rows(dataset: VisibilityDataset, reference_descriptors: np.ndarray) -> pd.DataFrame:
    """Return the validation frames with a reading whose view is recognized, or all if none is recognized."""
    rows = dataset.table.query("split == 'val'").dropna(subset="reading")
    is_recognized = [
        np.max(reference_descriptors @ compute_scene_descriptor(dataset.read_frame(index))) >= MIN_SIMILARITY
        for index in rows.index
    ]
    return rows[is_recognized] if any(is_recognized) else rows


def _score_estimates(estimates: np.ndarray, rows: pd.DataFrame) -> Scores:
    """Return the RMSE of (N,) estimates in log10 meters, and their error rates as a detector of fog."""
    readings = rows["reading"].to_numpy()
    has_fog = readings < np.log10(FOG_THRESHOLD_M)
    is_wrong = has_fog != (estimates < np.log10(FOG_THRESHOLD_M))
    return {
        "rmse_log10": float(np.mean((estimates - readings) ** 2) ** 0.5),
        "misses": float(is_wrong[has_fog].mean()) if has_fog.any() else None,
        "false_alarms": None if has_fog.all() else float(is_wrong[~has_fog].mean()),
    }


def _score_bundle(dataset: VisibilityDataset, bundle: Bundle) -> dict[str, Any]:
    scores = {}
    for split in ("val", "test"):
        watch = Watch(bundle.folder, same_camera=True)
        scores[split] = summarize_reports(evaluate_sequence(watch, dataset, split))
    readings = dataset.table.groupby("split")["reading"]
    baseline_errors = readings.get_group("test") - readings.get_group("train").mean()
    baseline_rmse = float(baseline_errors.pow(2).mean() ** 0.5)
    scores["baseline"] = {"name": BASELINE_NAME, "rmse_log10": round(baseline_rmse, 5)}
    return {"scores": scores}
