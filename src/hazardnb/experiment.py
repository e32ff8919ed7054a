"""The object through which a notebook reads its parameters, runs studies and shows recorded results."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from hazardnb.chapter import Chapter
from hazardnb.data.datasets import SIMULATED
from hazardnb.errors import HazardError
from hazardnb.parameters import Parameters
from hazardnb.report.guards import guard
from hazardnb.report.notebook import StatusLine, say
from hazardnb.report.plots import use_style
from hazardnb.report.results import Outcome, Results
from hazardnb.report.tables import Column, format_table, show_table
from hazardnb.training import loop
from hazardnb.training.cell_code import reject_ignored_edits, resolve_variant
from hazardnb.training.checkpoint import Stage
from hazardnb.training.cluster import Job, execute_remote_runs
from hazardnb.training.hardware import GPU_TYPES, Hardware
from hazardnb.training.recipe import PAPER_PROFILE, PROFILES, RECORDABLE_PROFILES, RECORDED_PROFILE, Recipe
from hazardnb.training.records import (
    RecordStore,
    TaskSignature,
    compute_training_signature,
    list_training_changes,
)
from hazardnb.training.runs import (
    DRY_RUN,
    PARTIAL,
    Run,
    collect_provenance,
    compute_run_key,
    describe_settings,
    describe_variant,
    initialize_run,
    load_weights,
    train_or_load_run,
)
from hazardnb.training.source import is_notebook_code
from hazardnb.training.study import Study, Task, Variant

RunsBySeed = dict[int, Run]


class Experiment:
    """One execution of a notebook: its validated parameters, its hardware and the chapter's records.

    Args:
        chapter: The notebook's chapter.
        variables: The notebook's `globals()`, which hold its parameters, or any mapping of them by name.

    Attributes:
        parameters: The notebook's parameters.
        profile: The seed counts and other settings of the selected profile.
        size: The chapter's width, recipe and data size for that profile.
        data: "simulated", the name of a public dataset, or the path of a user's directory.
        options: The loader options for a user's directory.
        hardware: The device and precision of this process.
        source: A caption that names this run's profile and data.
        recorded_source: The caption of the results that were recorded on the chapter's default dataset.
    """

    def __init__(self, chapter: Chapter, variables: Mapping[str, Any]) -> None:
        self.chapter = chapter
        self._variables = variables
        self.parameters = Parameters.from_notebook(variables)
        self.parameters.validate(chapter)
        self.profile = PROFILES[self.parameters.profile]
        self.size = chapter.size(self.parameters.profile)
        self.data = self.parameters.resolve_dataset(chapter)
        self.options = chapter.reading(self.data, self.parameters.options)
        # With a scheduler, `device` names the workers' device, which this machine may lack.
        device_name = "auto" if self.parameters.scheduler else self.parameters.device
        self.hardware = Hardware.from_device_name(device_name)
        self.record_stores = {name: self._get_store(name, RECORDED_PROFILE) for name in chapter.recorded_sets}
        self.source = self._format_live_caption(self.data)
        self.recorded_source = _format_recorded_caption(chapter.real_set)
        self._code_signatures: dict[tuple[type, str], TaskSignature] = {}
        use_style()

    def __repr__(self) -> str:
        return f"{self.source} {self.hardware}."

    def is_selected(self, study_name: str) -> bool:
        """Return whether the `study` parameter allows the study called `study_name` to train."""
        return self.parameters.study in (None, study_name)

    def run(self, study: Study, task: Task) -> Outcome:
        """Train every variant of `study` on `task` with every seed, or load the runs from the cache.

        With the `record` parameter, current records are kept, and all other runs are added to the records.

        Returns:
            This run's results, together with the recorded results on each of the chapter's datasets.
        """
        reject_ignored_edits(study.variants, task, self._variables)
        status_line = StatusLine()
        records = {
            profile: {variant.key: self.load_records(variant, task, profile) for variant in study.variants}
            for profile in RECORDABLE_PROFILES
        }
        study = replace(study, variants=[self._prepare_variant(variant) for variant in study.variants])
        for variant in study.variants:
            if not variant.is_available:
                say(f"*{variant.label} does not run here, as it needs `pip install {variant.extra}`.*")
        jobs = self.list_jobs(study)

        finished_runs: dict[tuple[str, int], Run] = {}
        if self.parameters.record:
            for variant, seed in jobs:
                run = records[self.parameters.profile][variant.key][self.data].get(seed)
                if run and is_complete_record(run):
                    if run.signature is None:  # Upgrade a current record of format 1.
                        run = self.record_run(variant, task, run)
                    finished_runs[variant.key, seed] = run
        pending_jobs = [(variant, seed) for variant, seed in jobs if (variant.key, seed) not in finished_runs]
        for variant, run in self._execute_runs(pending_jobs, task, status_line):
            if self.parameters.record:
                run = self.record_run(variant, task, run)
                records[self.parameters.profile][variant.key][self.data][run.seed] = run
            finished_runs[variant.key, run.seed] = run

        current_runs = [finished_runs[variant.key, seed] for variant, seed in jobs]
        state_counts = Counter(run.status if run.status == DRY_RUN else run.origin for run in current_runs)
        summary = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        status_line.set(f"Study {study.name}: {summary or 'not chosen for this run'}.")

        labels = {variant.key: variant.label for variant in study.variants}
        recorded, *others = self._collect_results(records[RECORDED_PROFILE], labels, RECORDED_PROFILE)
        paper_results = self._collect_results(records[PAPER_PROFILE], labels, PAPER_PROFILE)
        return Outcome(
            recorded,
            Results(self.source, labels, current_runs, self.data, self.parameters.profile),
            list(filter(_belongs_to_study, others)),
            study.name,
            list(filter(_belongs_to_study, paper_results)),
        )

    def _collect_results(
        self, records: dict[str, dict[str, RunsBySeed]], labels: dict[str, str], profile: str
    ) -> list[Results]:
        results = []
        for data in self.record_stores:
            runs = [run for key in labels for _, run in sorted(records[key][data].items())]
            results.append(Results(_format_recorded_caption(data, profile), labels, runs, data, profile))
        return results

    def trained(self, variant: Variant, task: Task) -> nn.Module:
        """Return the network of `variant`, fully trained on `task` with seed 0, on the CPU in eval mode."""
        status_line = StatusLine()
        reject_ignored_edits([variant], task, self._variables)
        variant = replace(resolve_variant(variant), headline=True)
        if self.parameters.scheduler and self._should_run_remotely(variant, task):
            ((_, run, run_directory),) = execute_remote_runs(
                self.parameters.scheduler, [(variant, 0)], task, self.parameters.device
            )
            model, _, _ = initialize_run(variant, task, seed=0)
            load_weights(model, run_directory)
        else:
            run, model = self._execute_local_run(variant, task, 0, status_line)
        status_line.set(f"{variant.label}: {run.origin}. Its training took {run.seconds:.0f} s.")
        return model

    def show_measurement(
        self,
        name: str,
        table: pd.DataFrame,
        columns: Sequence[Column],
        by_dataset: bool = False,
        by_device: bool = False,
        hardware: object = None,
        is_simulated: bool = False,
    ) -> None:
        """Show a measurement that needs no seeds: first the recorded table, then this run's `table`.

        Args:
            name: The name of the record's file. With the `record` parameter, `table` replaces that record.
            table: This run's numbers, with a row for each item that was measured.
            columns: The columns to show, with their titles and decimal places.
            by_dataset: If True, the result depends on the data, and each dataset has its own record.
            by_device: If True, this is a timing, and a GPU's record is kept beside the CPU's.
            hardware: What made the measurement, for the caption, if it differs from `self.hardware`.
            is_simulated: If True, the inputs are simulated in every profile, and the captions say so.
        """
        hardware = hardware or self.hardware
        record_names = {"cpu": name}
        if by_device:
            record_names |= {gpu_type: f"{name}-{gpu_type}" for gpu_type in GPU_TYPES}
        datasets = list(self.record_stores) if by_dataset else [self.chapter.real_set]
        is_recording = self.parameters.record and self.parameters.study is None and self.data in datasets
        is_recording &= self.parameters.profile == RECORDED_PROFILE  # The paper profile records only runs.
        if is_recording:
            record_name = record_names.get(self.hardware.device.type, name)
            self.record_stores[self.data].write_table(record_name, table, collect_provenance(hardware))
        for data in datasets:
            for record_name in record_names.values():
                if record := self.record_stores[data].read_table(record_name):
                    recorded_table, provenance = record
                    source = _format_recorded_caption("simulated" if is_simulated else data)
                    caption = f"{source} {provenance['hardware']}."
                    show_table(format_table(recorded_table, columns), caption, folded=data != datasets[0])
        if not is_recording:
            source = self._format_live_caption("simulated" if is_simulated else self.data)
            show_table(format_table(table, columns), f"{source} {hardware}.")

    def _format_live_caption(self, data: str) -> str:
        return f"This run: {self.parameters.profile} profile, {Path(data).name} data."

    def load_recorded_table(self, name: str, data: str | None = None) -> pd.DataFrame:
        """Return the table that `show_measurement` recorded as `name` on `data` (default: `real_set`)."""
        store = self.record_stores[data or self.chapter.real_set]
        record = store.read_table(name)
        if record is None:
            raise HazardError(f"There is no recorded table {name!r} in {store.directory}.")
        return record[0]

    def table(
        self,
        name: str,
        table: pd.DataFrame,
        columns: Sequence[Column],
        by_set: bool = False,
        by_device: bool = False,
    ) -> pd.DataFrame:
        """Call `show_measurement`, and return the first table shown: the recorded one, or else `table`.

        The recorded table may come from another machine. To compute with this run's numbers, use `table`.
        """
        self.show_measurement(name, table, columns, by_set, by_device)
        for data in self.record_stores if by_set else [self.chapter.real_set]:
            if record := self.record_stores[data].read_table(name):
                return record[0]
        return table

    def score_guard(self, holds: object, statement: str) -> None:
        """Call `guard(holds, statement)`, except on a user's own data, for which no score floor is known."""
        if self.data in (SIMULATED, *self.record_stores):
            guard(holds, statement)
        else:
            say("*Your own data has no score guards.*")

    def load_records(
        self, variant: Variant, task: Task, profile: str = RECORDED_PROFILE
    ) -> dict[str, RunsBySeed]:
        """Return the records of `variant` by dataset and seed. Outdated ones are marked with the reasons.

        A user's variant that merely has the key of one of the book's gets none of that variant's records.
        """
        records: dict[str, RunsBySeed] = {data: {} for data in self.record_stores}
        variant = resolve_variant(variant)
        if is_notebook_code(variant.build) or is_notebook_code(variant.adapt):
            return records
        for data in self.record_stores:
            runs = self._get_store(data, profile).read_runs(variant)
            if runs and variant.is_available:
                runs = self._validate_records(runs, variant, task, data, profile)
            records[data] = {run.seed: run for run in runs}
        return records

    def record_run(self, variant: Variant, task: Task, run: Run) -> Run:
        """Write `run` to the records of this dataset and profile, with the current code's signatures."""
        width, recipe = self._get_recorded_settings(variant, self.parameters.profile)
        run = replace(
            run,
            settings=run.settings | describe_settings(variant, width, recipe),
            rehearsal=run.rehearsal or compute_training_signature(variant, task, width, recipe),
        )
        signature = self._get_code_signature(task, self.data).with_data(variant, task)
        return self._get_store(self.data, self.parameters.profile).write_run(run, signature)

    def _prepare_variant(self, variant: Variant) -> Variant:
        """Resolve the notebook's copies of package code. A variant that the book lacks trains fully."""
        variant = resolve_variant(variant)
        if variant.headline or not self.chapter.results.is_dir():
            return variant
        definition = describe_variant(variant)
        runs = [run for store in self.record_stores.values() for run in store.read_runs(variant)]
        is_recorded = any(run.settings.get("definition", definition) == definition for run in runs)
        is_edited = is_notebook_code(variant.build) or is_notebook_code(variant.adapt)
        return replace(variant, headline=is_edited or not is_recorded)

    def _validate_records(
        self, runs: list[Run], variant: Variant, task: Task, data: str, profile: str
    ) -> list[Run]:
        width, recipe = self._get_recorded_settings(variant, profile)
        training_signature = compute_training_signature(variant, task, width, recipe)
        task_signature = self._get_code_signature(task, data)
        has_recorded_data = (data, profile) == (self.data, self.parameters.profile)
        if has_recorded_data:
            task_signature = task_signature.with_data(variant, task)
        definition = describe_variant(variant)

        validated_runs = []
        for run in runs:
            reasons = list_training_changes(run, training_signature, width, recipe)
            recorded_signature = self._get_store(data, profile).read_signature(run)
            if recorded_signature:
                reasons += task_signature.list_changes(recorded_signature)
            needs_exact_data = has_recorded_data and not (recorded_signature and recorded_signature.arrays)
            if needs_exact_data and run.data_fingerprint != variant.resolve_task(task).fingerprint:
                reasons.append("the hash of the preprocessed data changed")
            if not reasons:
                validated_runs.append(run)
            elif run.settings.get("definition", definition) == definition:
                validated_runs.append(replace(run, origin="outdated", outdated_reasons=tuple(reasons)))
        return validated_runs

    def _get_code_signature(self, task: Task, data: str) -> TaskSignature:
        key = (type(task), data)
        if key not in self._code_signatures:
            self._code_signatures[key] = TaskSignature.from_code(task, data)
        return self._code_signatures[key]

    def _get_store(self, data: str, profile: str) -> RecordStore:
        return RecordStore(self.chapter.get_records_directory(data, profile))

    def _get_recorded_settings(self, variant: Variant, profile: str) -> tuple[float, Recipe]:
        config = self.chapter.size(profile)
        return config.width, variant.resolve_recipe(config.recipe)

    def list_jobs(self, study: Study) -> list[Job]:
        """Return each variant and seed of `study` that this notebook's parameters train."""
        jobs: list[Job] = []
        for variant in study.variants:
            is_main = study.main or variant.key in self.chapter.primary_variants
            default_count = self.profile.ablation_seed_count if is_main else self.profile.default_seed_count
            if variant.is_available and self.is_selected(study.name):
                jobs += [(variant, seed) for seed in range(self.parameters.seeds or default_count)]
        return jobs

    def _execute_runs(
        self, jobs: list[Job], task: Task, status_line: StatusLine
    ) -> Iterator[tuple[Variant, Run]]:
        """Yield the variant and the run of each job, from the cluster if there is one."""
        remote_jobs = []
        if scheduler := self.parameters.scheduler:
            remote_jobs = [job for job in jobs if self._should_run_remotely(job[0], task)]
        if scheduler and remote_jobs:
            remote_runs = execute_remote_runs(scheduler, remote_jobs, task, self.parameters.device)
            for finished_count, (variant, run, _) in enumerate(remote_runs, start=1):
                status_line.set(f"{finished_count} of {len(remote_jobs)} runs are back from the cluster.")
                yield variant, run
        for variant, seed in jobs:
            if (variant, seed) in remote_jobs:
                continue
            if self.parameters.record and not compute_run_key(variant, task, seed):
                raise HazardError(
                    f"{variant.label} cannot be recorded: its code is in a notebook, "
                    "or changed during this run."
                )
            run, _ = self._execute_local_run(variant, task, seed, status_line)
            yield variant, run

    def _execute_local_run(
        self, variant: Variant, task: Task, seed: int, status_line: StatusLine
    ) -> tuple[Run, nn.Module]:
        dry_run = not self._should_train_fully(variant)
        with _show_progress(status_line, f"{variant.label}, seed {seed}") as (on_epoch, on_step):
            return train_or_load_run(variant, task, seed, self.hardware, on_epoch, dry_run, on_step)

    def _should_train_fully(self, variant: Variant) -> bool:
        return self.profile.trains_all_variants or variant.headline

    def _should_run_remotely(self, variant: Variant, task: Task) -> bool:
        """A dry run is too short to send, and a worker cannot verify a notebook's code."""
        return self._should_train_fully(variant) and compute_run_key(variant, task, 0) is not None


