"""The fog chapter's registration and profiles."""

from inspect import get_annotations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hazardnb.chapter import Chapter, TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions
from hazardnb.errors import HazardError
from hazardnb.fog import CHAPTER_NAME, PUBLIC_DATASET, FogLoaderOptions, FogProfileConfig
from hazardnb.training.recipe import Recipe

if TYPE_CHECKING:
    from hazardnb.data.inspection import DatasetIndex
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import Predictor

PROFILE_CONFIGS = {
    "quick": FogProfileConfig(0.25, Recipe(epochs=6, batch=16, rate=6e-3), frames_per_day=40),
    "standard": FogProfileConfig(0.5, Recipe(epochs=10, batch=16, rate=6e-3), frames_per_day=64),
    "paper": FogProfileConfig(1.0, Recipe(epochs=30, batch=16, rate=3e-3), frames_per_day=133),
}


class FogChapter(Chapter):
    """Visibility forecasting with the deep fly neural network. See `Chapter` for the methods."""

    name = CHAPTER_NAME
    primary_variants = ("dfnn", "mlp-adaptive", "cnn-adaptive", "visnet-adaptive")
    headline = "rmse_log10"
    options = tuple(get_annotations(FogLoaderOptions))  # The fields that the subclass itself declares.
    options_class = FogLoaderOptions
    real_set = PUBLIC_DATASET

    def size(self, profile: str) -> FogProfileConfig:
        return PROFILE_CONFIGS[profile]

    def check_data(self, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS) -> None:
        from hazardnb.fog.sources import load_dataset

        load_dataset(data, options=options)

    def train(
        self, data: str, bundle: Path, training: TrainOptions, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> None:
        from hazardnb.fog.deployment import train_deployment_model

        train_deployment_model(data, bundle, PROFILE_CONFIGS["standard"], training, options)

    def evaluate(
        self, data: str, bundle: Path, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> dict[str, Any]:
        from hazardnb.fog.inference import evaluate_bundle

        return evaluate_bundle(bundle, data, options)

    def contents(self, data: str, options: LoaderOptions, split: bool) -> "DatasetIndex":
        from hazardnb.fog.inference import index_dataset

        return index_dataset(data, options, split)

    def predictor(self, model: "Bundle") -> "Predictor":
        from hazardnb.fog.inference import FogPredictor

        return FogPredictor(model)

    @property
    def shipped(self) -> Path:
        raise HazardError(
            "A visibility model belongs to one camera, so none ships with the book. "
            "Make one with `hazardnb train fog`, and name it with --model."
        )


FOG = FogChapter()
