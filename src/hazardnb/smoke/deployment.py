"""The shipped model, a density network behind a presence gate: its training, validation and export."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from hazardnb.chapter import TrainOptions
from hazardnb.data.augment import normalize_images
from hazardnb.data.datasets import (
    DEFAULT_LOADER_OPTIONS,
    SIMULATED,
    LoaderOptions,
    get_license_terms,
    get_public_dataset,
)
from hazardnb.data.frames import read_picture
from hazardnb.data.samples import Samples, write_temporary_memmap
from hazardnb.data.splits import SPLITS, record_training_images
from hazardnb.deploy.bundle import WEIGHTS_FILENAME, Bundle, read_model_card
from hazardnb.deploy.export import MOBILENET_CHECKPOINT, SEED, Validation, train_and_export
from hazardnb.deploy.progress import report_progress
from hazardnb.deploy.selection import Criterion, FrameModel, Scores
from hazardnb.deploy.training import TrainingStage
from hazardnb.files import get_shipped_directory
from hazardnb.smoke import CHAPTER_NAME, PUBLIC_DATASET_NAME
from hazardnb.smoke.density_network import DensityMapObjective, DensityNet, sample_clip_crops
from hazardnb.smoke.gate import GateObjective, PresenceGate
from hazardnb.smoke.gate_samples import View, iterate_clip_views, iterate_photo_views, iterate_smoke_frames
from hazardnb.smoke.inference import FRAME_DATASET_NAMES, evaluate_frame_dataset
from hazardnb.smoke.photos import PHOTO_DATASET_NAMES, Photo, list_photos
from hazardnb.smoke.scoring import (
    collect_composite_predictions,
    compute_composite_metrics,
    compute_frame_metrics,
    evaluate_density_model,
    iterate_composites,
)
from hazardnb.smoke.simulator import FIRST_SEED, simulate_clip
from hazardnb.smoke.sources import ClipDataset, identify_frames, index_clips
from hazardnb.smoke.structures import Clip
from hazardnb.training.recipe import Recipe

DENSITY_RECIPE = Recipe(epochs=9, batch=16, rate=2e-3)
DENSITY_FINE_TUNING_RECIPE = Recipe(epochs=2, batch=16, rate=5e-4)
DATASET_CROP_COUNT = 16_000
SIMULATED_SCENE_COUNT = 150  # adds towns and interiors, which the public dataset lacks
CROPS_PER_SIMULATED_SCENE = 24
FINE_TUNING_FRACTION = 0.1  # of both counts

GATE_RECIPE = Recipe(epochs=4, batch=32, rate=4e-3)
GATE_FINE_TUNING_RECIPE = Recipe(epochs=3, batch=32, rate=5e-4)
DATASET_VIEW_COUNT = 800
GATE_SIMULATED_SCENE_COUNT = 24
VIEWS_PER_SIMULATED_SCENE = 12
GATE_FINE_TUNING_FRACTION = 0.5  # of both counts

VALIDATION_FRAME_COUNT = 40  # of each kind, from the clips: smoke, smoke-free and composited
VALIDATION_SMOKE_PHOTO_COUNT = 60
TARGET_FALSE_ALARM_RATE = 0.02  # of the smoke-free validation frames
BASELINE_NAME = "a density of 0.5 everywhere"


class ExportWrapper(nn.Module):
    """The model as it is exported: (1, H, W, 3) uint8 RGB -> (1, H, W) density in 0..1.

    Args:
        pretrained: Whether both encoders load their ImageNet weights.
    """

    stored_key_prefixes: ClassVar[dict[str, str]] = {
        "network.": "mapper.",
        "network.lateral_convs.": "mapper.lateral.",
        "network.output_convs.": "mapper.mix.",
        "network.head.": "mapper.logit.",
    }

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.network = DensityNet(pretrained)
        self.gate = PresenceGate(pretrained)

    def extract_features(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, 1, H/8, W/8) density before the gate, and the gate's (N, 194, 10, 14) features."""
        inputs = normalize_images(frames)
        feature_maps = self.network.encode_frames(inputs)
        density = self.network.decode_features(feature_maps).sigmoid()[:, None]
        return density, self.gate.extract_features(inputs, feature_maps[-1], density)

    def forward(self, frames: Tensor) -> Tensor:
        density, features = self.extract_features(frames)
        gated_density = density * self.gate(features)[:, None, None, None]
        return functional.interpolate(gated_density, frames.shape[1:3], mode="bilinear")[:, 0]