@contextmanager
def _show_progress(
    status_line: StatusLine, run_name: str
) -> Iterator[tuple[Callable[[int, int], None], Callable[[Stage], None]]]:
    """Show the loss that the training loop logs. Yield the callbacks of `train_or_load_run`."""
    progress = {"epochs": "training", "loss": ""}

    def update(**texts: str) -> None:
        progress.update(texts)
        status_line.set(f"{run_name}: {', '.join(filter(None, progress.values()))}")

    def show_log_record(record: logging.LogRecord) -> bool:
        update(loss=record.getMessage())
        return False  # No handler prints it.

    loop.logger.setLevel(logging.DEBUG)
    loop.logger.addFilter(show_log_record)
    try:
        yield (
            lambda finished, total: update(epochs=f"{finished} of {total} epochs finished"),
            lambda stage: progress.update(epochs=stage.format_progress()),  # Shown with the next loss.
        )
    finally:
        loop.logger.removeFilter(show_log_record)
        loop.logger.setLevel(logging.NOTSET)


def is_complete_record(run: Run) -> bool:
    """Return whether `run` is a current record that recording need not train again."""
    return run.origin == "recorded" and run.status != PARTIAL


def _belongs_to_study(results: Results) -> bool:
    """Studies share variants, so further records belong to a study only if they allow a comparison."""
    has_comparison = len({run.variant for run in results.runs}) >= min(2, len(results.labels))
    return has_comparison or any(run.status == PARTIAL for run in results.runs)


def _format_recorded_caption(data: str, profile: str = RECORDED_PROFILE) -> str:
    return f"Recorded: {profile} profile, {data} data."
