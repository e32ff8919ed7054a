import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from toy_task import ToyChapter, ToyTask, build_linear, build_mlp, compute_l2_loss, generate_splits

from hazardnb.errors import HazardError, SanityCheckError
from hazardnb.experiment import Experiment
from hazardnb.report.tables import Column
from hazardnb.training.hardware import Hardware
from hazardnb.training.study import Study, Variant

MLP = Variant("mlp", "MLP", build_mlp)
LINEAR = Variant("linear", "Linear", build_linear)
STUDY = Study("ablation", [MLP, LINEAR])
TASK = ToyTask(generate_splits(seed=0))
RATE_COLUMNS = [Column("rate", "Rate", 0)]
BEHAVIOR_CHANGED = ("the network, loss, augmentation or training loop computes different values",)


@pytest.fixture
def create_experiment(tmp_path):
    defaults = {"profile": "standard", "seeds": 1, "device": "cpu"}
    return lambda **parameters: Experiment(ToyChapter(tmp_path / "results"), defaults | parameters)


@pytest.fixture
def record_path(create_experiment, tmp_path):
    """Record STUDY, and return the path of the MLP's record."""
    create_experiment(record=True).run(STUDY, TASK)
    return tmp_path / "results/wildfire-smoke/runs/mlp/seed-0.json"


@pytest.fixture
def get_outdated_reasons(create_experiment, record_path):
    def get_outdated_reasons(variant=MLP, task=TASK):
        outcome = create_experiment(study="design").run(Study("ablation", [variant]), task)
        return [run.outdated_reasons for run in outcome.recorded.runs]

    return get_outdated_reasons


def list_origins(results):
    return [run.origin for run in results.runs]


def build_renamed_mlp(width):
    return build_mlp(width)


def test_nothing_is_written_without_record(create_experiment, tmp_path):
    create_experiment().run(STUDY, TASK)
    create_experiment().show_measurement("speed", pd.DataFrame({"rate": {"a": 1.0}}), RATE_COLUMNS)
    assert not (tmp_path / "results").exists()


def test_recording_trains_only_missing_runs(create_experiment, record_path, tmp_path, monkeypatch):
    modified_time = record_path.stat().st_mtime_ns
    expected_fields = {"curve", "settings", "seed", "data_fingerprint", "provenance", "signature"}
    assert json.loads(record_path.read_text()).keys() >= expected_fields
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "another machine"))
    outcome = create_experiment(record=True, seeds=2).run(STUDY, TASK)
    assert list_origins(outcome.recorded) == ["recorded"] * 4
    assert record_path.stat().st_mtime_ns == modified_time
    assert len(list((tmp_path / "another machine/runs").iterdir())) == 2


def test_variant_with_a_missing_package_shows_only_records(create_experiment, record_path):
    study = Study("ablation", [replace(MLP, build=None, extra="no_such_package")])
    outcome = create_experiment().run(study, TASK)
    assert (list_origins(outcome.recorded), list_origins(outcome.live)) == (["recorded"], [])


def test_format_1_record_is_validated_and_upgraded_without_training(
    create_experiment, record_path, get_outdated_reasons
):
    record = json.loads(record_path.read_text())
    del record["signature"], record["settings"]["definition"], record["settings"]["recipe"]["drops"]
    record_path.write_text(json.dumps(record | {"format": 1, "scores": {"mae": 123.0}}))
    assert get_outdated_reasons() == [()]
    assert get_outdated_reasons(task=TASK.miniature(12)) == [("the hash of the preprocessed data changed",)]

    create_experiment(record=True).run(STUDY, TASK)
    upgraded = json.loads(record_path.read_text())
    assert (upgraded["format"], upgraded["scores"]) == (2, {"mae": 123.0})
    assert upgraded["signature"]


def test_renaming_keeps_a_record_current(get_outdated_reasons):
    assert get_outdated_reasons(replace(MLP, label="New name", build=build_renamed_mlp)) == [()]