class StagedModel(nn.Module):
    """Presents one part of an `ExportWrapper` at a time to the training loop.

    Args:
        wrapper: The model. Its parameters are shared.
        freeze_statistics: If True, batch normalization keeps its statistics. Re-estimating them on a few
            cameras would change the model's output for every other scene.

    Attributes:
        trains_gate: Whether `forward` is that of the gate's head, and not of the density network.
    """

    def __init__(self, wrapper: ExportWrapper, freeze_statistics: bool) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.freeze_statistics = freeze_statistics
        self.trains_gate = False

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every layer but the frozen batch normalizations."""
        super().train(mode)
        for module in self.modules():
            if self.freeze_statistics and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        return self.wrapper.gate.head(inputs) if self.trains_gate else self.wrapper.network(inputs)


def train_deployment_model(
    data: str,
    bundle_directory: Path,
    train_options: TrainOptions,
    options: LoaderOptions = DEFAULT_LOADER_OPTIONS,
    pretrained: bool = True,
) -> None:
    """Train the density network and then the gate, export the best weights, and evaluate the graph.

    On the public dataset the gate also learns from photos, and the density network is the shipped model's
    unless `train_options.from_imagenet` is set. Fine-tuning freezes both encoders.

    Args:
        data: See `index_clips`, as for `options`.
        bundle_directory: The directory that receives the bundle.
        train_options: The device, the number of epochs of each stage, and the initial weights.
        options: How to read a user's files.
        pretrained: If False, the encoders start from random weights unless they are fine-tuned.
    """
    fine_tune = train_options.fine_tune
    is_public = data == PUBLIC_DATASET_NAME
    dataset = index_clips(data, options)
    for name in FRAME_DATASET_NAMES if is_public else ():
        get_public_dataset(name).require_downloaded()
    photos = {
        split: [photo for name in PHOTO_DATASET_NAMES if is_public for photo in list_photos(name, split)]
        for split in ("train", "val")
    }
    card = _inspect_clips(dataset, fine_tune) | {
        "terms": _get_model_terms(data),
        "encoder": MOBILENET_CHECKPOINT if pretrained else None,
        "output": "density: (1, H, W) float32 in 0..1",
        "uses_background": True,
    }
    validation_frames = ValidationFrames(dataset, photos["val"])

    torch.manual_seed(SEED)
    wrapper = ExportWrapper(pretrained and not fine_tune)
    wrapper.network.encoder.requires_grad_(not fine_tune)  # The gate depends on its features.
    model = StagedModel(wrapper, freeze_statistics=fine_tune)

    def build_gate_samples() -> Samples:
        model.trains_gate = True
        views = iterate_training_views(
            dataset, photos["train"], GATE_FINE_TUNING_FRACTION if fine_tune else 1
        )
        return write_temporary_memmap(compute_gate_samples(wrapper, views))

    def build_density_samples() -> Samples:  # up to 4 GB on disk
        return write_temporary_memmap(
            iterate_training_crops(dataset, FINE_TUNING_FRACTION if fine_tune else 1)
        )

    density_recipe = train_options.select_recipe(DENSITY_RECIPE, DENSITY_FINE_TUNING_RECIPE)
    gate_recipe = train_options.select_recipe(GATE_RECIPE, GATE_FINE_TUNING_RECIPE)
    stages = [
        TrainingStage("density network", build_density_samples, DensityMapObjective(), density_recipe),
        TrainingStage("presence gate", build_gate_samples, GateObjective(), gate_recipe),
    ]
    if is_public and not train_options.from_imagenet:
        card["density_training"] = load_shipped_density_network(wrapper)
        del stages[0]
    train_and_export(
        wrapper,
        model,
        stages[0].build_samples(),
        stages[0].objective,
        stages[0].recipe,
        train_options=train_options,
        chapter_name=CHAPTER_NAME,
        data=data,
        bundle_directory=bundle_directory,
        output_name="density",
        card=card,
        evaluate=lambda bundle: {"scores": _compute_card_scores(bundle, dataset, is_public)},
        sample_unit="crops",
        half_precision=True,
        validation=validation_frames.build_validation(calibrate=not fine_tune),
        later_stages=stages[1:],
    )


def _inspect_clips(dataset: ClipDataset, fine_tune: bool) -> dict[str, Any]:
    """Read every clip, so that an unusable one raises before training. Return the card's fields on them."""
    cameras: dict[str, set[str]] = {split: set() for split in SPLITS}
    training_hashes = []
    report_progress(f"Reading {len(dataset.sources)} clips, split {dataset.split_method}")
    for clip in dataset.iterate_clips():
        cameras[clip.split].add(clip.camera)
        if clip.split == "train":
            training_hashes += [frame_hash for frame_hash, _ in identify_frames(clip)]
    dataset.log_problems()
    fields = {"cameras": {split: sorted(names) for split, names in cameras.items()}}
    return fields | record_training_images(training_hashes, PUBLIC_DATASET_NAME if fine_tune else None)


