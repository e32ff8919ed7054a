"""`hazardnb run --variant` and `--time-limit`, and the records of the paper profile."""

import json
import re
import shutil
from types import SimpleNamespace

import nbformat
import pytest
from toy_task import ToyChapter, ToyTask, build_linear, build_mlp, generate_splits

from hazardnb import schedule
from hazardnb.chapters import CHAPTERS
from hazardnb.errors import HazardError
from hazardnb.experiment import Experiment
from hazardnb.parameters import Parameters
from hazardnb.report import claims
from hazardnb.report.intervals import Metric
from hazardnb.report.results import load_recorded_results
from hazardnb.training import checkpoint
from hazardnb.training.study import Study, Variant

NOTEBOOK_SOURCE = """
from pathlib import Path
from toy_task import ToyChapter, ToyTask, build_linear, build_mlp, build_stateful_network, generate_splits
from hazardnb.experiment import Experiment
from hazardnb.training.study import Study, Variant

experiment = Experiment(ToyChapter(Path({results_directory!r}), ("mlp", "linear")), globals())
task = ToyTask(generate_splits(0))
mlp = Variant("mlp", "MLP", build_mlp)
first = experiment.run(Study("design", [Variant("other", "Other", build_stateful_network), mlp]), task)
second = experiment.run(Study("ablation", [mlp, Variant("linear", "Linear", build_linear)]), task)
raise AssertionError("Only the statements that define studies may be executed.")
"""
STUDY = Study("ablation", [Variant("mlp", "MLP", build_mlp), Variant("linear", "Linear", build_linear)])
CLAIM = claims.build_gain_claim(
    "MLP wins", "mlp", "linear", Metric("mae", lower_is_better=True), primary=True, caveat="Small."
)


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path / "cache"))
    source = NOTEBOOK_SOURCE.format(results_directory=str(tmp_path / "results"))
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), tmp_path / "a.ipynb")
    monkeypatch.setattr(ToyChapter, "notebooks", [tmp_path / "a.ipynb"])
    return ToyChapter(tmp_path / "results", ("mlp", "linear"))


def train(chapter, variant_keys=(), time_limit=None, **parameters):
    lines = []
    parameters = Parameters(**{"profile": "paper", "device": "cpu"} | parameters)
    schedule.train_by_priority([chapter], parameters, variant_keys, time_limit, lines.append)
    return lines


def list_finished_runs(lines):
    return re.findall(r"smoke/(\w+), seed (\d): finished", "\n".join(lines))


def run_study(chapter, **parameters):
    return Experiment(chapter, {"device": "cpu"} | parameters).run(STUDY, ToyTask(generate_splits(0)))


def test_primary_runs_come_first_one_seed_at_a_time(chapter):
    runs = schedule.plan_runs([chapter], Parameters("paper"))
    expected = [(key, seed) for seed in range(5) for key in ("mlp", "linear")]
    assert [(run.variant.key, run.seed) for run in runs] == [*expected, *(("other", s) for s in range(3))]


@pytest.mark.parametrize("name", CHAPTERS)
def test_primary_variants_have_records(name):
    chapter = CHAPTERS[name]
    assert chapter.primary_variants
    assert set(chapter.primary_variants) <= set(load_recorded_results(chapter).labels)


def test_estimate_precedes_training_and_notebook_loads_the_runs(chapter):
    lines = train(chapter, seeds=1)
    assert re.fullmatch(r"smoke/mlp: [\d.e-]+ s a step, about \d+ s a run, \d+\.\d GB\.", lines[2])
    assert lines[4].startswith("Runs left for the primary claims: 2, taking about")
    assert lines[5].startswith("Runs left in all: 3, taking about")
    assert lines[6].startswith("smoke/mlp, seed 0: epoch 1 of 2, about")
    assert lines[-1] == "3 of 3 runs are finished."
    assert [run.origin for run in run_study(chapter, profile="paper", seeds=1).live.runs] == ["loaded"] * 2
    assert train(chapter, seeds=1)[1:] == ["3 of 3 runs are finished."]


def test_variant_selects_runs(chapter):
    assert list_finished_runs(train(chapter, ["other"], seeds=2)) == [("other", "0"), ("other", "1")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variant_keys": ["mpl"]}, "no variant 'mpl'. The keys are: other, mlp, linear"),
        ({"variant_keys": ["other"], "study": "ablation"}, "The keys are: mlp, linear"),
        ({"time_limit": 0}, "positive number"),
        ({"time_limit": float("nan")}, "positive number"),
        ({"time_limit": 1, "profile": "quick"}, "need --profile standard"),
        ({"time_limit": 1, "scheduler": "tcp://cluster"}, "exclude --scheduler"),
    ],
)
def test_invalid_request_is_rejected(chapter, arguments, message):
    with pytest.raises(HazardError, match=message):
        train(chapter, **arguments)


def test_time_limit_records_a_partial_run_and_the_next_call_completes_it(chapter, monkeypatch):
    clock = SimpleNamespace(seconds=0, perf_counter=schedule.time.perf_counter)
    clock.monotonic = lambda: clock.seconds
    monkeypatch.setattr(schedule, "time", clock)
    monkeypatch.setattr(checkpoint, "time", clock)

    def advance_clock(line):  # The limit passes during the first step of the second run.
        if line.startswith("smoke/linear, seed 0: epoch"):
            clock.seconds = 61

    parameters = Parameters("paper", seeds=1, device="cpu", record=True)
    schedule.train_by_priority([chapter], parameters, [], 1, advance_clock)
    runs = load_recorded_results(chapter, profile="paper").runs
    assert [(run.variant, run.status) for run in runs] == [("linear", "partial"), ("mlp", "finished")]
    assert "step 1 of 8" in runs[0].settings["progress"]
    assert not load_recorded_results(chapter).runs

    schedule.train_by_priority([chapter], parameters, ["linear"], None, lambda line: None)
    assert [run.status for run in load_recorded_results(chapter, profile="paper").runs] == ["finished"] * 2


@pytest.mark.parametrize(("seed_count", "leading_profile"), [(2, "standard"), (5, "paper")])
def test_paper_records_lead_once_a_claim_has_its_seeds(chapter, monkeypatch, seed_count, leading_profile):
    run_study(chapter, profile="standard", record=True)
    train(chapter, ["mlp", "linear"], seeds=seed_count, record=True)
    entries = []
    monkeypatch.setattr(claims, "show_claims", entries.extend)
    claims.judge(run_study(chapter), CLAIM)

    assert [entry["primary"] for entry in entries] == [True, False]
    assert entries[0]["profile"] == leading_profile
    (paper_entry,) = (entry for entry in entries if entry["profile"] == "paper")
    assert paper_entry["statement"] == "MLP wins (paper profile)"
    assert paper_entry["caveat"] != CLAIM.caveat
    assert "the standard profile's" in paper_entry["recorded"]["notes"][-1]


def test_records_copied_from_another_checkout_are_validated(chapter, tmp_path):
    train(chapter, ["mlp", "linear"], seeds=1, record=True)
    copy = ToyChapter(shutil.copytree(chapter.results, tmp_path / "copy"))
    assert [run.origin for run in run_study(copy).paper[0].runs] == ["recorded"] * 2

    path = copy.results / "wildfire-smoke/paper/runs/mlp/seed-0.json"
    content = json.loads(path.read_text("utf-8"))
    content["settings"]["recipe"]["epochs"] = 1
    path.write_text(json.dumps(content), "utf-8")
    assert run_study(copy).paper[0].outdated_reasons == ["epochs changed from 1 to 2 (MLP)"]
