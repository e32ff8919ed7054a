"""A run is one variant trained with one seed: its result, its provenance, and the cache that keeps it."""

import json
import math
import platform
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save
from torch import nn

from hazardnb.files import (
    IN_CHECKOUT,
    PROJECT_ROOT,
    compute_hash,
    get_cache_directory,
    is_cache_entry_valid,
    read_versioned_json,
    write_cache_entry,
    write_json,
)
from hazardnb.training.checkpoint import Checkpoint, Stage, TimeLimitError
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import DivergedError, EpochMetrics
from hazardnb.training.recipe import Recipe
from hazardnb.training.source import describe_callable, get_attributes, hash_source
from hazardnb.training.study import Task, Variant

RUN_FORMAT = 2
RUN_FILENAME = "run.json"
WEIGHTS_FILENAME = "weights.safetensors"
FINISHED = "finished"
DIVERGED = "loss became NaN"
DRY_RUN = "executed only"
PARTIAL = "partial"
DRY_RUN_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class Run:
    """The result of training one variant with one seed.

    Attributes:
        variant: The variant's key.
        seed: The seed of the initial weights, the batch order and the augmentation.
        status: FINISHED, DIVERGED, DRY_RUN, or PARTIAL if a time limit interrupted it.
        scores: The metrics by name. Empty unless the run finished.
        curve: The metrics of each epoch.
        seconds: The duration of training and evaluation.
        settings: The `model`, its `width`, the `recipe`, and the variant's whole `definition`. A partial run
            also has its `progress`, as a phrase.
        data_fingerprint: A hash of the samples.
        provenance: The commit, library versions, hardware and date.
        rehearsal: In a record, the result of `records.compute_training_signature`.
        signature: In a record of format 2, the identifier of its `records.TaskSignature`.
        origin: "trained", "loaded", "recorded" or "outdated". It is not stored.
        outdated_reasons: For an outdated record, what has changed. It is not stored.
    """

    variant: str
    seed: int
    status: str
    scores: dict[str, float]
    curve: list[EpochMetrics]
    seconds: float
    settings: dict[str, Any]
    data_fingerprint: str
    provenance: dict[str, Any]
    rehearsal: list[float] | None = None
    signature: str | None = None
    origin: str = "trained"
    outdated_reasons: tuple[str, ...] = ()

    def write(self, path: Path) -> None:
        """Write the run as JSON."""
        content = asdict(self)
        del content["origin"], content["outdated_reasons"]
        write_json(path, {"format": RUN_FORMAT} | content)

    @classmethod
    def read(cls, path: Path, origin: str, variant: Variant | None = None) -> Self:
        """Read a run of any format. With `variant`, the run takes its key: the cache is shared by keys."""
        content = read_versioned_json(path, RUN_FORMAT)
        del content["format"]
        if variant:
            content["variant"] = variant.key
        return cls(**content, origin=origin)


def initialize_run(variant: Variant, task: Task, seed: int) -> tuple[nn.Module, Task, Recipe]:
    """Seed torch, and return the untrained network with the task and recipe that `variant` uses."""
    task = variant.resolve_task(task)
    torch.manual_seed(seed)
    model = variant.build(task.width)
    torch.manual_seed(seed)  # The batch order must not depend on the number of initialized weights.
    return model, task, variant.resolve_recipe(task.recipe)


def train_or_load_run(
    variant: Variant,
    task: Task,
    seed: int,
    hardware: Hardware,
    on_epoch: Callable[[int, int], None] | None = None,
    dry_run: bool = False,
    on_step: Callable[[Stage], None] | None = None,
    deadline: float = math.inf,
) -> tuple[Run, nn.Module]:
    """Load a run from the cache, or train, evaluate and cache it. A damaged cache entry is trained again.

    Training saves a checkpoint in the cache every minute, and an interrupted run continues from it.

    Args:
        variant: The network and its overrides.
        task: The data, before `variant.adapt`.
        seed: The run's seed.
        hardware: The device and precision.
        on_epoch: Called after each epoch with the numbers of finished and of all epochs.
        dry_run: If True, take four steps on a subset to check that the code runs, and keep no score.
        on_step: Called after each step of `fit`.
        deadline: The `time.monotonic()` at which training saves its checkpoint and returns a partial run.

    Returns:
        The run, and its trained network on the CPU in evaluation mode.
    """
    if dry_run:
        task = task.miniature(DRY_RUN_SAMPLE_COUNT)
    model, task, recipe = initialize_run(variant, task, seed)
    if dry_run:
        recipe = replace(recipe, epochs=2, batch=16, most_steps=2)
    run_key = None if dry_run else compute_initialized_run_key(variant, task, seed, model, recipe)
    run_directory = get_run_directory(run_key, describe_environment(hardware)) if run_key else None
    if run_directory and is_cache_entry_valid(run_directory):
        return Run.read(run_directory / RUN_FILENAME, "loaded", variant), load_weights(model, run_directory)

    checkpoint = Checkpoint(run_directory and run_directory.with_suffix(".checkpoint"), deadline, on_step)
    curve: list[EpochMetrics] = checkpoint.state.setdefault("curve", [])
    settings = describe_settings(variant, task.width, recipe)
    try:
        with checkpoint:
            for metrics in task.train(model, recipe, hardware):
                curve.append(_round_metrics(metrics))
                if on_epoch:
                    on_epoch(len(curve), recipe.epochs)
        scores = _round_metrics(task.score(model, hardware))
        status = DRY_RUN if dry_run else FINISHED
    except DivergedError:
        status = DIVERGED
    except TimeLimitError as error:
        status = PARTIAL
        settings["progress"] = f"{len(curve)} of {recipe.epochs} epochs. {error}"
    run = Run(
        variant=variant.key,
        seed=seed,
        status=status,
        scores=scores if status == FINISHED else {},
        curve=curve,
        seconds=round(checkpoint.elapsed_seconds, 1),
        settings=settings,
        data_fingerprint=task.fingerprint,
        provenance=collect_provenance(hardware),
    )

    def write_files(directory: Path) -> None:
        run.write(directory / RUN_FILENAME)
        save_weights(model.state_dict(), directory / WEIGHTS_FILENAME)

    if run_directory and status != PARTIAL:
        write_cache_entry(run_directory, write_files)
        checkpoint.delete()
    return run, model.cpu().eval()


