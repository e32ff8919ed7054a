"""The registration and the profiles of the fire chapter. Slow imports are deferred to the methods."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hazardnb.chapter import Chapter, TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions
from hazardnb.fire import FireProfileConfig
from hazardnb.training.recipe import Recipe

if TYPE_CHECKING:
    from hazardnb.data.inspection import DatasetIndex
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import Predictor

# The paper takes about 30,000 steps. A smaller dataset is repeated to fill each epoch.
PAPER_RECIPE = Recipe(
    epochs=12, batch=4, rate=0.00125, optimiser="sgd", weight_decay=1e-4, most_steps=2_500, drops=(8, 11)
)

PROFILE_CONFIGS = {
    "quick": FireProfileConfig(
        width=0.125, recipe=Recipe(epochs=16, batch=16, rate=4e-3), image_size=96, pretrained=False
    ),
    "standard": FireProfileConfig(
        width=0.25, recipe=Recipe(epochs=6, batch=16, rate=2e-3), image_size=128, pretrained=True
    ),
    # The paper states no resolution. The public images have at most 256 pixels on each side.
    "paper": FireProfileConfig(width=1.0, recipe=PAPER_RECIPE, image_size=256, pretrained=True),
}


class FireChapter(Chapter):
    """Flame detection with bounding boxes. See `Chapter` for the attributes and methods."""

    name = "fire"
    primary_variants = ("groups", "dilated", "full")
    headline = "ap50"
    caveat = "It misses small flames, and neon signs and street lights at night can set it off."
    options = ("foreground",)
    real_set = "flames"

    def size(self, profile: str) -> FireProfileConfig:
        return PROFILE_CONFIGS[profile]

    def check_data(self, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS) -> None:
        from hazardnb.fire.sources import check_data

        check_data(data, options)

    def train(
        self, data: str, bundle: Path, training: TrainOptions, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> None:
        from hazardnb.fire.deployment import train_deployment_model

        train_deployment_model(data, bundle, training, options)

    def evaluate(
        self, data: str, bundle: Path, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> dict[str, Any]:
        from hazardnb.deploy.bundle import Bundle
        from hazardnb.fire.inference import evaluate_bundle

        return evaluate_bundle(Bundle(bundle, self.name), data, options)

    def contents(self, data: str, options: LoaderOptions, split: bool) -> "DatasetIndex":
        from hazardnb.fire.inference import build_dataset_index

        return build_dataset_index(data, options, split)

    def predictor(self, model: "Bundle") -> "Predictor":
        from hazardnb.fire.inference import FirePredictor

        return FirePredictor(model)


FIRE = FireChapter()
