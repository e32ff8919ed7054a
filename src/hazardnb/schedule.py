"""Training a chapter's runs from the command line: in order of importance, within a time limit."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import psutil
import torch

from hazardnb.chapter import Chapter
from hazardnb.data.samples import count_samples
from hazardnb.errors import HazardError
from hazardnb.experiment import Experiment, is_complete_record
from hazardnb.files import is_cache_entry_valid
from hazardnb.parameters import Parameters, list_study_names
from hazardnb.training.cell_code import resolve_variant
from hazardnb.training.checkpoint import Checkpoint, Stage, TimeLimitError, format_duration
from hazardnb.training.loop import DivergedError
from hazardnb.training.notebook_studies import collect_studies
from hazardnb.training.recipe import PROFILES
from hazardnb.training.runs import (
    PARTIAL,
    compute_run_key,
    describe_environment,
    get_run_directory,
    initialize_run,
    train_or_load_run,
)
from hazardnb.training.step import WARMUP_STEP_COUNT
from hazardnb.training.study import BaseTask, Task, Variant

MEASUREMENT_DURATION_S = 1.0
MEASUREMENT_SAMPLE_COUNT = 8  # In each split, for a method that does not use the training loop.
PROGRESS_INTERVAL_S = 15.0
LogFunction = Callable[[str], None]


@dataclass(frozen=True)
class PlannedRun:
    """One variant and seed, with the experiment and the task that its notebook gives it."""

    experiment: Experiment
    task: Task
    variant: Variant
    seed: int

    @property
    def name(self) -> str:
        """The chapter and the variant's key."""
        return f"{self.experiment.chapter.name}/{self.variant.key}"

    @property
    def is_primary(self) -> bool:
        """Whether a primary claim needs this run."""
        return self.variant.key in self.experiment.chapter.primary_variants

    def is_recorded(self) -> bool:
        """Return whether this run is being recorded, and has a complete and current record already."""
        parameters = self.experiment.parameters
        if not parameters.record:
            return False
        records = self.experiment.load_records(self.variant, self.task, parameters.profile)
        record = records[self.experiment.data].get(self.seed)
        return record is not None and is_complete_record(record)

    def is_cached(self) -> bool:
        """Return whether the run cache has the finished run."""
        run_key = compute_run_key(self.variant, self.task, self.seed)
        environment = describe_environment(self.experiment.hardware)
        return run_key is not None and is_cache_entry_valid(get_run_directory(run_key, environment))


@dataclass(frozen=True)
class RunCost:
    """The measured cost of one variant.

    Attributes:
        run_seconds: The estimated duration of a run, without validation if it is computed from steps.
        step_seconds: The duration of one step; None for a method that does not use the training loop.
        memory_bytes: The peak of the GPU's allocated memory, or the process's resident memory in a step.
    """

    run_seconds: float
    step_seconds: float | None
    memory_bytes: int

    def __str__(self) -> str:
        step = f"{self.step_seconds:.3g} s a step, " if self.step_seconds else ""
        return f"{step}about {format_duration(self.run_seconds)} a run, {self.memory_bytes / 1e9:.1f} GB"


