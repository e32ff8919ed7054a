"""The smoke chapter's registration and profiles. Methods import lazily, so that commands start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hazardnb.chapter import Chapter, TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions
from hazardnb.smoke import CHAPTER_NAME, PUBLIC_DATASET_NAME, SmokeProfileConfig
from hazardnb.training.recipe import Recipe

if TYPE_CHECKING:
    from hazardnb.data.inspection import DatasetIndex
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import Predictor

# The paper does not state its L2 coefficient, so `weight_decay` is our choice.
PAPER_RECIPE = Recipe(
    epochs=200, batch=256, rate=0.01, optimiser="rmsprop", weight_decay=1e-4, rate_decay=0.001
)

PROFILE_CONFIGS = {
    "quick": SmokeProfileConfig(
        width=0.125,
        recipe=Recipe(epochs=6, batch=32, rate=3e-3),
        patch_counts={"train": 3_840, "val": 480, "test": 1_440},
    ),
    "standard": SmokeProfileConfig(
        width=0.25,
        recipe=Recipe(epochs=6, batch=32, rate=2e-3),
        patch_counts={"train": 10_240, "val": 1_200, "test": 4_800},
    ),
    "paper": SmokeProfileConfig(
        width=1.0,
        recipe=PAPER_RECIPE,
        patch_counts={"train": 78_679, "val": 8_000, "test": 32_215},
    ),
}


class SmokeChapter(Chapter):
    """Smoke density estimation with DCCNN. `Chapter` documents each method."""

    name = CHAPTER_NAME
    primary_variants = ("dccnn", "dncnn", "no-attention", "rmsprop", "no-bn-rmsprop")
    headline = "mae"
    caveat = "It misses small, distant plumes at first, and it can mistake fog, steam or cloud for smoke."
    real_set = PUBLIC_DATASET_NAME

    def size(self, profile: str) -> SmokeProfileConfig:
        return PROFILE_CONFIGS[profile]

    def check_data(self, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS) -> None:
        from hazardnb.smoke.sources import index_clips

        index_clips(data, options)

    def train(
        self, data: str, bundle: Path, training: TrainOptions, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> None:
        from hazardnb.smoke.deployment import train_deployment_model

        train_deployment_model(data, bundle, training, options)

    def evaluate(
        self, data: str, bundle: Path, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> dict[str, Any]:
        from hazardnb.smoke.inference import evaluate_bundle

        return evaluate_bundle(data, bundle, options)

    def contents(self, data: str, options: LoaderOptions, split: bool) -> "DatasetIndex":
        from hazardnb.smoke.inference import build_dataset_index

        return build_dataset_index(data, options, split)

    def predictor(self, model: "Bundle") -> "Predictor":
        from hazardnb.smoke.inference import SmokePredictor

        return SmokePredictor(model)


SMOKE = SmokeChapter()
