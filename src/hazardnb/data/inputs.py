"""Input files: the supported types, their limits, directory traversal, and reports of skipped files."""

import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from hazardnb.errors import HazardError
from hazardnb.files import compute_hash

IMAGE_SUFFIXES = set(".bmp .gif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
VIDEO_SUFFIXES = set(
    """.264 .265 .3g2 .3gp .asf .avi .dav .dv .f4v .flv .h264 .h265 .hevc .m2t .m2ts .m2v .m4v .mjpeg .mjpg
    .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m""".split()  # noqa: SIM905
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# FFmpeg opens some of these, but decodes only a tile or a thumbnail.
UNSUPPORTED_IMAGE_SUFFIXES = {".arw", ".avif", ".cr2", ".cr3", ".dng", ".heic", ".heif", ".jxl", ".nef"}

MAX_PIXEL_COUNT = 50_000_000
MAX_IMAGE_SIDE = 16_384
SIZE_LIMIT_TEXT = f"the limit of {MAX_PIXEL_COUNT // 10**6} megapixels and {MAX_IMAGE_SIDE:,} pixels a side"
MAX_DIRECTORY_DEPTH = 64
# A shorter interval between two frames (over 500 frames per second) is treated as a clock fault.
MIN_FRAME_INTERVAL_SECONDS = 0.002
DEFAULT_FRAME_RATE = 25.0  # FFmpeg's default, for a stream that states none

PARTIAL_MARKER_FILENAME = "PARTIAL.txt"
OUTPUT_MARKER_FILENAME = ".hazardnb-results"
# A directory that contains all names of one tuple was written by hazardnb, and is not input.
OUTPUT_SIGNATURES = (
    ("card.json", "model.onnx"),
    ("results.csv", "overlays"),
    (PARTIAL_MARKER_FILENAME, "overlays"),
    (PARTIAL_MARKER_FILENAME, "results.csv"),
    (OUTPUT_MARKER_FILENAME,),
    (".hazardnb",),
)
METADATA_PREFIXES = (".", "__macosx", "~$", "thumbs.db", "desktop.ini")
SYSTEM_DIRECTORY_NAMES = {
    "#recycle",
    "#snapshot",
    "$recycle.bin",
    "@__thumb",
    "@eadir",
    "@recently-snapshot",
    "@recycle",
    "@sharesnap",
    "@thumbnail",
    "@transcode",
    "lost+found",
    "system volume information",
    "~snapshot",
}
MAX_EXAMPLE_COUNT = 3

Problem = tuple[object, str]  # a file's path or name, and what is wrong with it


class InputFileError(HazardError):
    """One input file cannot be read. `problem` is the (path, reason) pair for `summarize_problems`."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.problem: Problem = (path, reason)

    def __str__(self) -> str:
        return f"{self.problem[0]}: {self.problem[1]}."


def summarize_problems(problems: Iterable[Problem]) -> list[str]:
    """Return one line for each kind of problem, with a count and examples if it occurs more than once.

    Reasons that differ only in their numbers are one kind, and the line quotes the first of them:
    "a.png: not a readable image (120 like this; also b.png, c.png, ...)".
    """
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(re.sub(r"-?\d[\d.,]*", "0", problem[1]), []).append(problem)
    lines = []
    for group in groups.values():
        first_name, reason = group[0]
        line = f"{first_name}: {reason}"
        if len(group) > 1:
            examples = [str(name) for name, _ in group[1:MAX_EXAMPLE_COUNT]]
            if len(group) > MAX_EXAMPLE_COUNT:
                examples.append("...")
            line += f" ({len(group):,} like this; also {', '.join(examples)})"
        lines.append(line)
    return lines


def check_image_size(width: int, height: int, name: object) -> None:
    """Raise InputFileError if the image or video `name` exceeds the size limit."""
    if width * height > MAX_PIXEL_COUNT or max(width, height) > MAX_IMAGE_SIDE:
        raise InputFileError(name, f"at {width}×{height} it is over {SIZE_LIMIT_TEXT}")


@dataclass
class DirectoryScan:
    """The result of `scan_directory`.

    Attributes:
        paths: The usable entries, in natural order (frame2 before frame10).
        skipped: Entries that were omitted deliberately, such as a second link to one directory.
        unreadable: Entries that could not be accessed, such as a forbidden directory or a dangling link.
    """

    paths: list[Path] = field(default_factory=list)
    skipped: list[Problem] = field(default_factory=list)
    unreadable: list[Problem] = field(default_factory=list)


def scan_directory(directory: Path, recursive: bool = True) -> DirectoryScan:
    """List the files under `directory`, or with `recursive=False` its own files and subdirectories.

    Symbolic links are followed, but each directory is read once, under its real name if that is within
    `directory`. Operating system metadata and hazardnb's own output are omitted without a report.

    Raises:
        HazardError: `directory` itself cannot be listed, or is nested deeper than MAX_DIRECTORY_DEPTH.
    """
    scan = DirectoryScan()
    root = Path(os.path.realpath(directory))
    visited = {root}
    try:
        pending = [(path, 1) for path in reversed(_list_entries(directory))]
    except OSError as error:
        raise InputFileError(directory, f"cannot be listed ({error.strerror})") from error
    while pending:
        path, depth = pending.pop()
        try:
            if _is_metadata(path.name):
                if path.suffix.lower() in MEDIA_SUFFIXES and not path.name.startswith("._"):
                    scan.skipped.append((path, "skipped, because it is a hidden file"))
            elif reason := _find_skip_reason(path, root, visited):
                scan.skipped.append((path, f"skipped, because it is {reason}"))
            elif not path.is_dir():
                scan.paths.append(path)
            elif not _is_output_directory(path):
                if depth > MAX_DIRECTORY_DEPTH:
                    raise InputFileError(
                        directory, f"its subdirectories exceed the limit of {MAX_DIRECTORY_DEPTH} levels"
                    )
                visited.add(path.resolve())
                entries = _list_entries(path)
                if recursive:
                    pending += [(entry, depth + 1) for entry in reversed(entries)]
                else:
                    scan.paths.append(path)
        except OSError as error:
            scan.unreadable.append((path, f"cannot be read ({error.strerror})"))
    return scan


def walk_files(directory: Path) -> list[Path]:
    """Return the usable files under `directory`, at any depth. See `scan_directory`."""
    return scan_directory(directory).paths


def list_directory(directory: Path) -> list[Path]:
    """Return the usable files and subdirectories directly in `directory`. See `scan_directory`."""
    return scan_directory(directory, recursive=False).paths


def list_images(directory: Path) -> list[Path]:
    """Return the image files directly in `directory`, in natural order."""
    paths = list_directory(directory)
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()]


def hash_file_metadata(paths: Iterable[Path], *settings: object) -> str:
    """Return a digest of `settings` and of each file's path, size and modification time."""
    metadata = []
    for path in paths:
        status = path.stat()
        metadata.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return compute_hash(metadata, settings)


def _list_entries(directory: Path) -> list[Path]:
    # The first sort breaks ties such as "01" and "1" independently of the file system's order.
    return natsorted(sorted(directory.iterdir()), key=lambda path: path.name)


def _is_metadata(name: str) -> bool:
    return name.lower().startswith(METADATA_PREFIXES)


def _is_output_directory(path: Path) -> bool:
    return any(all((path / name).exists() for name in names) for names in OUTPUT_SIGNATURES)


def _find_skip_reason(path: Path, root: Path, visited: set[Path]) -> str | None:
    """Return why `path` must not be read, or None. Raise OSError if it cannot be accessed."""
    if path.name.lower() in SYSTEM_DIRECTORY_NAMES:
        return "a thumbnail, recycle bin or system directory"
    mode = path.stat().st_mode
    is_directory = stat.S_ISDIR(mode)
    if not is_directory and not stat.S_ISREG(mode):
        return "not a regular file"
    # Label files may share a link target, as they do in content-addressed stores.
    if is_directory or (path.suffix.lower() in MEDIA_SUFFIXES and path.is_symlink()):
        target = path.resolve()
        if path.parent.resolve().is_relative_to(target) or root.is_relative_to(target):
            return "a link to a directory that contains it"
        if target in visited or (path.is_symlink() and _is_scanned(target, root)):
            return "a link to data that is read under another name"
    return None


def _is_scanned(target: Path, root: Path) -> bool:
    """Return whether a scan of `root` reads the resolved path `target` without following a link."""
    if not target.is_relative_to(root):
        return False
    names = target.relative_to(root).parts
    if any(_is_metadata(name) or name.lower() in SYSTEM_DIRECTORY_NAMES for name in names):
        return False
    return target.is_dir() or target.suffix.lower() in MEDIA_SUFFIXES
