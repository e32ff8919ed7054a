"""Collections of runs, and the confidence interval of a score over seeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from hazardnb.chapter import Chapter
from hazardnb.training.recipe import RECORDED_PROFILE
from hazardnb.training.runs import DRY_RUN, FINISHED, Run


@dataclass(frozen=True)
class Interval:
    """A sample mean and its 95% Student's t confidence interval.

    Attributes:
        mean: The sample mean; NaN for an empty sample.
        margin: The half-width of the interval; NaN for fewer than two values.
        count: The number of values.
    """

    mean: float
    margin: float
    count: int

    @classmethod
    def of(cls, values: pd.Series | list[float]) -> Self:
        """Return the interval of the mean of `values`, ignoring NaN."""
        sample = pd.Series(values, dtype=float).dropna()
        margin = stats.t.ppf(0.975, len(sample) - 1) * sample.sem() if len(sample) > 1 else np.nan
        return cls(float(sample.mean()), float(margin), len(sample))

    @property
    def low(self) -> float:
        """The lower confidence bound."""
        return self.mean - self.margin

    @property
    def high(self) -> float:
        """The upper confidence bound."""
        return self.mean + self.margin

    def format_value(self, digits: int) -> str:
        """Return "mean ± margin" with `digits` decimals, the mean alone for one value, or "–" for none."""
        if self.count == 0:
            return "–"
        if self.count == 1:
            return f"{self.mean:z.{digits}f}"
        return f"{self.mean:z.{digits}f} ± {self.margin:.{digits}f}"


@dataclass(frozen=True)
class Results:
    """The runs of one study on one dataset. It is false if it has no runs.

    Attributes:
        source: A caption that names the profile and the dataset, and says whether the runs are recorded.
        labels: The display label of each variant key, in table order.
        runs: One run for each variant and seed.
        data: The name of the dataset.
        profile: The name of the profile.
    """

    source: str
    labels: dict[str, str]
    runs: list[Run]
    data: str = ""
    profile: str = RECORDED_PROFILE

    def __bool__(self) -> bool:
        return bool(self.runs)

    def of(self, variant: str) -> list[Run]:
        """Return the runs of the variant with the key `variant`. Raise KeyError for an unknown key."""
        if variant not in self.labels:
            raise KeyError(f"variant={variant!r} is not one of {list(self.labels)}")
        return [run for run in self.runs if run.variant == variant]

    def __getitem__(self, variant_and_score: tuple[str, str]) -> pd.Series:
        """Return one score of one variant's finished runs, indexed by seed: `results["unet", "miou"]`."""
        variant, score = variant_and_score
        finished_runs = [run for run in self.of(variant) if run.status == FINISHED]
        return pd.Series({run.seed: run.scores.get(score, np.nan) for run in finished_runs}, dtype=float)

    def get_group_scores(self, variant: str, pattern: str) -> pd.DataFrame:
        """Return the scores of `variant` whose keys match `pattern`, with shape (seeds, groups).

        Args:
            variant: A variant key.
            pattern: A regular expression for a whole score key. Its first capture group names the column.
        """
        rows = {
            run.seed: {
                match[1]: value for key, value in run.scores.items() if (match := re.fullmatch(pattern, key))
            }
            for run in self.of(variant)
            if run.status == FINISHED
        }
        return pd.DataFrame(list(rows.values()), index=list(rows), dtype=float)

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each run: variant, label, seed, status, seconds, and a column for each score."""
        rows = [
            {
                "variant": run.variant,
                "label": self.labels[run.variant],
                "seed": run.seed,
                "status": run.status,
                "seconds": run.seconds,
            }
            | run.scores
            for run in self.runs
        ]
        return pd.DataFrame(rows)

    def summarize(self, scores: Sequence[str]) -> pd.DataFrame:
        """Return `mean`, the 95% bounds `low` and `high`, and `seeds`, indexed by variant label and score."""
        rows = []
        for variant, label in self.labels.items():
            for score in scores:
                interval = Interval.of(self[variant, score])
                rows.append((label, score, interval.mean, interval.low, interval.high, interval.count))
        table = pd.DataFrame(rows, columns=["label", "score", "mean", "low", "high", "seeds"])
        return table.set_index(["label", "score"])

    @property
    def outdated(self) -> bool:
        """Whether any run is a record that the current code would not reproduce."""
        return any(run.origin == "outdated" for run in self.runs)

    @property
    def outdated_reasons(self) -> list[str]:
        """The distinct reasons for which runs are outdated, each followed by the variants concerned."""
        labels_by_reason: dict[str, dict[str, None]] = {}
        for run in self.runs:
            for reason in run.outdated_reasons:
                labels_by_reason.setdefault(reason, {})[self.labels[run.variant]] = None
        return [f"{reason} ({', '.join(labels)})" for reason, labels in labels_by_reason.items()]

    @property
    def seconds(self) -> dict[str, float]:
        """The total duration of the runs in seconds, by hardware description."""
        totals: dict[str, float] = {}
        for run in self.runs:
            hardware = run.provenance["hardware"]
            totals[hardware] = round(totals.get(hardware, 0) + run.seconds, 1)
        return totals


@dataclass(frozen=True)
class Outcome:
    """The recorded and the newly computed results of one study.

    Attributes:
        recorded: The records on the chapter's first dataset.
        live: The runs of this execution of the notebook.
        others: The records on further datasets, which may lack some of the variants.
        study: The name of the study.
        paper: The records of the paper profile on each dataset that has some. They may lack variants too.
    """

    recorded: Results
    live: Results
    others: Sequence[Results] = ()
    study: str = ""
    paper: Sequence[Results] = ()

    @property
    def leaders(self) -> list[Results]:
        """The recorded results of each dataset or, if there are none, the live results."""
        if recorded := self._get_recorded_results():
            return recorded
        return [self.live] if self.live else []

    @property
    def shown(self) -> list[Results]:
        """The recorded results to display, then the live ones unless they are those records."""
        if all(run.origin == "recorded" for run in self.live.runs):
            return self._get_recorded_results()
        return [*self._get_recorded_results(), self.live]

    @property
    def leading(self) -> Results:
        """The first of `leaders`, or the empty live results."""
        return next(iter(self.leaders), self.live)

    @property
    def unrecorded_variants(self) -> list[str]:
        """The keys of the variants that this run has scored and that have no record, such as a user's own."""
        recorded_keys = {run.variant for results in self._get_recorded_results() for run in results.runs}
        scored_keys = {run.variant for run in self.live.runs if run.status != DRY_RUN}
        return [key for key in self.live.labels if key in scored_keys - recorded_keys]

    def _get_recorded_results(self) -> list[Results]:
        return [results for results in (self.recorded, *self.others) if results]


def load_recorded_results(
    chapter: Chapter, data: str | None = None, profile: str = RECORDED_PROFILE
) -> Results:
    """Return every recorded run of `chapter`, labelled by variant key, without checking that it is current.

    Args:
        chapter: The chapter.
        data: One of its recorded datasets. The default is the first.
        profile: "standard" or "paper".
    """
    data = data or chapter.real_set
    paths = sorted(chapter.get_records_directory(data, profile).glob("runs/*/seed-*.json"))
    runs = [Run.read(path, "recorded") for path in paths]
    return Results(f"Recorded: {data} data.", {run.variant: run.variant for run in runs}, runs, data, profile)
