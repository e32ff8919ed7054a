"""Training arrays, augmentation, training and evaluation of a flame detector.

The sample arrays have these columns, for N images:

- `image`: (N, S, S, 3) uint8 RGB, resized to a square.
- `boxes`: (N, M, 4) x0, y0, x1, y1 as fractions of the image, padded with zeros.
- `ignore_boxes`: (N, K, 4) ignore regions in the same format. Present only if the dataset has any.
- `size`: (N, 2) width and height of the original image, in pixels.
- `scene`: (N,) the name of the group that the split keeps together.
- `in_frame_level_train_split`: (N,) whether a split by frame, which ignores scenes, trains on the image.
- `is_held_out`: (N,) whether neither the split by scene nor the split by frame trains on the image.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazardnb.data.augment import INPUT_LIMIT, create_tensor_like, normalize_images
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, SIMULATED, LoaderOptions
from hazardnb.data.samples import (
    Samples,
    concatenate_samples,
    count_samples,
    hash_samples,
    select_samples,
    subsample_rows,
    write_temporary_memmap,
)
from hazardnb.data.splits import SPLITS
from hazardnb.fire import FireProfileConfig
from hazardnb.fire.box_ops import compute_box_areas
from hazardnb.fire.model import Detector
from hazardnb.fire.scoring import compute_average_precision
from hazardnb.fire.sources import (
    PUBLIC_DATASET,
    DetectionSample,
    load_external_negatives,
    load_stills,
    simulate_negatives,
)
from hazardnb.physics.camera import add_glare, convert_to_float, convert_to_uint8
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import Batch, EpochMetrics, fit, predict_samples
from hazardnb.training.recipe import Recipe
from hazardnb.training.study import BaseTask

BOX_COLUMNS = ("boxes", "ignore_boxes")
MIN_VISIBLE_FRACTION = 0.1  # a smaller part of a bounding box may contain none of the flame
SIMULATED_NEGATIVE_COUNT = 80
EXTERNAL_NEGATIVE_COUNT = 20  # from each of the other public datasets
FIT_DIAGNOSTIC_SAMPLE_COUNT = 200  # training and validation images scored to diagnose under- or overfitting
MAX_SCORED_SCENES = 10  # a test split with more scenes gets no per-scene scores
INFERENCE_PIXELS_PER_BATCH = 2**19
SUBSET_METRICS = ("ap", "ap50")


def resize_to_square(images: Tensor, image_size: int) -> Tensor:
    """Resize (N, H, W, 3) pixel values to float32 (N, image_size, image_size, 3), with antialiasing."""
    channels_first = images.permute(0, 3, 1, 2).float()
    resized = F.interpolate(channels_first, (image_size, image_size), mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1)


def resize_image(image: np.ndarray, image_size: int) -> np.ndarray:
    """Resize one (H, W, 3) uint8 image to a uint8 batch of shape (1, image_size, image_size, 3)."""
    images = torch.from_numpy(np.ascontiguousarray(image))[None]
    return resize_to_square(images, image_size).round().byte().numpy()


def _normalize_and_pad_boxes(boxes_per_image: list[np.ndarray], sizes: list[tuple[int, int]]) -> np.ndarray:
    max_box_count = max(1, *(len(boxes) for boxes in boxes_per_image))
    padded = np.zeros((len(boxes_per_image), max_box_count, 4), np.float32)
    for index, (boxes, (width, height)) in enumerate(zip(boxes_per_image, sizes, strict=True)):
        padded[index, : len(boxes)] = boxes / (width, height, width, height)
    return padded


def build_training_arrays(samples: Sequence[DetectionSample], image_size: int) -> Samples:
    """Convert `samples` to this module's columns, except `is_held_out`. Images are memory-mapped."""
    sizes = [sample.size for sample in samples]
    arrays = write_temporary_memmap(
        {"image": resize_image(sample.load_image(), image_size)} for sample in samples
    )
    arrays["boxes"] = _normalize_and_pad_boxes([sample.boxes for sample in samples], sizes)
    arrays["size"] = np.array(sizes, np.float32)
    arrays["scene"] = np.array([sample.scene for sample in samples])
    arrays["in_frame_level_train_split"] = np.array([sample.in_frame_level_train_split for sample in samples])
    ignore_boxes = [sample.ignore_boxes for sample in samples]
    if any(len(boxes) for boxes in ignore_boxes):
        arrays["ignore_boxes"] = _normalize_and_pad_boxes(ignore_boxes, sizes)
    return arrays


def get_pixel_boxes(samples: Samples, column: str = "boxes") -> list[np.ndarray]:
    """Return each image's (M, 4) boxes of `column` in the pixels of the original image, without padding."""
    padded = samples[column] * np.tile(samples["size"], 2)[:, None]
    return [boxes[boxes[:, 2] > boxes[:, 0]] for boxes in padded]


