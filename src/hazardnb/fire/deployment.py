"""The shipped detector's training stages, their samples, its validation and its model card."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hazardnb.chapter import TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, LoaderOptions, get_license_terms
from hazardnb.data.inputs import summarize_problems
from hazardnb.data.samples import Samples
from hazardnb.data.splits import SPLITS, hash_image, record_training_images
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.export import MOBILENET_CHECKPOINT, SEED, Validation, train_and_export
from hazardnb.deploy.progress import report_progress
from hazardnb.deploy.selection import Criterion, FrameModel, Scores
from hazardnb.deploy.training import TrainingStage
from hazardnb.fire import scoring
from hazardnb.fire.alarm import compute_frame_score
from hazardnb.fire.inference import OUTPUT_NAME, evaluate_bundle
from hazardnb.fire.mobile_detector import (
    IMAGE_SIZE,
    ExportWrapper,
    MobileDetector,
    MobileDetectorObjective,
    PretrainingObjective,
)
from hazardnb.fire.sources import (
    ALARM_DATASET,
    CHAPTER_NAME,
    HARD_NEGATIVE_DATASET,
    NEGATIVE_DATASETS,
    PHOTO_DATASET,
    PUBLIC_DATASET,
    DetectionDataset,
    DetectionSample,
    build_threshold_samples,
    check_data,
    generate_hard_examples,
    load_hard_negatives,
    load_simulated_samples,
    load_stills,
    resample_by_scene,
)
from hazardnb.fire.task import build_training_arrays, detect_objects
from hazardnb.training.hardware import Hardware
from hazardnb.training.recipe import Recipe

RECIPE = Recipe(epochs=16, batch=16, rate=2e-3)
FINE_TUNING_RECIPE = Recipe(epochs=6, batch=16, rate=2e-4)
# Images in an epoch. A dataset with more than MIN_DATASET_SAMPLE_COUNT training images is used whole.
MIN_DATASET_SAMPLE_COUNT = 2_200
HARD_NEGATIVE_COUNT = 800
SIMULATED_POSITIVE_COUNT = 250
FINE_TUNING_FRACTION = 0.15  # of the three counts

# PHOTO_DATASET: after pretraining on PUBLIC_DATASET with RECIPE, two stages train on a mixture of datasets.
LOW_RESOLUTION_RECIPE = Recipe(epochs=7, batch=16, rate=1.5e-3)
FULL_RESOLUTION_RECIPE = Recipe(epochs=1, batch=16, rate=5e-4)
LOW_RESOLUTION = 128
MIXTURE_VIDEO_FRAME_COUNT = 800
MIXTURE_GENERATED_STRIDE = 4  # The mixture has every fourth generated example of pretraining.
MINED_NEGATIVE_COUNT = 200

MAX_VALIDATION_SAMPLE_COUNT = 1_000
BASELINE_NAME = "the median training box in every picture"


def train_deployment_model(
    data: str,
    bundle_directory: Path,
    train_options: TrainOptions,
    options: LoaderOptions = DEFAULT_LOADER_OPTIONS,
    pretrained: bool = True,
) -> None:
    """Train the shipped architecture, choose its weights and threshold on validation, and score the graph.

    Args:
        data: "fire-photos", which gives the shipped model; "flames", "simulated" or a directory.
        bundle_directory: The directory to write the bundle to.
        train_options: The device, the epochs of each stage, and whether to fine-tune the shipped model.
        options: How to read a directory.
        pretrained: If False, a model that is not fine-tuned starts from random weights, not from ImageNet.
    """
    dataset = load_stills(data, options=options)
    report_progress(f"{len(dataset.samples)} images, split {dataset.split_method}.")
    for line in summarize_problems(dataset.problems):
        report_progress(line)
    if data == PHOTO_DATASET:
        check_data(PUBLIC_DATASET, options)  # A missing dataset is reported now, and not after training.
    validation = _build_validation(data, dataset)
    train_samples = dataset.of("train")
    card = {
        "terms": _describe_license_terms(data),
        "encoder": MOBILENET_CHECKPOINT if pretrained else None,
        "output": "flames: (1, K, 5) float32 rows of x0, y0, x1, y1 in the frame's pixels and a score",
        "split": dataset.split_method,
        "scenes": {split: sorted({sample.scene for sample in dataset.of(split)}) for split in SPLITS},
        "problems": dataset.count_problems(),
    }
    base_dataset = PUBLIC_DATASET if data == PHOTO_DATASET else None
    card |= record_training_images(
        (hash_image(sample.load_image()) for sample in train_samples),
        base_dataset=PHOTO_DATASET if train_options.fine_tune else base_dataset,
    )

    torch.manual_seed(SEED)
    model = MobileDetector(pretrained and not train_options.fine_tune)
    if data == PHOTO_DATASET:
        first_stage, *later_stages = _build_photo_stages(model, train_samples, train_options)
    else:
        first_stage = _build_single_stage(model, data, train_samples, train_options)
        later_stages = []
    train_and_export(
        ExportWrapper(model),
        model,
        first_stage.build_samples(),
        first_stage.objective,
        first_stage.recipe,
        train_options=train_options,
        chapter_name=CHAPTER_NAME,
        data=data,
        bundle_directory=bundle_directory,
        output_name=OUTPUT_NAME,
        card=card,
        evaluate=partial(_evaluate_exported_model, data, dataset),
        half_precision=True,
        validation=validation,
        later_stages=later_stages,
    )


def _build_single_stage(
    model: MobileDetector, data: str, samples: list[DetectionSample], train_options: TrainOptions
) -> TrainingStage:
    """Return the stage that trains on `data` alone. For fine-tuning, this freezes parts of `model`."""
    if train_options.fine_tune:
        model.freeze_early_layers()
        model.freeze_batch_norm_statistics()
    fraction = FINE_TUNING_FRACTION if train_options.fine_tune else 1
    dataset_samples, generated_samples = _build_epoch_samples(data, samples, fraction)
    return TrainingStage(
        "training",
        partial(build_training_arrays, dataset_samples + generated_samples, IMAGE_SIZE),
        MobileDetectorObjective(model),
        train_options.select_recipe(RECIPE, FINE_TUNING_RECIPE),
    )


def _build_epoch_samples(
    data: str, samples: list[DetectionSample], fraction: float
) -> tuple[list[DetectionSample], list[DetectionSample]]:
    """Return the training samples, with repeats if they are few, and hard examples made from them."""
    report_progress("Generating hard examples from the training images")
    repeat_count = max(0, int(fraction * MIN_DATASET_SAMPLE_COUNT) - len(samples))
    generated_samples = generate_hard_examples(
        data,
        "train",
        samples,
        negative_count=int(fraction * HARD_NEGATIVE_COUNT),
        positive_count=int(fraction * SIMULATED_POSITIVE_COUNT),
    )
    return samples + resample_by_scene(samples, repeat_count), generated_samples


def _build_photo_stages(
    model: MobileDetector, photos: list[DetectionSample], train_options: TrainOptions
) -> list[TrainingStage]:
    """Return pretraining on video frames, and then two stages on all datasets at increasing resolution."""
    video_frames = load_stills(PUBLIC_DATASET).of("train")
    repeated_frames, generated_samples = _build_epoch_samples(PUBLIC_DATASET, video_frames, fraction=1)
    negatives = load_hard_negatives().of("train")
    mixture = photos + negatives + resample_by_scene(video_frames, MIXTURE_VIDEO_FRAME_COUNT)
    mixture += generated_samples[::MIXTURE_GENERATED_STRIDE]

    def prepare_mixture_stage() -> Samples:
        torch.manual_seed(SEED)  # A stage depends on the earlier ones through the weights only.
        model.freeze_early_layers()
        hardware = Hardware.from_device_name(train_options.device)
        mined_negatives = mine_hard_negatives(model, negatives, MINED_NEGATIVE_COUNT, hardware)
        return build_training_arrays(mixture + mined_negatives, IMAGE_SIZE)

    stages = [
        TrainingStage(
            "pretraining",
            partial(build_training_arrays, repeated_frames + generated_samples, IMAGE_SIZE),
            PretrainingObjective(model),
            RECIPE,
        ),
        TrainingStage(
            "all datasets at low resolution",
            prepare_mixture_stage,
            MobileDetectorObjective(model, LOW_RESOLUTION),
            LOW_RESOLUTION_RECIPE,
        ),
        TrainingStage(
            "all datasets at full resolution",
            prepare_mixture_stage,
            MobileDetectorObjective(model),
            FULL_RESOLUTION_RECIPE,
        ),
    ]
    return [
        replace(stage, recipe=train_options.select_recipe(stage.recipe, stage.recipe)) for stage in stages
    ]


def mine_hard_negatives(
    model: MobileDetector, negatives: Sequence[DetectionSample], count: int, hardware: Hardware
) -> list[DetectionSample]:
    """Return the `count` of `negatives` that `model` scores highest, in descending order of score."""
    detections = detect_objects(model, build_training_arrays(negatives, IMAGE_SIZE), hardware)
    scores = np.array([compute_frame_score(rows) for rows in detections])
    return [negatives[index] for index in np.argsort(-scores, kind="stable")[:count]]


def _detect_all(model: FrameModel, samples: Sequence[DetectionSample]) -> list[np.ndarray]:
    detections = []
    for index, sample in enumerate(samples, start=1):
        report_progress(f"Scoring image {index} of {len(samples)}", immediate=False)
        detections.append(model(sample.load_image()))
    return detections


def _build_validation(data: str, dataset: DetectionDataset) -> Validation:
    """Return the rule that selects the weights and the threshold, from images with and without fire."""
    val_samples = dataset.of("val")
    if len(val_samples) > MAX_VALIDATION_SAMPLE_COUNT:
        val_samples = resample_by_scene(val_samples, MAX_VALIDATION_SAMPLE_COUNT)
    if data == PHOTO_DATASET:
        added_negatives = load_hard_negatives().of("val")
    else:
        added_negatives = build_threshold_samples(data, dataset)[len(dataset.of("val")) :]
    baseline = {"name": BASELINE_NAME, "ap50": _score_median_box(dataset.of("train"), val_samples)}
    error_limits = {"misses": 0.0, "false_alarms": 0.0, "added_false_alarms": scoring.TARGET_FALSE_ALARM_RATE}
    return Validation(
        partial(score_validation_samples, val_samples, added_negatives, pool_negatives=data != PHOTO_DATASET),
        Criterion("ap50", baseline, error_limits=error_limits),
    )


def score_validation_samples(
    samples: Sequence[DetectionSample],
    added_negatives: Sequence[DetectionSample],
    model: FrameModel,
    threshold: float | None,
    start_scores: Scores | None,
    pool_negatives: bool = True,
) -> Scores:
    """Score `model` on validation data, and choose its threshold unless `threshold` is given.

    A fine-tuned model keeps the threshold of its starting point, which was calibrated on real hard
    negatives, except as far as it must move so that no error rate exceeds that in `start_scores`.

    Args:
        samples: The dataset's validation split.
        added_negatives: Further images without fire, as a dataset may have few or none.
        model: The detector.
        threshold: The threshold to use, if it is already known.
        start_scores: This function's result for the model that is being fine-tuned, if there is one.
        pool_negatives: If False, a new threshold is calibrated on `added_negatives` alone. The negatives of
            PHOTO_DATASET resemble fire so closely that excluding them would miss a quarter of the fires.

    Returns:
        The "ap50", "misses" and "false_alarms" of `samples`, "added_false_alarms" and "threshold".
    """
    detections = _detect_all(model, samples)
    positive_scores, negative_scores = scoring.split_frame_scores(samples, detections)
    added_scores = [compute_frame_score(rows) for rows in _detect_all(model, added_negatives)]
    if threshold is None and start_scores is None:
        calibration_scores = negative_scores + added_scores if pool_negatives else added_scores
        threshold = scoring.select_operating_threshold(positive_scores, calibration_scores)
    elif threshold is None and start_scores is not None:
        threshold = start_scores["threshold"]
        added_rate = max(start_scores["added_false_alarms"], scoring.TARGET_FALSE_ALARM_RATE)
        for scores, rate in (
            (added_scores, added_rate),
            (negative_scores, start_scores["false_alarms"] or 0),
        ):
            threshold = scoring.adjust_threshold(
                positive_scores, scores, threshold, start_scores["misses"], rate
            )
    assert threshold is not None
    threshold = round(threshold, 5)
    metrics = scoring.evaluate_detections(samples, detections, threshold)
    return {name: metrics[name] for name in ("ap50", "misses", "false_alarms")} | {
        "added_false_alarms": float(np.mean(np.array(added_scores) > threshold)),
        "threshold": threshold,
    }


def _evaluate_exported_model(data: str, dataset: DetectionDataset, bundle: Bundle) -> dict[str, Any]:
    """Return the model card's "scores"."""
    threshold = bundle.card["threshold"]
    subsets = {
        "val": dataset.of("val"),
        "test": dataset.of("test"),
        "simulated": load_simulated_samples("test"),  # can be reproduced without a download
    }
    if data == PHOTO_DATASET:
        subsets[PUBLIC_DATASET] = load_stills(PUBLIC_DATASET).of("test")
        subsets[HARD_NEGATIVE_DATASET] = load_hard_negatives().of("test")
    detections = {name: _detect_all(bundle, samples) for name, samples in subsets.items()}
    scores = {
        name: scoring.evaluate_detections(samples, detections[name], threshold)
        for name, samples in subsets.items()
    }
    del scores["simulated"]["scenes"]
    scores["baseline"] = {
        "name": BASELINE_NAME,
        "ap50": _score_median_box(dataset.of("train"), dataset.of("test")),
    }
    if data == PHOTO_DATASET:
        positive_scores, _ = scoring.split_frame_scores(subsets["test"], detections["test"])
        negative_scores = [compute_frame_score(rows) for rows in detections[HARD_NEGATIVE_DATASET]]
        recall = scoring.compute_recall_at_false_alarm_rate(
            positive_scores, negative_scores, scoring.TARGET_FALSE_ALARM_RATE
        )
        scores["test"]["recall_at_2_percent_false_alarms"] = round(recall, 5)
        report_progress(f"Scoring every frame of {ALARM_DATASET}")
        scores[ALARM_DATASET] = evaluate_bundle(bundle, ALARM_DATASET)
    return {"scores": scores}


def _score_median_box(
    train_samples: Sequence[DetectionSample], test_samples: Sequence[DetectionSample]
) -> float:
    """Return the AP50 of predicting the median training box in every test image."""
    normalized_boxes = [sample.boxes / np.tile(sample.size, 2) for sample in train_samples]
    median_box = np.median(np.concatenate(normalized_boxes), axis=0)
    detections = [np.append(median_box * np.tile(sample.size, 2), 1)[None] for sample in test_samples]
    return scoring.evaluate_detections(test_samples, detections, threshold=0.5)["ap50"]


def _describe_license_terms(data: str) -> str:
    if data not in (PUBLIC_DATASET, PHOTO_DATASET):
        return get_license_terms(data)
    attributions = " ".join(get_license_terms(name) for name in (PUBLIC_DATASET, *NEGATIVE_DATASETS))
    terms = f"{attributions} Treat the model as CC BY-NC-SA 4.0: give these credits, no commercial use."
    if data == PUBLIC_DATASET:
        return terms
    return (
        f"{get_license_terms(PHOTO_DATASET)} {get_license_terms(HARD_NEGATIVE_DATASET)} {terms} "
        "As two of its datasets state no licence, the model is for research and teaching only."
    )
