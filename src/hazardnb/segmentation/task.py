"""Augmentation, training and evaluation of one segmentation network on one dataset."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.data.augment import create_tensor_like, denormalize_images, normalize_images
from hazardnb.data.samples import Samples, concatenate_samples, count_samples, subsample_rows
from hazardnb.data.splits import SPLITS
from hazardnb.segmentation.losses import (
    LossFunction,
    compute_bce_loss,
    compute_masked_loss,
    create_target_masks,
)
from hazardnb.segmentation.marked import (
    IGNORE_ID,
    Collection,
    ImageShape,
    Marked,
    compute_scaled_shape,
    convert_to_arrays,
    iterate_samples,
)
from hazardnb.segmentation.scoring import (
    compute_metrics,
    compute_pixel_metrics,
    compute_primary_metric,
    count_confusion,
    count_primary_statistics,
    count_statistics_by_group,
    sum_statistics,
)
from hazardnb.segmentation.sources import load_split_arrays
from hazardnb.training.checkpoint import get_resumable_state
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import Batch, EpochMetrics, fit, predict_samples
from hazardnb.training.recipe import Recipe
from hazardnb.training.study import BaseTask

MAX_SCORED_GROUPS = 12  # With more test groups than this, no score is stored for each.
TRAINING_COLUMNS = ("image", "instance_map")
ImagesAndMasks = tuple[Tensor, Tensor]  # (N, 3, H, W) and (N, H, W).
AugmentFunction = Callable[[Tensor, Tensor], ImagesAndMasks]


def sample_uniform(bound: float, like: Tensor, *shape: int) -> Tensor:
    """Draw (N, *shape) values from −`bound` to `bound`, with the batch size and device of `like`."""
    return bound * (2 * torch.rand(len(like), *shape, device=like.device) - 1)


def sample_affine_matrices(
    like: Tensor,
    max_rotation_degrees: float = 0,
    max_scale: float = 1,
    max_shear: float = 0,
    flip: bool = False,
) -> Tensor:
    """Draw a random linear transformation (N, 2, 2) for each image of a batch.

    Args:
        like: The batch, which gives N and the device.
        max_rotation_degrees: The largest rotation in either direction.
        max_scale: The scale is log-uniform from 1 / max_scale to max_scale.
        max_shear: The largest shear factor in either direction.
        flip: If True, each axis is mirrored with probability 0.5.
    """
    angles = sample_uniform(math.radians(max_rotation_degrees), like)
    shears = sample_uniform(max_shear, like)
    cos = angles.cos()
    sin = angles.sin()
    matrices = torch.stack([cos, shears * cos - sin, sin, shears * sin + cos], dim=1).view(-1, 2, 2)
    if flip:
        matrices = torch.where(sample_uniform(1, like, 1, 2) < 0, -matrices, matrices)
    scales = sample_uniform(math.log(max_scale), like, 1, 1).exp()
    return matrices * scales


def warp_affine(
    images: Tensor, masks: Tensor, matrices: Tensor, centers: Tensor, output_shape: ImageShape | None = None
) -> ImagesAndMasks:
    """Resample images and their masks with the same affine transformations, reflecting at the borders.

    Args:
        images: (N, 3, H, W), sampled bilinearly.
        masks: (N, H, W), sampled by nearest neighbor so that no new values appear. The result is float.
        matrices: (N, 2, 2), from offsets in the output to offsets in the input, in pixels.
        centers: (N, 2), the input position (x, y) at the output's center, each from −1 to 1.
        output_shape: The output's height and width. The default is the input's.
    """
    batch_size, _, input_height, input_width = images.shape
    height, width = output_shape or (input_height, input_width)
    output_size = create_tensor_like(matrices, width, height)
    input_size = create_tensor_like(matrices, input_width, input_height)
    normalized_matrices = matrices * output_size / input_size[:, None]
    theta = torch.cat([normalized_matrices, centers[..., None]], dim=2)
    grid = functional.affine_grid(theta, [batch_size, 1, height, width], align_corners=False)
    images = functional.grid_sample(images, grid, "bilinear", "reflection", align_corners=False)
    masks = functional.grid_sample(masks[:, None].float(), grid, "nearest", "reflection", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last), masks[:, 0]


def select_training_columns(samples: Samples) -> Samples:
    """Return the columns of `samples` that a training step reads."""
    return {name: samples[name] for name in TRAINING_COLUMNS}


@dataclass(frozen=True)
class Size:
    """The settings of one profile in a segmentation chapter.

    Attributes:
        width: The multiplier of the networks' channel counts.
        pixel_count: Images are resized to about this area, and keep their aspect ratio.
        pretrained: If True, encoders start from ImageNet weights.
        recipe: The hyperparameters. Its `most_steps` is the length of an epoch on any dataset.
        max_epochs_without_improvement: If given, training stops after this many epochs without a higher
            validation Dice, and the best epoch's weights are restored.
    """

    width: float
    pixel_count: int
    pretrained: bool
    recipe: Recipe
    max_epochs_without_improvement: int | None = None


@dataclass(frozen=True)
class MaskTask(BaseTask):
    """Binary segmentation on one dataset. A subclass sets `augment`.

    A model maps normalized images (N, 3, H, W) to logits (N, H, W). One with a method `fit(samples)` is
    fitted by that method in place of gradient descent. For pretraining, a model has an `encoder` with a
    timm `checkpoint_name` and a method `load_pretrained()`.

    Attributes:
        splits: The arrays of "train", "val" and "test"; see `convert_to_arrays`.
        size: The profile's settings.
        criterion: The loss function.
        logs_test_metrics: If True, the learning curve has the test IoU too, and early stopping is off.
        augment: Transforms normalized images (N, 3, H, W) and float masks (N, H, W). The masks hold 1, 0 or
            IGNORE_ID, so it must not interpolate them.
    """

    splits: dict[str, Samples]
    size: Size
    criterion: LossFunction = compute_bce_loss
    logs_test_metrics: bool = False
    augment: ClassVar[AugmentFunction]

    @classmethod
    def load(cls, collection: Collection, size: Size) -> Self:
        """Decode a dataset at the resolution of `size`, with the aspect ratio of its first image."""
        shape = compute_scaled_shape(collection.entries[0].read().objects.shape, size.pixel_count)
        return cls({split: load_split_arrays(collection, split, shape) for split in SPLITS}, size)

    @property
    def width(self) -> float:
        """The multiplier of the networks' channel counts."""
        return self.size.width

    @property
    def recipe(self) -> Recipe:
        """The default hyperparameters."""
        return self.size.recipe

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Convert stored samples to normalized images (N, 3, H, W) and the targets {"masks": (N, H, W)}."""
        images = normalize_images(batch["image"])
        masks = create_target_masks(batch["instance_map"])
        if augment:
            images, masks = type(self).augment(images, masks)
        return images, {"masks": masks}

    def compute_loss(self, output: Tensor, targets: Batch) -> Tensor:
        """Apply the criterion to the logits `output` (N, H, W) outside the ignore regions."""
        return compute_masked_loss(self.criterion, output.float(), targets["masks"])

    def predict_logits(self, model: nn.Module, split: str, hardware: Hardware) -> np.ndarray:
        """Return the model's logits (N, H, W) for all images of a split."""
        return predict_samples(model, self.splits[split], self, hardware, batch_size=8)

    def get_checkpoint_name(self, model: nn.Module) -> str | None:
        checkpoint_name = getattr(getattr(model, "encoder", None), "checkpoint_name", None)
        return f"timm/{checkpoint_name}" if self.size.pretrained and checkpoint_name else None

    def train(self, model: nn.Module, recipe: Recipe, hardware: Hardware) -> Iterator[EpochMetrics]:
        """Train `model` in place, and yield each epoch's training loss and validation metrics."""
        if fit_directly := getattr(model, "fit", None):
            fit_directly(self.splits["train"])
            return
        if self.size.pretrained:
            model.get_submodule("encoder").load_pretrained()  # type: ignore[operator]

        stops_early = self.size.max_epochs_without_improvement and not self.logs_test_metrics
        best = get_resumable_state("early_stopping")
        samples = select_training_columns(self.splits["train"])
        for loss in fit(model, samples, self, recipe, hardware, fill_epochs=True):
            metrics = {"loss": loss} | self._compute_epoch_metrics(model, hardware)
            yield metrics
            if not stops_early:
                continue
            if metrics["val_dice"] > best.get("dice", -1.0):
                best.update(dice=metrics["val_dice"], weights=copy.deepcopy(model.state_dict()), age=0)
            else:
                best["age"] += 1
            if best["age"] == self.size.max_epochs_without_improvement:
                break
        if "weights" in best:
            model.load_state_dict(best["weights"])

    def score(self, model: nn.Module, hardware: Hardware) -> dict[str, float]:
        """Evaluate a trained model; see `score_logits`."""
        return self.score_logits(
            {split: self.predict_logits(model, split, hardware) for split in ("val", "test")}
        )

    def score_logits(self, logits_by_split: dict[str, np.ndarray]) -> dict[str, float]:
        """Score the logits (N, H, W) of "val" and "test".

        Returns:
            The test split's `compute_metrics`, each test group's IoU as "group/NAME", and "val_iou".
            For a dataset with boxes, the objects' F-score replaces each IoU, as in "val_object_f_score".
        """
        test_samples = self.splits["test"]
        statistics_by_group = count_statistics_by_group(
            zip(
                test_samples["group"], iterate_samples(test_samples), logits_by_split["test"] > 0, strict=True
            )
        )
        scores = compute_metrics(sum_statistics(statistics_by_group.values()))
        if len(statistics_by_group) <= MAX_SCORED_GROUPS:
            for group, statistics in statistics_by_group.items():
                scores[f"group/{group}"] = compute_primary_metric(statistics)
        validation_statistics = sum_statistics(
            map(count_primary_statistics, iterate_samples(self.splits["val"]), logits_by_split["val"] > 0)
        )
        validation_key = "val_object_f_score" if "boxes" in test_samples else "val_iou"
        scores[validation_key] = compute_primary_metric(validation_statistics)
        return scores

    def score_fixed_predictions(self) -> dict[str, float]:
        instance_map = np.zeros((32, 48), np.int32)
        instance_map[4:16, 4:20] = 1
        instance_map[20:28, 8:14] = 2
        image = np.zeros((32, 48, 3), np.uint8)
        image[instance_map > 0] = 200
        sample = Marked(image, instance_map, ["plate", "rope"], [False, True])
        samples = concatenate_samples([convert_to_arrays(sample, group) for group in ("first", "second")])
        # Both predictions are offset from the plate. The first has a false region, the second finds the rope.
        logits = np.full((2, 32, 48), -3, np.float32)
        logits[:, 6:18, 4:23] = 3
        logits[0, 20:30, 32:44] = 3
        logits[1, 20:26, 8:14] = 3
        task = replace(self, splits={"val": samples, "test": samples})
        return task.score_logits({"val": logits, "test": logits})

    def with_loss(self, criterion: LossFunction) -> Self:
        """Return this task with another loss function."""
        return replace(self, criterion=criterion)

    def disable_pretraining(self, criterion: LossFunction) -> Self:
        """Return this task with randomly initialized encoders, and the loss function `criterion`."""
        return replace(self, criterion=criterion, size=replace(self.size, pretrained=False))

    def enable_test_logging(self, criterion: LossFunction) -> Self:
        """Return this task with the test IoU in its learning curve, and the loss function `criterion`."""
        return replace(self, criterion=criterion, logs_test_metrics=True)

    def augment_before_splitting(self, copy_count: int, train_fraction: float) -> Self:
        """Return this task with the leakage of a dataset that is augmented first and then split at random.

        The test split is unchanged, and augmented copies of its images join the training split. The training
        images are repeated as that procedure would repeat them, so the copies have the same weight.

        Args:
            copy_count: The number of augmented copies that the procedure makes of each image.
            train_fraction: The fraction of all images that it assigns to training.
        """

        def repeat_and_subsample(samples: Samples, repeat_count: int) -> Samples:
            sample_count = round(train_fraction * repeat_count * count_samples(samples))
            return subsample_rows(concatenate_samples([samples] * repeat_count), sample_count)

        train_samples = self.splits["train"]
        leaked_samples = repeat_and_subsample(self.splits.get("test", train_samples), copy_count)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            batch = {name: torch.from_numpy(leaked_samples[name]) for name in TRAINING_COLUMNS}
            images, targets = self.preprocess_batch(batch, augment=True)
        leaked_samples["image"] = denormalize_images(images).numpy()
        leaked_samples["instance_map"] = targets["masks"].numpy().astype(np.int8)
        train_samples = concatenate_samples(
            [repeat_and_subsample(train_samples, copy_count + 1), leaked_samples]
        )
        return replace(self, splits=self.splits | {"train": train_samples})

    def create_subset(self, max_sample_count: int) -> Self:
        """Return this task with at most two images in each split, and no pretraining or early stopping."""
        splits = {
            name: subsample_rows(samples, min(2, max_sample_count)) for name, samples in self.splits.items()
        }
        size = replace(self.size, pretrained=False, max_epochs_without_improvement=None)
        return replace(self, splits=splits, size=size)

    def create_synthetic_task(self) -> Self:
        """Return a task with eight 32×48 training images of bright blocks on noise."""
        rng = np.random.default_rng(0)
        block_masks = rng.random((8, 4, 6)) < 0.3
        instance_maps = block_masks.repeat(8, axis=1).repeat(8, axis=2).astype(np.int8)
        images = rng.integers(0, 160, (8, 32, 48, 3))
        images[instance_maps > 0] += 80
        size = Size(
            0.25, self.size.pixel_count, pretrained=False, recipe=Recipe(epochs=2, batch=4, rate=1e-3)
        )
        samples = {"image": images.astype(np.uint8), "instance_map": instance_maps}
        return replace(self, splits={"train": samples}, size=size)

    def _compute_pixel_metrics(self, split: str, logits: np.ndarray) -> dict[str, float]:
        instance_maps = self.splits[split]["instance_map"]
        return compute_pixel_metrics(
            count_confusion(instance_maps > 0, logits > 0, instance_maps == IGNORE_ID)
        )

    def _compute_epoch_metrics(self, model: nn.Module, hardware: Hardware) -> EpochMetrics:
        if "val" not in self.splits:
            return {}
        logits = self.predict_logits(model, "val", hardware)
        masks = create_target_masks(torch.from_numpy(self.splits["val"]["instance_map"]))
        pixel_metrics = self._compute_pixel_metrics("val", logits)
        metrics = {
            "val_loss": self.compute_loss(torch.from_numpy(logits), {"masks": masks}).item(),
            "val_dice": pixel_metrics["f_score"],
            "val_iou": pixel_metrics["foreground_iou"],
        }
        if self.logs_test_metrics:
            test_logits = self.predict_logits(model, "test", hardware)
            metrics["test_iou"] = self._compute_pixel_metrics("test", test_logits)["foreground_iou"]
        return metrics