def clip_targets(targets: Batch, window: Tensor) -> Batch:
    """Clip every box of `targets` to `window`, a box that broadcasts to (N, 1, 4).

    A flame's box becomes padding unless more than MIN_VISIBLE_FRACTION of its area remains.
    """
    lower_bounds = window[..., :2].tile(2)
    upper_bounds = window[..., 2:].tile(2)
    clipped = {name: boxes.clamp(lower_bounds, upper_bounds) for name, boxes in targets.items()}
    original_areas = compute_box_areas(targets["boxes"])
    is_visible = compute_box_areas(clipped["boxes"]) > MIN_VISIBLE_FRACTION * original_areas
    clipped["boxes"] = torch.where(is_visible[..., None], clipped["boxes"], 0)
    return clipped


def apply_random_affine(
    images: Tensor, targets: Batch, max_zoom: float, max_stretch: float = 1.0, output_size: int | None = None
) -> tuple[Tensor, Batch]:
    """Randomly flip, scale and translate each image together with its boxes. New pixels are gray.

    Args:
        images: (N, 3, S, S) normalized images.
        targets: "boxes" and optionally "ignore_boxes", each (N, M, 4) as fractions of the image.
        max_zoom: The scale is log-uniform between `1 / max_zoom` and `max_zoom`.
        max_stretch: The aspect ratio is log-uniform between `1 / max_stretch` and `max_stretch`.
        output_size: The side of the returned images, in pixels. The default is S.

    Returns:
        The transformed `images` and `targets`.
    """
    batch_size = len(images)
    random_values = 2 * torch.rand(batch_size, 5, device=images.device) - 1  # uniform in -1..1
    zoom = max_zoom ** random_values[:, :1]
    stretch = max_stretch ** (random_values[:, 1:2] * create_tensor_like(random_values, 0.5, -0.5))
    scale = zoom * stretch  # (N, 2) for x and y
    translation = random_values[:, 2:4] * ((scale - 1).abs() + 0.1)
    is_flipped = random_values[:, 4] < 0
    scale[:, 0] = torch.where(is_flipped, -scale[:, 0], scale[:, 0])

    # In coordinates of -1..1, a point p moves to scale * p + translation. affine_grid takes the inverse.
    inverse_matrices = torch.cat([torch.diag_embed(1 / scale), (-translation / scale)[..., None]], dim=2)
    output_size = output_size or images.shape[-1]
    grid = F.affine_grid(inverse_matrices, [batch_size, 3, output_size, output_size], align_corners=False)
    images = F.grid_sample(images, grid, align_corners=False).contiguous(memory_format=torch.channels_last)

    transformed_targets = {}
    for name, boxes in targets.items():
        corners = 2 * boxes.view(batch_size, -1, 2, 2) - 1
        corners = (corners * scale[:, None, None] + translation[:, None, None] + 1) / 2
        transformed_targets[name] = torch.cat([corners.amin(dim=2), corners.amax(dim=2)], dim=-1)
    return images, clip_targets(transformed_targets, create_tensor_like(random_values, 0, 0, 1, 1))


def jitter_brightness(images: Tensor, max_gain: float) -> Tensor:
    """Multiply each of the normalized (N, 3, H, W) `images` by a gain from `1 / max_gain` to `max_gain`."""
    gains = max_gain ** (2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1)
    intensities = images + INPUT_LIMIT  # black is 0
    return (intensities * gains - INPUT_LIMIT).clamp(max=INPUT_LIMIT)


def apply_glare(samples: Samples) -> Samples:
    """Return `samples` with seeded, simulated lens glare added to every image."""
    rng = np.random.default_rng(0)
    images = [convert_to_uint8(add_glare(convert_to_float(image), rng)) for image in samples["image"]]
    return samples | {"image": np.stack(images)}


def argsort_by_brightness(samples: Samples) -> np.ndarray:
    """Return the indices of `samples` in ascending order of the median pixel value."""
    return np.argsort([np.median(image) for image in samples["image"]], kind="stable")


@dataclass(frozen=True)
class DetectionObjective:
    """The preprocessing and the loss with which `fit` trains `model`."""

    model: Detector

    def augment(self, images: Tensor, targets: Batch) -> tuple[Tensor, Batch]:
        """Apply the paper's augmentation. The arguments are those of `apply_random_affine`."""
        return apply_random_affine(jitter_brightness(images, max_gain=1.3), targets, max_zoom=1.4)

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        """Return normalized (N, 3, S, S) images, and their boxes in input pixels."""
        images = normalize_images(batch["image"])
        targets = {name: batch[name] for name in BOX_COLUMNS if name in batch}
        if augment:
            images, targets = self.augment(images, targets)
        image_size = images.shape[-1]
        return images, {name: boxes * image_size for name, boxes in targets.items()}

    def compute_loss(self, output: Any, targets: Batch) -> Tensor:
        """Return the model's scalar loss."""
        return self.model.compute_loss(output, targets["boxes"], targets.get("ignore_boxes"))


