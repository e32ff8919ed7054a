"""Tables of scores and verdicts, each captioned with the data and the profile that produced it."""

import html
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from IPython.display import HTML, display
from jinja2 import Environment, PackageLoader, StrictUndefined

from hazardnb import bench
from hazardnb.report.notebook import say
from hazardnb.report.results import Interval, Outcome, Results
from hazardnb.training.runs import DRY_RUN, FINISHED, PARTIAL

LONG_LABEL_LENGTH = 22  # a row label of at least this many characters may wrap
LONG_CELL_LENGTH = 30  # a cell of at least this many characters is prose, and may wrap
TEMPLATES = Environment(
    loader=PackageLoader("hazardnb.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Column:
    """A column of a score table.

    Attributes:
        score: The key in `Run.scores`, or the column name in a table of measurements.
        title: The heading.
        digits: The number of decimals.
        unit: The unit, which follows the title in parentheses.
    """

    score: str
    title: str
    digits: int = 3
    unit: str = ""

    @property
    def heading(self) -> str:
        """The title and its unit."""
        return f"{self.title} ({self.unit})" if self.unit else self.title


def show_table(table: pd.DataFrame, caption: str, folded: bool = False) -> None:
    """Display `table` below `caption`, with all text HTML-escaped. If `folded`, a click opens it."""
    body = ""
    if len(table) > 0:
        body = table.rename_axis(index=None, columns=None).to_html(border=0, na_rep="–")
    # On a narrow page, a line may break only in long text, or before an interval or a bracket.
    body = re.sub(rf"<td>(?=[^<]{{{LONG_CELL_LENGTH}}})", '<td class="long">', body)
    body = re.sub(r"(?<=<td>)[^<]+ [±\[(][^<]*", _wrap_cell_segments, body)
    body = re.sub(rf"<th>(?=[^<]{{{LONG_LABEL_LENGTH}}})", '<th class="long">', body)
    caption_html = f"<i>{html.escape(caption)}</i>"
    if folded:
        content = f'<details><summary class="source">{caption_html}</summary>{body}</details>'
    else:
        content = f'<p class="source">{caption_html}</p>{body}'
    display(HTML(f'<div class="book-table">{content}</div>'))


def _wrap_cell_segments(cell: re.Match[str]) -> str:
    return " ".join(f"<span>{segment}</span>" for segment in re.split(r" (?=[±\[(])", cell[0]))


def format_table(table: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Return the `columns` of a numeric `table` as text under their headings. NaN becomes "–"."""
    cells = {
        column.heading: [Interval.of([value]).format_value(column.digits) for value in table[column.score]]
        for column in columns
    }
    return pd.DataFrame(cells, index=table.index)


def build_metric_table(
    results: Results, columns: Sequence[Column], paper: Mapping[str, Sequence[float]] | None = None
) -> pd.DataFrame:
    """Return a row of text for each variant: the mean and its 95% interval over seeds, and a run count.

    Args:
        results: The runs.
        columns: The scores to include.
        paper: By variant key, the paper's values for the leading columns, which are added in brackets.
    """
    rows = {}
    for variant, label in results.labels.items():
        cells = [
            Interval.of(results[variant, column.score]).format_value(column.digits) for column in columns
        ]
        for index, paper_value in enumerate((paper or {}).get(variant, ())):
            cells[index] += f" [{paper_value:.{columns[index].digits}f}]"
        states = Counter(run.origin if run.status == FINISHED else run.status for run in results.of(variant))
        run_counts = ", ".join(f"{count} {state}" for state, count in states.items())
        rows[label] = [*cells, run_counts or "none"]
    headings = [*(column.heading for column in columns), "Runs"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=headings)


def _order_results(outcome: Outcome, data: str | None) -> list[tuple[Results, bool]]:
    """Return `outcome.shown` and `outcome.paper`, the records on `data` first, and whether to fold each."""
    ordered_results = sorted(
        outcome.shown, key=lambda results: results is outcome.live or results.data != data
    )
    is_live_partial = any(run.status == DRY_RUN for run in outcome.live.runs)
    is_live_folded = is_live_partial and not outcome.unrecorded_variants
    tables = [
        (results, index > 0 and (results is not outcome.live or is_live_folded))
        for index, results in enumerate(ordered_results)
    ]
    return [*tables[:1], *((results, False) for results in outcome.paper), *tables[1:]]


def show_scores(
    outcome: Outcome,
    columns: Sequence[Column],
    paper: Mapping[str, Sequence[float]] | None = None,
    data: str | None = None,
) -> None:
    """Display the recorded scores, then this run's.

    The tables of further datasets are folded. So is this run's, if some of its rows were only executed and
    all the others have a record.

    Args:
        outcome: The results of a study.
        columns: The scores to include.
        paper: By variant key, the paper's values for the leading columns, shown beside the leading results.
        data: The recorded dataset to show first. The default is the chapter's first.
    """
    for results, folded in _order_results(outcome, data):
        paper_values = paper if any(results is leader for leader in outcome.leaders) else None
        sentences = [results.source]
        if paper_values:
            sentences.append("The paper's figures are in brackets.")
        omitted_variants = {run.variant for run in results.runs if run.status == DRY_RUN}
        if omitted_variants:
            names = "; ".join(label for key, label in results.labels.items() if key in omitted_variants)
            sentences.append(f"Executed only, without a score: {names}.")
        if results.outdated_reasons:
            sentences.append(f"Outdated: {'; '.join(results.outdated_reasons)}.")
        sentences += [
            f"Partial: {results.labels[run.variant]}, seed {run.seed}, after {run.settings['progress']}"
            for run in results.runs
            if run.status == PARTIAL
        ]
        if any(results is other for other in (*outcome.others, *outcome.paper)):
            omitted_variants |= {key for key in results.labels if not results.of(key)}
        if results is not outcome.live:
            omitted_variants.update(outcome.unrecorded_variants)
        labels = {key: label for key, label in results.labels.items() if key not in omitted_variants}
        table = build_metric_table(replace(results, labels=labels), columns, paper_values)
        show_table(table, " ".join(sentences), folded)


def build_group_table(results: Results, pattern: str, variants: Sequence[str] = ()) -> pd.DataFrame:
    """Return the mean over seeds of the scores that match `pattern`, with shape (variants, groups).

    Args:
        results: The runs.
        pattern: A regular expression for a whole score key. Its first capture group names the column.
        variants: The keys of the rows; all variants by default. Rows without such scores are omitted.
    """
    rows = {
        results.labels[variant]: results.get_group_scores(variant, pattern).mean()
        for variant in variants or results.labels
    }
    return pd.DataFrame(list(rows.values()), index=list(rows)).dropna(how="all")


def show_group_metrics(
    outcome: Outcome,
    pattern: str,
    title: str,
    variants: Sequence[str] = (),
    digits: int = 2,
    data: str | None = None,
) -> None:
    """Display `build_group_table` under `title`, with `digits` decimals, folded as in `show_scores`."""
    for results, folded in _order_results(outcome, data):
        table = build_group_table(results, pattern, variants)
        if not table.empty:
            cells = table.map(lambda value: f"{value:z.{digits}f}", na_action="ignore")
            show_table(cells, f"{title} {results.source}", folded)


def show_claims(entries: Sequence[Mapping[str, Any]]) -> None:
    """Display the claim entries that `judge` builds, and attach them to the output as metadata."""
    sources = [entry["recorded"]["source"] for entry in entries]
    sources += [entry["this_run"]["source"] for entry in entries if entry["this_run"]["seeds"]]
    page = TEMPLATES.get_template("claims.html.jinja").render(
        entries=entries, sources=list(dict.fromkeys(sources))
    )
    display(HTML(page), metadata={"hazardnb": {"claims": entries}})


def show_benchmark_table(group: str, device: str = "cpu") -> None:
    """Display the recorded results of `hazardnb bench GROUP --device DEVICE`."""
    record = bench.load_benchmark_record(group, device)
    if not record:
        say(f"*Not measured. `hazardnb bench {group} --device {device} --record` adds this table.*")
        return
    rows = {
        row["name"]: {
            "Ours": f"{_format_number(row['ours'])} {row['unit']}",
            "Reference or limit": f"{_format_number(row['peer'])} {row['unit']}",
            "Ratio": f"{row['ratio']:,.2f}×",
            "Goal": bench.format_goal_status(row),
        }
        | {name.capitalize(): value for name, value in row["notes"].items()}
        for row in record["rows"]
    }
    provenance = record["provenance"]
    caption = f"Recorded: {provenance['hardware']}, torch {provenance['versions']['torch']}."
    show_table(pd.DataFrame(rows).T, caption)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
