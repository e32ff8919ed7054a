"""The `check`, `evaluate` and `predict` commands for fog. This module does not import torch."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions
from hazardnb.data.inputs import summarize_problems
from hazardnb.data.inspection import DatasetIndex, SamplePreview
from hazardnb.data.splits import describe_training_overlap
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.predict import FramePrediction, draw_caption
from hazardnb.errors import ModelMismatchError
from hazardnb.fog.scoring import compute_regression_metrics, evaluate_horizon
from hazardnb.fog.sources import VisibilityDataset, load_dataset
from hazardnb.fog.time_series import HORIZONS, repeat_for_horizons
from hazardnb.fog.watch import VisibilityEstimator, Watch


def index_dataset(data: str, options: LoaderOptions, split: bool) -> DatasetIndex:
    """Index `data` for `check`. Without `split`, all frames of a directory are test frames."""
    dataset = load_dataset(data, split=split, options=options)
    table = dataset.table
    unlabeled_times = table["time"][table["reading"].isna()]
    problems = [*dataset.problems, *((str(time), "frame with no reading") for time in unlabeled_times)]
    return DatasetIndex.from_samples(
        dataset.split_method, table.itertuples(), partial(_load_preview, dataset), problems
    )


def _load_preview(dataset: VisibilityDataset, row: Any) -> SamplePreview:
    has_reading = not np.isnan(row.reading)
    label = f"{row.visibility_m:,.0f} m" if has_reading else "no reading"
    image = draw_caption(dataset.read_frame(row.Index), f"{row.time:%Y-%m-%d %H:%M}  {label}")
    return SamplePreview(image, 1, Counter(readings=int(has_reading)))


def evaluate_sequence(watch: Watch, dataset: VisibilityDataset, split: str = "test") -> pd.DataFrame:
    """Stream a split through `watch`, and return its rows joined with the fields of each frame's report."""
    table = dataset.table[dataset.table["split"] == split]
    visibilities_m = table["visibility_m"].where(table["reading"].notna())
    reports = [
        vars(watch.step(time, dataset.read_frame(index), visibilities_m[index]))
        for index, time in table["time"].items()
    ]
    return table.join(pd.DataFrame(reports, table.index))


def summarize_reports(reports: pd.DataFrame) -> dict[str, Any]:
    """Compute the scores of `evaluate` from the result of `evaluate_sequence`."""
    samples = {name: reports[name].to_numpy() for name in ("reading", "day")}
    forecast = {
        name: np.log10(pd.DataFrame(list(reports[name])).to_numpy()) for name in ("value", "low", "high")
    }
    persistence_forecast = repeat_for_horizons(samples["reading"])
    mask = np.ones(len(reports), bool)
    scores_by_horizon = {}
    for horizon in HORIZONS[1:]:
        if metrics := evaluate_horizon(forecast, samples, horizon, mask):
            persistence_metrics = evaluate_horizon(persistence_forecast, samples, horizon, mask)
            scores_by_horizon[str(horizon)] = {
                "rmse_log10": round(metrics["rmse_log"], 5),
                "persistence": round(persistence_metrics["rmse_log"], 5),
                "coverage": round(float(metrics["coverage"]), 2),
                "pairs": metrics["pairs"],
            }

    image_rmse = None
    scored_rows = reports.dropna(subset=["reading", "picture"])
    if len(scored_rows):
        image_estimates = np.log10(scored_rows["picture"].to_numpy())
        metrics = compute_regression_metrics(scored_rows["reading"].to_numpy(), image_estimates)
        image_rmse = round(metrics["rmse_log"], 5)
    return {
        "rmse_log10": image_rmse,
        "images": len(reports),
        "unrecognised": int(reports["picture"].isna().sum()),
        "without_reading": int(reports["reading"].isna().sum()),
        "ahead": scores_by_horizon,
    }


def evaluate_bundle(
    bundle_directory: Path, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
) -> dict[str, Any]:
    """Score a model on a named dataset's test days, or on all frames of a directory.

    Raises:
        ModelMismatchError: No frame shows the model's view.
    """
    watch = Watch(bundle_directory, same_camera=True)
    dataset = load_dataset(data, split=False, options=options)
    reports = evaluate_sequence(watch, dataset)
    if reports["picture"].isna().all():
        raise ModelMismatchError(
            f"{bundle_directory} was trained on another view ({watch.bundle.card['data']}): it recognizes "
            f"none of the {len(reports):,} frames of {data}. Train a model for this camera."
        )
    problems = summarize_problems(dataset.problems)
    if "image_hash" in reports:
        images = list(zip(reports["image_hash"], reports["path"], strict=True))
        problems += describe_training_overlap(watch.bundle.card, data, images)
    return summarize_reports(reports) | {"problems": problems}


class FogPredictor:
    """Estimates the visibility in meters from each frame alone, for `predict`."""

    columns: Sequence[str] = ("visibility_m",)

    def __init__(self, bundle: Bundle) -> None:
        self.estimator = VisibilityEstimator(bundle)

    def __call__(self, frame: np.ndarray, elapsed: float | None) -> FramePrediction:
        visibility_m = 10 ** self.estimator.estimate(frame)
        if np.isnan(visibility_m):
            return FramePrediction([None], partial(draw_caption, frame, "view not recognized"))
        return FramePrediction([round(visibility_m)], partial(draw_caption, frame, f"{visibility_m:,.0f} m"))
