"""Time to accuracy: how long a deployment network takes to reach a reference network's validation score.

The reference trains in the book's own loop, so only the networks and the recipes differ. Ours trains from
the start on schedules that double in length, and the time is that of the first schedule to reach the score.
This needs the public datasets and the pretrained checkpoints.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.compare import Row, time_call
from hazardnb.coal.chapter import COAL
from hazardnb.data.augment import flip_horizontally, normalize_images
from hazardnb.data.samples import Samples
from hazardnb.fire import deployment as fire_deployment
from hazardnb.fire import mobile_detector
from hazardnb.fire.scoring import compute_average_precision, evaluate_samples
from hazardnb.fire.sources import load_stills
from hazardnb.fire.task import DetectionObjective, build_training_arrays, detect_objects, get_pixel_boxes
from hazardnb.ladle.chapter import LADLE
from hazardnb.segmentation import deployment as mask_deployment
from hazardnb.segmentation.chapter import MaskChapter
from hazardnb.segmentation.inference import evaluate_entries
from hazardnb.segmentation.losses import compute_bce_dice_loss
from hazardnb.segmentation.mobile import MobileSegmenter, MobileSegmenterObjective
from hazardnb.segmentation.sources import load_split_arrays
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import Batch, Objective, fit
from hazardnb.training.recipe import Recipe

USES_TRAINING_DEVICE = True
GOAL = 2
PEER_LEARNING_RATE = 1e-3
BEST_PEER_NAMES = {COAL: "PSPNet", LADLE: "U-Net"}  # On each chapter's default dataset.


class TrainingResult(NamedTuple):
    """The duration of a training run, and its validation score."""

    seconds: float
    score: float


class FlipOnlyMaskObjective:
    """The reference segmenters' objective: horizontal flips, and cross-entropy plus Dice."""

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        masks = flip_horizontally(batch["instance_map"]) > 0
        return normalize_images(flip_horizontally(batch["image"])), {"masks": masks.float()}

    def compute_loss(self, output: Tensor, targets: Batch) -> Tensor:
        return compute_bce_dice_loss(output[:, 0].float(), targets["masks"])


class FlipOnlyDetectionObjective(DetectionObjective):
    """The reference detector's objective, with horizontal flips as its only augmentation."""

    def preprocess_batch(self, batch: Batch, augment: bool) -> tuple[Tensor, Batch]:
        first_half, second_half = batch["boxes"].tensor_split(2)
        left, top, right, bottom = second_half.unbind(-1)
        boxes = torch.cat([first_half, torch.stack([1 - right, top, 1 - left, bottom], -1)])
        return super().preprocess_batch({"image": flip_horizontally(batch["image"]), "boxes": boxes}, False)


def _time_training(
    model: nn.Module, samples: Samples, objective: Objective, recipe: Recipe, hardware: Hardware
) -> float:
    return time_call(lambda: list(fit(model, samples, objective, recipe, hardware)))


@torch.no_grad()
def _predict_frame(wrapper: nn.Module, frame: np.ndarray) -> np.ndarray:
    return wrapper.cpu().eval()(torch.tensor(frame)[None])[0].numpy()


def _measure_time_to_accuracy(name: str, peer: TrainingResult, train: Callable[[int], TrainingResult]) -> Row:
    """Call `train(epochs)` with 1, 2, 4... until it has the peer's score or exceeds the peer's time."""
    for exponent in count():
        torch.manual_seed(0)
        ours = train(2**exponent)
        if ours.score >= peer.score or ours.seconds > peer.seconds:
            break
    prefix = "Reaching" if ours.score >= peer.score else "Giving up on"
    notes = {"our score": f"{ours.score:.3f}", "its score": f"{peer.score:.3f}"}
    return Row(f"{prefix} {name}", ours.seconds, peer.seconds, "s", GOAL, notes)