def test_rounding_in_the_data_keeps_a_record_current(get_outdated_reasons):
    train = TASK.splits["train"]
    rounded_task = replace(TASK, splits=TASK.splits | {"train": train | {"image": train["image"].copy()}})
    rounded_task.splits["train"]["image"][::7, 1, 1] ^= 1
    assert rounded_task.fingerprint != TASK.fingerprint
    assert get_outdated_reasons(task=rounded_task) == [()]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (TASK.miniature(12), ("the preprocessed data changed (test/image)",)),
        (TASK.with_loss(compute_l2_loss), BEHAVIOR_CHANGED),
        (replace(TASK, checkpoint="owner/name"), ("the pretrained checkpoint changed from none",)),
    ],
    ids=["data", "loss", "checkpoint"],
)
def test_task_change_outdates_a_record_with_a_reason(get_outdated_reasons, task, expected):
    assert get_outdated_reasons(task=task) == [expected]


@pytest.mark.parametrize(
    ("target", "replacement", "expected"),
    [
        ("toy_task.add_noise", lambda inputs: inputs, BEHAVIOR_CHANGED),
        (
            "hazardnb.training.recipe.Recipe.compute_learning_rate",
            lambda self, *_: self.rate,
            BEHAVIOR_CHANGED,
        ),
        (
            "toy_task.build_mlp.__defaults__",
            (torch.nn.ReLU, 9),
            ("the parameter count changed from 401 to 451",),
        ),
        (
            "toy_task.compute_metrics",
            lambda prediction, target: {"mae": float(np.square(prediction - target).mean())},
            ("the computation of the score mae changed",),
        ),
        ("toy_task.ToyChapter.size", lambda *_: ToyTask({}, 2.0), ("width changed from 1.0 to 2.0",)),
    ],
    ids=["augmentation", "schedule", "network", "scoring", "width"],
)
def test_code_change_outdates_a_record_with_a_reason(
    get_outdated_reasons, monkeypatch, tmp_path, target, replacement, expected
):
    monkeypatch.setattr(target, replacement)
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "new cache"))  # An edit to the file changes the key.
    assert get_outdated_reasons() == [expected]


@pytest.mark.parametrize(
    "change",
    [
        {"build": partial(build_mlp, activation=torch.nn.Tanh)},
        {"build": lambda width: build_mlp(width)},
        {"adapt": partial(ToyTask.with_loss, criterion=compute_l2_loss)},
        {"recipe": {"epochs": 4}},
    ],
    ids=["argument", "lambda", "loss", "recipe"],
)
def test_user_variant_never_shows_the_books_record(get_outdated_reasons, change):
    assert get_outdated_reasons(replace(MLP, label="Mine", **change)) == []


def test_recording_replaces_a_changed_variant(create_experiment, record_path):
    longer_study = Study("ablation", [replace(MLP, recipe={"epochs": 4})])
    create_experiment(record=True).run(longer_study, TASK)
    (run,) = create_experiment(study="design").run(longer_study, TASK).recorded.runs
    assert (run.origin, len(run.curve)) == ("recorded", 4)


def test_notebook_code_cannot_be_recorded(create_experiment):
    study = Study("ablation", [replace(MLP, build=lambda width: build_mlp(width))])
    with pytest.raises(HazardError, match="cannot be recorded"):
        create_experiment(record=True).run(study, TASK)


def test_quick_profile_trains_headline_and_user_variants(create_experiment, record_path):
    own_variant = Variant("mine", "Mine", partial(build_mlp, hidden_size=3))
    study = Study("ablation", [replace(MLP, headline=True), LINEAR, own_variant])
    results = create_experiment(profile="quick").run(study, TASK).live
    assert [len(results[key, "mae"]) for key in ("mlp", "linear", "mine")] == [1, 0, 1]


def test_progress_shows_the_loss_before_the_first_epoch_ends(create_experiment, monkeypatch):
    texts = []
    monkeypatch.setattr("hazardnb.experiment.StatusLine.set", lambda self, text: texts.append(text))
    create_experiment().trained(MLP, TASK)
    assert re.match(r"MLP, seed 0: epoch 1 of 2, about \d+ s left, loss 0\.", texts[0])
    assert texts[1].startswith("MLP, seed 0: 1 of 2 epochs finished")


