"""Segmentation datasets: from a simulator, from a public dataset, or from a user's directory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from hazardnb.data.box_labels import read_yolo, select_boxes
from hazardnb.data.datasets import LoaderOptions, PublicDataset
from hazardnb.data.frames import read_picture, resolve_bit_depth
from hazardnb.data.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, hash_file_metadata, walk_files
from hazardnb.data.labelme import (
    ANNOTATION_SUFFIXES,
    BACKGROUND_LABELS,
    IGNORE_LABEL,
    ShapeAnnotation,
    find_annotated_image,
    read_annotation_file,
    read_labelme_sample,
)
from hazardnb.data.mask_files import (
    IMAGE_DIRECTORIES,
    MaskEncoding,
    MaskPairs,
    compute_mask_histogram,
    infer_mask_encoding,
    pair_masks,
    read_label_map,
)
from hazardnb.data.samples import Samples, load_cached_arrays
from hazardnb.data.split_lists import ImageIndex, read_declared_splits
from hazardnb.data.splits import SPLITS, SplitCandidate, assign_splits, remove_path_components, try_hash_image
from hazardnb.errors import HazardError
from hazardnb.segmentation.boxes import Rectangle, create_pseudo_mask, erase_rectangles
from hazardnb.segmentation.marked import Collection, ImageShape, Marked, SampleEntry, convert_to_arrays
from hazardnb.training.source import hash_source

# (foreground labels, distractor labels) by the name of a public dataset. Every segmentation chapter can read
# the datasets that are listed here, in addition to those of its own `dataset_labels`.
LABELS: dict[str, tuple[Sequence[str], Sequence[str]]] = {}
FIRST_SEED = {"train": 10_000, "val": 20_000, "test": 30_000}
YOLO_CLASSES_FILENAME = "classes.txt"
MAX_LISTED_LABELS = 20  # In an error message.


def simulated_collection(
    simulate: Callable[[int, int], Marked], group: str, groups: Mapping[str, int], frames: int
) -> Collection:
    """Create a dataset in which each seed of a simulator is one group.

    Args:
        simulate: Takes a group's seed and a frame index.
        group: What one seed stands for, such as "heat".
        groups: The number of groups in each split.
        frames: The number of frames in each group.
    """
    entries = [
        SampleEntry(f"{group}-{seed}/{index}", f"{group}-{seed}", split, partial(simulate, seed, index))
        for split, group_count in groups.items()
        for seed in range(FIRST_SEED[split], FIRST_SEED[split] + group_count)
        for index in range(frames)
    ]
    return Collection(entries, f"by {group}", hash_source(simulate))


def load_public_dataset(
    dataset: PublicDataset,
    foreground_labels: Sequence[str],
    distractor_labels: Sequence[str],
    text_regions: Sequence[Rectangle] = (),
) -> Collection:
    """Index a public dataset with its manifest's groups and splits.

    The manifest's files select the reader: Labelme if it lists JSON files, YOLO boxes if it lists
    classes.txt, and otherwise mask images. In masks, each label is a color such as "#008cd2" or a gray
    value, and all other pixels are background.

    `text_regions` are erased in every image of a dataset with boxes, whether or not it shows text there.
    """
    directory = dataset.require_downloaded()
    rows = {directory / row.file: row for row in dataset.read_manifest()}
    readers: dict[Path, Callable[[], Marked]] = {
        path: partial(_read_labelme_file, path, foreground_labels) for path in rows if path.suffix == ".json"
    }
    if directory / YOLO_CLASSES_FILENAME in rows:
        class_names = dict(enumerate((directory / YOLO_CLASSES_FILENAME).read_text("utf-8").split()))
        label_paths = {path.stem: path for path in rows if path.suffix == ".txt"}
        readers = {
            path: partial(
                _read_box_sample, path, label_paths[path.stem], class_names, foreground_labels, text_regions
            )
            for path in rows
            if path.suffix in IMAGE_SUFFIXES
        }
    elif not readers:
        encoding = MaskEncoding.from_labels([*foreground_labels, *distractor_labels])
        for image_path, mask_path in pair_masks(directory, list(rows)).mask_paths.items():
            image = _AnnotatedImage.from_mask(image_path, mask_path, encoding)
            readers[image_path] = partial(image.read_sample, foreground_labels)
    entries = [
        SampleEntry(rows[path].file, rows[path].group, rows[path].split, read, path)
        for path, read in readers.items()
    ]
    cache_key = hash_file_metadata(rows, foreground_labels, distractor_labels, text_regions)
    return Collection(entries, "by the manifest's groups", cache_key, foreground_labels, distractor_labels)


def load_directory_dataset(
    directory: Path, options: LoaderOptions, excluded_labels: Sequence[str] = (), split: bool = True
) -> Collection:
    """Index a user's directory of images with masks or with shape annotations.

    Args:
        directory: The dataset's directory.
        options: The foreground labels and the bit depth. By default every label is foreground.
        excluded_labels: Labels that are not foreground by default.
        split: If False, every image is in the test split.

    Returns:
        The dataset. Its `errors` name the unusable files, and the splits that have no foreground.
    """
    file_paths = walk_files(directory)
    index = _index_annotations(directory, file_paths, options.foreground)
    labels = sorted({label for image in index.images for label in image.labels} - {IGNORE_LABEL})
    foreground = [index.label_names.get(label, label) for label in options.foreground]
    for label in foreground:
        if label not in labels and not index.errors:
            raise HazardError(
                f"{directory}: nothing is labelled {label!r}. The labels are {labels[:MAX_LISTED_LABELS]}."
            )
    if not foreground:
        excluded = {*BACKGROUND_LABELS, *(index.label_names.get(label, label) for label in excluded_labels)}
        foreground = [label for label in labels if label not in excluded]

    bit_depth = resolve_bit_depth([image.image_path for image in index.images], options.bit_depth)
    declared = read_declared_splits(directory, file_paths, index.image_paths, voc_task="Segmentation")
    candidates = [
        SplitCandidate(
            name=image.path.relative_to(directory).as_posix(),
            group=remove_path_components(
                image.path.relative_to(directory).parent, IMAGE_DIRECTORIES
            ).as_posix(),
            has_labels=not image.labels.isdisjoint(foreground),
            declared_split=declared.splits.get(image.image_path, image.declared_split),
            image_hash=try_hash_image(partial(image.read_image, bit_depth)) if split else None,
        )
        for image in index.images
    ]
    assignment = assign_splits(candidates, split)
    entries = [
        SampleEntry(
            candidate.name,
            assignment.groups[candidate.name],
            assignment.splits[candidate.name],
            partial(image.read_sample, foreground, bit_depth),
            image.image_path,
            candidate.image_hash,
        )
        for candidate, image in zip(candidates, index.images, strict=True)
        if candidate.name in assignment.splits
    ]

    errors = index.errors
    if split and not errors:
        labeled_splits = {assignment.splits.get(item.name) for item in candidates if item.has_labels}
        errors = [
            f"{directory}: split {assignment.method}, no {name} image has an object. Label more images."
            for name in SPLITS
            if name not in labeled_splits
        ]
    problems = [(path.relative_to(directory).as_posix(), reason) for path, reason in index.problems]
    if split:
        problems += declared.problems + assignment.problems
    input_paths = sorted({*file_paths, *(image.image_path for image in index.images)})
    cache_key = hash_file_metadata(input_paths, foreground, options.foreground, bit_depth)
    background = sorted(set(labels) - set(foreground))
    return Collection(entries, assignment.method, cache_key, foreground, background, problems, errors)


def load_split_arrays(dataset: Collection, split: str, shape: ImageShape) -> Samples:
    """Decode and resize one split to `shape`, or load it from the cache. See `convert_to_arrays`."""
    entries = dataset.get_split(split)
    if not entries:
        raise HazardError(f"Split {dataset.split_method}, there are no {split} images. Label more images.")

    def build_chunks() -> Iterator[Samples]:
        return (convert_to_arrays(entry.read().resize(shape), entry.group) for entry in entries)

    names = [(entry.name, entry.group) for entry in entries]
    key = ("segmentation", dataset.cache_key, hash_source(load_split_arrays), shape, names)
    return load_cached_arrays(key, build_chunks)


@dataclass(frozen=True)
class _AnnotatedImage:
    """An image and its annotation in any format, before either is decoded.

    Attributes:
        path: The file in the dataset's directory that names the sample.
        image_path: The file that contains the image.
        labels: The labels that occur in it.
        read_image: Takes the bit depth, and returns the RGB image (H, W, 3).
        read_instances: Takes the image's shape, and returns the instance map and each instance's label.
        declared_split: The split that its annotation file declares, or "".
    """

    path: Path
    image_path: Path
    labels: frozenset[str]
    read_image: Callable[[int | None], np.ndarray]
    read_instances: Callable[[ImageShape], tuple[np.ndarray, list[str]]]
    declared_split: str = ""

    @classmethod
    def from_mask(
        cls, image_path: Path, mask_path: Path, encoding: MaskEncoding, labels: frozenset[str] = frozenset()
    ) -> "_AnnotatedImage":
        read_instances = partial(encoding.read_instances, mask_path, image_path)
        return cls(image_path, image_path, labels, partial(read_picture, image_path), read_instances)

    @classmethod
    def from_shapes(cls, annotation: ShapeAnnotation, image_path: Path) -> "_AnnotatedImage":
        return cls(
            annotation.path if annotation.is_labelme else image_path,
            image_path,
            frozenset(shape.label for shape in annotation.shapes),
            partial(annotation.read_image, image_path),
            annotation.rasterize,
            annotation.split,
        )

    def read_sample(self, foreground_labels: Sequence[str], bit_depth: int | None = None) -> Marked:
        image = self.read_image(bit_depth)
        instance_map, labels = self.read_instances((image.shape[0], image.shape[1]))
        return Marked.from_instances(image, instance_map, labels, foreground_labels)


@dataclass
class _AnnotationIndex:
    """The annotated images of a directory.

    Attributes:
        image_paths: All image files except masks, including those that have no annotation.
        images: The annotated images, in natural order.
        label_names: The name that a label map gives to each mask value, such as "1" or "#ff0000".
        problems: (file, what was done about it).
        errors: A message for each file that cannot be used.
    """

    image_paths: list[Path]
    images: list[_AnnotatedImage] = field(default_factory=list)
    label_names: dict[str, str] = field(default_factory=dict)
    problems: list[tuple[Path, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def _read_labelme_file(path: Path, foreground_labels: Sequence[str]) -> Marked:
    return Marked.from_instances(*read_labelme_sample(path), foreground_labels)


def _read_box_sample(
    image_path: Path,
    label_path: Path,
    class_names: Mapping[int, str],
    foreground_labels: Sequence[str],
    text_regions: Sequence[Rectangle],
) -> Marked:
    image = erase_rectangles(read_picture(image_path), text_regions)
    height, width = image.shape[:2]
    annotation = read_yolo(label_path, class_names, (width, height))
    boxes_by_label = {
        label: select_boxes(annotation, [label], (width, height), label_path).boxes
        for label in foreground_labels
    }
    boxes = np.concatenate(list(boxes_by_label.values()))
    labels = [label for label, label_boxes in boxes_by_label.items() for _ in label_boxes]
    instance_map = erase_rectangles(create_pseudo_mask(boxes, (height, width)), text_regions)
    return Marked(image, instance_map, labels, [False] * len(labels), boxes)


def _index_annotations(
    directory: Path, file_paths: list[Path], foreground: Sequence[str]
) -> _AnnotationIndex:
    """Read the masks if there are any, and otherwise the shape annotations."""
    pairs = pair_masks(directory, file_paths)
    if pairs.mask_paths or pairs.errors:
        index = _index_masks(pairs, file_paths, foreground)
    else:
        index = _index_shapes(directory, file_paths)
    if not index.images and not index.errors:
        raise HazardError(
            f"{directory}: contains no segmentation labels. Expected Labelme files; a COCO, CVAT XML or "
            "Label Studio JSON export; directories named images and masks; or Pascal VOC's JPEGImages and "
            "SegmentationClass."
        )
    index.problems += [
        (path, "video: not used, as segmentation trains on annotated images")
        for path in file_paths
        if path.suffix.lower() in VIDEO_SUFFIXES
    ]
    return index


def _index_masks(pairs: MaskPairs, file_paths: list[Path], foreground: Sequence[str]) -> _AnnotationIndex:
    index = _AnnotationIndex(pairs.image_paths, problems=pairs.problems, errors=pairs.errors)
    histograms = {}
    for mask_path in pairs.mask_paths.values():
        try:
            histograms[mask_path] = compute_mask_histogram(mask_path)
        except HazardError as error:
            index.errors.append(str(error))
    if not histograms:
        return index
    label_map = read_label_map(file_paths)
    encoding, problems = infer_mask_encoding(histograms, label_map, foreground)
    index.label_names = encoding.label_names
    index.problems += problems
    index.problems += [
        (path, "not used, because the masks are the labels")
        for path in file_paths
        if path.suffix.lower() in ANNOTATION_SUFFIXES and path not in label_map.paths
    ]
    for image_path, mask_path in pairs.mask_paths.items():
        if mask_path in histograms:
            labels = encoding.list_labels(histograms[mask_path])
            index.images.append(_AnnotatedImage.from_mask(image_path, mask_path, encoding, labels))
    return index


def _index_shapes(directory: Path, file_paths: list[Path]) -> _AnnotationIndex:
    index = _AnnotationIndex([path for path in file_paths if path.suffix.lower() in IMAGE_SUFFIXES])
    annotations = []
    for path in file_paths:
        if path.suffix.lower() in ANNOTATION_SUFFIXES:
            try:
                file_annotations = read_annotation_file(path)
            except HazardError as error:
                index.errors.append(str(error))
                continue
            if not file_annotations:
                index.problems.append((path, "not a segmentation label file in a supported format: not used"))
            annotations += file_annotations

    image_index = ImageIndex(directory, index.image_paths)
    annotated_paths: set[Path] = set()
    # An export may lie beside the Labelme files that it was made from, and those take precedence.
    for annotation in sorted(annotations, key=lambda annotation: not annotation.is_labelme):
        try:
            image_path = find_annotated_image(annotation, image_index)
        except HazardError as error:
            index.errors.append(str(error))
            continue
        if image_path.resolve() in annotated_paths and not annotation.has_embedded_image:
            index.problems.append((annotation.path, "second annotation of an image: not used"))
            continue
        annotated_paths.add(image_path.resolve())
        index.images.append(_AnnotatedImage.from_shapes(annotation, image_path))
        index.problems += [(annotation.path, reason) for reason in annotation.problems]

    if not index.errors:
        index.problems += [
            (path, "image with no annotation: left out")
            for path in index.image_paths
            if path.resolve() not in annotated_paths
        ]
    positions = {path: position for position, path in enumerate(file_paths)}
    index.images.sort(key=lambda image: positions[image.path])
    return index
