"""Streaming images and videos through a model, and writing the results and the overlays."""

import csv
import json
import os
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from io import FileIO, StringIO
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypeVar

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from hazardnb.data.frames import read_pages, resolve_bit_depth
from hazardnb.data.inputs import (
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    OUTPUT_MARKER_FILENAME,
    PARTIAL_MARKER_FILENAME,
    DirectoryScan,
    InputFileError,
    Problem,
    scan_directory,
    summarize_problems,
)
from hazardnb.deploy.alarm import AlarmEvent, AlarmState, EventTracker
from hazardnb.deploy.bundle import is_probability
from hazardnb.errors import HazardError, ModelMismatchError
from hazardnb.files import lock_directory, write_atomically

CSV_FILENAME = "results.csv"
JSON_FILENAME = "results.json"
EVENTS_FILENAME = "events.csv"
EVENT_COLUMNS = ("source", "start_frame", "end_frame", "start_s", "end_s", "peak_frame", "peak_score")
OVERLAY_DIRECTORY_NAME = "overlays"
JSON_TERMINATOR = b"\n]\n"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", " ")
MAX_OVERLAY_STEM_BYTES = 230  # file systems allow 255 bytes for a name
PARTIAL_NOTICE = (
    "These results are partial: `hazardnb predict` is still running, or it was interrupted.\n"
    "The frames written so far are valid. Running the same command again replaces them.\n"
)
Item = TypeVar("Item")


@dataclass(frozen=True)
class FramePrediction:
    """A predictor's result for one frame.

    Attributes:
        row: The values of the predictor's `columns`. None is written as an empty cell.
        overlay: The (H, W, 3) uint8 RGB frame with the prediction drawn on it, or a function that
            draws it, which is called only if overlays are written, possibly during the next frame.
        shapes: The frame's fields in results.json, with coordinates in the frame's pixels.
        alarm: The alarm's state, from which events.csv is made. None if the chapter has no alarm.
        warning: A reason to distrust the file's results. Each distinct text is reported once for a file.
    """

    row: Sequence[object]
    overlay: np.ndarray | Callable[[], np.ndarray]
    shapes: dict[str, Any] = field(default_factory=dict)
    alarm: AlarmState | None = None
    warning: str | None = None

    def draw_overlay(self) -> np.ndarray:
        """Return the overlay as an array."""
        return self.overlay if isinstance(self.overlay, np.ndarray) else self.overlay()


class Predictor(Protocol):
    """A chapter's inference on single frames. `columns` names its columns in results.csv.

    A predictor that has a decision threshold keeps it in an attribute `threshold`; see `set_threshold`.
    """

    columns: Sequence[str]

    def __call__(self, frame: np.ndarray, elapsed: float | None, /) -> FramePrediction:
        """Run the model on an (H, W, 3) uint8 RGB frame.

        `elapsed` is the time in seconds since the video's previous frame. It is 0 for the first frame of a
        video, and None for a still image. Raise ModelMismatchError to end the whole job.
        """


def set_threshold(predictor: Predictor, threshold: float, chapter_name: str) -> None:
    """Replace the decision threshold. Raise HazardError if it is invalid or `predictor` has none."""
    if not hasattr(predictor, "threshold"):
        raise HazardError(
            f"--threshold does not apply to {chapter_name}: its model estimates "
            f"{', '.join(predictor.columns)}, and makes no decision."
        )
    if not is_probability(threshold):
        raise HazardError(f"--threshold must be a number from 0 to 1, not {threshold!r}.")
    predictor.threshold = float(threshold)


def scan_input(source: Path) -> DirectoryScan:
    """Return the images and videos of a file or directory, and report every other file as skipped."""
    if not source.exists():
        raise HazardError(f"{source}: no such file or directory.")
    if not source.is_dir():
        return DirectoryScan([source])
    scan = scan_directory(source)
    reason = "skipped, because its suffix is not that of a supported image or video type"
    scan.skipped += [(path, reason) for path in scan.paths if path.suffix.lower() not in MEDIA_SUFFIXES]
    scan.paths = [path for path in scan.paths if path.suffix.lower() in MEDIA_SUFFIXES]
    return scan


def predict_files(
    predictor: Predictor,
    source: Path,
    output_directory: Path,
    report: Callable[[str], None],
    bit_depth: int | None = None,
    write_overlays: bool = True,
) -> int:
    """Run a predictor on every frame of an image, a video or a directory, and return the frame count.

    The results are valid after each frame. PARTIAL.txt stays in `output_directory` until all are written.

    Args:
        predictor: The chapter's predictor.
        source: The input file or directory.
        output_directory: A new or empty directory, or one with partial results for the same input.
        report: Receives one line for each kind of skipped or damaged input.
        bit_depth: The significant bits of 16-bit or floating-point images; see `resolve_bit_depth`.
        write_overlays: If False, no overlay is drawn or written.

    Raises:
        HazardError: The job is refused, or a file was unreadable. All other files are processed first.
    """
    with lock_directory(output_directory):
        writer = _ResultWriter(output_directory, predictor.columns, source)
        scan = scan_input(source)
        for line in summarize_problems(scan.skipped if scan.paths else scan.skipped + scan.unreadable):
            report(line)
        if not scan.paths:
            raise HazardError(f"{source}: contains no images or videos.")
        root = source if source.is_dir() else source.parent
        names = {path: path.relative_to(root).as_posix() for path in scan.paths}
        job = _PredictionJob(predictor, writer, names, bit_depth, write_overlays)
        try:
            with closing(writer):
                job.run()
        except BaseException:
            if writer.frame_count:
                report(
                    f"The results in {output_directory} are partial: {writer.frame_count} frames. "
                    "Run the same command again to replace them."
                )
            raise
        finally:
            for line in summarize_problems(job.warnings):
                report(line)
        writer.mark_complete()
    if error_lines := summarize_problems(scan.unreadable + job.errors):
        for line in error_lines[:-1]:
            report(line)
        summary = f" The other {writer.frame_count} frames are in {output_directory}."
        raise HazardError(f"{error_lines[-1]}.{summary if writer.frame_count else ''}")
    return writer.frame_count


class _ResultWriter:
    """Appends frames to the result files. It creates nothing before the first frame's result exists."""

    def __init__(self, directory: Path, columns: Sequence[str], source: Path) -> None:
        self.directory = directory
        self.columns = columns
        self.marker_path = directory / PARTIAL_MARKER_FILENAME
        job_description = json.dumps({"input": str(source.resolve()), "columns": list(columns)})
        self.marker_content = f"{PARTIAL_NOTICE}{job_description}\n".encode()
        self.frame_count = 0
        self.is_started = False
        self.csv_file: FileIO | None = None
        self.json_file: FileIO | None = None
        self.event_writer = _EventWriter(directory / EVENTS_FILENAME)
        if self.marker_path.is_file():
            if self.marker_path.read_bytes() not in (self.marker_content, b""):
                raise HazardError(f"--out={directory} holds partial results of another input or chapter.")
        elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise HazardError(f"--out={directory} is not an empty directory. Choose a new one.")

    def start(self) -> None:
        """Create the directory and replace any earlier partial results, unless that has been done."""
        if not self.is_started:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.marker_path.write_bytes(self.marker_content)
            for filename in (CSV_FILENAME, JSON_FILENAME, EVENTS_FILENAME):
                (self.directory / filename).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(self.directory / OVERLAY_DIRECTORY_NAME)
            self.is_started = True

    def prepare_overlay_path(self, name: str) -> Path:
        """Return the path of the overlay `name`, whose directory then exists."""
        self.start()
        path = self.directory / OVERLAY_DIRECTORY_NAME / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_frame(self, name: str, index: int, seconds: float | None, prediction: FramePrediction) -> None:
        """Append a frame with one unbuffered write per file, so that a signal leaves every file valid."""
        self.start()
        source = f"./{name}" if name.startswith(FORMULA_PREFIXES) else name
        location = {"source": source, "frame": index, "time_s": seconds}
        if prediction.alarm:
            self.event_writer.write_frame(source, index, seconds, prediction.alarm)
        if prediction.shapes:
            entry = json.dumps(location | prediction.shapes, ensure_ascii=False).encode(errors="replace")
            if self.json_file is None:
                self.json_file = FileIO(self.directory / JSON_FILENAME, "x")
                _write_all(self.json_file, b"[\n" + entry + JSON_TERMINATOR)
            else:
                self.json_file.seek(-len(JSON_TERMINATOR), os.SEEK_END)
                _write_all(self.json_file, b",\n" + entry + JSON_TERMINATOR)
        header = b""
        if self.csv_file is None:
            self.csv_file = FileIO(self.directory / CSV_FILENAME, "x")
            header = _encode_row([*location, *self.columns])
        _write_all(self.csv_file, header + _encode_row([*location.values(), *prediction.row]))
        self.frame_count += 1

    def close(self) -> None:
        for file in (self.csv_file, self.json_file, self.event_writer.file):
            if file is not None:
                file.close()

    def mark_complete(self) -> None:
        if self.is_started:
            if not (self.directory / OVERLAY_DIRECTORY_NAME).exists():
                # Without overlays, this marks the directory as output, which is never read as input.
                (self.directory / OUTPUT_MARKER_FILENAME).touch()
            self.marker_path.unlink()


class _EventWriter:
    """Writes an event's row as soon as it starts, and overwrites that row whenever the event is extended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: FileIO | None = None
        self.source: str | None = None
        self.tracker = EventTracker()
        self.last_event: AlarmEvent | None = None
        self.last_row_offset = 0

    def write_frame(self, source: str, index: int, seconds: float | None, state: AlarmState) -> None:
        if self.file is None:
            self.file = FileIO(self.path, "x")
            _write_all(self.file, _encode_row(EVENT_COLUMNS))
        if source != self.source:
            self.source = source
            self.tracker = EventTracker()
        event = self.tracker.update(index, seconds, state)
        if event is None:
            return
        if event is not self.last_event:
            self.last_event = event
            self.last_row_offset = self.file.tell()
        # No value decreases and the decimals are fixed, so the new row covers the old one.
        times = [None if time is None else f"{time:.4f}" for time in (event.start_s, event.end_s)]
        row = [
            source,
            event.start_frame,
            event.end_frame,
            *times,
            event.peak_frame,
            f"{event.peak_score:.4f}",
        ]
        self.file.seek(self.last_row_offset)
        _write_all(self.file, _encode_row(row))


def _encode_row(values: Sequence[object]) -> bytes:
    text = StringIO()
    csv.writer(text).writerow(values)
    return text.getvalue().encode(errors="replace")


def _write_all(file: FileIO, content: bytes) -> None:
    """Repeat a short write, so that a full disk raises OSError."""
    while content:
        content = content[file.write(content) :]


class _OverlayNames:
    """Assigns each overlay a relative path that is unique, also on a case-insensitive file system."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self.assigned_names: set[str] = set()
        self.input_names: set[str] = set()
        for name in input_names:
            self.input_names.add(name.casefold())
            self.assigned_names.update(str(parent).casefold() for parent in PurePosixPath(name).parents)

    def assign(self, input_name: str, suffix: str, page_index: int = 0) -> str:
        """Return `input_name` if it ends in `suffix`, or else append it: b.png.jpg, then b.png.2.jpg."""
        if page_index == 0 and input_name.endswith(suffix):
            name = input_name
            is_available = name.casefold() not in self.assigned_names
        else:
            name = ""
            is_available = False
        directory, separator, filename = input_name.rpartition("/")
        stem = filename
        while len(os.fsencode(stem)) > MAX_OVERLAY_STEM_BYTES:
            stem = stem[:-1]
        if page_index:
            stem += f".page{page_index + 1}"
        attempt = 1
        while not is_available:
            counter = f".{attempt}" if attempt > 1 else ""
            name = f"{directory}{separator}{stem}{counter}{suffix}"
            is_available = not (name.casefold() in self.assigned_names or name.casefold() in self.input_names)
            attempt += 1
        self.assigned_names.add(name.casefold())
        return name


class _PredictionJob:
    """Processes files in order, and collects their problems so that one file does not stop the others."""

    def __init__(
        self,
        predictor: Predictor,
        writer: _ResultWriter,
        names: dict[Path, str],
        bit_depth: int | None,
        write_overlays: bool,
    ) -> None:
        self.predictor = predictor
        self.writer = writer
        self.names = names
        self.write_overlays = write_overlays
        self.video_bit_depth = bit_depth
        self.image_bit_depth = resolve_bit_depth(names, bit_depth)
        self.overlay_names = _OverlayNames(names.values())
        self.image_count = 0
        self.warnings: list[Problem] = []
        self.errors: list[Problem] = []

    def run(self) -> None:
        with tqdm(unit="frame", disable=None) as progress_bar:
            if not progress_bar.disable:
                progress_bar.reset(total=sum(map(_estimate_frame_count, self.names)))
            for path, name in self.names.items():
                is_image = path.suffix.lower() in IMAGE_SUFFIXES
                results = self._predict_image(path) if is_image else self._predict_video(path)
                try:
                    with closing(results):
                        for index, seconds, prediction in results:
                            self.writer.write_frame(name, index, seconds, prediction)
                            if prediction.warning and (path, prediction.warning) not in self.warnings:
                                self.warnings.append((path, prediction.warning))
                            progress_bar.update()
                except ModelMismatchError:
                    raise
                except InputFileError as error:
                    self.errors.append(error.problem)
                except HazardError as error:
                    self.errors.append((path, str(error).removesuffix(".")))

    def _predict_image(self, path: Path) -> Generator[tuple[int, None, FramePrediction], None, None]:
        """Yield (index among the input's images, None, prediction) for each page, and save its overlay."""
        first_index = self.image_count
        self.image_count += 1  # an unreadable file keeps its index
        for page_index, page in enumerate(read_pages(path, self.image_bit_depth)):
            self.image_count = first_index + page_index + 1
            prediction = self.predictor(page, None)
            if self.write_overlays:
                overlay_name = self.overlay_names.assign(self.names[path], ".jpg", page_index)
                with write_atomically(self.writer.prepare_overlay_path(overlay_name)) as temporary_path:
                    Image.fromarray(prediction.draw_overlay()).save(temporary_path, "JPEG", quality=90)
            yield first_index + page_index, None, prediction

    def _predict_video(self, path: Path) -> Generator[tuple[int, float, FramePrediction], None, None]:
        """Yield (index in the video, seconds, prediction) for each frame, and encode the overlay.

        While the model runs on one frame, a thread decodes the next, and another encodes the previous one.
        """
        from hazardnb.data.video import read_frame_rate, read_video  # images alone do not load FFmpeg

        with ExitStack() as stack:
            encoder = None
            previous_seconds = 0.0
            frames = stack.enter_context(
                closing(_prefetch(read_video(path, self.warnings, self.video_bit_depth)))
            )
            for index, (seconds, frame) in enumerate(frames):
                prediction = self.predictor(frame, seconds - previous_seconds)
                previous_seconds = seconds
                if self.write_overlays and encoder is None:
                    overlay_name = self.overlay_names.assign(self.names[path], ".mp4")
                    overlay_path = self.writer.prepare_overlay_path(overlay_name)
                    encoder = _OverlayEncoder(overlay_path, frame, read_frame_rate(path))
                    stack.callback(encoder.close)
                if encoder is not None:
                    encoder.submit_frame(prediction, seconds)
                yield index, round(seconds, 4), prediction


