"""Metrics for patch densities, and for whole-frame density maps against ground truth or bounding boxes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from hazardnb.data.samples import Samples
from hazardnb.smoke.labeller import compute_patch_labels
from hazardnb.smoke.simulator import composite_smoke, sample_plume
from hazardnb.smoke.structures import (
    DENSITY_BIN_EDGES,
    DENSITY_BIN_NAMES,
    DENSITY_THRESHOLD,
    PATCH_SIZE,
    Clip,
    compute_box_patch_origins,
    compute_frame_patch_origins,
    compute_patch_means,
    get_density_bin,
)

TOLERANCES = (0.10, 0.15, 0.20)  # the paper's K
BOX_MARGIN = 60  # pixels around a box in which there may still be smoke
COMPOSITES_PER_CLIP = 30
PATCH_ROLES = pd.CategoricalDtype(["box", "edge", "away", "clear", "before"])

DensityEstimator = Callable[[np.ndarray], np.ndarray]  # (H, W, 3) uint8 frame -> (H, W) density


def compute_patch_metrics(predictions: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Return the paper's metrics for (N,) predicted and target densities.

    Returns:
        "mae", in units of density, and "k10", "k15" and "k20": the percentage of patches whose absolute
        error is below 0.10, 0.15 and 0.20.
    """
    errors = np.abs(predictions - targets)
    metrics = {"mae": float(errors.mean())}
    for tolerance in TOLERANCES:
        metrics[f"k{100 * tolerance:.0f}"] = 100 * float((errors < tolerance).mean())
    return metrics


def compute_subset_metrics(predictions: np.ndarray, samples: Samples) -> dict[str, float]:
    """Return `compute_patch_metrics` of all patches, and "mae" and "k10" for each kind and each camera.

    Args:
        predictions: (N,) predicted densities.
        samples: The columns "density", "kind" and "camera". They give keys such as "labelled/mae" and
            "camera/NAME/mae".
    """
    masks = {kind: samples["kind"] == kind for kind in np.unique(samples["kind"])}
    masks |= {f"camera/{camera}": samples["camera"] == camera for camera in np.unique(samples["camera"])}
    metrics = compute_patch_metrics(predictions, samples["density"])
    for prefix, mask in masks.items():
        subset_metrics = compute_patch_metrics(predictions[mask], samples["density"][mask])
        metrics |= {f"{prefix}/{name}": subset_metrics[name] for name in ("mae", "k10")}
    return metrics


