"""From a network to a bundle: training, the choice on validation data, and the ONNX export."""

import copy
import logging
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.torch import load_file
from torch import nn

from hazardnb.chapter import TrainOptions
from hazardnb.data.samples import Samples
from hazardnb.deploy.bundle import ONNX_FILENAME, WEIGHTS_FILENAME, Bundle, write_model_card
from hazardnb.deploy.progress import report_progress
from hazardnb.deploy.selection import (
    START_NAME,
    Criterion,
    FrameModel,
    Scores,
    build_validation_record,
    format_scores,
)
from hazardnb.deploy.training import (
    StateDict,
    TrainingStage,
    copy_weights,
    interpolate_weights,
    open_checkpoint,
    train_stages,
)
from hazardnb.errors import HazardError
from hazardnb.files import get_shipped_directory
from hazardnb.training.hardware import Hardware
from hazardnb.training.loop import Objective
from hazardnb.training.recipe import Recipe
from hazardnb.training.runs import collect_provenance, save_weights

SEED = 0
MOBILENET_CHECKPOINT = "mobilenetv2_100.ra_in1k"  # The encoder of every deployment network.
IMAGENET_TERMS = (
    "Its encoder started from weights trained on ImageNet, "
    "whose terms of access allow non-commercial research and education only."
)
INTERPOLATION_FRACTIONS = (0.75, 0.5, 0.25)  # Of the way from the shipped weights to the trained ones.
Card = dict[str, Any]


@dataclass(frozen=True)
class Validation:
    """How a chapter scores a model on the validation split, and what it requires of the scores.

    Attributes:
        score: Called as `score(model, threshold, start_scores)`. For the shipped model, `threshold` is that
            of its card and must be used. Otherwise it is None, and a chapter that has a threshold chooses
            one and returns it as "threshold", which goes into the card. `start_scores` is the result for
            the shipped model if that is being fine-tuned, so that a threshold can respect its error rates.
        criterion: The primary score, the baseline and the limits on error rates.
        baseline_model: The trivial baseline as a module for `export_model`. It is saved, with a warning,
            if every candidate is worse. Without it, such a training fails and saves nothing.
        graph_fields: The card's fields that describe the graph, besides "threshold". If the shipped model
            is kept, they keep its values.
        calibrate: Adjusts a copy of the wrapper in place on validation data, for each trained candidate
            before it is scored. Use it for an operating point that is stored inside the graph.
    """

    score: Callable[[FrameModel, float | None, Scores | None], Scores]
    criterion: Criterion
    baseline_model: nn.Module | None = None
    graph_fields: Sequence[str] = ()
    calibrate: Callable[[nn.Module], None] | None = None


