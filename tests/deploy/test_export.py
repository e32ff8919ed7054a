"""Training, selection and export, on a network that fits one number: the ratio of target to brightness."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

from hazardnb import api
from hazardnb.chapter import TrainOptions
from hazardnb.chapters import CHAPTERS
from hazardnb.cli import app
from hazardnb.deploy import export
from hazardnb.deploy.bundle import Bundle, read_model_card
from hazardnb.deploy.export import Validation, train_and_export, write_bundle
from hazardnb.deploy.selection import START_NAME, Criterion
from hazardnb.deploy.training import TrainingStage, update_moving_average
from hazardnb.errors import HazardError
from hazardnb.training.recipe import Recipe

WHITE_FRAME = np.full((4, 4, 3), 255, np.uint8)
RECIPE = Recipe(epochs=4, batch=2, rate=0.2, weight_decay=0)


class GainModel(nn.Module):
    """Multiplies a frame's mean brightness, from 0 to 1, by `gain`."""

    def __init__(self, gain):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([float(gain)]))

    def forward(self, frames):
        return self.gain * frames.float().mean(dim=(1, 2, 3)) / 255


class NoisyObjective:
    def preprocess_batch(self, batch, augment):
        return batch["image"], {"target": batch["target"] + 0.01 * torch.randn(len(batch["target"]))}

    def compute_loss(self, output, targets):
        return (output - targets["target"]).square().mean()


def create_samples(target):
    return {"image": np.stack([WHITE_FRAME] * 40), "target": np.full(40, target, np.float32)}


def score_gain(target, model, threshold, start_scores):
    """The error from `target`; any gain over 3 is a false alarm."""
    gain = float(model(WHITE_FRAME))
    return {"error": abs(gain - target), "false_alarms": float(gain > 3), "threshold": threshold or 0.25}


def train_gain(
    directory, *, validation_target, baseline_error=9.0, baseline_model=None, fine_tune=True, **options
):
    """Train from a gain of 0 towards 4, and return the model card and the exported gain."""
    criterion = Criterion("error", {"name": "the mean", "error": baseline_error}, False, {"false_alarms": 0})
    score = options.pop("score", partial(score_gain, validation_target))
    torch.manual_seed(0)
    model = GainModel(0)
    train_and_export(
        model,
        model,
        create_samples(4),
        options.pop("objective", NoisyObjective()),
        RECIPE,
        train_options=TrainOptions("cpu", fine_tune),
        chapter_name="toy",
        data="toy",
        bundle_directory=directory,
        output_name="value",
        card={"terms": "None.", "size": "new"},
        evaluate=lambda bundle: {
            "scores": {"test": score(bundle, bundle.card["threshold"], None), "baseline": criterion.baseline}
        },
        validation=Validation(
            score, criterion, baseline_model, graph_fields=["size"], calibrate=options.get("calibrate")
        ),
        later_stages=options.pop("create_later_stages", lambda model: [])(model),
    )
    return read_model_card(directory), float(Bundle(directory, "toy")(WHITE_FRAME))


@pytest.fixture(scope="module")
def shipped_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shipped")
    write_bundle(
        GainModel(0), "toy", "toy", directory, "value", {"terms": "None.", "threshold": 0.5, "size": "old"}
    )
    return directory


@pytest.fixture(autouse=True)
def use_toy_chapter(shipped_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "get_shipped_directory", lambda name: shipped_directory)
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("validation_target", "expected_gain", "expected_name"),
    [(1.1, 1, "25% of the way"), (2.2, 2, "50% of the way"), (-1, 0, "the shipped weights")],
)
def test_candidate_nearest_to_the_validation_data_is_exported(
    tmp_path, validation_target, expected_gain, expected_name
):
    card, gain = train_gain(tmp_path / "model", validation_target=validation_target)
    record = card["validation"]
    assert gain == pytest.approx(expected_gain, abs=0.1)
    assert record["selected"].startswith(expected_name)
    assert record["before"] == {"error": abs(validation_target), "false_alarms": 0, "threshold": 0.5}
    assert record["after"]["error"] == pytest.approx(abs(gain - validation_target), abs=1e-4)
    assert (card["threshold"], card["scores"]["test"]["threshold"], record["warning"]) == (0.25, 0.25, None)
    assert not list((tmp_path / "cache/checkpoints").iterdir())


def test_calibration_is_part_of_the_exported_graph(tmp_path):
    _, gain = train_gain(
        tmp_path / "model", validation_target=1.5, calibrate=lambda model: model.gain.data.fill_(1.5)
    )
    assert gain == 1.5


def test_better_primary_score_does_not_excuse_more_false_alarms(tmp_path):
    card, gain = train_gain(tmp_path / "model", validation_target=4)
    assert card["validation"]["candidates"]["the trained weights"]["error"] < 0.2
    assert 1.9 < gain <= 3


