"""The scorecard: collecting the executed notebooks' claims, and writing them as CSV files and as a page."""

import math
import re
import shlex
import statistics
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any, get_args

import nbformat
import pandas as pd
from jinja2 import ChoiceLoader, PackageLoader
from markupsafe import Markup

from hazardnb.chapters import CHAPTERS
from hazardnb.files import write_atomically
from hazardnb.report.claims import BOOK_CLAIM_PREFIX, Verdict
from hazardnb.report.results import load_recorded_results
from hazardnb.report.tables import TEMPLATES
from hazardnb.site.sphinx_extension import get_cell_anchor
from hazardnb.training.checkpoint import format_duration
from hazardnb.training.recipe import PROFILES, RECORDABLE_PROFILES, RECORDED_PROFILE

FORMAT = 1
AGREES = "agrees"
OTHER_VERDICT = "other verdict"
DISAGREES = "disagrees"
NOT_COMPARED = "not compared"
CSV_DECIMALS = 6
CLAIM_COLUMNS = ["chapter", "statement", "origin", "primary", "data"]
JUDGMENT_COLUMNS = ["mean", "low", "high", "verdict", "confidence", "seeds", "groups", "exceeds_claim"]
CONTEXT_COLUMNS = ["kind", "figure", "unit", "study", "caveat"]
CATEGORIES = ("Primary", "Exploratory", "Our questions")
# The paragraph of book/scorecard.md that a build replaces. JupyterLab and GitHub show it.
PLACEHOLDER_PATTERN = re.compile(r"^The built site has .*$", re.MULTILINE)

ClaimEntry = dict[str, Any]  # an element of "claims" in scorecard.json


def collect_scorecard(executed_directory: Path, notebooks: list[Path]) -> dict[str, Any]:
    """Return the content of scorecard.json, from the metadata that `judge` and `guard` attach to outputs.

    Args:
        executed_directory: The directory that has a subdirectory of executed notebooks for each chapter.
        notebooks: The paths of the executed notebooks.
    """
    claims = []
    guards = []
    for path in notebooks:
        notebook = nbformat.read(path, as_version=4)
        parameters = notebook.metadata.papermill.parameters
        for cell in notebook.cells:
            location = {
                "chapter": path.parent.name,
                "notebook": path.relative_to(executed_directory).as_posix(),
                "anchor": get_cell_anchor(cell),
            }
            for output in cell.get("outputs", []):
                metadata = output.get("metadata", {}).get("hazardnb", {})
                guards += [location | {"statement": statement} for statement in metadata.get("guards", [])]
                if path.parent.name not in CHAPTERS:  # a guide's claims are only examples
                    continue
                for claim in metadata.get("claims", []):
                    entry = upgrade_entry(location | claim)
                    entry["command"] = build_rerun_command(entry)
                    entry["agreement"] = compare_with_record(entry, parameters)
                    claims.append(entry)
    return {"format": FORMAT, "claims": claims, "guards": guards}


def upgrade_entry(entry: ClaimEntry) -> ClaimEntry:
    """Return `entry` with defaults for the fields that earlier releases did not write."""
    defaults = {
        "origin": "book" if entry["statement"].startswith(BOOK_CLAIM_PREFIX) else "paper",
        "primary": False,
        "finding": "",
        "caveat": "",
        "unit": "",
        "figure": None,
        "kind": None,
        "study": "",
        "table": "",
        "data": "",
        "profile": RECORDED_PROFILE,
        "command": None,
        "agreement": None,
    }
    upgraded = entry | {name: value for name, value in defaults.items() if name not in entry}
    for name in ("recorded", "this_run"):
        judgment = entry[name]
        has_interval = judgment["high"] is not None
        seed_count = judgment["seeds"]
        judgment_defaults = {
            "basis": {0: "no score", 1: "1 seed"}.get(seed_count, f"{seed_count} seeds"),
            "notes": [],
            "confidence": 0.95 if has_interval else None,
            "seed_counts": [seed_count],
            "seed_margin": judgment["high"] - judgment["mean"] if has_interval else None,
            "groups": 0,
            "exceeds_claim": False,
            "outdated_reasons": [],
        }
        upgraded[name] = judgment_defaults | judgment
    return upgraded


