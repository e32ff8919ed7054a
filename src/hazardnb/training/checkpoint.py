"""Saving the state of a long training, so that it continues after a kill or a time limit."""

import copy
import math
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from hazardnb.files import write_atomically

SAVE_INTERVAL_S = 60.0
_active_checkpoint: ContextVar["Checkpoint | None"] = ContextVar("active_checkpoint", default=None)


class TimeLimitError(Exception):
    """The deadline passed before training finished. The checkpoint holds its state."""


class Stage:
    """The state of one call of `fit`. A training may make several calls, one after the other.

    Attributes:
        step: The number of finished steps, over all epochs.
        first_step: The step at which this process started, which is 0 unless the stage was resumed.
        total_steps: The number of steps in the whole stage.
        steps_per_epoch: The number of steps in each epoch.
        sample_order: The indices of the current epoch's samples.
        loss_sum: The sum of the current epoch's losses.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        total_steps: int,
        steps_per_epoch: int,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.device = device
        self.total_steps = total_steps
        self.steps_per_epoch = steps_per_epoch
        self.step = 0
        self.first_step = 0
        self.sample_order = torch.zeros(0, dtype=torch.int64)
        self.loss_sum = torch.zeros((), device=device)
        self.checkpoint = _active_checkpoint.get()
        self._start_time = time.perf_counter()

    def finish_step(self) -> None:
        """Report the progress to the checkpoint, if there is one, which may save or raise TimeLimitError."""
        if self.checkpoint:
            self.checkpoint.finish_step(self)

    def format_progress(self) -> str:
        """Return the current epoch, and the time that this stage still needs at its speed so far."""
        seconds_per_step = (time.perf_counter() - self._start_time) / max(1, self.step - self.first_step)
        time_left = format_duration(seconds_per_step * (self.total_steps - self.step))
        epoch = math.ceil(self.step / self.steps_per_epoch)
        return f"epoch {epoch} of {self.total_steps // self.steps_per_epoch}, about {time_left} left"

    def get_state(self, is_finished: bool = False) -> dict[str, Any]:
        """Return all that the following steps depend on. A finished stage needs no optimizer state."""
        rng_states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            rng_states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return {
            "step": self.total_steps if is_finished else self.step,
            "model": self.model.state_dict(),
            "optimizer": None if is_finished else self.optimizer.state_dict(),
            "sample_order": self.sample_order,
            "loss_sum": self.loss_sum,
            "rng_states": rng_states,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`."""
        self.step = state["step"]
        self.first_step = state["step"]
        self.model.load_state_dict(state["model"])
        if state["optimizer"]:
            self.optimizer.load_state_dict(state["optimizer"])
        self.sample_order = state["sample_order"]
        self.loss_sum = state["loss_sum"].to(self.device)
        torch.set_rng_state(state["rng_states"][0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(state["rng_states"][1], self.device)


class Checkpoint:
    """A context in which every call of `fit` saves its state, or continues from the saved one.

    To resume, execute the same code again. Each finished stage then loads its final weights and returns at
    once, and the interrupted stage continues at its saved step. With the same CPU, thread count and library
    versions, the result equals that of an uninterrupted training. A damaged file is ignored.

    Args:
        path: The checkpoint's file, or None to save nothing. Its name must identify the code, the data and
            the seed, as they are not checked.
        deadline: The `time.monotonic()` after which the next step saves and raises TimeLimitError.
        on_step: Called after each step.

    Attributes:
        state: Tensors, numbers, lists and dictionaries that the code around `fit` carries from one epoch to
            the next. They are saved and restored with the weights.
        next_save_time: The `time.monotonic()` after which the next step saves.
    """

    def __init__(
        self,
        path: Path | None,
        deadline: float = math.inf,
        on_step: Callable[[Stage], None] | None = None,
    ) -> None:
        self.path = path
        self.deadline = deadline
        self.on_step = on_step
        content = _read_checkpoint_file(path) if path else {}
        self.state: dict[str, Any] = content.get("state", {})
        self.saved_stages: list[dict[str, Any]] = content.get("stages", [])
        self.finished_stages: list[dict[str, Any]] = []
        self._earlier_seconds: float = content.get("seconds", 0.0)
        self._start_time = time.monotonic()
        self.next_save_time = self._start_time + SAVE_INTERVAL_S

    def __enter__(self) -> Self:
        self._token = _active_checkpoint.set(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        _active_checkpoint.reset(self._token)

    @property
    def elapsed_seconds(self) -> float:
        """The training time so far, including that of the processes that this one continues."""
        return self._earlier_seconds + time.monotonic() - self._start_time

    def finish_step(self, stage: Stage) -> None:
        """Call `on_step`, and save if the interval or the deadline has passed."""
        if self.on_step:
            self.on_step(stage)
        now = time.monotonic()
        if self.path and now >= min(self.deadline, self.next_save_time):
            stages = [*self.finished_stages, stage.get_state()]
            with write_atomically(self.path) as temporary_path:
                content = {"stages": stages, "state": self.state, "seconds": self.elapsed_seconds}
                torch.save(content, temporary_path)
            self.next_save_time = time.monotonic() + SAVE_INTERVAL_S
        if now >= self.deadline:
            raise TimeLimitError(f"The time limit was reached at step {stage.step} of {stage.total_steps}.")

    def delete(self) -> None:
        """Remove the file, once the training's result has been stored."""
        if self.path:
            self.path.unlink(missing_ok=True)


def get_resumable_state(name: str) -> dict[str, Any]:
    """Return the dictionary `name` of the enclosing checkpoint's `state`, or without one a new dictionary."""
    checkpoint = _active_checkpoint.get()
    return checkpoint.state.setdefault(name, {}) if checkpoint else {}


@contextmanager
def track_stage(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    total_steps: int,
    steps_per_epoch: int,
) -> Iterator[Stage]:
    """Yield the next stage of the enclosing checkpoint, restored if it was saved. See `Stage`."""
    stage = Stage(model, optimizer, device, total_steps, steps_per_epoch)
    checkpoint = stage.checkpoint
    if checkpoint and len(checkpoint.finished_stages) < len(checkpoint.saved_stages):
        stage.load_state(checkpoint.saved_stages[len(checkpoint.finished_stages)])
    with suppress(GeneratorExit):  # A caller that stops early also finishes the stage.
        yield stage
    if checkpoint and checkpoint.path:
        checkpoint.finished_stages.append(copy.deepcopy(stage.get_state(is_finished=True)))


def format_duration(seconds: float) -> str:
    """Return `seconds` in the most readable of seconds, minutes, hours and days."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 72 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:,.0f} days"


def _read_checkpoint_file(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None  # torch.load does not verify the checksums.
    except (OSError, zipfile.BadZipFile):
        return {}
    return torch.load(path, map_location="cpu", weights_only=True) if is_intact else {}
