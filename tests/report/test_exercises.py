"""The exercise checkers, tested on the notebooks' own answer and solution cells. Nothing is trained."""

import ast
from importlib import import_module

import nbformat
import numpy as np
import pytest
import torch

from hazardnb.errors import SanityCheckError
from hazardnb.files import PROJECT_ROOT
from hazardnb.report.exercises import (
    COLLAPSED_SOLUTION_HTML,
    CORRECT,
    INCORRECT,
    UNANSWERED,
    Exercise,
    exercise,
)
from hazardnb.training.notebook_studies import find_read_names, find_written_names

NOTEBOOKS = sorted((PROJECT_ROOT / "notebooks").glob("*/*.ipynb"))
MODULES = sorted((PROJECT_ROOT / "src" / "hazardnb").glob("*/exercises.py"))
EXERCISES = {
    f"{path.parent.name}.{name}": value
    for path in MODULES
    for name, value in vars(import_module(f"hazardnb.{path.parent.name}.exercises")).items()
    if isinstance(value, Exercise)
}


def read_tagged_cells(path, tag):
    return [cell.source for cell in nbformat.read(path, 4).cells if tag in cell.metadata.get("tags", [])]


def truncate_after_call(source, method_name):
    """Return a cell's code up to its call of a checker's `method_name`, and the checker's name."""
    statements = ast.parse(source).body
    (index,) = (index for index, node in enumerate(statements) if f".{method_name}(" in ast.unparse(node))
    return ast.unparse(ast.Module(statements[: index + 1], [])), statements[index].value.func.value.attr


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_blank_answer_is_unanswered_and_solution_is_accepted(path, displayed_outputs):
    """Up to its check, a solution may depend only on the notebook's imports."""
    cell_pairs = zip(read_tagged_cells(path, "answer"), read_tagged_cells(path, "solution"), strict=True)
    for answer_cell, solution_cell in cell_pairs:
        answer_code, answer_checker = truncate_after_call(answer_cell, "check")
        solution_code, solution_checker = truncate_after_call(solution_cell, "confirm")
        assert answer_checker == solution_checker
        namespace = {}
        exec(read_tagged_cells(path, "hide-input")[0], namespace)
        exec(answer_code, namespace)
        assert UNANSWERED in displayed_outputs.pop()[0]
        exec(solution_code, namespace)
        assert displayed_outputs.pop()[0] == COLLAPSED_SOLUTION_HTML


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_solution_binds_no_name_of_an_answer_cell(path):
    """Otherwise a mistyped answer would check the solution's value, and be reported as correct."""
    answer_names = set()
    for cell in read_tagged_cells(path, "answer"):
        answer_names |= find_read_names(ast.parse(cell)) | find_written_names(ast.parse(cell))
    for cell in read_tagged_cells(path, "solution"):
        assert find_written_names(ast.parse(cell)) & answer_names == set()


def test_every_checker_is_used_once():
    used_checkers = [
        f"{path.parent.name}.{truncate_after_call(cell, 'check')[1]}"
        for path in NOTEBOOKS
        for cell in read_tagged_cells(path, "answer")
    ]
    assert sorted(used_checkers) == sorted(EXERCISES)


@pytest.mark.parametrize("name", EXERCISES)
def test_known_mistake_gets_its_own_hint(name):
    checker = EXERCISES[name]
    assert checker.mistakes
    for hint, mistake in checker.mistakes.items():
        assert checker.grade(mistake) == (INCORRECT, hint)
        with pytest.raises(SanityCheckError, match="was rejected"):
            checker.confirm(mistake)


@exercise("Count <again>.", {"Swapped.": (0.5, 0.25)})
def pair_exercise():
    return 0.25, 0.5


@exercise("Twice.", {"Squared.": np.square}, trial=lambda function: function(np.arange(4)))
def function_exercise(values):
    return 2 * values


@pytest.mark.parametrize(
    "answer",
    [[0.25, 0.5], (0.251, 0.499), np.array([0.25, 0.5]), torch.tensor([0.25, 0.5], requires_grad=True)],
)
def test_rounded_answer_of_any_numeric_type_is_accepted(answer):
    assert pair_exercise.grade(answer)[0] == CORRECT


@pytest.mark.parametrize(
    ("checker", "answer", "expected_feedback"),
    [
        (pair_exercise, (0.3, 0.5), "Count"),
        (pair_exercise, (0.25, np.nan), "Count"),
        (pair_exercise, (25, 50), "percentage"),
        (pair_exercise, 0.25, "2 numbers"),
        (pair_exercise, "half", "2 numbers"),
        (pair_exercise, [[0.25], 0.5], "2 numbers"),
        (pair_exercise, {"a": 1}, "2 numbers"),
        (function_exercise, [0, 2, 4, 6], "is a function"),
        (function_exercise, np.sum, "4 numbers"),
    ],
)
def test_wrong_answer_type_gets_specific_feedback(checker, answer, expected_feedback):
    grade, feedback = checker.grade(answer)
    assert grade == INCORRECT
    assert expected_feedback in feedback


def test_feedback_is_html_escaped(displayed_outputs):
    pair_exercise.check((1, 1))
    assert INCORRECT in displayed_outputs[0][0]
    assert "&lt;again&gt;" in displayed_outputs[0][0]


def test_blank_solution_is_rejected():
    with pytest.raises(SanityCheckError):
        pair_exercise.confirm(...)
