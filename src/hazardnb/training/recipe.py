"""Training hyperparameters, and the three profiles that scale them: quick, standard and paper."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:  # The chapters' profiles hold recipes, and the commands start without torch.
    import torch

WARMUP_FRACTION = 0.1


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of one training run.

    By default the learning rate rises linearly over the first tenth of the steps, and follows a cosine to 0.

    Attributes:
        epochs: The number of passes over the training samples.
        batch: The batch size. The last, incomplete batch of an epoch is dropped.
        rate: The peak learning rate.
        optimiser: "adamw", "rmsprop", or "sgd" (with a momentum of 0.9).
        weight_decay: Decoupled for AdamW, otherwise an L2 penalty. Biases and BN parameters are exempt.
        rate_decay: If given, the learning rate is `rate / (1 + rate_decay * step)`, with no warm-up.
        most_steps: If given, the maximum number of steps in an epoch.
        drops: If given, the epochs after which the learning rate is divided by 10, in place of the cosine.
    """

    epochs: int
    batch: int
    rate: float
    optimiser: Literal["adamw", "rmsprop", "sgd"] = "adamw"
    weight_decay: float = 0.05
    rate_decay: float | None = None
    most_steps: int | None = None
    drops: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Build the recipe that a record stores. Fields that `values` omits take their defaults."""
        return replace(cls(**values), drops=tuple(values.get("drops", ())))

    def build_optimizer(self, parameters: Iterable["torch.nn.Parameter"]) -> "torch.optim.Optimizer":
        """Create the optimizer for those `parameters` that require gradients."""
        from torch import optim

        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        weights = [parameter for parameter in trainable if parameter.ndim > 1]
        biases_and_scales = [parameter for parameter in trainable if parameter.ndim <= 1]
        parameter_groups = [
            {"params": weights, "weight_decay": self.weight_decay},
            {"params": biases_and_scales, "weight_decay": 0.0},
        ]
        if self.optimiser == "sgd":
            return optim.SGD(parameter_groups, self.rate, momentum=0.9, foreach=True)
        if self.optimiser == "rmsprop":
            return optim.RMSprop(parameter_groups, self.rate, alpha=0.9, eps=1e-7, foreach=True)
        return optim.AdamW(parameter_groups, self.rate, fused=True)

    def compute_learning_rate(self, step: int, total_steps: int) -> float:
        """Return the learning rate at `step`, counted from 0, of a run with `total_steps` steps."""
        if self.rate_decay is not None:
            return self.rate / (1 + self.rate_decay * step)
        warmup_factor = min(1.0, (step + 1) / (WARMUP_FRACTION * total_steps))
        if self.drops:
            passed_milestones = [epoch for epoch in self.drops if step * self.epochs >= epoch * total_steps]
            return self.rate * warmup_factor * 0.1 ** len(passed_milestones)
        return self.rate * warmup_factor * (1 + math.cos(math.pi * step / total_steps)) / 2


@dataclass(frozen=True)
class Profile:
    """What a profile means in every chapter.

    Attributes:
        uses_public_data: Whether the default data is the chapter's public dataset, or the simulator.
        ablation_seed_count: The number of seeds for a chapter's main study.
        default_seed_count: The number of seeds for its other studies.
        trains_all_variants: If False, only headline variants train fully, and the others take a dry run.
    """

    uses_public_data: bool
    ablation_seed_count: int
    default_seed_count: int
    trains_all_variants: bool


@dataclass(frozen=True)
class ProfileConfig:
    """What a profile means for one chapter's networks. A chapter's subclass adds the size of its data.

    Attributes:
        width: The multiplier of the paper's channel counts.
        recipe: The training hyperparameters.
    """

    width: float
    recipe: Recipe


PROFILES = {
    "quick": Profile(False, ablation_seed_count=1, default_seed_count=1, trains_all_variants=False),
    "standard": Profile(True, ablation_seed_count=5, default_seed_count=3, trains_all_variants=True),
    "paper": Profile(True, ablation_seed_count=5, default_seed_count=3, trains_all_variants=True),
}
RECORDED_PROFILE = "standard"  # The profile of the records that the book's text discusses.
PAPER_PROFILE = "paper"
RECORDABLE_PROFILES = (RECORDED_PROFILE, PAPER_PROFILE)
