"""Model bundles: a directory with an ONNX graph, safetensors weights and a JSON model card."""

import re
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from hazardnb.errors import HazardError, ModelMismatchError
from hazardnb.files import hash_file, read_versioned_json, write_json

FORMAT_VERSION = 1
MODEL_CARD_FILENAME = "card.json"
ONNX_FILENAME = "model.onnx"
WEIGHTS_FILENAME = "weights.safetensors"
CHECKSUM_FIELD = "onnx_sha256"
INPUT_NAME = "frames"


def read_model_card(directory: Path) -> dict[str, Any]:
    """Return the model card of the bundle in `directory`."""
    if not (directory / MODEL_CARD_FILENAME).is_file():
        raise HazardError(f"{directory}: not a model, as it has no {MODEL_CARD_FILENAME}.")
    return read_versioned_json(directory / MODEL_CARD_FILENAME, FORMAT_VERSION)


def write_model_card(directory: Path, chapter_name: str, fields: dict[str, Any]) -> None:
    """Write a model card with `fields`, the format version and the checksum of the graph in `directory`."""
    header = {"format": FORMAT_VERSION, "chapter": chapter_name}
    checksum = {CHECKSUM_FIELD: hash_file(directory / ONNX_FILENAME)}
    write_json(directory / MODEL_CARD_FILENAME, header | fields | checksum)


class Bundle:
    """A validated model that runs on the CPU with ONNX Runtime, without torch.

    Args:
        folder: The bundle's directory.
        chapter: The name of the chapter that the model must belong to.

    Attributes:
        card: The model card.
        session: The ONNX Runtime session.

    Raises:
        HazardError: The card is invalid or of another chapter, or the graph is damaged or not the card's.
    """

    def __init__(self, folder: str | Path, chapter: str) -> None:
        self.folder = Path(folder)
        self.card = read_model_card(self.folder)
        if self.card.get("chapter") != chapter:
            raise HazardError(f"{folder}: a model for {self.card.get('chapter')!r}, not for {chapter!r}.")
        if "threshold" in self.card:
            self.get_field("threshold", is_probability, "a number from 0 to 1")
        self.session = _create_session(self.folder / ONNX_FILENAME)
        inputs = [(node.name, node.type, len(node.shape)) for node in self.session.get_inputs()]
        if inputs != [(INPUT_NAME, "tensor(uint8)", 4)]:
            raise self._create_graph_error(f"its only input must be {INPUT_NAME!r}, (1, H, W, 3) uint8")
        # The card's `output` field has the form "name: shape and meaning".
        if documented_output := re.match(r"(\w+):", str(self.card.get("output"))):
            self.require_output(documented_output[1])
        # Cards from release 0.1.0 have no checksum.
        if self.card.get(CHECKSUM_FIELD) not in (None, hash_file(self.folder / ONNX_FILENAME)):
            raise self._create_graph_error(
                f"it is damaged or from another model, as its SHA-256 differs from {CHECKSUM_FIELD} in "
                f"{MODEL_CARD_FILENAME}. If you changed the graph on purpose, delete that field"
            )

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Return the graph's output for one (H, W, 3) uint8 RGB frame, without the batch dimension."""
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise HazardError(f"frame must be (H, W, 3) uint8 RGB, not {frame.shape} {frame.dtype}.")
        try:
            output = self.session.run(None, {INPUT_NAME: frame[None]})[0][0]
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            cause = str(error).partition("\n")[0]
            raise HazardError(f"{self.folder} failed on a frame of shape {frame.shape}: {cause}") from error
        if not np.isfinite(output).all():
            raise self._create_graph_error("it is damaged, as its output contains NaN or infinity")
        return output

    def require_output(self, name: str) -> None:
        """Raise HazardError unless the graph's output is called `name`, which identifies its task."""
        actual_name = self.session.get_outputs()[0].name
        if actual_name != name:
            raise self._create_graph_error(
                f"it is another model's graph, as its output is {actual_name!r} and not {name!r}"
            )

    def get_field(
        self, name: str, is_valid: Callable[[Any], object] | None = None, expected: str = ""
    ) -> Any:
        """Return a field of the model card. Raise HazardError if it is missing or invalid.

        Args:
            name: The field's key.
            is_valid: A predicate on the value. A TypeError or ValueError from it means invalid.
            expected: The valid values, for the error message, such as "a positive number".
        """
        card_path = self.folder / MODEL_CARD_FILENAME
        if name not in self.card:
            raise HazardError(f"{card_path}: the field {name!r} is missing.")
        value = self.card[name]
        try:
            if is_valid is None or is_valid(value):
                return value
        except (TypeError, ValueError):
            pass
        raise HazardError(f"{card_path}: {name} must be {expected}, not {value!r:.60}.")

    def _create_graph_error(self, reason: str) -> ModelMismatchError:
        return ModelMismatchError(f"{self.folder / ONNX_FILENAME}: {reason}.")


def is_probability(value: Any) -> bool:
    """Return whether `value` is a number from 0 to 1."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def _create_session(graph_path: Path) -> onnxruntime.InferenceSession:
    # hazardnb/__init__.py sets ORT_DISABLE_TELEMETRY, which Windows' TraceLogging backend ignores.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and need not be logged as well
    # Threads that spin between frames would take CPU time from decoding and drawing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(graph_path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise HazardError(f"{graph_path}: not a usable ONNX file.") from error
