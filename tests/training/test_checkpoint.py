"""Training continues from a checkpoint with exactly the result of an uninterrupted run."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toy_task import TwoStageTask, build_stateful_network, generate_splits

from hazardnb.training.checkpoint import Checkpoint, TimeLimitError, format_duration
from hazardnb.training.hardware import CPU_FLOAT32
from hazardnb.training.loop import fit
from hazardnb.training.recipe import Recipe
from hazardnb.training.runs import FINISHED, PARTIAL, train_or_load_run
from hazardnb.training.study import Variant

RECIPE = Recipe(epochs=3, batch=8, rate=1e-2)  # 4 steps in each epoch


VARIANT = Variant("network", "Network", build_stateful_network)
TASK = TwoStageTask(generate_splits(0), recipe=RECIPE)
STEP_COUNT = 8 + 12


def train(**options):
    return train_or_load_run(VARIANT, TASK, 0, CPU_FLOAT32, **options)


@pytest.fixture
def uninterrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "reference"))
    result = train()
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "cache"))
    return result


def assert_same_result(actual, expected):
    assert (actual[0].status, actual[0].curve) == (FINISHED, expected[0].curve)
    assert actual[0].scores == expected[0].scores
    torch.testing.assert_close(actual[1].state_dict(), expected[1].state_dict(), rtol=0, atol=0)


def test_run_interrupted_after_every_step_equals_uninterrupted_run(uninterrupted, tmp_path):
    statuses = [train(deadline=0)[0].status for _ in range(STEP_COUNT - 1)]
    assert set(statuses) == {PARTIAL}
    assert_same_result(train(deadline=0), uninterrupted)
    assert not list(tmp_path.rglob("*.checkpoint"))


def test_partial_run_has_progress_and_no_scores(uninterrupted):
    run = [train(deadline=0)[0] for _ in range(5)][-1]
    assert run.scores == {}
    assert run.curve == uninterrupted[0].curve[:1]
    assert run.settings["progress"] == "1 of 3 epochs. The time limit was reached at step 5 of 12."


KILLED_SCRIPT = """
import os, signal
from test_checkpoint import train

def kill_at_step(stage):
    stage.checkpoint.next_save_time = 0
    if stage.checkpoint.finished_stages and stage.step == 6:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

train(on_step=kill_at_step)
"""


def test_killed_run_resumes(uninterrupted):
    directories = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
    script = f"import sys; sys.path += {directories!r}\n{KILLED_SCRIPT}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode != 0, process.stderr) == (True, "")
    steps = []
    assert_same_result(train(on_step=lambda stage: steps.append(stage.step)), uninterrupted)
    assert steps == list(range(6, 13))


@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_damaged_checkpoint_restarts_training(uninterrupted, tmp_path, damage):
    _, model = train(deadline=0)
    (path,) = tmp_path.rglob("*.checkpoint")
    content = bytearray(path.read_bytes())
    if damage == "truncate":
        del content[len(content) // 2 :]
    else:
        content[content.index(model[1].weight.detach().numpy().tobytes())] ^= 0xFF
    path.write_bytes(content)
    steps = []
    assert_same_result(train(on_step=lambda stage: steps.append(stage.step)), uninterrupted)
    assert steps[0] == 1


def test_deadline_without_a_path_stops_training():
    with pytest.raises(TimeLimitError, match="step 1 of 12"), Checkpoint(None, deadline=0):
        list(TASK.train(build_stateful_network(1), RECIPE, CPU_FLOAT32))


@pytest.mark.parametrize("most_steps", [None, 3, 4, 9])
def test_filled_epochs_equal_training_on_repeated_samples(most_steps):
    recipe = replace(RECIPE, most_steps=most_steps)
    samples = TASK.splits["train"]
    repeat_count = 3 if most_steps == 9 else 1
    repeated = {
        name: torch.from_numpy(column).repeat(repeat_count, *[1] * (column.ndim - 1)).numpy()
        for name, column in samples.items()
    }
    losses = []
    for arrays, fill_epochs in ((samples, True), (repeated, False)):
        torch.manual_seed(0)
        losses.append(list(fit(build_stateful_network(1), arrays, TASK, recipe, CPU_FLOAT32, fill_epochs)))
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.4, "1 s"), (89, "89 s"), (600, "10 min"), (7200, "2.0 h"), (2e6, "23 days")]
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected
