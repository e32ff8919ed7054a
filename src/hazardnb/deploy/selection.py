"""The rule by which `hazardnb train` chooses a model on validation data, and the report of that choice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Scores = dict[str, Any]
FrameModel = Callable[[np.ndarray], np.ndarray]  # As `Bundle`: from an (H, W, 3) uint8 frame to the output.
START_NAME = "the shipped model"


@dataclass(frozen=True)
class Criterion:
    """Orders models by their validation scores, and decides which of them may be saved.

    Attributes:
        metric: The key of the primary score.
        baseline: The trivial baseline's "name" and its validation scores, which include `metric`.
        higher_is_better: The direction of `metric`.
        error_limits: Error rates, such as "misses", that must not exceed those of the starting model. The
            value is a rate that is always acceptable: a starting model that detects nothing has no false
            alarms, and would otherwise exclude every useful model. A rate of None is undefined and skipped.
    """

    metric: str
    baseline: Scores
    higher_is_better: bool = True
    error_limits: Mapping[str, float] = field(default_factory=dict)

    def compute_utility(self, scores: Scores) -> float:
        """Return the primary score, signed so that higher is better. An undefined score is the worst."""
        value = scores.get(self.metric)
        if value is None or not np.isfinite(value):
            return -np.inf
        return float(value if self.higher_is_better else -value)

    def compute_rank(self, scores: Scores) -> tuple[float, float]:
        """Return a sort key that is higher for a better model. Lower error rates break a tie."""
        return self.compute_utility(scores), -sum(scores.get(name) or 0 for name in self.error_limits)

    def list_violations(self, scores: Scores, start_scores: Scores | None) -> list[str]:
        """Return each way in which `scores` is worse than the baseline or than `start_scores`."""
        violations = []
        for name, reference in ((self.baseline["name"], self.baseline), (START_NAME, start_scores)):
            if reference is not None and self.compute_utility(scores) < self.compute_utility(reference):
                violations.append(self._describe_difference(self.metric, scores, name, reference))
        for rate_name, acceptable_rate in self.error_limits.items():
            if start_scores is None or None in (scores.get(rate_name), start_scores.get(rate_name)):
                continue
            if not scores[rate_name] <= max(start_scores[rate_name], acceptable_rate):
                violations.append(self._describe_difference(rate_name, scores, START_NAME, start_scores))
        return violations

    def summarize_scores(self, scores: Scores) -> Scores:
        """Return the primary score, the error rates and the threshold, of those that `scores` has."""
        names = [name for name in (self.metric, *self.error_limits, "threshold") if name in scores]
        return {name: _round_score(scores[name]) for name in names}

    def _describe_difference(self, key: str, scores: Scores, reference_name: str, reference: Scores) -> str:
        return (
            f"{key} is {_format_score(scores.get(key))}, "
            f"against {_format_score(reference[key])} for {reference_name}"
        )


def _round_score(value: float | None) -> float | None:
    return None if value is None or not np.isfinite(value) else round(float(value), 5)


def _format_score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"


def build_validation_record(
    criterion: Criterion,
    selected_name: str,
    scores: Scores,
    start_scores: Scores | None,
    candidate_scores: Mapping[str, Scores],
    warning: str | None = None,
) -> dict[str, Any]:
    """Return the model card's `validation` field.

    Args:
        criterion: The rule of the choice.
        selected_name: The candidate that was saved.
        scores: The validation scores of its exported graph.
        start_scores: Those of the starting model, if training had one.
        candidate_scores: Those of every candidate, by name.
        warning: Why the saved model is not a trained one, if it is not.
    """
    return {
        "metric": criterion.metric,
        "selected": selected_name,
        "before": None if start_scores is None else criterion.summarize_scores(start_scores),
        "after": criterion.summarize_scores(scores),
        "baseline": {"name": criterion.baseline["name"]} | criterion.summarize_scores(criterion.baseline),
        "candidates": {name: criterion.summarize_scores(values) for name, values in candidate_scores.items()},
        "warning": warning,
    }


def format_scores(scores: Scores) -> str:
    """Return summarized scores as one line, such as "ap50 0.4, misses 0.21"."""
    return ", ".join(f"{name} {_format_score(value)}" for name, value in scores.items() if name != "name")


def format_validation_record(record: Mapping[str, Any]) -> list[str]:
    """Return the lines that `train` prints for the result of `build_validation_record`."""
    lines = ["On the validation data:"]
    if record["before"]:
        lines.append(f"  before ({START_NAME}): {format_scores(record['before'])}")
    lines.append(f"  after ({record['selected']}): {format_scores(record['after'])}")
    lines.append(f"  baseline ({record['baseline']['name']}): {format_scores(record['baseline'])}")
    return lines