def train_and_export(
    wrapper: nn.Module,
    network: nn.Module,
    samples: Samples,
    objective: Objective,
    recipe: Recipe,
    *,
    train_options: TrainOptions,
    chapter_name: str,
    data: str,
    bundle_directory: Path,
    output_name: str,
    card: Card,
    evaluate: Callable[[Bundle], Card],
    validation: Validation,
    sample_unit: str = "pictures",
    half_precision: bool = False,
    later_stages: Sequence[TrainingStage] = (),
    fill_epochs: bool = False,
) -> None:
    """Train a network, choose its weights on validation data, export it and write the model card.

    When fine-tuning, the network starts from the chapter's shipped weights, whose license terms then apply.
    The candidates are the trained weights, their moving average and, when fine-tuning, interpolations with
    the shipped weights and the shipped model itself. An interrupted call continues from its checkpoint.

    Args:
        wrapper: The module to export; see `export_model`. Build it after `torch.manual_seed(SEED)`.
        network: The submodule of `wrapper` that is trained. It keeps the weights of the last step.
        samples: The training samples.
        objective: The preprocessing and the loss.
        recipe: The hyperparameters.
        train_options: The device, and whether to fine-tune.
        chapter_name: See `write_bundle`, as for `data`, `bundle_directory`, `output_name`, `evaluate` and
            `half_precision`.
        card: The chapter's fields of the model card. `terms` holds those of the data, and `encoder` names
            the ImageNet checkpoint, or is None.
        sample_unit: The key under which the card stores the number of samples.
        validation: The scores and the rule of the choice.
        later_stages: Stages that follow the one of `samples`, `objective` and `recipe`.
        fill_epochs: See `fit`.

    Raises:
        HazardError: No model is as good on validation data as both the baseline and the starting model.
    """
    hardware = Hardware.from_device_name(train_options.device)
    terms = card["terms"]
    start = None
    start_scores = None
    if train_options.fine_tune:
        start = Bundle(get_shipped_directory(chapter_name), chapter_name)
        load_pretrained_weights(wrapper, start.folder)
        terms += f" It started from the shipped model, whose terms also hold: {start.card['terms']}"
    elif card.get("encoder"):
        terms += f" {IMAGENET_TERMS}"
    if start:
        report_progress(f"Scoring {START_NAME} on the validation data")
        start_scores = validation.score(start, start.card.get("threshold"), None)
        report_progress(f"Before: {format_scores(validation.criterion.summarize_scores(start_scores))}")

    start_weights = copy_weights(network) if start else None
    stages = [TrainingStage("training", lambda: samples, objective, recipe), *later_stages]
    with open_checkpoint(network, stages, hardware, chapter_name, data, fill_epochs) as checkpoint:
        average, records = train_stages(network, stages, hardware, checkpoint, fill_epochs, sample_unit)
        training_record = {name: value for name, value in records[0].items() if name != "name"}
        training_record |= {"seed": SEED, "seconds": round(checkpoint.elapsed_seconds)}
        card = card | {
            "terms": terms,
            "parameters": count_parameters(wrapper),
            "provenance": collect_provenance(hardware),
            "training": training_record | ({"later_stages": records[1:]} if later_stages else {}),
        }
        writer = BundleWriter(chapter_name, data, bundle_directory, output_name, card, half_precision)
        candidates = {}
        for name, weights in _list_candidates(copy_weights(network), average, start_weights).items():
            candidates[name], candidate_network = copy.deepcopy((wrapper.cpu(), network))
            candidate_network.load_state_dict(weights)
            if validation.calibrate:
                report_progress(f"Calibrating {name} on the validation data")
                validation.calibrate(candidates[name])
        export_best_candidate(candidates, validation, writer, start, start_scores)
        writer.add_test_scores(evaluate)