def test_shipped_model_is_kept_if_every_exported_graph_is_worse(tmp_path, shipped_directory):
    def score_worse_when_exported(model, threshold, start_scores):
        scores = score_gain(0.6, model, threshold, start_scores)
        return scores | {"error": 5.0} if isinstance(model, Bundle) and start_scores else scores

    card, _ = train_gain(tmp_path / "model", validation_target=None, score=score_worse_when_exported)
    assert (card["validation"]["selected"], card["threshold"], card["size"]) == (START_NAME, 0.5, "old")
    assert "error is 5, against 0.6 for the shipped model" in card["validation"]["warning"]
    assert (tmp_path / "model/model.onnx").read_bytes() == (shipped_directory / "model.onnx").read_bytes()


def test_baseline_is_saved_with_a_warning_if_nothing_beats_it(tmp_path):
    card, gain = train_gain(
        tmp_path / "model", validation_target=-2, baseline_error=0.5, baseline_model=GainModel(-1.5)
    )
    assert (gain, card["validation"]["selected"]) == (-1.5, "the mean")
    assert "error is 2, against 0.5 for the mean" in card["validation"]["warning"]


@pytest.mark.parametrize("fine_tune", [False, True])
def test_training_fails_if_nothing_beats_a_baseline_that_cannot_be_saved(tmp_path, fine_tune):
    with pytest.raises(HazardError, match=r"against 0\.5 for the mean.*No model was saved"):
        train_gain(tmp_path / "model", validation_target=-2, baseline_error=0.5, fine_tune=fine_tune)


def test_moving_average_starts_as_a_mean_and_then_decays():
    average = {}
    values = []
    for step, value in enumerate([2.0, 4.0, 11.0, 7.0], start=1):
        update_moving_average(average, {"weight": torch.tensor(value), "count": torch.tensor(step)}, step, 8)
        values.append(average["weight"].item())
    assert (values, average["count"].item()) == ([2, 3, 7, 7], 4)


class KillingObjective(NoisyObjective):
    """Counts its steps, and kills the process before the step `kill_step`."""

    def __init__(self, kill_step=None):
        self.kill_step = kill_step
        self.step_count = 0

    def compute_loss(self, output, targets):
        self.step_count += 1
        if self.step_count == self.kill_step:
            os.kill(os.getpid(), 9)
        return super().compute_loss(output, targets)


class TwoStageChapter(type(CHAPTERS["smoke"])):
    """The second stage's targets depend on the weights after the first, as mined samples do."""

    name = "toy"
    headline = "error"

    def __init__(self, objective):
        self.objective = objective

    def create_later_stages(self, model):
        return [TrainingStage("mined", lambda: create_samples(model.gain.item() / 2), self.objective, RECIPE)]

    def train(self, data, bundle, training, options):
        stage_options = {"objective": self.objective, "create_later_stages": self.create_later_stages}
        train_gain(bundle, validation_target=2.9, fine_tune=False, **stage_options)


# Runs `hazardnb train` with a checkpoint after every step, and is killed 50 steps into the second stage.
KILL_SCRIPT = """
import runpy, sys
from hazardnb import chapters, cli
from hazardnb.training import checkpoint

checkpoint.SAVE_INTERVAL_S = 0
module = runpy.run_path(sys.argv.pop(1))
chapters.CHAPTERS["toy"] = module["TwoStageChapter"](module["KillingObjective"](kill_step=131))
cli.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_killed_command_continues_to_the_same_result(tmp_path, monkeypatch):
    objective = KillingObjective()
    monkeypatch.setitem(CHAPTERS, "toy", TwoStageChapter(objective))
    expected_card = api.train("toy", "simulated", tmp_path / "uninterrupted")
    trained_scores, average_scores = expected_card["validation"]["candidates"].values()
    assert trained_scores != average_scores
    assert len(expected_card["training"]["later_stages"][0]["loss"]) == 4

    arguments = ["train", "toy", "--data", "simulated", "--out", str(tmp_path / "model")]
    # The checkpoint's name includes the number of threads, which other tests may have changed.
    script = f"import torch; torch.set_num_threads({torch.get_num_threads()})\n{KILL_SCRIPT}"
    process = subprocess.run(
        [sys.executable, "-c", script, __file__, *arguments], capture_output=True, text=True
    )
    assert process.returncode == -9, process.stderr
    assert process.stdout.startswith("[0:00] Reading simulated\n")
    assert "Stage 2 of 2 (mined): step 40 of 80, epoch 2 of 4, about" in process.stdout
    assert list(tmp_path.glob(".partial-*"))

    objective.step_count = 0
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert objective.step_count == 30
    assert "Continuing an interrupted training" in output
    assert "false_alarms 0, threshold 0.25\n  baseline (the mean): error 9\n" in output
    assert not list(tmp_path.glob(".partial-*"))
    card = read_model_card(tmp_path / "model")
    weights, expected_weights = (
        load_file(tmp_path / name / "weights.safetensors") for name in ("model", "uninterrupted")
    )
    assert torch.equal(weights["gain"], expected_weights["gain"])
    assert card["validation"] == expected_card["validation"]
    assert card["training"] | {"seconds": 0} == expected_card["training"] | {"seconds": 0}
