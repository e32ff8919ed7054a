"""The fire chapter's datasets: simulated, public, or a user's directory."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from hazardnb.data.box_labels import ImageAnnotation, read_csv_labels, read_yolo, select_boxes
from hazardnb.data.datasets import (
    DEFAULT_LOADER_OPTIONS,
    SIMULATED,
    LoaderOptions,
    ManifestEntry,
    PublicDataset,
    get_public_dataset,
    resolve_data_source,
)
from hazardnb.data.frames import read_frames, read_image_size, read_picture
from hazardnb.data.inspection import summarize_errors
from hazardnb.data.splits import SPLITS
from hazardnb.errors import HazardError
from hazardnb.fire.sources.directory import load_directory
from hazardnb.fire.sources.samples import (
    FIRE_LABELS,
    DetectionDataset,
    DetectionSample,
    VideoClip,
    create_empty_boxes,
)
from hazardnb.fire.sources.synthetic import (
    NEGATIVE_DATASETS,
    PUBLIC_DATASET,
    build_threshold_samples,
    generate_hard_examples,
    load_external_negatives,
    load_simulated_samples,
    resample_by_scene,
    simulate_clips,
    simulate_negatives,
)

__all__ = [
    "ALARM_DATASET",
    "CHAPTER_NAME",
    "FIRE_LABELS",
    "HARD_NEGATIVE_DATASET",
    "NEGATIVE_DATASETS",
    "PHOTO_DATASET",
    "PUBLIC_DATASET",
    "DetectionDataset",
    "DetectionSample",
    "VideoClip",
    "build_threshold_samples",
    "check_data",
    "generate_hard_examples",
    "load_dataset_with_errors",
    "load_external_negatives",
    "load_hard_negatives",
    "load_public_clips",
    "load_simulated_samples",
    "load_stills",
    "resample_by_scene",
    "simulate_clips",
    "simulate_negatives",
]

CHAPTER_NAME = "fire"
ALARM_DATASET = "alarm-clips"
PHOTO_DATASET = "fire-photos"
HARD_NEGATIVE_DATASET = "hard-negatives"
PHOTO_CLASS_NAMES = {0: "fire", 1: "look-alike", 2: "smoke"}


def check_data(data: str, options: LoaderOptions) -> None:
    """Raise HazardError unless the notebooks can run on `data`. They use four public datasets together."""
    if data == PUBLIC_DATASET:
        for name in (PUBLIC_DATASET, *NEGATIVE_DATASETS, ALARM_DATASET):
            get_public_dataset(name).require_downloaded()
    elif data != SIMULATED:
        load_stills(data, options=options)


def load_stills(
    data: str, split: bool = True, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
) -> DetectionDataset:
    """Load a detection dataset.

    Args:
        data: "simulated", "flames", "fire-photos" or a directory.
        split: If False, all of a directory's images are in "test".
        options: How to read a directory.

    Raises:
        HazardError: A file is unreadable or invalid, or a split has no fire box.
    """
    dataset = load_dataset_with_errors(data, split, options)
    if dataset.errors:
        raise HazardError(summarize_errors(dataset.errors)[0])
    return dataset


def load_dataset_with_errors(data: str, split: bool, options: LoaderOptions) -> DetectionDataset:
    """Like `load_stills`, but list unreadable images and splits without fire in the dataset's `errors`."""
    source = resolve_data_source(data, CHAPTER_NAME, [PUBLIC_DATASET, PHOTO_DATASET, HARD_NEGATIVE_DATASET])
    if source is None:
        return DetectionDataset(
            "by scene", [sample for name in SPLITS for sample in load_simulated_samples(name)]
        )
    if isinstance(source, Path):
        return load_directory(source, split, options)
    if source.name == PHOTO_DATASET:
        return _load_fire_photos(source)
    if source.name == PUBLIC_DATASET:
        return _load_flames(source)
    dataset = load_hard_negatives()
    if split:
        dataset.errors.append(
            f"{data} cannot be trained on by itself, as it has no fire box. "
            f"Training on {PHOTO_DATASET} includes it, and `evaluate` accepts it."
        )
    return dataset