def _get_model_terms(data: str) -> str:
    if data != PUBLIC_DATASET_NAME:
        return get_license_terms(data)
    dataset_terms = " ".join(get_license_terms(name) for name in (data, *PHOTO_DATASET_NAMES))
    return (
        f"{dataset_terms} So the model is for research and teaching only, and CC BY-NC-SA 4.0 also applies: "
        "credit HPWREN and AI For Mankind, no commercial use."
    )


def load_shipped_density_network(wrapper: ExportWrapper) -> dict[str, Any]:
    """Load the shipped density network into `wrapper`, and return the record of its training.

    The kernels are rounded to float16, as in the export, so a second training starts from the same values.
    """
    shipped_directory = get_shipped_directory(CHAPTER_NAME)
    weights = {}
    for stored_key, tensor in load_file(shipped_directory / WEIGHTS_FILENAME).items():
        for prefix, stored_prefix in reversed(wrapper.stored_key_prefixes.items()):
            if stored_key.startswith(stored_prefix):
                key = prefix.removeprefix("network.") + stored_key.removeprefix(stored_prefix)
                weights[key] = tensor.half() if tensor.ndim == 4 else tensor
                break
    wrapper.network.load_state_dict(weights)
    card = read_model_card(shipped_directory)
    return card.get("density_training") or card["training"] | {"provenance": card["provenance"]}


