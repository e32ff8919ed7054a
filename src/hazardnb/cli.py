"""The `hazardnb` command. Each subcommand imports what it needs, so that `--help` starts quickly."""

import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_origin, get_type_hints

import typer
from typer import Argument, Option

from hazardnb import api
from hazardnb.bench import DEFAULT_GROUPS, SLOW_GROUPS, format_row, run_benchmarks
from hazardnb.chapters import CHAPTERS, GENERAL_SECTIONS, chapter_named
from hazardnb.errors import HazardError
from hazardnb.training.recipe import PAPER_PROFILE

app = typer.Typer(
    help="Run the hazardnb book, fetch its datasets, and use its models on your own data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
DATA_HELP = "simulated, the name of a public dataset, or a directory of your own."
ChapterArgument = Annotated[str, Argument(metavar="CHAPTER", help=f"One of: {', '.join(CHAPTERS)}.")]
DataOption = Annotated[str, Option(help=DATA_HELP)]
DeviceOption = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
ModelOption = Annotated[Path | None, Option(help="A model's directory. Default: the shipped model.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]


def _collect_loader_options() -> dict[str, Any]:
    """Return a Typer annotation for each field of the chapters' loader options, by name."""
    annotations: dict[str, Any] = {}
    for chapter in CHAPTERS.values():
        type_hints = get_type_hints(chapter.options_class)
        for field in fields(chapter.options_class):
            value_type = type_hints[field.name]
            if get_origin(value_type) is Sequence:
                value_type = list[str] | None
            annotations[field.name] = Annotated[value_type, Option(**field.metadata)]
    return annotations


LOADER_OPTIONS = _collect_loader_options()
BitDepthOption = LOADER_OPTIONS["bit_depth"]


def add_loader_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the final `**options` in the signature of `command` with the loader options."""
    own_parameters = list(inspect.signature(command).parameters.values())[:-1]
    loader_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in LOADER_OPTIONS.items()
    ]
    command.__signature__ = inspect.Signature(own_parameters + loader_parameters)  # type: ignore[attr-defined]
    command.__annotations__ |= LOADER_OPTIONS
    return command


def _drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    import yaml

    if as_json:
        typer.echo(json.dumps(report))
    else:
        typer.echo(yaml.safe_dump(report, sort_keys=False, allow_unicode=True, width=999))


@app.command()
@add_loader_options
def run(
    chapters: Annotated[
        list[str] | None,
        Argument(metavar="[CHAPTER]...", help=f"Or {' or '.join(GENERAL_SECTIONS)}. Default: all."),
    ] = None,
    profile: Annotated[str, Option(help="quick, standard or paper.")] = "quick",
    data: Annotated[str | None, Option(help=f"{DATA_HELP} Default: the profile's.")] = None,
    seeds: Annotated[int | None, Option(help="Seeds for each variant. Default: the profile's.")] = None,
    device: DeviceOption = "auto",
    out: Annotated[Path, Option(help="Output directory for the site and the notebooks.")] = Path("_build"),
    study: Annotated[str | None, Option(help="Train only this study.")] = None,
    record: Annotated[bool, Option("--record", help="Add the runs to book/results.")] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Train on this Dask cluster. Default: in this process.")
    ] = None,
    variant: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Train only this variant, and build no pages. Repeatable."),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(metavar="MINUTES", help="Stop training after this long, and build no pages."),
    ] = None,
    **options: Any,
) -> None:
    """Execute the notebooks and build the site."""
    from hazardnb.parameters import Parameters
    from hazardnb.site.build import build_book, select_compatible_chapters

    names = dict.fromkeys(chapters or CHAPTERS)
    selected_chapters = [chapter_named(name) for name in names if name not in GENERAL_SECTIONS]
    loader_options = _drop_unset_options(options) or None
    parameters = Parameters(profile, data, seeds, device, study, record, loader_options, scheduler)
    if scheduler:
        from hazardnb.training.cluster import connect_client

        with connect_client(scheduler):  # Reject a wrong address before any notebook runs.
            pass
    sections = [name for name in GENERAL_SECTIONS if name in (chapters or GENERAL_SECTIONS)]
    if not chapters and (data or study):
        sections = []
        selected_chapters = select_compatible_chapters(selected_chapters, parameters, typer.echo)
    is_training_only = bool(variant) or time_limit is not None
    if is_training_only or (profile == PAPER_PROFILE and not scheduler):
        from hazardnb.schedule import train_by_priority

        train_by_priority(selected_chapters, parameters, variant or [], time_limit, typer.echo)
        if is_training_only:
            return
    index_path = build_book(selected_chapters, sections, parameters, out, typer.echo)
    typer.echo(f"The book is at {index_path}")


@app.command()
def lab(
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="Work on copies in this directory.")
    ] = None,
) -> None:
    """Open the notebooks in JupyterLab."""
    from hazardnb.site.lab import start_jupyterlab

    start_jupyterlab(directory)


@app.command()
def fetch(
    names: Annotated[list[str] | None, Argument(metavar="[SET]...", help="Default: all datasets.")] = None,
) -> None:
    """Download public datasets into HAZARDNB_DATA and verify them."""
    from hazardnb.data.datasets import get_public_dataset, list_dataset_names
    from hazardnb.data.download import fetch_dataset

    datasets = [get_public_dataset(name) for name in names or list_dataset_names()]
    for dataset in datasets:
        typer.echo(f"{dataset.name}. Terms: {dataset.license_terms}")
        download_count = fetch_dataset(dataset)
        file_count = len(dataset.read_manifest())
        typer.echo(f"  {download_count} files downloaded; all {file_count} are in {dataset.directory}")


@app.command()
@add_loader_options
def check(
    chapter: ChapterArgument,
    data: DataOption,
    sheet: Annotated[
        Path | None, Option(help="A new image file for the contact sheet. Default: in the cache.")
    ] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Read a dataset, and report its counts and problems with a contact sheet of its labels."""
    try:
        report = api.check(chapter, data, sheet, **_drop_unset_options(options))
    except HazardError as error:
        if as_json:
            _print_report({"images": 0, "problems": [str(error)], "broken": [str(error)]}, as_json)
        raise
    _print_report(report, as_json)
    if report["broken"]:
        first_error, *other_errors = report["broken"]
        raise HazardError(f"{first_error} And {len(other_errors)} more." if other_errors else first_error)


@app.command()
@add_loader_options
def train(
    chapter: ChapterArgument,
    data: DataOption,
    out: Annotated[Path, Option(metavar="MODEL", help="A new directory for the model.")],
    device: DeviceOption = "auto",
    epochs: Annotated[int | None, Option(help="Default: the recipe's.")] = None,
    from_imagenet: Annotated[
        bool, Option("--from-imagenet", help="Start from ImageNet weights, and not from the shipped model.")
    ] = False,
    **options: Any,
) -> None:
    """Train a model, and evaluate it on held-out groups."""
    from hazardnb.deploy.selection import format_validation_record

    card = api.train(chapter, data, out, device, epochs, from_imagenet, **_drop_unset_options(options))
    if "validation" in card:
        typer.echo("\n".join(format_validation_record(card["validation"])))
    baseline = card["scores"]["baseline"]
    metric = chapter_named(chapter).headline
    if metric not in baseline:  # The labels do not define it, as bounding boxes do not define an IoU.
        metric = card["validation"]["metric"]
    test_score = card["scores"]["test"][metric]
    typer.echo(f"Held-out {metric}: {test_score}. For {baseline['name']}: {baseline[metric]}.")
    typer.echo(f"The model is in {out}")


@app.command()
@add_loader_options
def evaluate(
    chapter: ChapterArgument,
    data: DataOption,
    model: ModelOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Evaluate a model on a named dataset's test split, or on all of a directory."""
    _print_report(api.evaluate(chapter, data, model, **_drop_unset_options(options)), as_json)


@app.command()
def predict(
    chapter: ChapterArgument,
    source: Annotated[Path, Argument(metavar="INPUT", help="An image, a video, or a directory of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the results.")],
    model: ModelOption = None,
    bit_depth: BitDepthOption = None,  # type: ignore[valid-type]
    threshold: Annotated[
        float | None, Option(help="The score, from 0 to 1, above which it detects. Default: the model's.")
    ] = None,
    no_overlays: Annotated[bool, Option("--no-overlays", help="Write only the tables and shapes.")] = False,
) -> None:
    """Run a model on images and videos, and write results.csv, overlays and any alarms in events.csv."""
    frame_count = api.predict(
        chapter, source, out, model, bit_depth=bit_depth, threshold=threshold, overlays=not no_overlays
    )
    frames = "1 frame" if frame_count == 1 else f"{frame_count} frames"
    typer.echo(f"The results for {frames} are in {out}")


@app.command()
def bench(
    groups: Annotated[
        list[str] | None,
        Argument(
            metavar="[GROUP]...",
            help=f"Default: {', '.join(DEFAULT_GROUPS)}. Slow: {', '.join(SLOW_GROUPS)}.",
        ),
    ] = None,
    device: DeviceOption = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False,
    record: Annotated[bool, Option("--record", help="Write the rows to book/results.")] = False,
) -> None:
    """Time the book's code against reference implementations, side by side."""
    rows = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # The timed code may print.
        for row in run_benchmarks(groups or [], device, record, partial(typer.echo, err=True)):
            rows.append(row)
            typer.echo(format_row(row))
    if as_json:
        typer.echo(json.dumps(rows))


def main() -> None:
    """Run the command. An expected error is printed as one line, with exit status 1.

    SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that output files are closed and locks released.
    """
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # A damaged file gets one line of ours, not many.
    received_signals = []

    def interrupt(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    for termination_signal in signal.Signals:
        is_default = signal.getsignal(termination_signal) == signal.SIG_DFL  # `nohup` ignores SIGHUP.
        if termination_signal.name in ("SIGTERM", "SIGHUP") and is_default:
            signal.signal(termination_signal, interrupt)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # File names in any script.
    try:
        app()
    except (HazardError, OSError) as error:
        sys.exit(f"hazardnb: {' '.join(str(error).splitlines())}")
    finally:
        if received_signals:
            sys.exit(128 + received_signals[0])