def build_rerun_command(entry: ClaimEntry) -> str | None:
    """Return the shell command that repeats the record behind `entry`, or None if its dataset is unknown."""
    if not entry["data"]:
        return None
    chapter = CHAPTERS[entry["chapter"]]
    arguments = ["hazardnb", "run", chapter.name, "--profile", entry.get("profile", RECORDED_PROFILE)]
    if entry["study"]:
        arguments += ["--study", entry["study"]]
    if entry["data"] != chapter.real_set:
        arguments += ["--data", entry["data"]]
    return shlex.join(arguments)


def compare_with_record(entry: ClaimEntry, parameters: dict[str, Any]) -> str | None:
    """Return how the run with the notebook `parameters` agrees with the record; None without a score."""
    chapter = CHAPTERS[entry["chapter"]]
    is_fully_trained = PROFILES[parameters["profile"]].trains_all_variants
    if not (entry["this_run"]["seeds"] and is_fully_trained and entry["data"]) or parameters["record"]:
        return None
    data = parameters["data"] or chapter.real_set
    if data in chapter.recorded_sets and data != entry["data"]:
        return None
    if data != entry["data"] or parameters["profile"] != entry.get("profile", RECORDED_PROFILE):
        return NOT_COMPARED

    # Both sides used the same test groups, so only the variance between seeds matters. It is estimated
    # from the side with more seeds, so that a single seed can be compared too.
    reference, other = sorted((entry["recorded"], entry["this_run"]), key=lambda side: -side["seeds"])
    if reference["seeds"] < 2 or not other["seeds"]:
        return NOT_COMPARED
    reference_count = statistics.harmonic_mean(reference["seed_counts"])
    other_count = statistics.harmonic_mean(other["seed_counts"])
    prediction_margin = reference["seed_margin"] * math.sqrt(1 + reference_count / other_count)
    display_resolution = 0.5 * 10 ** -entry["digits"]
    if abs(reference["mean"] - other["mean"]) > max(prediction_margin, display_resolution):
        return DISAGREES
    return AGREES if other["verdict"] in (reference["verdict"], "untested") else OTHER_VERDICT


def build_claims_table(scorecard: dict[str, Any]) -> pd.DataFrame:
    """Return the content of claims.csv: a row for the recorded result of each claim in `scorecard`."""
    rows = []
    for entry in map(upgrade_entry, scorecard["claims"]):
        judgment = entry["recorded"]
        rows.append(entry | judgment | {"notes": " ".join(judgment["notes"])})
    return pd.DataFrame(
        rows, columns=[*CLAIM_COLUMNS, *JUDGMENT_COLUMNS, *CONTEXT_COLUMNS, "notes", "profile"]
    )


def build_runs_table() -> pd.DataFrame:
    """Return the content of runs.csv: a row for each recorded run, and a column for each score key."""
    rows = []
    for chapter in CHAPTERS.values():
        for data, profile in product(chapter.recorded_sets, RECORDABLE_PROFILES):
            runs = load_recorded_results(chapter, data, profile).runs
            for run in sorted(runs, key=lambda run: (run.variant, run.seed)):
                description = {
                    "chapter": chapter.name,
                    "data": data,
                    "variant": run.variant,
                    "seed": run.seed,
                    "status": run.status,
                    "seconds": run.seconds,
                    "hardware": run.provenance["hardware"],
                    "commit": run.provenance["commit"],
                    "date": run.provenance["date"],
                    "profile": profile,
                }
                rows.append(description | run.scores)
    return pd.DataFrame(rows)


