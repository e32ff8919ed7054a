"""Claims of a paper or of this book, and the rules that turn a confidence interval into a verdict."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal

import pandas as pd

from hazardnb.chapter import Chapter
from hazardnb.errors import HazardError
from hazardnb.report.guards import guard
from hazardnb.report.intervals import SIGNIFICANCE_LEVEL, Contrast, Estimate, Metric, estimate_sum
from hazardnb.report.results import Interval, Outcome, Results
from hazardnb.report.tables import show_claims
from hazardnb.training.recipe import PAPER_PROFILE, PROFILES, RECORDED_PROFILE
from hazardnb.training.records import RecordStore
from hazardnb.training.runs import DIVERGED

Verdict = Literal[
    "supported",
    "smaller than claimed",
    "no effect detected",
    "contradicted",
    "inconclusive",
    "not comparable",
    "unreachable",
    "withheld",
    "untested",
]
BOOK_CLAIM_PREFIX = "Our check:"
EXCESS_RATIO = 3  # a supported figure above this multiple of the claimed one is flagged
PAPER_PROFILE_CAVEAT = "The standard profile's caveat applies, apart from its reduced size and schedule."
OTHER_DATA_REASON = "The paper's level was measured on its own data, and a level depends on the data."


@dataclass(frozen=True)
class LearningCheck:
    """A variant has learned if the mean of its `score` over seeds is within `minimum` and `maximum`."""

    score: str
    minimum: float = -math.inf
    maximum: float = math.inf

    def describe_failure(self, results: Results, variant: str) -> str:
        """Return why `variant` fails the check, or "" if it passes or lacks the score."""
        value = results[variant, self.score].mean()
        prefix = f"{results.labels[variant]} did not learn: its {self.score} is {value:.3g}"
        if value < self.minimum:
            return f"{prefix}, below {self.minimum:.3g}."
        if value > self.maximum:
            return f"{prefix}, above {self.maximum:.3g}."
        return ""


@dataclass(frozen=True)
class Claim:
    """A statement to test. `build_gain_claim` and `build_level_claim` build the usual ones.

    Attributes:
        statement: What is claimed, worded as what `measure` computes.
        measure: A `Contrast`, or a function of `Results` that returns a value for each seed. For
            `judge_table`, a function of the table that returns a value or a (value, low, high) range.
        figure: The claimed gain (0 if only its direction is claimed), or the claimed level.
        kind: "gain" if the measure is positive when the claim holds; "at most" or "at least" for a level.
        digits: The number of decimals to display.
        unit: The unit of the measure.
        origin: Who makes the claim. A statement that starts with "Our check:" is always the book's.
        primary: Whether this is one of the paper's main claims, on `data` or else on the first dataset.
        family_size: The number of the paper's primary claims, for which their intervals are corrected.
        finding: One sentence on the recorded result of a primary claim, for the scorecard.
        caveat: The confounds that remain, shown with the verdict; one text, or one for each dataset.
        paper_caveat: Replaces `caveat` in the verdicts on records of the paper profile.
        data: The only recorded dataset on which to judge the claim. None means all that have its rows.
        not_comparable: If not empty, the reason why the measure cannot be compared with `figure`.
        ceiling: The best score that the variant could reach; one value, or one for each dataset.
            The default is the metric's `best_value`.
        learning_check: A check that every variant of the contrast must pass, or the verdict is withheld.
        equivalence_margin: For a gain without a figure, the size below which an effect is negligible.
    """

    statement: str
    measure: Callable[[Any], Any]
    figure: float = 0.0
    kind: Literal["gain", "at most", "at least"] = "gain"
    digits: int = 4
    _: KW_ONLY
    unit: str = ""
    origin: Literal["paper", "book"] = "paper"
    primary: bool = False
    family_size: int = 3
    finding: str = ""
    caveat: str | Mapping[str, str] = ""
    paper_caveat: str = ""
    data: str | None = None
    not_comparable: str = ""
    ceiling: float | Mapping[str, float] | None = None
    learning_check: LearningCheck | None = None
    equivalence_margin: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in ("gain", "at most", "at least"):
            raise HazardError(f"kind must be 'gain', 'at most' or 'at least', not {self.kind!r}.")
        if self.origin not in ("paper", "book"):
            raise HazardError(f"origin must be 'paper' or 'book', not {self.origin!r}.")
        if self.statement.startswith(BOOK_CLAIM_PREFIX):
            object.__setattr__(self, "origin", "book")
        if self.primary and self.origin == "book":
            raise HazardError(f"primary=True requires origin='paper': {self.statement!r}.")
        if self.family_size < 1:
            raise HazardError(f"family_size must be at least 1, not {self.family_size}.")
        needs_contrast = self.ceiling is not None or self.learning_check is not None
        if needs_contrast and not isinstance(self.measure, Contrast):
            raise HazardError(f"ceiling and learning_check require a Contrast measure: {self.statement!r}.")

    def format_figure(self) -> str:
        """Return the claimed figure as text: "0.079", "> 0", "≤ 0.2" or "≥ 5"."""
        if self.kind == "gain":
            return f"{self.figure:.{self.digits}f}" if self.figure else "> 0"
        return f"{'≤' if self.kind == 'at most' else '≥'} {self.figure:g}"

    def classify_interval(self, low: float, high: float) -> Verdict:
        """Return the verdict for a measure that lies between `low` and `high`, if the test is fair."""
        if self.kind != "gain":
            if low < self.figure < high:
                return "inconclusive"
            is_reached = high <= self.figure if self.kind == "at most" else low >= self.figure
            return "supported" if is_reached else "contradicted"
        if high < 0:
            return "contradicted"
        if low > 0:
            return "smaller than claimed" if high < self.figure else "supported"
        if high < self.figure or max(-low, high) < self.equivalence_margin:
            return "no effect detected"
        return "inconclusive"


@dataclass(frozen=True)
class Judgment:
    """A claim's result on one dataset.

    Attributes:
        verdict: The verdict.
        mean: The measured figure; None without a score.
        low: The lower bound of its interval; None without an interval.
        high: The upper bound.
        text: The figure and its interval as displayed.
        basis: What the interval covers, such as "5 and 3 seeds, 8 test groups".
        notes: Computed sentences that qualify the verdict.
        confidence: The confidence level of the interval; None for a table.
        seed_counts: The number of seeds of each variant.
        seed_margin: The half-width of the 95% interval over seeds alone.
        groups: The number of test groups that have a score.
        exceeds_claim: Whether a supported figure is over `EXCESS_RATIO` times the claimed one.
    """

    verdict: Verdict
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    text: str = "–"
    basis: str = "no score"
    notes: tuple[str, ...] = ()
    confidence: float | None = None
    seed_counts: tuple[int, ...] = ()
    seed_margin: float | None = None
    groups: int = 0
    exceeds_claim: bool = False


def build_gain_claim(
    statement: str,
    variant: str,
    baseline: str,
    metric: Metric,
    figure: float = 0.0,
    *,
    baseline_metric: Metric | None = None,
    **options: Any,
) -> Claim:
    """Return the claim that `variant` is better than `baseline` in `metric`.

    Args:
        statement: What is claimed.
        variant: The key of the variant that is claimed to be better.
        baseline: The key of the variant to compare with.
        metric: The score to compare. The gain is positive if `variant` is better.
        figure: The claimed gain, or 0 if only its direction is claimed.
        baseline_metric: The baseline's score if it differs from `metric`, as before post-processing.
        **options: Keyword fields of `Claim`, such as `origin`, `primary` and `caveat`.
    """
    contrast = Contrast([(metric.sign, variant, metric), (-metric.sign, baseline, baseline_metric or metric)])
    defaults: dict[str, Any] = {"digits": metric.digits, "unit": metric.unit}
    return Claim(statement, contrast, figure, **(defaults | options))


def build_level_claim(statement: str, variant: str, metric: Metric, level: float, **options: Any) -> Claim:
    """Return the claim that the mean `metric` of `variant` is `level` or better.

    A paper's level is "not comparable", because it was measured on other data. Pass `not_comparable=""`
    among `options`, the keyword fields of `Claim`, for a level that does not depend on the data.
    """
    defaults: dict[str, Any] = {"digits": metric.digits, "unit": metric.unit}
    kind: Literal["at most", "at least"] = "at most" if metric.lower_is_better else "at least"
    claim = Claim(statement, Contrast([(1, variant, metric)]), level, kind, **(defaults | options))
    if claim.origin == "paper" and "not_comparable" not in options:
        return replace(claim, not_comparable=OTHER_DATA_REASON)
    return claim


def evaluate_claim(evidence: Outcome | Results | pd.DataFrame, claim: Claim) -> Judgment:
    """Judge `claim` on a table, on `Results`, or on an outcome's records for the claim's dataset."""
    if isinstance(evidence, pd.DataFrame):
        return _evaluate_on_table(claim, evidence)
    if isinstance(evidence, Outcome):
        return _evaluate_on_runs(claim, _select_recorded_results(evidence, claim)[0])
    return _evaluate_on_runs(claim, evidence)


def judge(outcome: Outcome, *claims: Claim) -> None:
    """Show the verdicts of `claims`, and store them in the output's metadata for the scorecard.

    No verdict fails the run.
    """
    entries = []
    for claim in claims:
        for index, (recorded, judgment) in enumerate(_judge_records(outcome, claim)):
            dataset_claim = _adapt_claim(claim, recorded, is_leading=index == 0)
            entry = _serialize_claim(dataset_claim, recorded.data) | {
                "profile": recorded.profile,
                "study": outcome.study,
                "runs": len(recorded.runs),
                "seconds": recorded.seconds,
                "recorded": _serialize_judgment(judgment, recorded),
                "this_run": _serialize_judgment(_evaluate_on_runs(dataset_claim, outcome.live), outcome.live),
            }
            qualifiers = [recorded.data] if outcome.others else []
            if recorded.profile == PAPER_PROFILE:
                qualifiers.append("paper profile")
                if index == 0 and judgment.verdict != evaluate_claim(outcome, claim).verdict:
                    entry["finding"] = f"At the paper's size, the verdict is {judgment.verdict}."
            if qualifiers:
                entry["statement"] = f"{claim.statement} ({', '.join(qualifiers)})"
            entries.append(entry)
    show_claims(entries)


def _judge_records(outcome: Outcome, claim: Claim) -> list[tuple[Results, Judgment]]:
    """Judge `claim` on each set of records that has its rows. The paper profile leads if it has all seeds."""
    standard_results = _select_recorded_results(outcome, claim)
    paper_results = [results for results in outcome.paper if claim.data in (None, results.data)]
    profile = PROFILES[PAPER_PROFILE]
    min_seed_count = profile.ablation_seed_count if claim.primary else profile.default_seed_count

    def has_all_seeds(results: Results) -> bool:
        return min(_evaluate_on_runs(claim, results).seed_counts, default=0) >= min_seed_count

    leader = next(filter(has_all_seeds, paper_results), standard_results[0])
    judgments = []
    for results in sorted([*standard_results, *paper_results], key=lambda results: results is not leader):
        judgment = _evaluate_on_runs(_adapt_claim(claim, results, results is leader), results)
        if results.profile == PAPER_PROFILE:
            judgment = _compare_with_standard(judgment, claim, standard_results, results.data)
        if results is leader or judgment.mean is not None:
            judgments.append((results, judgment))
    return judgments


def _adapt_claim(claim: Claim, results: Results, is_leading: bool) -> Claim:
    """Only the leading results make a claim primary. Ceilings and caveats describe the standard profile."""
    if not is_leading:
        claim = replace(claim, primary=False, finding="")
    if results.profile == PAPER_PROFILE:
        return replace(claim, ceiling=None, caveat=claim.paper_caveat or PAPER_PROFILE_CAVEAT)
    return claim


def _compare_with_standard(
    judgment: Judgment, claim: Claim, standard_results: list[Results], data: str
) -> Judgment:
    """Add a note on whether the paper profile's `judgment` agrees with the standard profile's on `data`."""
    for results in standard_results:
        standard = _evaluate_on_runs(claim, results)
        if results.data == data and "untested" not in (judgment.verdict, standard.verdict):
            relation = "agrees with" if judgment.verdict == standard.verdict else "differs from"
            note = f"The verdict {relation} the standard profile's ({standard.verdict}, {standard.text})."
            return replace(judgment, notes=(*judgment.notes, note))
    return judgment


def judge_table(chapter: Chapter, name: str, *claims: Claim, data: str | None = None) -> None:
    """Like `judge`, for claims about a recorded table without seeds, such as a latency or a size.

    Args:
        chapter: The chapter that recorded the table.
        name: The name under which `Experiment.show_measurement` recorded it.
        *claims: Claims whose `measure` takes the table.
        data: The dataset of the record. The default is the claim's, or else the chapter's first.
    """
    entries = []
    for claim in claims:
        dataset = data or claim.data or chapter.real_set
        record = RecordStore(chapter.results / dataset).read_table(name)
        judgment = Judgment("untested")
        source = f"No table {name} is recorded."
        if record is not None:
            table, provenance = record
            judgment = _evaluate_on_table(claim, table)
            source = f"Recorded: table {name}, {dataset} data. {provenance['hardware']}."
        entry = _serialize_claim(claim, dataset) | {
            "profile": RECORDED_PROFILE,
            "study": "",
            "table": name,
            "runs": 0,
            "seconds": {},
            "recorded": _serialize_judgment(judgment, Results(source, {}, [])),
            "this_run": _serialize_judgment(Judgment("untested"), Results("", {}, [])),
        }
        entries.append(entry)
    show_claims(entries)


def guard_verdict(
    evidence: Outcome | pd.DataFrame, claim: Claim, verdict: Verdict, mean: float | None = None
) -> None:
    """Fail the run unless the record gives `claim` the `verdict` that the text around the cell states.

    If `mean` is given, the recorded figure must also equal it when both are rounded to `claim.digits`.
    """
    judgment = evaluate_claim(evidence, claim)
    holds = judgment.verdict == verdict
    expected: str = verdict
    if mean is not None:
        expected_mean = f"{mean:z.{claim.digits}f}"
        holds = holds and judgment.mean is not None and f"{judgment.mean:z.{claim.digits}f}" == expected_mean
        expected = f"{verdict}, {expected_mean}"
    message = f"The record for “{claim.statement}” is {judgment.verdict}, {judgment.text}."
    guard(holds, message if holds else f"{message} The text expects {expected}.")


def _select_recorded_results(outcome: Outcome, claim: Claim) -> list[Results]:
    candidates = [outcome.recorded, *outcome.others]
    if claim.data is None:
        return candidates
    empty_results = Results(f"Nothing is recorded on {claim.data}.", outcome.recorded.labels, [], claim.data)
    return [next((results for results in candidates if results.data == claim.data), empty_results)]


def _evaluate_on_runs(claim: Claim, results: Results) -> Judgment:
    estimate = claim.measure(results)
    if not isinstance(estimate, Estimate):
        estimate = estimate_sum([pd.Series(estimate, dtype=float).dropna().to_numpy()])
    seed_count = min(estimate.seed_counts)
    if seed_count == 0:
        return Judgment("untested", notes=_describe_diverged_runs(claim, results))
    family_size = claim.family_size if claim.primary else 1
    interval = Interval(estimate.mean, estimate.compute_margin(family_size), seed_count)
    judgment = Judgment(
        "untested",
        mean=interval.mean,
        text=interval.format_value(claim.digits),
        basis=_describe_basis(estimate),
        notes=_describe_diverged_runs(claim, results),
        seed_counts=estimate.seed_counts,
        groups=len(estimate.group_values),
    )
    if seed_count == 1:
        return judgment
    judgment = replace(
        judgment,
        verdict=claim.classify_interval(interval.low, interval.high),
        low=interval.low,
        high=interval.high,
        notes=(*judgment.notes, *_describe_groups(claim, estimate)),
        confidence=1 - SIGNIFICANCE_LEVEL / family_size,
        seed_margin=estimate.seed_margin,
    )
    if claim.not_comparable:
        return _override_verdict(judgment, "not comparable", claim.not_comparable)
    if reason := _find_learning_failure(claim, results):
        return _override_verdict(judgment, "withheld", reason)
    if reason := _find_ceiling_violation(claim, results, interval):
        return _override_verdict(judgment, "unreachable", reason)
    return _flag_excess(claim, judgment)


def _evaluate_on_table(claim: Claim, table: pd.DataFrame) -> Judgment:
    measurement = claim.measure(table)
    has_range = isinstance(measurement, tuple)
    value, low, high = map(float, measurement if has_range else [measurement] * 3)
    if not all(map(math.isfinite, (value, low, high))):
        return Judgment("untested")
    low, high = sorted((low, high))
    text = f"{value:z.{claim.digits}f}"
    judgment = Judgment(claim.classify_interval(low, high), value, text=text, basis="one measurement")
    if has_range:
        text = f"{text} [{low:z.{claim.digits}f}, {high:z.{claim.digits}f}]"
        judgment = replace(judgment, low=low, high=high, text=text, basis="one measurement and its range")
    if claim.not_comparable:
        return _override_verdict(judgment, "not comparable", claim.not_comparable)
    return _flag_excess(claim, judgment)


def _override_verdict(judgment: Judgment, verdict: Verdict, reason: str) -> Judgment:
    return replace(judgment, verdict=verdict, notes=(reason, *judgment.notes))


def _flag_excess(claim: Claim, judgment: Judgment) -> Judgment:
    if judgment.verdict != "supported" or judgment.mean is None or claim.kind == "at most":
        return judgment
    if claim.figure <= 0 or judgment.mean <= EXCESS_RATIO * claim.figure:
        return judgment
    note = (
        f"The figure is {judgment.mean / claim.figure:.1f} times the claimed one, "
        "so this test may measure more than the paper did."
    )
    return replace(judgment, exceeds_claim=True, notes=(note, *judgment.notes))


def _find_learning_failure(claim: Claim, results: Results) -> str:
    if claim.learning_check is None or not isinstance(claim.measure, Contrast):
        return ""
    failures = [claim.learning_check.describe_failure(results, variant) for variant in claim.measure.variants]
    return " ".join(filter(None, failures))


def _find_ceiling_violation(claim: Claim, results: Results, interval: Interval) -> str:
    """Return why the claim needs a score beyond the ceiling, or "". The first term is the claimed variant."""
    if not isinstance(claim.measure, Contrast):
        return ""
    (coefficient, variant, metric), *other_terms = claim.measure.terms
    is_level = not other_terms and coefficient == 1 and claim.kind != "gain"
    is_gain = (
        len(other_terms) == 1 and claim.kind == "gain" and coefficient == -other_terms[0][0] == metric.sign
    )
    ceiling = claim.ceiling.get(results.data) if isinstance(claim.ceiling, Mapping) else claim.ceiling
    if ceiling is None:
        ceiling = metric.best_value
    if ceiling is None or not (is_level or is_gain):
        return ""
    score = results[variant, metric.score].mean()
    required_score = claim.figure if is_level else score + metric.sign * (claim.figure - interval.mean)
    if metric.sign * (required_score - ceiling) <= 0:
        return ""
    reason = (
        f"The claim needs a score of {required_score:.{claim.digits}f}, and the best possible for "
        f"{results.labels[variant]} on this data is {ceiling:.{claim.digits}f}."
    )
    if is_level:
        return reason
    if interval.low <= 0 <= interval.high:
        return f"{reason} The interval of the measured gain contains zero."
    return f"{reason} The measured gain is {'above' if interval.low > 0 else 'below'} zero."


def _describe_basis(estimate: Estimate) -> str:
    counts = " and ".join(map(str, dict.fromkeys(estimate.seed_counts)))
    seeds = "1 seed" if counts == "1" else f"{counts} seeds"
    group_count = len(estimate.group_values)
    if group_count == 0:
        return f"{seeds}; no per-group scores, so for these test groups only"
    if group_count == 1:
        return f"{seeds}; for the one test group only"
    return f"{seeds}, {group_count} test groups"


def _describe_groups(claim: Claim, estimate: Estimate) -> tuple[str, ...]:
    if claim.kind != "gain" or len(estimate.group_values) < 2:
        return ()
    positive_count = sum(value > 0 for value in estimate.group_values)
    return (f"The gain is positive in {positive_count} of {len(estimate.group_values)} test groups.",)


def _describe_diverged_runs(claim: Claim, results: Results) -> tuple[str, ...]:
    variants = claim.measure.variants if isinstance(claim.measure, Contrast) else results.labels
    diverged_count = sum(run.status == DIVERGED for run in results.runs if run.variant in variants)
    return (f"Runs that diverged and have no score: {diverged_count}.",) if diverged_count else ()


def _serialize_claim(claim: Claim, data: str) -> dict[str, Any]:
    return {
        "statement": claim.statement,
        "origin": claim.origin,
        "primary": claim.primary,
        "finding": claim.finding,
        "caveat": claim.caveat if isinstance(claim.caveat, str) else claim.caveat.get(data, ""),
        "claimed": claim.format_figure(),
        "figure": float(claim.figure),
        "kind": claim.kind,
        "digits": claim.digits,
        "unit": claim.unit,
        "data": data,
    }


def _serialize_judgment(judgment: Judgment, results: Results) -> dict[str, Any]:
    return asdict(judgment) | {
        "seeds": min(judgment.seed_counts, default=0),
        "outdated": results.outdated,
        "outdated_reasons": results.outdated_reasons,
        "source": results.source,
    }