def compute_roc_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. Ties count half; NaN is dropped."""
    positive_scores = positive_scores[np.isfinite(positive_scores)]
    negative_scores = negative_scores[np.isfinite(negative_scores)]
    if not len(positive_scores) or not len(negative_scores):
        return np.nan
    positive_ranks = rankdata(np.concatenate([positive_scores, negative_scores]))[: len(positive_scores)]
    return float((positive_ranks.mean() - (len(positive_scores) + 1) / 2) / len(negative_scores))


def evaluate_against_ground_truth(
    clips: Iterable[Clip], create_estimator: Callable[[np.ndarray], DensityEstimator]
) -> dict[str, float]:
    """Compare the patch labels of a labelling method with the simulator's ground truth.

    Args:
        clips: Simulated clips.
        create_estimator: Constructs the method from a clip's background frames, as `Labeller` does.

    Returns:
        "mae" of the accepted patches and "accepted" in percent, and the same with the suffix "_smoky" for
        the patches whose ground-truth density is at least 0.2.
    """
    labels = []
    targets = []
    for clip in clips:
        if clip.density is None:
            raise ValueError(
                f"Clip {clip.name!r} has no ground-truth density. Only simulated clips have one."
            )
        background_frames = clip.background_frames
        estimator = create_estimator(background_frames)
        origins = compute_frame_patch_origins(clip.shape)
        for index in range(len(background_frames), len(clip.frames)):
            labels.append(compute_patch_labels(estimator(clip.frames[index]), origins))
            targets.append(compute_patch_means(clip.density[index], origins))
    errors = pd.Series(np.abs(np.concatenate(labels) - np.concatenate(targets)))
    has_smoke = np.concatenate(targets) >= DENSITY_BIN_EDGES[0]
    return {
        "mae": errors.mean(),
        "accepted": 100 * errors.notna().mean(),
        "mae_smoky": errors[has_smoke].mean(),
        "accepted_smoky": 100 * errors[has_smoke].notna().mean(),
    }


def _find_centered_patches(origins: np.ndarray, boxes: np.ndarray, margin: int = 0) -> np.ndarray:
    """Return an (n,) mask of the patches whose center is within `margin` pixels of a box in `boxes`."""
    centers = origins[:, None, ::-1] + PATCH_SIZE // 2  # (n, 1, 2) as (x, y)
    is_inside = (centers >= boxes[:, :2] - margin) & (centers < boxes[:, 2:] + margin)
    return is_inside.all(axis=-1).any(axis=-1)


def collect_patch_predictions(
    clip: Clip,
    estimator: DensityEstimator,
    frame_step: int = 1,
    maxima: dict[bool, list[float]] | None = None,
) -> pd.DataFrame:
    """Return the estimated density of each patch whose role follows from the clip's bounding boxes.

    Args:
        clip: The clip. Its boxes are not passed to `estimator`.
        estimator: Maps a frame to a density map.
        frame_step: Every `frame_step`-th frame is used, counting back from the last.
        maxima: If given, the maximum of each density map is appended under whether its frame has a box.

    Returns:
        A row for each patch, with "density" (NaN if rejected) and "role". In frames with boxes, the roles
        are "box" (inside a box), "edge" (centered in a box) and "away" (`BOX_MARGIN` from all boxes and
        ignore regions). In smoke-free frames they are "clear" (any patch) and "before" (centered where a
        later frame has a box).
    """
    origins = compute_frame_patch_origins(clip.shape)
    no_boxes = np.empty((0, 4), np.int64)
    tables = []

    def add_frame(index: int, **origins_by_role: np.ndarray) -> None:
        density = estimator(clip.frames[index])
        if maxima is not None:
            maxima[index in clip.boxes].append(float(density.max()))
        for role, role_origins in origins_by_role.items():
            table = pd.DataFrame({"role": role, "density": compute_patch_labels(density, role_origins)})
            tables.append(table.astype({"role": PATCH_ROLES}))

    for index in list(clip.boxes)[::-frame_step]:
        boxes = clip.boxes[index]
        annotated_boxes = np.concatenate([boxes, clip.ignore_boxes.get(index, no_boxes)])
        is_near_annotation = _find_centered_patches(origins, annotated_boxes, BOX_MARGIN + PATCH_SIZE // 2)
        add_frame(
            index,
            box=compute_box_patch_origins(boxes, clip.shape),
            edge=origins[_find_centered_patches(origins, boxes)],
            away=origins[~is_near_annotation],
        )
    future_boxes = np.concatenate([no_boxes, *clip.boxes.values()])
    future_origins = origins[_find_centered_patches(origins, future_boxes)]
    for index in clip.smoke_free_indices[::-frame_step]:
        add_frame(index, clear=origins, before=future_origins)
    return pd.concat(tables, ignore_index=True)


def compute_box_metrics(patches: pd.DataFrame) -> dict[str, float]:
    """Summarize rows of `collect_patch_predictions`.

    Returns:
        Four ROC AUCs in 0..1; "accepted", the percentage of box patches with a density; "false_alarms", the
        percentage of accepted smoke-free patches above a density of 0.2; and the count "box_patches".
    """
    densities = {role: patches["density"][patches["role"] == role] for role in PATCH_ROLES.categories}

    def compare_roles(positive_role: str, negative_role: str) -> float:
        return compute_roc_auc(densities[positive_role].to_numpy(), densities[negative_role].to_numpy())

    return {
        "auc": compare_roles("box", "clear"),
        "auc_edge": compare_roles("edge", "clear"),
        "auc_away": compare_roles("box", "away"),
        "auc_before": compare_roles("box", "before"),
        "accepted": 100 * densities["box"].notna().mean(),
        "false_alarms": 100 * (densities["clear"].dropna() > DENSITY_BIN_EDGES[0]).mean(),
        "box_patches": len(densities["box"]),
    }


def compute_frame_metrics(
    smoke_maxima: Sequence[float], smoke_free_maxima: Sequence[float]
) -> dict[str, float | None]:
    """Return the error rates of whole frames, given the maximum of each frame's density map.

    Returns:
        "frame_misses", the percentage of frames with smoke whose maximum is at most `DENSITY_THRESHOLD`, and
        "frame_false_alarms", the percentage of smoke-free frames above it. An undefined rate is None.
    """
    errors = {
        "frame_misses": np.less_equal(smoke_maxima, DENSITY_THRESHOLD),
        "frame_false_alarms": np.greater(smoke_free_maxima, DENSITY_THRESHOLD),
    }
    return {name: round(100 * float(mask.mean()), 5) if len(mask) else None for name, mask in errors.items()}


def iterate_composites(clip: Clip, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `count` seeded plumes over the clip's smoke-free frames, each with its ground-truth density."""
    rng = clip.create_rng()
    short_side = min(clip.shape)
    for index in rng.choice(clip.smoke_free_indices, count):
        plume = sample_plume(rng, short_side, length=short_side * rng.uniform(0.4, 1))
        yield composite_smoke(clip.frames[index], plume, rng)