@pytest.mark.parametrize(("is_main", "expected"), [(True, 5), (False, 3)])
def test_main_study_gets_more_seeds(create_experiment, is_main, expected):
    outcome = create_experiment(seeds=None).run(Study("ablation", [LINEAR], is_main), TASK)
    assert len(outcome.live.runs) == expected


def test_table_returns_the_recorded_table(create_experiment):
    recorded_table = pd.DataFrame({"rate": {"a": 1.5, "b": float("nan")}})
    create_experiment(record=True).show_measurement("speed", recorded_table, RATE_COLUMNS)
    experiment = create_experiment(profile="quick")
    assert experiment.table("speed", pd.DataFrame({"rate": {"a": 9.0}}), RATE_COLUMNS).equals(recorded_table)
    assert experiment.load_recorded_table("speed").equals(recorded_table)


def test_gpu_timing_is_recorded_beside_the_cpu_timing(create_experiment, monkeypatch):
    def show_rate(experiment, rate):
        experiment.show_measurement(
            "speed", pd.DataFrame({"rate": {"a": rate}}), RATE_COLUMNS, by_device=True
        )

    gpu_experiment = create_experiment(record=True)
    gpu_experiment.hardware = Hardware(torch.device("mps"), bfloat16=False)
    show_rate(create_experiment(record=True), 2.0)
    show_rate(gpu_experiment, 300.0)
    cells = []
    monkeypatch.setattr(
        "hazardnb.experiment.show_table", lambda table, *_, **__: cells.append(table.iloc[0, 0])
    )
    show_rate(create_experiment(), 9.0)
    assert cells == ["2", "300", "9"]


def test_user_data_has_no_score_guards(create_experiment):
    create_experiment(data="my footage").score_guard(False, "low")
    with pytest.raises(SanityCheckError, match="low"):
        create_experiment().score_guard(False, "low")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"record": "false"}, "record must be True or False"),
        ({"seeds": "3"}, "seeds must be"),
        ({"seeds": True}, "seeds must be"),
        ({"seeds": 0}, "at least 1"),
        ({"profile": "Standard"}, "profile must be one of"),
        ({"study": "ablatoin"}, "It has: learning, networks"),
        ({"profile": "quick", "record": True}, "Only the standard and paper profiles"),
        ({"data": "simulated", "record": True}, "Only the standard and paper profiles"),
        ({"data": "mine", "options": {"bit_dept": 12}}, "no use for the option bit_dept"),
        ({"In": ["", '# Parameters\nprofil = "paper"']}, "Did you mean 'profile'"),
    ],
)
def test_invalid_parameters_are_rejected(create_experiment, parameters, message):
    with pytest.raises(HazardError, match=message):
        create_experiment(**parameters)


def test_adapt_changes_the_data_of_its_variant_only(create_experiment):
    leaky_variant = replace(MLP, key="leaky", adapt=ToyTask.with_test_in_training)
    plain_run, leaky_run = create_experiment().run(Study("leakage", [MLP, leaky_variant]), TASK).live.runs
    assert plain_run.data_fingerprint == TASK.fingerprint != leaky_run.data_fingerprint


def test_each_dataset_keeps_its_own_records(create_experiment, record_path, monkeypatch):
    monkeypatch.setattr(ToyChapter, "other_sets", ("simulated",))
    create_experiment(record=True, data="simulated", seeds=2).run(STUDY, TASK.miniature(12))
    first, second, current = create_experiment().run(STUDY, TASK).shown
    assert (first.data, list_origins(first)) == ("wildfire-smoke", ["recorded"] * 2)
    assert (second.data, list_origins(second)) == ("simulated", ["recorded"] * 4)
    assert current.source.startswith("This run")
    unrecorded_variant = Variant("new", "New", build_linear)
    assert (
        len(create_experiment().run(Study("ablation", [MLP, LINEAR, unrecorded_variant]), TASK).others) == 1
    )
    assert not create_experiment().run(Study("ablation", [MLP, unrecorded_variant]), TASK).others