def compute_run_key(variant: Variant, task: Task, seed: int) -> str | None:
    """Hash everything that decides a run, except the machine.

    Returns:
        None if another process could not reproduce the run from the files, as with a notebook's code.
    """
    model, task, recipe = initialize_run(variant, task, seed)
    return compute_initialized_run_key(variant, task, seed, model, recipe, allow_notebook_code=False)


def compute_initialized_run_key(
    variant: Variant,
    task: Task,
    seed: int,
    model: nn.Module,
    recipe: Recipe,
    allow_notebook_code: bool = True,
) -> str | None:
    """Compute the run cache's key from the results of `initialize_run`. See `hash_source`."""
    task_config = get_attributes(task)
    task_config.pop("splits", None)  # The fingerprint covers the samples.
    layer_types = {type(module) for module in model.modules()}
    code = (train_or_load_run, variant.build, variant.adapt, layer_types, type(task))
    return hash_source(
        code, task_config, task.fingerprint, task.width, recipe, seed, allow_notebook_code=allow_notebook_code
    )


def describe_environment(hardware: Hardware) -> str:
    """Name the hardware, precision and torch version, which decide how a run rounds."""
    return f"{hardware}, torch {torch.__version__}"


def get_run_directory(run_key: str, environment: str) -> Path:
    """Return the cache entry of a run, given `compute_run_key` and `describe_environment`."""
    return get_cache_directory() / "runs" / compute_hash(run_key, environment)


def describe_variant(variant: Variant) -> str:
    """Describe all fields of `variant` that affect training."""
    return (
        f"build={describe_callable(variant.build)}, adapt={describe_callable(variant.adapt)}, "
        f"recipe={dict(sorted(variant.recipe.items()))}, stretch={variant.stretch}"
    )


def describe_settings(variant: Variant, width: float, recipe: Recipe) -> dict[str, Any]:
    """Return the `settings` field of a run."""
    return {
        "model": describe_callable(variant.build),
        "width": width,
        "recipe": json.loads(json.dumps(asdict(recipe))),  # As stored, so a loaded run equals a trained one.
        "definition": describe_variant(variant),
    }


def load_weights(model: nn.Module, run_directory: Path) -> nn.Module:
    """Load a cached run's weights into `model`, and return it in evaluation mode."""
    model.load_state_dict(load_file(run_directory / WEIGHTS_FILENAME))
    return model.eval()


def save_weights(state_dict: dict[str, torch.Tensor], path: Path) -> None:
    """Write a state dictionary in the safetensors format."""
    path.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in state_dict.items()}))


def _round_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Round to six digits. Weights that diverged in the last step first show here, as a NaN metric."""
    if not all(map(math.isfinite, metrics.values())):
        raise DivergedError(f"A metric is not finite: {metrics}.")
    return {name: float(f"{value:.6g}") for name, value in metrics.items()}


LIBRARIES = ("hazardnb", "torch", "timm", "numpy", "opencv-python-headless", "onnxruntime")


def collect_provenance(hardware: object) -> dict[str, Any]:
    """Return the `commit`, `versions`, `hardware` and `date` fields of a record or model card."""
    return {
        "commit": _describe_commit(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "hardware": str(hardware),
        "date": date.today().isoformat(),
    }


def _describe_commit() -> str | None:
    """Return the checkout's commit, with "+changes" if the package or a notebook differs from it."""
    if not (IN_CHECKOUT and (PROJECT_ROOT / ".git").exists() and shutil.which("git")):
        return None
    suffix = "+changes" if _run_git("status", "--porcelain", "src", "notebooks") else ""
    return _run_git("rev-parse", "--short=12", "HEAD") + suffix


def _run_git(*arguments: str) -> str:
    process = subprocess.run(["git", *arguments], cwd=PROJECT_ROOT, capture_output=True, text=True)
    return process.stdout.strip()
