"""A regression task that trains in milliseconds, for the tests of the training machinery."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from hazardnb.chapter import Chapter
from hazardnb.data.splits import SPLITS
from hazardnb.training.checkpoint import get_resumable_state
from hazardnb.training.loop import fit, predict_samples
from hazardnb.training.recipe import Recipe
from hazardnb.training.study import BaseTask

RECIPE = Recipe(epochs=2, batch=8, rate=1e-2)


def compute_l1_loss(output, target):
    return (output - target).abs().mean()


def compute_l2_loss(output, target):
    return (output - target).square().mean()


def compute_metrics(prediction, target):
    return {"mae": float(np.abs(prediction - target).mean())}


def add_noise(inputs):
    return inputs + 0.3 * torch.randn_like(inputs)


def build_mlp(width, activation=nn.ReLU, hidden_size=8):
    hidden_size = round(width * hidden_size)
    return nn.Sequential(nn.Flatten(), nn.Linear(48, hidden_size), activation(), nn.Linear(hidden_size, 1))


def build_linear(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 1))


def generate_splits(seed):
    rng = np.random.default_rng(seed)
    splits = {}
    for split in SPLITS:
        images = rng.integers(0, 256, (32, 4, 4, 3), np.uint8)
        splits[split] = {"image": images, "target": images[:, 0, 0, :1].astype(np.float32) / 255}
    return splits


@dataclass(frozen=True)
class ToyTask(BaseTask):
    splits: dict
    width: float = 1.0
    recipe: Recipe = RECIPE
    criterion: object = compute_l1_loss
    checkpoint: str | None = None

    def preprocess_batch(self, batch, augment):
        inputs = batch["image"] / 255
        return add_noise(inputs) if augment else inputs, batch

    def compute_loss(self, output, targets):
        return self.criterion(output, targets["target"])

    def train(self, model, recipe, hardware):
        for loss in fit(model, self.splits["train"], self, recipe, hardware):
            yield {"loss": loss}

    def score(self, model, hardware):
        test = self.splits["test"]
        return compute_metrics(predict_samples(model, test, self, hardware), test["target"])

    def with_loss(self, criterion):
        return replace(self, criterion=criterion)

    def with_test_in_training(self):
        return replace(self, splits=self.splits | {"train": self.splits["test"]})

    def create_synthetic_task(self):
        return ToyTask(generate_splits(seed=1), criterion=self.criterion)

    def score_fixed_predictions(self):
        return compute_metrics(np.array([0.1, 0.5]), np.array([0.2, 0.9]))

    def get_checkpoint_name(self, model):
        return self.checkpoint


def build_stateful_network(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


@dataclass(frozen=True)
class TwoStageTask(ToyTask):
    """The first stage stops early, by a count that is carried between epochs. Randomness follows it."""

    def train(self, model, recipe, hardware):
        state = get_resumable_state("test")
        for loss in fit(model, self.splits["train"], self, recipe, hardware):
            model.eval()
            state["epoch_count"] = state.get("epoch_count", 0) + 1
            yield {"loss": loss}
            if state["epoch_count"] == 2:
                break
        model[4].reset_parameters()
        yield from super().train(model, replace(recipe, optimiser="sgd"), hardware)


class ToyChapter(Chapter):
    """It borrows the smoke chapter's name, so that `study` may be any of that chapter's."""

    name = "smoke"
    real_set = "wildfire-smoke"
    results = None
    train = evaluate = contents = predictor = None

    def __init__(self, results_directory, primary_variants=()):
        self.primary_variants = primary_variants
        self.results = results_directory

    def size(self, profile):
        return ToyTask({})

    def check_data(self, data, options):
        pass
