"""Training the deployment model on one or several datasets, and the export of any segmenter."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.chapter import TrainOptions
from hazardnb.data.augment import normalize_images
from hazardnb.data.datasets import SIMULATED, get_license_terms
from hazardnb.data.inspection import summarize_problems
from hazardnb.data.samples import Samples, count_samples, write_temporary_memmap
from hazardnb.data.splits import SPLITS, hash_image, record_training_images
from hazardnb.deploy.bundle import Bundle, read_model_card
from hazardnb.deploy.export import (
    IMAGENET_TERMS,
    MOBILENET_CHECKPOINT,
    SEED,
    Card,
    Validation,
    train_and_export,
    write_bundle,
)
from hazardnb.deploy.progress import report_progress
from hazardnb.errors import HazardError
from hazardnb.files import get_shipped_directory, lock_directory, write_atomically
from hazardnb.segmentation.boxes import draw_random_text
from hazardnb.segmentation.inference import create_mask_function, evaluate_entries
from hazardnb.segmentation.layers import Segmenter
from hazardnb.segmentation.marked import Collection, ImageShape, compute_scaled_shape
from hazardnb.segmentation.mobile import NO_COPY_PASTE, MobileSegmenter, MobileSegmenterObjective
from hazardnb.segmentation.scoring import get_primary_metric_name
from hazardnb.segmentation.selection import BASELINE_NAME, build_criterion, score_on_validation
from hazardnb.segmentation.sources import load_split_arrays
from hazardnb.segmentation.task import MaskTask
from hazardnb.segmentation.thresholds import Threshold
from hazardnb.training.recipe import Recipe

TRAINING_RECIPE = Recipe(epochs=40, batch=8, rate=3e-3, most_steps=100)
LUMINOUS_TRAINING_RECIPE = replace(TRAINING_RECIPE, epochs=12, rate=1e-2)
FINE_TUNING_RECIPE = replace(TRAINING_RECIPE, epochs=6)
MIN_WORKING_PIXELS = 100_000
MAX_WORKING_PIXELS = 512 * 512
RANDOM_TEXT_PROBABILITY = 0.4


@dataclass(frozen=True)
class DeploymentConfig:
    """What a chapter and a dataset decide about the deployment model.

    Attributes:
        use_copy_paste: See `MobileSegmenterObjective`.
        is_luminous: See `MobileSegmenter`.
        is_upright: Whether the dataset's camera has perspective; see `sample_random_crops`.
        add_random_text: If True, some training images get text that is unrelated to their labels.
        extra_datasets: Further datasets to train and to test on, by name, each with its fraction of the
            training images.
        caveat: The model's limitations, for its card.
    """

    use_copy_paste: bool = False
    is_luminous: bool = False
    is_upright: bool = False
    add_random_text: bool = False
    extra_datasets: Mapping[str, tuple[Collection, float]] = field(default_factory=dict)
    caveat: str | None = None


def resize_frames(frames: Tensor, shape: ImageShape) -> Tensor:
    """Resize a uint8 frame (1, H, W, 3) to float pixel values (1, *shape, 3), as `resize_image` does.

    ONNX has no area averaging for inputs of any size. A bilinear sample averages 2×2 pixels, so the frame is
    sampled at a multiple of `shape` that is at least half its size, and blocks of samples are averaged. Every
    pixel then contributes. This equals area averaging for even ratios, and approximates it otherwise.
    """
    height, width = shape
    row_samples = (frames.shape[1] + 2 * height - 1) // (2 * height)
    column_samples = (frames.shape[2] + 2 * width - 1) // (2 * width)
    sampled_shape = (height * row_samples, width * column_samples)
    samples = functional.interpolate(frames.permute(0, 3, 1, 2), sampled_shape, mode="bilinear").float()
    rows = samples.reshape(3 * height, row_samples, -1).mean(dim=1)
    return rows.reshape(-1, column_samples).mean(dim=1).reshape(1, 3, height, width).permute(0, 2, 3, 1)


class ExportWrapper(nn.Module):
    """The exported graph: a uint8 RGB frame (1, H, W, 3) to foreground probabilities (1, H, W).

    Args:
        model: The network.
        working_shape: The height and width of the images that it was trained on.
    """

    def __init__(self, model: Segmenter, working_shape: ImageShape) -> None:
        super().__init__()
        self.model = model
        self.working_shape = working_shape

    def forward(self, frames: Tensor) -> Tensor:
        logits = self.model(normalize_images(resize_frames(frames, self.working_shape)))
        return functional.interpolate(logits[:, None], frames.shape[1:3], mode="bilinear")[:, 0].sigmoid()


class ThresholdGraph(nn.Module):
    """A fitted brightness threshold, with the input and the output of `ExportWrapper`."""

    def __init__(self, baseline: Threshold) -> None:
        super().__init__()
        self.baseline = baseline

    def forward(self, frames: Tensor) -> Tensor:
        red, green, blue = frames.float().unbind(dim=3)
        brightness = 0.299 * red + 0.587 * green + 0.114 * blue
        return (self.baseline.polarity * (brightness - self.baseline.threshold - 0.5) > 0).float()


def get_training_recipe(is_luminous: bool) -> Recipe:
    """Return the recipe that trains this variant of `MobileSegmenter` from ImageNet weights."""
    return LUMINOUS_TRAINING_RECIPE if is_luminous else TRAINING_RECIPE


def compute_working_shape(image_shape: ImageShape, is_luminous: bool = False) -> ImageShape:
    """Scale both sides to two thirds, within the limits on the pixel count. A small image keeps its size.

    With `is_luminous` only the upper limit applies, because that network halves the images itself.
    """
    pixel_count = image_shape[0] * image_shape[1]
    min_pixel_count = pixel_count if is_luminous else min(pixel_count, MIN_WORKING_PIXELS)
    return compute_scaled_shape(
        image_shape, min(max(pixel_count * 4 / 9, min_pixel_count), MAX_WORKING_PIXELS)
    )


def mix_datasets(datasets: Sequence[tuple[Samples, float]], config: DeploymentConfig) -> Samples:
    """Repeat each dataset's images until it has its fraction of all rows, and add the objective's columns.

    Args:
        datasets: (training samples, fraction) pairs. The first is the one that `config` describes.
        config: The augmentation's settings.
    """
    row_count = max(count_samples(samples) / fraction for samples, fraction in datasets)
    rng = np.random.default_rng(SEED)

    def iterate_rows() -> Iterator[Samples]:
        for dataset_index, (samples, fraction) in enumerate(datasets):
            # A pseudo-mask is not an object's outline, so it cannot be pasted.
            paste_group = NO_COPY_PASTE if "boxes" in samples else dataset_index
            for index in np.arange(round(fraction * row_count)) % count_samples(samples):
                image = samples["image"][index]
                if config.add_random_text and rng.random() < RANDOM_TEXT_PROBABILITY:
                    image = draw_random_text(image, rng)
                yield {
                    "image": image[None],
                    "instance_map": samples["instance_map"][index][None],
                    "paste_group": np.array([paste_group]),
                    "is_upright": np.array([config.is_upright and dataset_index == 0]),
                }

    return write_temporary_memmap(iterate_rows())


def train_deployment_model(
    dataset: Collection,
    data: str,
    bundle_directory: Path,
    train_options: TrainOptions,
    *,
    chapter_name: str,
    config: DeploymentConfig,
) -> None:
    """Train a model, choose its weights and its threshold on validation data, export it and test it.

    Args:
        dataset: The dataset.
        data: Its name or path.
        bundle_directory: The directory to write the model to.
        train_options: The device, the number of epochs, and whether to fine-tune.
        chapter_name: The chapter whose commands accept the model.
        config: The network's variant, the augmentation and any further datasets.
    """
    report_progress(f"{len(dataset.entries)} images, split {dataset.split_method}.")
    for line in summarize_problems(dataset.problems):
        report_progress(line)
    if dataset.foreground:
        report_progress(f"Foreground: {', '.join(dataset.foreground)}.")
    working_shape = compute_working_shape(dataset.entries[0].read().objects.shape, config.is_luminous)
    train_samples = _load_training_split(dataset, data, working_shape)
    extra_samples = []
    for name, (extra_dataset, fraction) in config.extra_datasets.items():
        report_progress(f"Preparing the training images of {name}")
        extra_samples.append((load_split_arrays(extra_dataset, "train", working_shape), fraction))
    main_fraction = 1 - math.fsum(fraction for _, fraction in extra_samples)
    samples = mix_datasets([(train_samples, main_fraction), *extra_samples], config)

    start = Bundle(get_shipped_directory(chapter_name), chapter_name) if train_options.fine_tune else None
    card = _create_card(dataset, data, working_shape, MOBILENET_CHECKPOINT, config.caveat)
    card |= _describe_training_data(dataset, data, config, start.card if start else {})

    report_progress(f"Scoring {BASELINE_NAME} on the validation data")
    baseline = _fit_baseline(train_samples)
    validation_entries = dataset.get_split("val")
    criterion = build_criterion(
        validation_entries, baseline.predict_mask, start and create_mask_function(start)
    )
    score = partial(score_on_validation, validation_entries, criterion)

    torch.manual_seed(SEED)
    network = MobileSegmenter(pretrained=not train_options.fine_tune, is_luminous=config.is_luminous)
    train_and_export(
        ExportWrapper(network, working_shape),
        network,
        samples,
        MobileSegmenterObjective(config.use_copy_paste, config.is_luminous),
        train_options.select_recipe(get_training_recipe(config.is_luminous), FINE_TUNING_RECIPE),
        train_options=train_options,
        chapter_name=chapter_name,
        data=data,
        bundle_directory=bundle_directory,
        output_name="foreground",
        card=card,
        evaluate=partial(_score_bundle, dataset=dataset, baseline=baseline, config=config),
        validation=Validation(score, criterion, ThresholdGraph(baseline), graph_fields=("working_shape",)),
        fill_epochs=True,
    )


def export_segmenter(
    model: nn.Module,
    task: MaskTask,
    dataset: Collection,
    output_directory: str | Path,
    *,
    chapter_name: str,
    data: str,
) -> Card:
    """Write a trained `Segmenter` as a bundle that `predict` and `evaluate` accept, and return its card.

    The graph resizes each frame to the size of the task's images. The card's scores are those of the
    exported graph at the dataset's own resolution, so they differ a little from the task's.

    Args:
        model: The trained network, for example from `Experiment.trained`. It is not modified.
        task: The task that it was trained on.
        dataset: The dataset that `task` was loaded from.
        output_directory: A new directory for the bundle. It appears only once the export has succeeded.
        chapter_name: The chapter whose commands accept the bundle.
        data: The name or the path of `dataset`.

    Raises:
        HazardError: `model` is not a `Segmenter` or cannot be exported, or `output_directory` exists.
    """
    if not isinstance(model, Segmenter):
        raise HazardError(f"model must be a Segmenter, not {type(model).__name__}.")
    output_directory = Path(output_directory)
    height, width = task.splits["train"]["image"].shape[1:3]
    checkpoint_name = task.get_checkpoint_name(model)
    encoder_name = checkpoint_name.removeprefix("timm/") if checkpoint_name else None
    card = _create_card(dataset, data, (height, width), encoder_name)
    card |= record_training_images(_list_training_hashes(dataset))
    card["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    if encoder_name:
        card["terms"] += f" {IMAGENET_TERMS}"

    wrapper = ExportWrapper(copy.deepcopy(model), (height, width))
    baseline = _fit_baseline(task.splits["train"])
    with lock_directory(output_directory):
        if output_directory.exists():
            raise HazardError(f"output_directory={output_directory} already exists. Name a new directory.")
        with write_atomically(output_directory) as bundle_directory:
            try:
                write_bundle(
                    wrapper,
                    chapter_name,
                    data,
                    bundle_directory,
                    "foreground",
                    card,
                    lambda bundle: _score_bundle(bundle, dataset, baseline),
                )
            except torch.onnx.OnnxExporterError as error:
                cause = str(error.__cause__ or error).strip().partition("\n")[0]
                raise HazardError(f"{type(model).__name__} cannot be exported to ONNX: {cause}") from error
    return read_model_card(output_directory)


def _load_training_split(dataset: Collection, data: str, working_shape: ImageShape) -> Samples:
    """Decode all splits, so that an unreadable file stops the command before it trains."""
    splits = {}
    for split in SPLITS:
        report_progress(f"Reading the {split} images")
        splits[split] = load_split_arrays(dataset, split, working_shape)
        if not any(instance_map.max() > 0 for instance_map in splits[split]["instance_map"]):
            raise HazardError(
                f"{data}: split {dataset.split_method}, no {split} image has an object that is visible "
                f"at the working size of {working_shape[1]}×{working_shape[0]}."
            )
    return splits["train"]


def _create_card(
    dataset: Collection,
    data: str,
    working_shape: ImageShape,
    encoder_name: str | None,
    caveat: str | None = None,
) -> Card:
    return {
        "terms": get_license_terms(data),
        "encoder": encoder_name,
        "output": "foreground: (1, H, W) float32 from 0 to 1; the mask is where it is over the card's "
        "threshold, or over 0.5 if the card has none",
        "caveat": caveat,
        "working_shape": working_shape,
        "foreground": dataset.foreground,
        "background": dataset.background,
        "split": dataset.split_method,
        "groups": {split: sorted({entry.group for entry in dataset.get_split(split)}) for split in SPLITS},
    }


def _list_training_hashes(dataset: Collection) -> list[str]:
    return [entry.image_hash for entry in dataset.get_split("train") if entry.image_hash]


def _describe_training_data(
    dataset: Collection, data: str, config: DeploymentConfig, base_card: Card
) -> Card:
    """Return the card's terms, labels and training images, with those of extra datasets and `base_card`."""
    terms = [get_license_terms(data)]
    image_hashes = _list_training_hashes(dataset)
    image_hashes += base_card.get("training_images", {}).get("hashes", "").split()
    for name, (extra_dataset, _) in config.extra_datasets.items():
        if name != SIMULATED:
            terms.append(get_license_terms(name))
            image_hashes += [hash_image(entry.read().picture) for entry in extra_dataset.get_split("train")]
    fractions = {name: fraction for name, (_, fraction) in config.extra_datasets.items()}
    datasets = [dataset, *(extra_dataset for extra_dataset, _ in config.extra_datasets.values())]
    card = {
        "terms": " ".join(terms),
        "extra_data": fractions,
        "foreground": [label for source in datasets for label in source.foreground],
        "background": [label for source in datasets for label in source.background],
    }
    return card | record_training_images(image_hashes, base_card.get("data"))


def _fit_baseline(train_samples: Samples) -> Threshold:
    baseline = Threshold()
    baseline.fit(train_samples)
    return baseline


def _score_bundle(
    model: Bundle, dataset: Collection, baseline: Threshold, config: DeploymentConfig | None = None
) -> Card:
    predict_mask = create_mask_function(model)
    scores = {split: evaluate_entries(predict_mask, dataset.get_split(split)) for split in ("val", "test")}
    for name, (extra_dataset, _) in config.extra_datasets.items() if config else ():
        scores[name] = evaluate_entries(predict_mask, extra_dataset.get_split("test"))
    baseline_scores = evaluate_entries(baseline.predict_mask, dataset.get_split("test"))
    metric = get_primary_metric_name(baseline_scores)
    scores["baseline"] = {"name": BASELINE_NAME, metric: baseline_scores[metric]}
    return {"scores": scores}
