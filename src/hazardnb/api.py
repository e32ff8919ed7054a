"""The four calls for your own data. The commands of the same names are thin wrappers around them.

In each call, `chapter` is a chapter's name, and `data` is a directory, "simulated" or the name of a public
dataset; a `Path` always means a directory. `options` are the reading options, such as `foreground=["wood"]`.
Invalid input raises `HazardError`.
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hazardnb.chapter import Chapter, TrainOptions
from hazardnb.chapters import chapter_named
from hazardnb.data.datasets import LoaderOptions, is_builtin_data
from hazardnb.deploy.progress import print_progress
from hazardnb.errors import HazardError
from hazardnb.files import get_cache_directory, lock_directory, write_atomically


def _write_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


@dataclass(frozen=True)
class _Request:
    chapter: Chapter
    data: str
    options: LoaderOptions
    skipped_files: list[str]  # A line for each kind of file in the user's directory that no loader reads.


def _resolve_request(chapter_name: str, data: str | Path, options: dict[str, Any]) -> _Request:
    from hazardnb.data.frames import describe_skipped_files

    chapter = chapter_named(chapter_name)
    data = str(data.absolute()) if isinstance(data, Path) else data
    loader_options = chapter.reading(data, options)
    skipped_files = [] if is_builtin_data(data) else describe_skipped_files(Path(data))
    return _Request(chapter, data, loader_options, skipped_files)


def check(chapter: str, data: str | Path, sheet: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Read every file of `data`, and report the counts and the problems.

    Args:
        sheet: A new .jpg or .png file for a contact sheet of the labels. By default it is in the cache.

    Returns:
        The report. Its `broken` lists every problem that would stop `train`.
    """
    from hazardnb.data.inspection import inspect_dataset

    request = _resolve_request(chapter, data, options)
    if sheet and (Path(sheet).exists() or Path(sheet).suffix.lower() not in (".jpg", ".png")):
        raise HazardError(f"{sheet}: name a new .jpg or .png file for the sheet.")
    default_sheet = get_cache_directory() / "sheets" / f"{chapter}-{Path(request.data).resolve().name}.jpg"

    split_errors = []
    try:
        index = request.chapter.contents(request.data, request.options, split=True)
    except HazardError as error:  # Data that cannot be split is still counted, as `evaluate` accepts it.
        split_errors.append(f"It cannot be trained on. {error}")
        index = request.chapter.contents(request.data, request.options, split=False)
    report = inspect_dataset(index, Path(sheet or default_sheet))
    report["problems"] = [*report["problems"], *request.skipped_files, *split_errors]
    report["broken"] = [*report["broken"], *split_errors]
    return report


def train(
    chapter: str,
    data: str | Path,
    out: str | Path,
    device: str = "auto",
    epochs: int | None = None,
    from_imagenet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a model on `data`, and return its model card. On a directory, the shipped model is fine-tuned.

    The result is never worse on the validation split than the model that it started from or than a trivial
    baseline; the card's `validation` has the scores. Progress is printed to standard output. After an
    interruption, the same call continues from a checkpoint in the cache.

    Args:
        out: A new directory for the model. It appears only once training has succeeded.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        epochs: If given, replaces the recipe's number of epochs.
        from_imagenet: If True, start from ImageNet weights and follow the full recipe.
    """
    from hazardnb.deploy.bundle import read_model_card

    request = _resolve_request(chapter, data, options)
    output_directory = Path(out)
    if epochs is not None and epochs < 1:
        raise HazardError(f"epochs must be at least 1, not {epochs}.")
    fine_tune = not from_imagenet and not is_builtin_data(request.data)
    train_options = TrainOptions(device, fine_tune, epochs, from_imagenet)
    with lock_directory(output_directory):
        if output_directory.exists():
            raise HazardError(f"{out} already exists. Name a new directory for the model.")
        for line in request.skipped_files:
            _write_to_stderr(line)
        for stale_directory in output_directory.parent.glob(".partial-*"):  # Left by a killed process.
            if (stale_directory / output_directory.name).is_dir():
                shutil.rmtree(stale_directory)
        with print_progress(f"Reading {data}"), write_atomically(output_directory) as bundle_directory:
            bundle_directory.mkdir()
            request.chapter.train(request.data, bundle_directory, train_options, request.options)
    card = read_model_card(output_directory)
    _report_validation_warning(card, _write_to_stderr)
    return card


def _report_validation_warning(card: dict[str, Any], report: Callable[[str], None]) -> None:
    record = card.get("validation")
    if isinstance(record, dict) and record.get("warning"):
        report(f"Warning: {record['warning']}")


def evaluate(
    chapter: str, data: str | Path, model: str | Path | None = None, **options: Any
) -> dict[str, Any]:
    """Evaluate a model on a named dataset's test split or on all of a directory, and return the scores.

    Args:
        model: The model's directory. By default it is the shipped model.
    """
    request = _resolve_request(chapter, data, options)
    for line in request.skipped_files:
        _write_to_stderr(line)
    return request.chapter.evaluate(request.data, Path(model or request.chapter.shipped), request.options)


def predict(
    chapter: str,
    source: str | Path,
    out: str | Path,
    model: str | Path | None = None,
    tell: Callable[[str], None] = _write_to_stderr,
    bit_depth: int | None = None,
    threshold: float | None = None,
    overlays: bool = True,
) -> int:
    """Run a model on every frame of `source`, and return the number of frames.

    Args:
        source: An image, a video, or a directory of them.
        out: A new or empty directory for the results, or the output of an interrupted call.
        model: The model's directory. By default it is the shipped model.
        tell: Receives each warning as a line of text. By default they go to standard error.
        bit_depth: The number of significant bits in 16-bit images, if their files do not show it.
        threshold: The score from 0 to 1 above which a box, a pixel or a frame counts as a detection. By
            default it is the model's own. A fog model has none.
        overlays: If False, no overlays are drawn or written, which is faster.
    """
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import predict_files, set_threshold

    selected_chapter = chapter_named(chapter)
    options = LoaderOptions(bit_depth=bit_depth)
    bundle = Bundle(model or selected_chapter.shipped, chapter)
    predictor = selected_chapter.predictor(bundle)
    if threshold is not None:
        set_threshold(predictor, threshold, chapter)
    frame_count = predict_files(predictor, Path(source), Path(out), tell, options.bit_depth, overlays)
    _report_validation_warning(bundle.card, tell)
    if model is None:
        tell(f"This was the shipped model, trained on {bundle.card['data']}. {selected_chapter.caveat}")
    return frame_count
