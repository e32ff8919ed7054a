"""Every committed record is one that the current code would reproduce."""

import pytest

from hazardnb.chapters import CHAPTERS
from hazardnb.data.datasets import SIMULATED
from hazardnb.report.results import load_recorded_results
from hazardnb.training.notebook_studies import collect_studies
from hazardnb.training.recipe import RECORDABLE_PROFILES, RECORDED_PROFILE

RECORD_SETS = [
    (name, data, profile)
    for name, chapter in CHAPTERS.items()
    for data in chapter.recorded_sets
    for profile in RECORDABLE_PROFILES
    if profile == RECORDED_PROFILE or chapter.get_records_directory(data, profile).exists()
]


@pytest.mark.slow
@pytest.mark.parametrize(("chapter_name", "data", "profile"), RECORD_SETS)
def test_committed_records_are_current(chapter_name, data, profile, request):
    """This checks the recipe, the training code, the metrics, the real data and the pretrained checkpoint."""
    if data != SIMULATED:
        request.getfixturevalue("coal_dataset" if chapter_name == "ladle" else f"{chapter_name}_dataset")
    chapter = CHAPTERS[chapter_name]
    committed_runs = load_recorded_results(chapter, data, profile).runs
    outdated_reasons = {}
    for notebook_path in chapter.notebooks:
        for experiment, study, task in collect_studies(notebook_path, profile=profile, data=data):
            for variant in study.variants:
                if any(run.variant == variant.key for run in committed_runs):
                    runs = experiment.load_records(variant, task, profile)[data]
                    assert runs, f"{notebook_path.name} defines {variant.key} differently from its records."
                    for seed, run in runs.items():
                        outdated_reasons[variant.key, seed] = run.outdated_reasons

    assert committed_runs
    assert outdated_reasons == {(run.variant, run.seed): () for run in committed_runs}
    assert all(run.signature for run in committed_runs)