def collect_composite_predictions(
    composites: Iterable[tuple[np.ndarray, np.ndarray]], estimator: DensityEstimator
) -> pd.DataFrame:
    """Return "prediction" and "target" for each patch of the result of `iterate_composites`."""
    tables = []
    for frame, density in composites:
        origins = compute_frame_patch_origins((frame.shape[0], frame.shape[1]))
        predictions = compute_patch_means(estimator(frame), origins)
        targets = compute_patch_means(density, origins)
        tables.append(pd.DataFrame({"prediction": predictions, "target": targets}))
    return pd.concat(tables, ignore_index=True)


def compute_composite_metrics(patches: pd.DataFrame) -> dict[str, float]:
    """Summarize rows of `collect_composite_predictions`.

    Returns:
        The metrics of `compute_patch_metrics` with equal weight for each density bin, as in the patch
        dataset, and "mae_all" and "k10_all" with equal weight for each patch.
    """
    metrics_by_bin = {
        DENSITY_BIN_NAMES[density_bin]: compute_patch_metrics(rows["prediction"], rows["target"])
        for density_bin, rows in patches.groupby(get_density_bin(patches["target"]))
    }
    pooled_metrics = compute_patch_metrics(patches["prediction"], patches["target"])
    balanced_metrics = pd.DataFrame(metrics_by_bin).mean(axis=1).to_dict()
    return balanced_metrics | {"mae_all": pooled_metrics["mae"], "k10_all": pooled_metrics["k10"]}


def evaluate_density_model(estimator: DensityEstimator, clips: Iterable[Clip]) -> dict[str, Any]:
    """Evaluate a single-frame model on composited smoke and on the clips' bounding boxes.

    Args:
        estimator: Maps a frame to a density map.
        clips: At least one clip. No clip is kept after it has been evaluated.

    Returns:
        The pooled composite, box and frame metrics, and the same for each camera under "cameras". A metric
        that the data does not define is None.
    """
    composite_tables = defaultdict(list)
    box_tables = defaultdict(list)
    maxima: dict[str, dict[bool, list[float]]] = defaultdict(lambda: {True: [], False: []})
    for clip in clips:
        composite_tables[clip.camera].append(
            collect_composite_predictions(iterate_composites(clip, COMPOSITES_PER_CLIP), estimator)
        )
        box_tables[clip.camera].append(collect_patch_predictions(clip, estimator, maxima=maxima[clip.camera]))
        del clip  # release its frames before the iterator decodes the next clip

    def compute_metrics(cameras: list[str]) -> dict[str, float | None]:
        composite_patches = pd.concat(table for camera in cameras for table in composite_tables[camera])
        box_patches = pd.concat(table for camera in cameras for table in box_tables[camera])
        metrics = compute_composite_metrics(composite_patches) | compute_box_metrics(box_patches)
        del metrics["accepted"]  # a model rejects no patch
        frame_metrics = compute_frame_metrics(
            [value for camera in cameras for value in maxima[camera][True]],
            [value for camera in cameras for value in maxima[camera][False]],
        )
        return {
            name: round(float(value), 5) if np.isfinite(value) else None for name, value in metrics.items()
        } | frame_metrics

    cameras = sorted(box_tables)
    return compute_metrics(cameras) | {"cameras": {camera: compute_metrics([camera]) for camera in cameras}}
