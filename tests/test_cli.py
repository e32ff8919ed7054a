import pytest
from typer.testing import CliRunner

from hazardnb.chapters import CHAPTERS
from hazardnb.cli import app
from hazardnb.data.datasets import get_public_dataset
from hazardnb.files import lock_directory
from hazardnb.parameters import Parameters
from hazardnb.site.build import select_compatible_chapters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run smok", "The chapters are: smoke, fire"),
        ("run --profile fast", "profile must be one of"),
        ("run --profile standard", "hazardnb fetch wildfire-smoke"),
        ("run smoke --data flames", "The smoke chapter reads"),
        ("run --data pits", "The fire chapter reads"),
        ("run fire --profile standard", "hazardnb fetch flames"),
        ("train fire --data html --out model", "no images"),
        ("evaluate fire --data alarm-clips", "hazardnb fetch alarm-clips"),
        ("evaluate fog --data simulated", "belongs to one camera"),
        ("train fog --data html --out model", "contains no images and no video"),
        ("run --study nothing", "no study 'nothing'"),
        ("run --record", "Only the standard and paper profiles"),
        ("run --out .", "html was not made by hazardnb"),
        ("fetch smoke", "The datasets are: alarm-clips"),
        ("train smoke --data simulated --out html", "already exists"),
        ("train smoke --data nowhere --out model", "The smoke chapter reads"),
        ("evaluate smoke --data simulated --model html", "not a model"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(
    run_cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setenv("HAZARDNB_DATA", str(tmp_path / "data"))
    (tmp_path / "html").mkdir()
    process = run_cli(*arguments.split(), cwd=tmp_path)
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert [path.name for path in tmp_path.rglob("*")] == ["html"]


@pytest.mark.parametrize(("study", "expected"), [("channels", ["smoke"]), ("withheld", ["fog"])])
def test_study_selects_the_chapters_that_define_it(study, expected):
    messages = []
    assert [
        chapter.name
        for chapter in select_compatible_chapters(
            [*CHAPTERS.values()], Parameters(study=study), messages.append
        )
    ] == expected
    assert len(messages) == len(CHAPTERS) - len(expected)


def test_fetch_prints_the_terms_and_skips_existing_files(run_cli, smoke_dataset):
    get_public_dataset(smoke_dataset).require_downloaded()  # so that this test can never start a download
    process = run_cli("fetch", smoke_dataset)
    assert "CC BY-NC-SA" in process.stdout
    assert " 0 files downloaded" in process.stdout


def test_second_build_into_one_directory_is_rejected(run_cli, tmp_path):
    with lock_directory(tmp_path / "out"):
        process = run_cli("run", "guides", "--out", tmp_path / "out")
    assert process.returncode == 1
    assert "Another hazardnb command is writing" in process.stderr
    assert not (tmp_path / "out").exists()


def test_every_loader_option_of_a_chapter_is_a_command_option():
    help_text = CliRunner().invoke(app, ["train", "--help"]).stdout
    for name in {"bit_depth", *(name for chapter in CHAPTERS.values() for name in chapter.options)}:
        assert f"--{name.replace('_', '-')} " in help_text