def train_by_priority(
    chapters: Sequence[Chapter],
    parameters: Parameters,
    variant_keys: Sequence[str],
    time_limit_minutes: float | None,
    log_message: LogFunction,
) -> None:
    """Train the runs of the chapters' notebooks into the run cache, and record them if `parameters` say so.

    The primary claims' runs come first, one seed of every variant before the next seed.

    Args:
        chapters: The chapters.
        parameters: The notebooks' parameters.
        variant_keys: If not empty, only these variants are trained.
        time_limit_minutes: After this time, counted from the call, the current run saves its checkpoint.
        log_message: Receives the estimates and the progress, a line at a time.
    """
    if time_limit_minutes is not None and not time_limit_minutes > 0:
        raise HazardError(f"--time-limit must be a positive number of minutes, not {time_limit_minutes}.")
    if parameters.scheduler:
        raise HazardError("--variant and --time-limit train in this process, so they exclude --scheduler.")
    deadline = time.monotonic() + 60 * (time_limit_minutes or math.inf)
    for chapter in chapters:
        parameters.validate(chapter)
    if not PROFILES[parameters.profile].trains_all_variants:
        raise HazardError("--variant and --time-limit need --profile standard or --profile paper.")

    log_message("Loading the data ...")
    runs = plan_runs(chapters, parameters, variant_keys)
    pending_runs = []
    for run in runs:
        if run.is_recorded():
            continue
        if not run.is_cached():
            pending_runs.append(run)
        elif parameters.record:
            _execute_run(run, deadline, log_message)
    finished_count = len(runs) - len(pending_runs)
    costs = _report_costs(pending_runs, deadline, log_message)

    for run in pending_runs:
        if time.monotonic() >= deadline:
            break
        if run.name not in costs:
            costs[run.name] = measure_cost(run)
            log_message(f"{run.name}: {costs[run.name]}.")
        if costs[run.name].step_seconds is None and time.monotonic() + costs[run.name].run_seconds > deadline:
            log_message(f"{run.name}, seed {run.seed}: skipped, as it cannot pause at the time limit.")
        else:
            finished_count += _execute_run(run, deadline, log_message)
    advice = "" if finished_count == len(runs) else " Repeat the command to continue."
    log_message(f"{finished_count} of {len(runs)} runs are finished.{advice}")


def plan_runs(
    chapters: Sequence[Chapter], parameters: Parameters, variant_keys: Sequence[str] = ()
) -> list[PlannedRun]:
    """Return the distinct runs of the chapters' studies in order of importance, without training any."""
    runs: dict[tuple[str, int], PlannedRun] = {}
    for chapter in chapters:
        for notebook_path in chapter.notebooks:
            study_names = list_study_names(notebook_path)
            if not study_names or parameters.study not in (None, *study_names):
                continue
            for experiment, study, task in collect_studies(notebook_path, **asdict(parameters)):
                for variant, seed in experiment.list_jobs(study):
                    run = PlannedRun(experiment, task, resolve_variant(variant), seed)
                    runs.setdefault((run.name, seed), run)

    known_keys = list(dict.fromkeys(run.variant.key for run in runs.values()))
    for key in variant_keys:
        if key not in known_keys:
            raise HazardError(f"There is no variant {key!r}. The keys are: {', '.join(known_keys)}.")
    selected_runs = [run for run in runs.values() if run.variant.key in (variant_keys or known_keys)]
    return sorted(selected_runs, key=lambda run: (not run.is_primary, run.seed))


def measure_cost(run: PlannedRun) -> RunCost:
    """Time a few training steps of `run`, or without the training loop a whole run on a few samples."""
    hardware = run.experiment.hardware
    is_cuda = hardware.device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(hardware.device)
    resident_bytes = [psutil.Process().memory_info().rss]
    step_times: list[float] = []
    step_counts = []

    def on_step(stage: Stage) -> None:
        hardware.synchronize()
        step_times.append(time.perf_counter())
        step_counts.append(recipe.epochs * stage.steps_per_epoch)
        if len(step_times) > warmup_count and step_times[-1] - step_times[0] > MEASUREMENT_DURATION_S:
            raise TimeLimitError

    def train_and_time(task: Task) -> float:
        model, task, _ = initialize_run(run.variant, task, run.seed)
        for module in model.children():  # A backward pass starts when the most activations are held.
            module.register_forward_hook(record_resident_memory)
        start_time = time.perf_counter()
        with Checkpoint(None, on_step=on_step), suppress(TimeLimitError, DivergedError):
            list(task.train(model, recipe, hardware))
            if not step_times:
                task.score(model, hardware)
        return time.perf_counter() - start_time

    def record_resident_memory(*hook_arguments: object) -> None:
        if len(step_times) < warmup_count:
            resident_bytes.append(psutil.Process().memory_info().rss)

    warmup_count = WARMUP_STEP_COUNT + 1 if is_cuda else 1  # A GPU's last warm-up step captures its graph.
    recipe = run.variant.resolve_recipe(run.variant.resolve_task(run.task).recipe)
    subset = run.task.miniature(MEASUREMENT_SAMPLE_COUNT)
    with torch.random.fork_rng(devices=[]):
        if _uses_training_loop(run, subset):
            run_seconds = train_and_time(run.task)
        else:
            run_seconds = train_and_time(subset) * _count_task_samples(run.task) / _count_task_samples(subset)

    step_seconds = None
    if len(step_times) > warmup_count:
        timed_steps = step_times[warmup_count - 1 :]
        step_seconds = (timed_steps[-1] - timed_steps[0]) / (len(timed_steps) - 1)
        run_seconds = step_seconds * step_counts[0]
    memory_bytes = torch.cuda.max_memory_allocated(hardware.device) if is_cuda else max(resident_bytes)
    return RunCost(run_seconds, step_seconds, memory_bytes)