def _prefetch(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield `items`, none of which is None, while a thread computes the next one."""
    with closing(items), ThreadPoolExecutor(max_workers=1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


class _OverlayEncoder:
    """Draws and encodes overlays in a thread. An error there is raised by the next call."""

    def __init__(self, path: Path, first_frame: np.ndarray, frame_rate: float) -> None:
        from hazardnb.data.video import VideoWriter

        self.video_writer = VideoWriter(path, first_frame, frame_rate)
        self.executor = ThreadPoolExecutor(max_workers=1)
        self.pending: Future[None] | None = None

    def submit_frame(self, prediction: FramePrediction, seconds: float) -> None:
        self._wait_for_pending_frame()
        self.pending = self.executor.submit(
            lambda: self.video_writer.write_frame(prediction.draw_overlay(), seconds)
        )

    def close(self) -> None:
        with closing(self.video_writer), self.executor:
            self._wait_for_pending_frame()

    def _wait_for_pending_frame(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()


def _estimate_frame_count(path: Path) -> int:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return 1
    from hazardnb.data.video import read_frame_count

    return read_frame_count(path)


Color = tuple[int, int, int]  # RGB, 0 to 255

# Green and blue contrast with flames.
GROUND_TRUTH_COLOR = (0, 230, 120)
PREDICTION_COLOR = (70, 190, 255)
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_boxes(image: np.ndarray, boxes: np.ndarray, color: Color) -> np.ndarray:
    """Return a copy of an (H, W, 3) uint8 RGB image with bounding boxes drawn on it.

    Args:
        image: The image.
        boxes: (N, 4) rows of x0, y0, x1, y1 in pixels, or (N, 5) with a score, which is printed.
        color: The color of the lines and scores.
    """
    canvas = np.array(image, order="C")
    height, width = image.shape[:2]
    scale = max(1, max(height, width) // 600)
    for box in boxes:
        x0, y0, x1, y1 = np.clip(box[:4], 0, [width - 1, height - 1] * 2).round().astype(int).tolist()
        cv2.rectangle(canvas, (x0, y0), (x1, y1), color, 2 * scale)
        if len(box) > 4:
            text_origin = (min(x0, width - 40 * scale), max(y0 - 4 * scale, 14 * scale))
            cv2.putText(canvas, f"{box[4]:.2f}", text_origin, FONT, 0.55 * scale, color, scale, cv2.LINE_AA)
    return canvas


def draw_caption(image: np.ndarray, text: str, background_color: Color = (0, 0, 0)) -> np.ndarray:
    """Return a copy of an (H, W, 3) uint8 RGB image with white `text` in its top left corner."""
    canvas = np.array(image, order="C")
    font_scale = max(0.4, max(image.shape) / 800)
    thickness = round(2 * font_scale)
    (text_width, text_height), margin = cv2.getTextSize(text, FONT, font_scale, thickness)
    cv2.rectangle(canvas, (0, 0), (text_width + 2 * margin, text_height + 2 * margin), background_color, -1)
    text_origin = (margin, text_height + margin)
    return cv2.putText(canvas, text, text_origin, FONT, font_scale, (255, 255, 255), thickness, cv2.LINE_AA)
