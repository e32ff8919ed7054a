"""Training a deployment model in stages, with a checkpoint, a moving average of its weights and progress."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hazardnb.data.samples import Samples, count_samples, hash_samples
from hazardnb.deploy.progress import report_progress
from hazardnb.errors import HazardError
from hazardnb.files import PACKAGE_ROOT, compute_hash, get_cache_directory, hash_file
from hazardnb.training.checkpoint import Checkpoint, Stage
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import DivergedError, Objective, fit
from hazardnb.training.recipe import Recipe

AVERAGING_HORIZON = 0.25  # The moving average's time constant, as a fraction of a stage's steps.
StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingStage:
    """One call of `fit`. It continues from the weights of the previous stage, with a new optimizer.

    Attributes:
        name: For the progress lines and the model card.
        build_samples: Returns the samples. It is called when the stage starts, so it may use the network,
            for example to mine hard negatives. It must be deterministic: a resumed training calls it again.
        objective: The preprocessing and the loss.
        recipe: The hyperparameters.
    """

    name: str
    build_samples: Callable[[], Samples]
    objective: Objective
    recipe: Recipe


def copy_weights(module: nn.Module) -> StateDict:
    """Return a copy of the parameters and buffers of `module` on the CPU."""
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in module.state_dict().items()}


def interpolate_weights(start: StateDict, end: StateDict, fraction: float) -> StateDict:
    """Return `start + fraction * (end - start)`. Integer buffers, such as step counts, are those of `end`."""
    return {
        key: torch.lerp(start[key], tensor, fraction) if tensor.is_floating_point() else tensor
        for key, tensor in end.items()
    }


def update_moving_average(average: StateDict, weights: StateDict, step: int, total_steps: int) -> None:
    """Update an exponential moving average in place with the `weights` after `step`, counted from 1.

    Until the horizon is reached this is the plain mean, so the average has no bias towards the first step.
    """
    fraction = 1 / min(step, max(1.0, AVERAGING_HORIZON * total_steps))
    for key, tensor in weights.items():
        if step == 1 or not tensor.is_floating_point():
            average[key] = tensor.clone()
        else:
            average[key] = average[key].to(tensor.device).lerp_(tensor, fraction)


@contextmanager
def open_checkpoint(
    network: nn.Module, stages: Sequence[TrainingStage], hardware: Hardware, *options: object
) -> Iterator[Checkpoint]:
    """Yield the checkpoint of this training, which is deleted unless the block is interrupted.

    Its name covers the package's code, the initial weights, the random state, the first stage's samples,
    every recipe, the hardware and `options`, so that only the same training continues from it.
    """
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    for tensor in copy_weights(network).values():
        digest.update(tensor.numpy().tobytes())
    name = compute_hash(
        [hash_file(path) for path in sorted(PACKAGE_ROOT.rglob("*.py"))],
        digest.hexdigest(),
        hash_samples(stages[0].build_samples()),
        [stage.recipe for stage in stages],
        (torch.__version__, str(hardware), options),
    )
    with Checkpoint(get_cache_directory() / "checkpoints" / f"train-{name}.pt") as checkpoint:
        try:
            yield checkpoint
        except HazardError:  # The same training would fail in the same way.
            checkpoint.delete()
            raise
        checkpoint.delete()


def train_stages(
    network: nn.Module,
    stages: Sequence[TrainingStage],
    hardware: Hardware,
    checkpoint: Checkpoint,
    fill_epochs: bool = False,
    sample_unit: str = "pictures",
) -> tuple[StateDict, list[dict[str, Any]]]:
    """Train `network` in place, or continue from `checkpoint`, which must be the active one.

    Args:
        network: The module to train.
        stages: The stages, in order.
        hardware: The device and precision.
        checkpoint: See `open_checkpoint`.
        fill_epochs: See `fit`.
        sample_unit: The key under which each stage's record stores the number of samples.

    Returns:
        The moving average of the last stage's weights, and each stage's record for the model card.
    """
    average: StateDict = checkpoint.state.setdefault("average", {})
    if checkpoint.saved_stages:
        report_progress(f"Continuing an interrupted training from {checkpoint.path}")

    def finish_step(label: str, is_last_stage: bool, state: Stage) -> None:
        if is_last_stage:
            update_moving_average(average, network.state_dict(), state.step, state.total_steps)
        if state.step == state.total_steps:
            checkpoint.next_save_time = 0
        is_milestone = state.step == state.first_step + 1 or state.step % state.steps_per_epoch == 0
        report_progress(
            f"{label}: step {state.step} of {state.total_steps}, {state.format_progress()}", is_milestone
        )

    records = []
    for index, stage in enumerate(stages):
        label = f"Stage {index + 1} of {len(stages)} ({stage.name})" if len(stages) > 1 else "Training"
        if index:
            report_progress(f"{label}: preparing the samples")
        samples = stage.build_samples()
        losses = checkpoint.state.setdefault(f"losses_{index}", [])
        checkpoint.on_step = partial(finish_step, label, index == len(stages) - 1)
        try:
            for loss in fit(network, samples, stage.objective, stage.recipe, hardware, fill_epochs):
                losses.append(round(loss, 5))
        except DivergedError as error:
            raise HazardError(f"Training diverged, so no model was saved. {error}") from error
        record = {"name": stage.name, "recipe": asdict(stage.recipe), sample_unit: count_samples(samples)}
        records.append(record | {"fingerprint": hash_samples(samples), "loss": losses})
    return {key: tensor.cpu() for key, tensor in average.items()}, records