class _PostprocessingWrapper(nn.Module):
    """A module whose `forward` includes the detector's post-processing."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.postprocess(self.model(images))


def detect_objects(model: Detector, samples: Samples, hardware: Hardware) -> list[np.ndarray]:
    """Return each sample's (K, 5) rows of x0, y0, x1, y1 and score, in the pixels of the original image."""
    image_size = samples["image"].shape[1]
    batch_size = max(1, INFERENCE_PIXELS_PER_BATCH // image_size**2)
    wrapper = _PostprocessingWrapper(model)
    padded = predict_samples(wrapper, samples, DetectionObjective(model), hardware, batch_size)
    padded[..., :4] = np.clip(padded[..., :4] / image_size, 0, 1) * np.tile(samples["size"], 2)[:, None]
    return [detections[detections[:, 4] > 0] for detections in padded]


def detect_in_frame(model: Detector, image_size: int, hardware: Hardware, frame: np.ndarray) -> np.ndarray:
    """Resize one (H, W, 3) uint8 RGB `frame` to `image_size`, and return (K, 5) detections in its pixels."""
    height, width = frame.shape[:2]
    samples = {"image": resize_image(frame, image_size), "size": np.array([[width, height]], np.float32)}
    return detect_objects(model, samples, hardware)[0]


def _score_detections(samples: Samples, detections: list[np.ndarray]) -> dict[str, float]:
    """Return the COCO metrics in percent."""
    ignore_boxes = get_pixel_boxes(samples, "ignore_boxes") if "ignore_boxes" in samples else None
    metrics = compute_average_precision(get_pixel_boxes(samples), detections, ignore_boxes)
    return {name: 100 * value for name, value in metrics.items()}


def _prefix_metrics(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name: metrics[name] for name in SUBSET_METRICS if name in metrics}


def _score_test_split(samples: Samples, detections: list[np.ndarray]) -> dict[str, float]:
    """Return the COCO metrics of all `samples`, then those of the subsets that reuse `detections`."""
    subset_indices = {
        "dark": argsort_by_brightness(samples)[: count_samples(samples) // 3],
        "held_out": np.flatnonzero(samples["is_held_out"]),
    }
    scenes = np.unique(samples["scene"])
    if len(scenes) <= MAX_SCORED_SCENES:
        subset_indices |= {f"scene/{scene}": np.flatnonzero(samples["scene"] == scene) for scene in scenes}

    scores = _score_detections(samples, detections)
    annotations = {name: column for name, column in samples.items() if name != "image"}
    for subset, indices in subset_indices.items():
        subset_detections = [detections[index] for index in indices]
        metrics = _score_detections(select_samples(annotations, indices), subset_detections)
        scores |= _prefix_metrics(f"{subset}/", metrics)
    return scores


def _evaluate_model(model: Detector, samples: Samples, hardware: Hardware) -> dict[str, float]:
    if count_samples(samples) == 0:
        return {}
    return _score_detections(samples, detect_objects(model, samples, hardware))


@dataclass(frozen=True)
class DetectionTask(BaseTask):
    """Flame detection on one dataset, at the size of one profile.

    Attributes:
        splits: The sample arrays of "train", "val" and "test".
        width: The width multiplier that is passed to each model builder.
        recipe: The optimizer and its schedule.
        pretrained: Whether `train` loads pretrained weights first.
    """

    splits: dict[str, Samples]
    width: float
    recipe: Recipe
    pretrained: bool = False

    @classmethod
    def load(
        cls, data: str, config: FireProfileConfig, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> Self:
        """Load `data`, which is any dataset of `load_stills`, at the profile's image size.

        Images without fire are added to the training split only, so that scores refer to `data` itself.
        """
        samples = list(load_stills(data, options=options).samples)
        if data != SIMULATED:
            samples += simulate_negatives("train", SIMULATED_NEGATIVE_COUNT)
        if data == PUBLIC_DATASET:
            samples += load_external_negatives("train", EXTERNAL_NEGATIVE_COUNT)
        samples.sort(key=lambda sample: SPLITS.index(sample.split))
        arrays = build_training_arrays(samples, config.image_size)
        split_names = np.array([sample.split for sample in samples])
        arrays["is_held_out"] = (split_names == "test") & ~arrays["in_frame_level_train_split"]

        splits = {}
        start = 0
        for split in SPLITS:
            stop = start + int(np.count_nonzero(split_names == split))
            splits[split] = select_samples(arrays, slice(start, stop))  # a slice keeps the memory map
            start = stop
        return cls(splits, config.width, config.recipe, config.pretrained)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the samples of all splits, with a suffix if training loads pretrained weights."""
        samples_hash = hash_samples(*self.splits.values())
        return f"{samples_hash}-pretrained" if self.pretrained else samples_hash

    def get_checkpoint_name(self, model: Any) -> str | None:
        """Return the Hugging Face repository of the weights that `train` loads into `model`, if any."""
        return model.get_checkpoint_name() if self.pretrained and model.is_trainable else None

    def train(self, model: Detector, recipe: Recipe, hardware: Hardware) -> Iterator[EpochMetrics]:
        """Train `model` in place, and yield each epoch's mean loss and validation AP and AP50 in percent."""
        if not model.is_trainable:
            return
        if self.pretrained:
            # fork_rng restores the random state, so that one seed gives every backbone the same batches.
            with torch.random.fork_rng(devices=[]):
                model.load_pretrained()
        objective = DetectionObjective(model)
        for loss in fit(model, self.splits["train"], objective, recipe, hardware, fill_epochs=True):
            metrics = _evaluate_model(model, self.splits["val"], hardware)
            yield {"loss": loss} | _prefix_metrics("val_", metrics)

    def score(self, model: Detector, hardware: Hardware) -> dict[str, float]:
        """Return the COCO metrics on the test split, and `<subset>/ap` and `<subset>/ap50`, in percent.

        The subsets are "dark" (the darkest third of the test images), "held_out", "scene/<name>", "glare"
        (every second test image, with simulated glare), "train" and "val". One without boxes is omitted.
        """
        test = self.splits["test"]
        scores = _score_test_split(test, detect_objects(model, test, hardware))
        other_subsets = {
            "glare": apply_glare(select_samples(test, np.s_[::2])),
            "train": subsample_rows(self.splits["train"], FIT_DIAGNOSTIC_SAMPLE_COUNT),
            "val": subsample_rows(self.splits["val"], FIT_DIAGNOSTIC_SAMPLE_COUNT),
        }
        for subset, samples in other_subsets.items():
            scores |= _prefix_metrics(f"{subset}/", _evaluate_model(model, samples, hardware))
        return scores

    def score_fixed_predictions(self) -> dict[str, float]:
        """Return the test metrics of fixed, inexact detections on the synthetic task."""
        samples = self.create_synthetic_task().splits["test"]
        samples = samples | {"size": 4 * samples["size"]}  # to include two of COCO's size classes
        rng = np.random.default_rng(0)
        detections = []
        for boxes in get_pixel_boxes(samples):
            shifted_boxes = np.repeat(boxes, 2, axis=0) + rng.uniform(-12, 12, (2 * len(boxes), 4))
            detections.append(np.c_[shifted_boxes, rng.random(len(shifted_boxes))])
        return _score_test_split(samples, detections)

    def split_by_frame(self) -> Self:
        """Return the task under the publisher's split, which puts frames of one video in train and test."""
        frames = concatenate_samples(list(self.splits.values()))
        is_train = frames["in_frame_level_train_split"]
        splits = {
            "train": select_samples(frames, is_train),
            "val": select_samples(frames, slice(0)),  # empty
            "test": select_samples(frames, ~is_train),
        }
        return replace(self, splits=splits)

    def create_synthetic_task(self) -> Self:
        """Return a task with eight fixed images of noise, each with two random boxes."""
        rng = np.random.default_rng(0)
        sample_count = 8
        top_left = rng.uniform(0.05, 0.4, (sample_count, 2, 2)).astype(np.float32)
        images = rng.integers(0, 256, (sample_count, 64, 64, 3), np.uint8)
        box_sizes = rng.uniform(0.2, 0.55, top_left.shape).astype(np.float32)
        is_train = np.arange(sample_count) % 2 == 0
        samples = {
            "image": images,
            "boxes": np.concatenate([top_left, top_left + box_sizes], axis=-1),
            "size": np.full((sample_count, 2), 64, np.float32),
            "scene": np.full(sample_count, "a"),
            "in_frame_level_train_split": is_train,
            "is_held_out": ~is_train,
        }
        # The validation split is empty, because the AP of an untrained network differs between CPUs.
        splits = {"train": samples, "val": select_samples(samples, slice(0)), "test": samples}
        return type(self)(splits, 0.125, Recipe(epochs=2, batch=4, rate=1e-3))
