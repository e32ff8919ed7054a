"""The book's one training loop, and batched inference."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hazardnb.data.samples import Samples, count_samples
from hazardnb.training.checkpoint import track_stage
from hazardnb.training.hardware import Hardware
from hazardnb.training.recipe import Recipe
from hazardnb.training.step import Batch, build_train_step

logger = logging.getLogger(__name__)

EpochMetrics = dict[str, float]  # One point of a learning curve.
LOSS_CHECK_INTERVAL = 25  # In steps. Reading the loss synchronizes a GPU, so it is not read at every step.


class DivergedError(ArithmeticError):
    """The loss or a score became NaN or infinite."""


class Objective(Protocol):
    """The two parts of training that depend on the problem: preprocessing and the loss."""

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Convert rows of the stored samples to the network's inputs and the loss's targets."""

    def compute_loss(self, output: Any, targets: Batch) -> Tensor:
        """Return the scalar loss of the network's `output`."""


def fit(
    model: nn.Module,
    samples: Samples,
    objective: Objective,
    recipe: Recipe,
    hardware: Hardware,
    fill_epochs: bool = False,
) -> Iterator[float]:
    """Train `model` in place, and yield the mean loss of each epoch.

    This is a generator: nothing is trained until it is iterated. Randomness comes from torch's seed. Inside
    a `Checkpoint`, training continues from the saved step, and epochs that had finished are not yielded.

    Args:
        model: The network. It is moved to the device of `hardware`.
        samples: The training samples, as arrays of equal length.
        objective: Preprocesses each batch and computes its loss.
        recipe: The hyperparameters.
        hardware: The device and precision.
        fill_epochs: If True, a small dataset is repeated, so that each epoch has `recipe.most_steps` steps.

    Raises:
        DivergedError: If the loss becomes NaN or infinite.
        TimeLimitError: If the deadline of the enclosing `Checkpoint` has passed.
    """
    hardware.move_model(model)
    optimizer = recipe.build_optimizer(model.parameters())
    load_batch = _create_batch_loader(samples, hardware)
    run_forward_and_backward = build_train_step(model, objective.compute_loss, hardware)

    sample_count = count_samples(samples)
    epoch_size = sample_count
    if fill_epochs:
        epoch_size *= math.ceil((recipe.most_steps or 1) * recipe.batch / sample_count)
    batch_size = min(recipe.batch, epoch_size)
    steps_per_epoch = min(epoch_size // batch_size, recipe.most_steps or epoch_size)
    total_steps = recipe.epochs * steps_per_epoch

    with track_stage(model, optimizer, hardware.device, total_steps, steps_per_epoch) as stage:
        while stage.step < total_steps:
            epoch, step = divmod(stage.step, steps_per_epoch)
            if step == 0:
                stage.sample_order = torch.randperm(epoch_size) % sample_count
                stage.loss_sum = torch.zeros((), device=hardware.device)
            if step == 0 or stage.step == stage.first_step:
                model.train()
            for group in optimizer.param_groups:
                group["lr"] = recipe.compute_learning_rate(stage.step, total_steps)

            batch = load_batch(stage.sample_order[step * batch_size : (step + 1) * batch_size])
            inputs, targets = objective.preprocess_batch(batch, augment=True)
            stage.loss_sum += run_forward_and_backward(inputs, targets)
            optimizer.step()
            stage.step += 1

            remaining_steps = steps_per_epoch - 1 - step
            if remaining_steps % LOSS_CHECK_INTERVAL == 0:
                mean_loss = stage.loss_sum.item() / (step + 1)
                logger.debug("loss %.4g at step %d of %d", mean_loss, step + 1, steps_per_epoch)
                if not math.isfinite(mean_loss):
                    raise DivergedError(f"The loss was {mean_loss} in epoch {epoch + 1}.")
                if remaining_steps == 0:
                    yield mean_loss
            stage.finish_step()


@torch.no_grad()
def predict_samples(
    model: nn.Module, samples: Samples, objective: Objective, hardware: Hardware, batch_size: int = 128
) -> np.ndarray:
    """Return the float32 output of `model` for every sample, in evaluation mode and without augmentation."""
    hardware.move_model(model).eval()
    load_batch = _create_batch_loader(samples, hardware)
    outputs = []
    with hardware.autocast():
        for indices in torch.arange(count_samples(samples)).split(batch_size):
            inputs, _ = objective.preprocess_batch(load_batch(indices), augment=False)
            outputs.append(model(inputs))
    return torch.cat(outputs).float().cpu().numpy()


def _create_batch_loader(samples: Samples, hardware: Hardware) -> Callable[[Tensor], Batch]:
    """Return a function from row indices to a batch of the numeric columns, on the device.

    The samples are copied to a CUDA GPU once if they fit in a third of its free memory.
    """
    device = hardware.device
    tensors = {name: torch.from_numpy(column) for name, column in samples.items() if column.dtype.kind != "U"}
    byte_count = sum(tensor.nbytes for tensor in tensors.values())
    fits_on_gpu = device.type == "cuda" and byte_count < torch.cuda.mem_get_info(device)[0] / 3
    storage_device = device if fits_on_gpu else torch.device("cpu")
    tensors = {name: tensor.to(storage_device) for name, tensor in tensors.items()}

    def load_batch(indices: Tensor) -> Batch:
        indices = indices.to(storage_device, non_blocking=True)
        return {name: tensor.index_select(0, indices).to(device) for name, tensor in tensors.items()}

    return load_batch