def _create_sample(source_directory: Path, entry: ManifestEntry) -> DetectionSample:
    """Return the image of a manifest `entry` as a sample without boxes."""
    path = source_directory / entry.file
    return DetectionSample(
        name=entry.file,
        scene=entry.group,
        split=entry.split,
        size=read_image_size(path),
        boxes=create_empty_boxes(),
        load_image=partial(read_picture, path),
        in_frame_level_train_split=entry.split == "train",
        path=path,
    )


def _load_flames(source: PublicDataset) -> DetectionDataset:
    directory = source.directory
    entries = source.read_manifest()
    annotations = {
        (Path(entry.file).parent / name).as_posix(): annotation
        for entry in entries
        if entry.file.endswith(".csv")
        for name, annotation in read_csv_labels(directory / entry.file).items()
    }
    dataset = DetectionDataset("by scene")
    for entry in entries:
        if not entry.split:
            continue
        sample = _create_sample(directory, entry)
        annotation = annotations.get(entry.file, ImageAnnotation())
        selected = select_boxes(annotation, FIRE_LABELS, sample.size, directory / entry.file)
        dataset.problems += [(entry.file, reason) for reason in selected.problems]
        if len(selected.boxes) == 0:  # most of these images do show fire
            dataset.problems.append((entry.file, "image with no box: left out"))
            continue
        is_upstream_train = entry.file.startswith("train/")
        dataset.samples.append(
            replace(sample, boxes=selected.boxes, in_frame_level_train_split=is_upstream_train)
        )
    return dataset


def _load_fire_photos(source: PublicDataset) -> DetectionDataset:
    """Keep the boxes of class 0. A photo with only look-alikes or smoke is a negative."""
    directory = source.directory
    dataset = DetectionDataset("by block of photo numbers")
    for entry in source.read_manifest():
        if not entry.file.startswith("images/"):
            continue
        sample = _create_sample(directory, entry)
        label_path = directory / "labels" / Path(entry.file).relative_to("images").with_suffix(".txt")
        annotation = read_yolo(label_path, PHOTO_CLASS_NAMES, sample.size)
        annotation.boxes = [(label, box) for label, box in annotation.boxes if label in FIRE_LABELS]
        selected = select_boxes(annotation, FIRE_LABELS, sample.size, label_path)
        dataset.problems += [(entry.file, reason) for reason in selected.problems]
        dataset.samples.append(replace(sample, boxes=selected.boxes))
    return dataset


def load_hard_negatives() -> DetectionDataset:
    """Load HARD_NEGATIVE_DATASET, whose images show neither fire nor smoke."""
    source = get_public_dataset(HARD_NEGATIVE_DATASET)
    directory = source.require_downloaded()
    # Most of the manifest's groups are single photos, so scores are reported by category instead.
    samples = [
        replace(_create_sample(directory, entry), scene=f"{Path(entry.file).parent}/{entry.split}")
        for entry in source.read_manifest()
    ]
    return DetectionDataset("by camera or photo", samples)


def load_public_clips() -> list[VideoClip]:
    """Return the clips of ALARM_DATASET, those with fire first."""
    from hazardnb.data.video import read_frame_rate  # image datasets do not load FFmpeg

    dataset = get_public_dataset(ALARM_DATASET)
    directory = dataset.require_downloaded()
    clips = []
    for entry in dataset.read_manifest():
        path = directory / entry.file
        clip = VideoClip(
            name=entry.group,
            has_fire=entry.file.startswith("fire/"),
            frame_rate=read_frame_rate(path),
            read_frames=partial(read_frames, path),
            is_displayable=path.suffix != ".avi",  # these state no license
        )
        clips.append(clip)
    return sorted(clips, key=lambda clip: not clip.has_fire)