def _uses_training_loop(run: PlannedRun, subset: Task) -> bool:
    """Return whether a step of `fit` is taken, as it is by all but closed-form and online methods."""
    model, task, recipe = initialize_run(run.variant, subset, run.seed)
    try:
        with Checkpoint(None, deadline=0):
            list(task.train(model, recipe, run.experiment.hardware))
    except (TimeLimitError, DivergedError):
        return True
    return False


def _count_task_samples(task: Task) -> int:
    return sum(map(count_samples, task.splits.values())) if isinstance(task, BaseTask) else 1


def _report_costs(runs: list[PlannedRun], deadline: float, log_message: LogFunction) -> dict[str, RunCost]:
    """Measure the variants of the most important runs, and log the estimated total."""
    costs: dict[str, RunCost] = {}
    if not runs:
        return costs
    log_message(f"Measuring the cost on {runs[0].experiment.hardware} ...")
    first_runs = [run for run in runs if run.is_primary == runs[0].is_primary]
    for run in first_runs:
        if run.name not in costs and (not costs or time.monotonic() < deadline):
            costs[run.name] = measure_cost(run)
            log_message(f"{run.name}: {costs[run.name]}.")

    mean_seconds = sum(cost.run_seconds for cost in costs.values()) / len(costs)
    durations = [costs[run.name].run_seconds if run.name in costs else mean_seconds for run in runs]
    if len(first_runs) < len(runs):
        primary_duration = format_duration(sum(durations[: len(first_runs)]))
        log_message(f"Runs left for the primary claims: {len(first_runs)}, taking about {primary_duration}.")
    assumption = "" if all(run.name in costs for run in runs) else ", if the other variants cost as much"
    log_message(f"Runs left in all: {len(runs)}, taking about {format_duration(sum(durations))}{assumption}.")
    return costs


def _execute_run(planned_run: PlannedRun, deadline: float, log_message: LogFunction) -> bool:
    """Train or load one run, and record it if the parameters say so. Return whether it is finished."""
    experiment = planned_run.experiment
    prefix = f"{planned_run.name}, seed {planned_run.seed}"
    next_log_time = 0.0

    def log_progress(text: str) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            log_message(f"{prefix}: {text}")
            next_log_time = time.monotonic() + PROGRESS_INTERVAL_S

    run, _ = train_or_load_run(
        planned_run.variant,
        planned_run.task,
        planned_run.seed,
        experiment.hardware,
        on_epoch=lambda finished_count, _: log_progress(f"epoch {finished_count} finished"),
        on_step=lambda stage: log_progress(stage.format_progress()),
        deadline=deadline,
    )
    if experiment.parameters.record:
        experiment.record_run(planned_run.variant, planned_run.task, run)
    if run.status == PARTIAL:
        log_message(f"{prefix}: saved after {run.settings['progress']}")
    else:
        log_message(f"{prefix}: {run.status}, after {format_duration(run.seconds)} of training.")
    return run.status != PARTIAL