def _iterate_training_clips(
    dataset: ClipDataset, dataset_sample_count: float, scene_count: float, samples_per_scene: int
) -> Iterator[tuple[Clip, int]]:
    """Yield each training clip and then each simulated scene, with the number of samples to draw from it."""
    clip_count = dataset.count_clips("train")
    for number, clip in enumerate(dataset.iterate_clips(["train"]), start=1):
        report_progress(f"Sampling clip {number} of {clip_count}", immediate=number == 1)
        yield clip, max(5, int(dataset_sample_count) // clip_count)
    for index in range(int(scene_count)):
        report_progress(f"Sampling simulated scene {index + 1} of {int(scene_count)}", immediate=False)
        yield simulate_clip(FIRST_SEED["train"] + index), samples_per_scene


def iterate_training_crops(dataset: ClipDataset, fraction: float) -> Iterator[Samples]:
    """Yield the density network's crops. `fraction` scales the counts of crops and of simulated scenes."""
    for clip, crop_count in _iterate_training_clips(
        dataset, fraction * DATASET_CROP_COUNT, fraction * SIMULATED_SCENE_COUNT, CROPS_PER_SIMULATED_SCENE
    ):
        yield sample_clip_crops(clip, crop_count)


def iterate_training_views(dataset: ClipDataset, photos: list[Photo], fraction: float) -> Iterator[View]:
    """Yield the gate's views. `fraction` scales the counts of the clips' views and of simulated scenes."""
    for clip, view_count in _iterate_training_clips(
        dataset,
        fraction * DATASET_VIEW_COUNT,
        fraction * GATE_SIMULATED_SCENE_COUNT,
        VIEWS_PER_SIMULATED_SCENE,
    ):
        yield from iterate_clip_views(clip, view_count)
    rng = np.random.default_rng(SEED)
    for number, photo in enumerate(photos, start=1):
        report_progress(f"Sampling photo {number} of {len(photos)}", immediate=False)
        yield from iterate_photo_views(photo, rng)


@torch.no_grad()
def _extract_frame_features(wrapper: ExportWrapper, frame: np.ndarray) -> tuple[Tensor, Tensor]:
    return wrapper.extract_features(torch.from_numpy(frame[None].copy()).to(wrapper.gate.offset.device))


def compute_gate_samples(wrapper: ExportWrapper, views: Iterable[View]) -> Iterator[Samples]:
    """Yield one sample for each view, with the features that the frozen parts of `wrapper` compute."""
    wrapper.eval().to(memory_format=torch.channels_last)
    for view in views:
        _, features = _extract_frame_features(wrapper, view.frame)
        yield {
            "features": features.permute(0, 2, 3, 1).half().cpu().numpy(),
            "labels": view.labels[None],
            "weight": np.array([view.weight], np.float32),
        }


def _predict_constant_density(frame: np.ndarray) -> np.ndarray:
    return np.full(frame.shape[:2], 0.5, np.float32)


class ValidationFrames:
    """A sample of the validation split, decoded once, on which candidate weights are compared.

    Args:
        dataset: The clips.
        photos: Further validation images, which may be none.
    """

    def __init__(self, dataset: ClipDataset, photos: list[Photo]) -> None:
        report_progress("Reading the validation frames")
        self.smoke_frames: list[np.ndarray] = []
        self.smoke_free_frames: list[np.ndarray] = []
        self.composites: list[tuple[np.ndarray, np.ndarray]] = []
        count = math.ceil(VALIDATION_FRAME_COUNT / dataset.count_clips("val"))
        for clip in dataset.iterate_clips(["val"]):
            rng = clip.create_rng()
            smoke_frames = iterate_smoke_frames(clip, min(count, len(clip.smoke_indices)), rng)
            self.smoke_frames += [frame.copy() for frame, _, _ in smoke_frames]
            smoke_free_indices = rng.permutation(clip.smoke_free_indices)[:count]
            self.smoke_free_frames += [clip.frames[index].copy() for index in smoke_free_indices]
            self.composites += iterate_composites(clip, count)
        smoke_photos = [photo for photo in photos if photo.has_smoke]
        step = max(1, len(smoke_photos) // VALIDATION_SMOKE_PHOTO_COUNT)
        self.smoke_frames += [read_picture(photo.path) for photo in smoke_photos[::step]]
        self.smoke_free_frames += [read_picture(photo.path) for photo in photos if not photo.has_smoke]

    def score_model(self, model: FrameModel, *_: object) -> Scores:
        """Return "mae", the percentages of `compute_frame_metrics`, and "combined_error".

        The combined error is the MAE plus the mean of the two error rates, as fractions.
        """
        mae = compute_composite_metrics(collect_composite_predictions(self.composites, model))["mae"]
        error_rates = compute_frame_metrics(
            [model(frame).max() for frame in self.smoke_frames],
            [model(frame).max() for frame in self.smoke_free_frames],
        )
        combined_error = mae + sum(rate or 0 for rate in error_rates.values()) / 200
        return {"combined_error": combined_error, "mae": mae} | error_rates

    @torch.no_grad()
    def calibrate_gate(self, wrapper: nn.Module) -> None:
        """Set the gate's offset so that at most `TARGET_FALSE_ALARM_RATE` of the smoke-free frames pass."""
        assert isinstance(wrapper, ExportWrapper)
        wrapper.eval()
        frame_logits = []
        max_densities = []
        for frame in self.smoke_free_frames:
            density, features = _extract_frame_features(wrapper, frame)
            frame_logits.append(wrapper.gate.compute_frame_logits(features)[0])
            max_densities.append(density.max())
        wrapper.gate.calibrate_offset(
            torch.stack(frame_logits), torch.stack(max_densities), TARGET_FALSE_ALARM_RATE
        )

    def build_validation(self, calibrate: bool) -> Validation:
        """Return the rule of the choice. Unless `calibrate`, the gate keeps its offset."""
        criterion = Criterion(
            "combined_error",
            baseline={"name": BASELINE_NAME} | self.score_model(_predict_constant_density),
            higher_is_better=False,
            error_limits={"mae": 0, "frame_misses": 0, "frame_false_alarms": 0},
        )
        return Validation(self.score_model, criterion, calibrate=self.calibrate_gate if calibrate else None)


def _compute_card_scores(bundle: Bundle, dataset: ClipDataset, is_public: bool) -> dict[str, Any]:
    """Evaluate on the held-out splits, and on the simulator so that a check needs no download."""
    scores = {
        split: evaluate_density_model(bundle, dataset.iterate_clips([split])) for split in ("val", "test")
    }
    scores["simulated"] = evaluate_density_model(bundle, index_clips(SIMULATED).iterate_clips(["test"]))
    constant_scores = evaluate_density_model(_predict_constant_density, dataset.iterate_clips(["test"]))
    scores["baseline"] = {"name": BASELINE_NAME, "mae": constant_scores["mae"]}
    for name in FRAME_DATASET_NAMES if is_public else ():
        report_progress(f"Scoring the exported model on {name}")
        scores[name] = evaluate_frame_dataset(bundle, name)
    return scores