def write_result_tables(scorecard: dict[str, Any], output_directory: Path) -> None:
    """Write claims.csv and runs.csv to `output_directory`. Neither depends on the profile of the build."""
    tables = {"claims.csv": build_claims_table(scorecard), "runs.csv": build_runs_table()}
    for filename, table in tables.items():
        with write_atomically(output_directory / filename) as temporary_path:
            table.to_csv(temporary_path, index=False, lineterminator="\n", float_format=_format_float)


def _format_float(value: float) -> str:
    """Round away the last bits, which differ between platforms, and the sign of zero."""
    return f"{round(value, CSV_DECIMALS):z.15g}"


def write_page(scorecard: dict[str, Any], page: Path) -> None:
    """Replace the placeholder in the Markdown file `page`, and write the CSV files that it links to."""
    write_result_tables(scorecard, page.parent)
    introduction, conclusion = PLACEHOLDER_PATTERN.split(page.read_text("utf-8"))
    page.write_text(introduction + render_scorecard(scorecard) + conclusion, "utf-8")


def render_scorecard(scorecard: dict[str, Any]) -> str:
    """Return MyST Markdown for `scorecard`: an overview, then a section for each chapter."""
    entries = [upgrade_entry(entry | {"index": index}) for index, entry in enumerate(scorecard["claims"])]
    guard_counts = Counter(guard["chapter"] for guard in scorecard["guards"])
    chapters = {}
    for name in CHAPTERS:
        chapter_entries = [entry for entry in entries if entry["chapter"] == name]
        if chapter_entries:
            chapters[name] = {
                category: [entry for entry in chapter_entries if get_category(entry) == category]
                for category in CATEGORIES
            }
    counts = Counter((entry["recorded"]["verdict"], get_category(entry)) for entry in entries)
    verdicts = [verdict for verdict in get_args(Verdict) if any(counts[verdict, name] for name in CATEGORIES)]

    loaders = [PackageLoader("hazardnb.site", "."), PackageLoader("hazardnb.report", ".")]
    environment = TEMPLATES.overlay(loader=ChoiceLoader(loaders))
    environment.filters = environment.filters | {
        "collapse_whitespace": _collapse_whitespace,
        "compute_plot_coordinates": compute_plot_coordinates,
        "format_duration": format_duration,
        "group_by_study": _group_by_study,
    }
    return environment.get_template("scorecard.md.jinja").render(
        chapters=chapters,
        missing_chapters=[name for name in CHAPTERS if name not in chapters],
        categories=CATEGORIES,
        verdicts=verdicts,
        counts=counts,
        guard_counts=guard_counts,
        agreement_counts=Counter(entry["agreement"] for entry in entries if entry["agreement"]),
    )


def get_category(entry: ClaimEntry) -> str:
    """Return the element of `CATEGORIES` under which `entry` is listed and counted."""
    if entry["origin"] == "book":
        return "Our questions"
    return "Primary" if entry["primary"] else "Exploratory"


def compute_plot_coordinates(entry: ClaimEntry) -> dict[str, float]:
    """Return the x coordinates, in percent, of the recorded `mean`, `low` and `high` and of `claimed`.

    Zero is at 50, and the value furthest from zero is at 4 or 96. Missing values are omitted.
    """
    values = {name: entry["recorded"][name] for name in ("mean", "low", "high")}
    values["claimed"] = entry["figure"] or None
    values = {name: value for name, value in values.items() if value is not None}
    scale = max(map(abs, values.values()), default=0) or 1
    return {name: round(50 + 46 * value / scale, 1) for name, value in values.items()}


def _group_by_study(entries: list[ClaimEntry]) -> list[list[ClaimEntry]]:
    groups: dict[tuple[str, ...], list[ClaimEntry]] = {}
    for entry in entries:
        groups.setdefault((entry["study"], entry["table"], entry["data"], entry["profile"]), []).append(entry)
    return list(groups.values())


def _collapse_whitespace(escaped_html: str) -> Markup:
    """Put an HTML block on one line: after a blank line, the rest of it would be parsed as Markdown."""
    return Markup(" ".join(escaped_html.split()))