def _benchmark_segmentation(chapter: MaskChapter, hardware: Hardware) -> Row:
    data = chapter.real_set
    dataset = chapter.load(data)
    peer_name = BEST_PEER_NAMES[chapter]
    peer_shape = peers.SEGMENTER_INPUT_SHAPES[data]
    working_shape = mask_deployment.compute_working_shape(
        dataset.entries[0].read().objects.shape, chapter.is_luminous
    )

    def compute_validation_iou(predict_mask: Callable[[np.ndarray], np.ndarray]) -> float:
        return evaluate_entries(predict_mask, dataset.get_split("val"))["foreground_iou"]

    @torch.no_grad()
    def predict_peer_mask(frame: np.ndarray) -> np.ndarray:
        image = torch.from_numpy(cv2.resize(frame, peer_shape[::-1], interpolation=cv2.INTER_AREA))
        logits = peer.cpu().eval()(normalize_images(image[None]))[0, 0].numpy()
        return cv2.resize(logits, frame.shape[1::-1]) > 0

    def train_ours(epochs: int) -> TrainingResult:
        recipe = replace(
            mask_deployment.get_training_recipe(chapter.is_luminous), epochs=epochs, most_steps=25
        )
        wrapper = mask_deployment.ExportWrapper(
            MobileSegmenter(pretrained=True, is_luminous=chapter.is_luminous), working_shape
        )
        samples = mask_deployment.mix_datasets(
            [(load_split_arrays(dataset, "train", working_shape), 1)], mask_deployment.DeploymentConfig()
        )
        objective = MobileSegmenterObjective(chapter.piles, chapter.is_luminous)
        seconds = time_call(
            lambda: list(fit(wrapper.model, samples, objective, recipe, hardware, fill_epochs=True))
        )
        return TrainingResult(
            seconds, compute_validation_iou(lambda frame: _predict_frame(wrapper, frame) > 0.5)
        )

    torch.manual_seed(0)
    peer = peers.SEGMENTER_BUILDERS[peer_name](pretrained=True)
    peer_recipe = Recipe(peers.SEGMENTER_EPOCHS[data], 4, PEER_LEARNING_RATE)
    peer_samples = load_split_arrays(dataset, "train", peer_shape)
    peer_seconds = _time_training(peer, peer_samples, FlipOnlyMaskObjective(), peer_recipe, hardware)
    peer_result = TrainingResult(peer_seconds, compute_validation_iou(predict_peer_mask))
    return _measure_time_to_accuracy(f"{peer_name}'s IoU on {data}", peer_result, train_ours)


def _benchmark_detection(hardware: Hardware) -> Row:
    dataset = load_stills("flames")
    samples = build_training_arrays(dataset.of("train"), mobile_detector.IMAGE_SIZE)

    def train_ours(epochs: int) -> TrainingResult:
        model = mobile_detector.MobileDetector(pretrained=True)
        recipe = replace(fire_deployment.RECIPE, epochs=epochs)
        seconds = _time_training(
            model, samples, mobile_detector.PretrainingObjective(model), recipe, hardware
        )
        detect = partial(_predict_frame, mobile_detector.ExportWrapper(model))
        return TrainingResult(seconds, evaluate_samples(detect, 0.5, dataset.of("val"))["ap"])

    torch.manual_seed(0)
    peer = peers.build_small_fcos(pretrained=True)
    peer_recipe = Recipe(peers.FCOS_EPOCHS, 16, PEER_LEARNING_RATE)
    train_samples = build_training_arrays(dataset.of("train"), peers.FCOS_IMAGE_SIZE)
    val_samples = build_training_arrays(dataset.of("val"), peers.FCOS_IMAGE_SIZE)
    peer_seconds = _time_training(
        peer, train_samples, FlipOnlyDetectionObjective(peer), peer_recipe, hardware
    )
    detections = detect_objects(peer, val_samples, hardware)
    peer_ap = compute_average_precision(get_pixel_boxes(val_samples), detections)["ap"]
    return _measure_time_to_accuracy("FCOS's AP on flames", TrainingResult(peer_seconds, peer_ap), train_ours)


def run_benchmark(hardware: Hardware) -> Iterator[Row]:
    """Yield a row for each of the coal, ladle and fire chapters."""
    for chapter in BEST_PEER_NAMES:
        yield _benchmark_segmentation(chapter, hardware)
    yield _benchmark_detection(hardware)