def count_parameters(module: nn.Module) -> int:
    """Return the number of scalar parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def _list_candidates(trained: StateDict, average: StateDict, start: StateDict | None) -> dict[str, StateDict]:
    candidates = {"the trained weights": trained, "the moving average of the weights": average}
    if start is not None:
        for fraction in INTERPOLATION_FRACTIONS:
            name = f"{fraction:.0%} of the way to the trained weights"
            candidates[name] = interpolate_weights(start, trained, fraction)
        candidates["the shipped weights, exported for this data"] = start
    return candidates


@dataclass
class BundleWriter:
    """Writes a graph into a bundle, and keeps its model card up to date. `write_bundle` has the fields."""

    chapter_name: str
    data: str
    directory: Path
    output_name: str
    card: Card
    half_precision: bool = False

    def export_module(self, wrapper: nn.Module) -> Bundle:
        """Export `wrapper`, replacing any earlier graph, and load the result."""
        export_model(wrapper, self.directory, self.output_name, self.half_precision)
        self.update_card({})
        return Bundle(self.directory, self.chapter_name)

    def copy_graph(self, source: Bundle, field_names: Sequence[str]) -> None:
        """Copy the graph and the weights of `source`, with those of `field_names` that its card has."""
        self.directory.mkdir(parents=True, exist_ok=True)
        for filename in (ONNX_FILENAME, WEIGHTS_FILENAME):
            shutil.copyfile(source.folder / filename, self.directory / filename)
        self.update_card({name: source.card[name] for name in field_names if name in source.card})

    def update_card(self, fields: Card) -> None:
        """Add or replace `fields`, and write the card."""
        defaults = {"input": "frames: (1, H, W, 3) uint8 RGB", "data": Path(self.data).name}
        self.card = defaults | self.card | fields
        write_model_card(self.directory, self.chapter_name, self.card)

    def add_test_scores(self, evaluate: Callable[[Bundle], Card]) -> None:
        """Load the bundle as a user would, and add the fields that `evaluate` returns to its card."""
        report_progress("Scoring the exported model on the held-out data")
        self.update_card({"times_test_was_scored": 1} | evaluate(Bundle(self.directory, self.chapter_name)))


def export_best_candidate(
    candidates: Mapping[str, nn.Module],
    validation: Validation,
    writer: BundleWriter,
    start: Bundle | None = None,
    start_scores: Scores | None = None,
) -> None:
    """Export the best candidate whose graph is no worse than `start` or the baseline on validation data.

    The candidates are ranked in torch, and the decision is made on the exported graph, whose outputs differ
    slightly. If none passes, `start` is kept if it is no worse than the baseline, and else the baseline.

    Args:
        candidates: Modules for `export_model`, by name. Of two equal ones, the first is preferred.
        validation: The scores and the rule of the choice.
        writer: Receives the graph, and the card's `validation` and `threshold`.
        start: The model that training started from, if any.
        start_scores: Its validation scores.

    Raises:
        HazardError: Nothing passes. The message has the scores.
    """
    criterion = validation.criterion
    scores_by_name = {}
    for index, (name, module) in enumerate(candidates.items(), start=1):
        report_progress(f"Scoring candidate {index} of {len(candidates)} on the validation data: {name}")
        model = create_frame_model(module, writer.half_precision)
        scores_by_name[name] = validation.score(model, None, start_scores)
    ranked_names = sorted(
        candidates, key=lambda name: criterion.compute_rank(scores_by_name[name]), reverse=True
    )

    def record_choice(name: str, scores: Scores, warning: str | None = None) -> None:
        record = build_validation_record(criterion, name, scores, start_scores, scores_by_name, warning)
        threshold_field = {"threshold": scores["threshold"]} if "threshold" in scores else {}
        writer.update_card(threshold_field | {"validation": record})

    def export_and_score(name: str, module: nn.Module) -> Scores:
        report_progress(f"Exporting {name}")
        return validation.score(writer.export_module(module), None, start_scores)

    for name in ranked_names:
        if not criterion.list_violations(scores_by_name[name], start_scores):
            scores_by_name[name] = export_and_score(name, candidates[name])
            if not criterion.list_violations(scores_by_name[name], start_scores):
                record_choice(name, scores_by_name[name])
                return

    violations = "; ".join(criterion.list_violations(scores_by_name[ranked_names[0]], start_scores))
    reason = f"No trained model passed on the validation data. For the best, {violations}."
    if start and start_scores and not criterion.list_violations(start_scores, None):
        writer.copy_graph(start, ("threshold", "parameters", *validation.graph_fields))
        record_choice(START_NAME, start_scores, f"{reason} This model is {START_NAME}, unchanged.")
        return
    if validation.baseline_model is not None:
        baseline_name = criterion.baseline["name"]
        scores = export_and_score(baseline_name, validation.baseline_model)
        # The exported baseline is its own reference, so that rounding in the graph cannot reject it.
        criterion = replace(criterion, baseline=scores | {"name": baseline_name})
        if not criterion.list_violations(scores, start_scores):
            writer.update_card({"parameters": count_parameters(validation.baseline_model)})
            record_choice(baseline_name, scores, f"{reason} This model is only {baseline_name}.")
            return
    raise HazardError(f"{reason} No model was saved. Check the labels, add data, or train for more epochs.")


def create_frame_model(wrapper: nn.Module, half_precision: bool = False) -> FrameModel:
    """Return a function that computes with torch, on the CPU, what the exported graph of `wrapper` would."""
    wrapper = copy.deepcopy(wrapper).cpu().eval()
    for parameter in wrapper.parameters():
        if half_precision and parameter.ndim == 4:
            parameter.data = parameter.data.half().float()

    @torch.no_grad()
    def run_model(frame: np.ndarray) -> np.ndarray:
        return wrapper(torch.from_numpy(np.array(frame[None], order="C")))[0].numpy()

    return run_model


def write_bundle(
    wrapper: nn.Module,
    chapter_name: str,
    data: str,
    bundle_directory: Path,
    output_name: str,
    card: Card,
    evaluate: Callable[[Bundle], Card] | None = None,
    half_precision: bool = False,
) -> None:
    """Export a trained model with its card, then evaluate it as a user would load it.

    Args:
        wrapper: The module to export; see `export_model`.
        chapter_name: The chapter whose commands accept the bundle.
        data: The training data. The card stores its name without the path.
        bundle_directory: The directory to write to.
        output_name: The name of the graph's output.
        card: The model card's fields, with all that loading the bundle requires.
        evaluate: Scores the exported bundle once on the test split, and returns the fields to add to the
            card or to replace in it, such as `scores`.
        half_precision: If True, convolution kernels are stored in float16.
    """
    writer = BundleWriter(chapter_name, data, bundle_directory, output_name, card, half_precision)
    writer.export_module(wrapper)
    if evaluate:
        writer.add_test_scores(evaluate)


def export_model(wrapper: nn.Module, directory: Path, output_name: str, half_precision: bool = False) -> None:
    """Write the ONNX graph and the weights of a module.

    Args:
        wrapper: Takes uint8 RGB frames (1, H, W, 3) of any size. Its optional attribute `stored_key_prefixes`
            maps prefixes of its state dictionary's keys to the prefixes that the bundle format stores.
        directory: The bundle's directory.
        output_name: The name of the graph's output.
        half_precision: If True, convolution kernels are stored in float16. They are still used in float32.
    """
    wrapper = wrapper.cpu().eval()
    example_frames = torch.zeros(1, 200, 328, 3, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            wrapper,
            (example_frames,),
            input_names=["frames"],
            output_names=[output_name],
            dynamic_shapes=({1: "height", 2: "width"},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model_proto = program.model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # Stack traces, which contain this machine's paths.

    state_dict = wrapper.state_dict()
    if half_precision:
        _convert_kernels_to_float16(model_proto.graph)
        for key, parameter in wrapper.named_parameters():
            if parameter.ndim == 4:
                state_dict[key] = parameter.detach().half()
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(model_proto, directory / ONNX_FILENAME)
    stored_tensors = {_get_stored_key(wrapper, key): tensor for key, tensor in state_dict.items()}
    save_weights(stored_tensors, directory / WEIGHTS_FILENAME)


def load_pretrained_weights(wrapper: nn.Module, bundle_directory: Path) -> None:
    """Load a bundle's weights into the module that `export_model` takes. All keys must match."""
    keys_by_stored_key = {_get_stored_key(wrapper, key): key for key in wrapper.state_dict()}
    stored_tensors = load_file(bundle_directory / WEIGHTS_FILENAME)
    wrapper.load_state_dict(
        {keys_by_stored_key.get(key, key): value for key, value in stored_tensors.items()}
    )


def _get_stored_key(wrapper: nn.Module, key: str) -> str:
    prefixes: Mapping[str, str] = getattr(wrapper, "stored_key_prefixes", {})
    longest_prefix = max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)
    return key if longest_prefix is None else prefixes[longest_prefix] + key.removeprefix(longest_prefix)


def _convert_kernels_to_float16(graph: onnx.GraphProto) -> None:
    """Store each kernel in float16 behind a Cast node, which ONNX Runtime folds when it loads the graph."""
    for initializer in graph.initializer:
        if len(initializer.dims) == 4 and initializer.data_type == onnx.TensorProto.FLOAT:
            name = initializer.name
            values = onnx.numpy_helper.to_array(initializer).astype("float16")
            initializer.CopyFrom(onnx.numpy_helper.from_array(values, f"{name}.half"))
            cast_node = onnx.helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast_node)
