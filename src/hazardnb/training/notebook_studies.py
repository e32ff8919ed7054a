"""Collect the studies of a notebook without training, by executing only the statements that define them."""

import ast
import linecache
from pathlib import Path
from typing import Any

import nbformat

from hazardnb.parameters import parse_code_cells
from hazardnb.training.study import Study, Task

SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def find_run_calls(statement: ast.AST) -> list[ast.Call]:
    """Return the calls of `experiment.run` in `statement`."""
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) == "experiment.run"]


def find_written_names(node: ast.AST) -> set[str]:
    """Return the global names that a statement assigns, imports or mutates."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.alias(name=name, asname=alias):
            return {alias or name.partition(".")[0]}
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            return {name}
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append" | "extend" | "update")):
            return {name}
    if isinstance(node, SCOPES):
        return set()
    return set().union(*map(find_written_names, ast.iter_child_nodes(node)))


def find_read_names(node: ast.AST) -> set[str]:
    """Return the free names that a statement reads."""
    if isinstance(node, ast.Name):
        return {node.id}
    names: set[str] = set().union(*map(find_read_names, ast.iter_child_nodes(node)))
    if isinstance(node, SCOPES):
        for child in ast.walk(node):
            if isinstance(child, ast.arg):
                names.discard(child.arg)
            elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
                names.discard(child.id)
    return names


def slice_study_definitions(notebook_path: Path) -> ast.Module:
    """Return the statements that the `experiment.run` calls depend on, each call as `studies.append`."""
    statements = [statement for tree in parse_code_cells(notebook_path) for statement in tree.body]
    # A definition may refer to one in a later cell, so all those that are copied from the package are kept.
    cells = nbformat.read(notebook_path, as_version=4).cells
    references = [reference for cell in cells for reference in cell.metadata.get("definitions", ())]
    required_names = {reference.partition(":")[2] for reference in references}
    selected: list[ast.stmt] = []
    for statement in reversed(statements):
        if calls := find_run_calls(statement):
            for call in reversed(calls):
                arguments = ", ".join(map(ast.unparse, call.args))
                selected += ast.parse(f"studies.append((experiment, {arguments}))").body
                required_names |= find_read_names(call)
        elif isinstance(statement, ast.Import | ast.ImportFrom):  # Definition cells need their modules.
            selected.append(statement)
        elif written_names := find_written_names(statement) & required_names:
            selected.append(statement)
            read_names = find_read_names(statement)
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name | ast.Tuple):
                required_names -= written_names
                read_names = find_read_names(statement.value)
            required_names |= read_names
    return ast.Module(selected[::-1], type_ignores=[])


def collect_studies(notebook_path: Path, **parameters: Any) -> list[tuple[Any, Study, Task]]:
    """Return (experiment, study, task) for each study of a notebook, as it would run with `parameters`."""
    variables: dict[str, Any] = {"__name__": "__main__", "studies": [], **parameters}
    source = ast.unparse(slice_study_definitions(notebook_path))
    filename = f"studies of {notebook_path}"
    # As IPython does for a cell, so that `inspect.getsource` finds the source of the definition cells.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), variables)
    return variables["studies"]
