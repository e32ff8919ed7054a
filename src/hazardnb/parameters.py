"""The parameters that every notebook takes, validated in the same way for the command and for papermill."""

import ast
import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from hazardnb.chapter import Chapter
from hazardnb.data.datasets import SIMULATED
from hazardnb.errors import HazardError
from hazardnb.files import IN_CHECKOUT, read_json
from hazardnb.training.recipe import PROFILES, RECORDABLE_PROFILES

INJECTED_CELL_HEADER = "# Parameters\n"  # The first line of the cell that papermill injects.


@dataclass(frozen=True)
class Parameters:
    """The variables of a notebook's parameter cell, which are also the options of `hazardnb run`.

    Attributes:
        profile: "quick", "standard" or "paper".
        data: "simulated", a public dataset's name or a directory. None selects the profile's default.
        seeds: The number of seeds for each variant. None selects the profile's default.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        study: If given, only the study of this name trains.
        record: If True, results are added to `book/results`.
        options: The loader options by name, for a user's directory.
        scheduler: The address of a Dask scheduler whose workers train the runs.
    """

    profile: str = "quick"
    data: str | None = None
    seeds: int | None = None
    device: str = "auto"
    study: str | None = None
    record: bool = False
    options: dict | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise HazardError(f"{field.name} must be True or False, with a capital, not {value!r}.")
            elif isinstance(value, bool) or not isinstance(value, field.type):  # type: ignore[arg-type]
                type_name = getattr(field.type, "__name__", field.type)
                raise HazardError(f"{field.name} must be {type_name}, not {value!r}.")
        if self.profile not in PROFILES:
            raise HazardError(f"profile must be one of {', '.join(PROFILES)}, not {self.profile!r}.")
        if self.seeds is not None and self.seeds < 1:
            raise HazardError(f"seeds must be at least 1, not {self.seeds}.")

    @classmethod
    def from_notebook(cls, variables: Mapping[str, Any]) -> Self:
        """Read a notebook's globals. An unknown parameter, which papermill only warns of, is an error."""
        names = [field.name for field in fields(cls)]
        for cell_source in variables.get("In", []):
            if not cell_source.startswith(INJECTED_CELL_HEADER):
                continue
            for node in ast.walk(ast.parse(cell_source)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in names:
                    matches = difflib.get_close_matches(node.id, names, 1)
                    hint = f"Did you mean {matches[0]!r}?" if matches else f"They are: {', '.join(names)}."
                    raise HazardError(f"There is no parameter named {node.id!r}. {hint}")
        return cls(**{name: variables[name] for name in names if name in variables})

    def resolve_dataset(self, chapter: Chapter) -> str:
        """Return `data`, or if it is None the profile's default data for `chapter`."""
        if self.data is not None:
            return self.data
        return chapter.real_set if PROFILES[self.profile].uses_public_data else SIMULATED

    def is_recordable(self, chapter: Chapter) -> bool:
        """Return whether the profile and the data are ones for which `chapter` keeps records."""
        return self.profile in RECORDABLE_PROFILES and self.resolve_dataset(chapter) in chapter.recorded_sets

    def validate(self, chapter: Chapter) -> None:
        """Raise HazardError for any parameter that would later fail, or be ignored, in `chapter`."""
        if self.record and not self.is_recordable(chapter):
            datasets = " or ".join(chapter.recorded_sets)
            raise HazardError(
                f"Only the {' and '.join(RECORDABLE_PROFILES)} profiles on {datasets} are recorded."
            )
        if self.record and not IN_CHECKOUT:
            raise HazardError("Recording writes to book/results, so it needs a checkout of the book.")
        if self.study is not None:
            study_names = [name for notebook in chapter.notebooks for name in list_study_names(notebook)]
            if self.study not in study_names:
                choices = ", ".join(study_names)
                raise HazardError(f"{chapter.name} has no study {self.study!r}. It has: {choices}.")
        data = self.resolve_dataset(chapter)
        chapter.check_data(data, chapter.reading(data, self.options))


def parse_code_cells(notebook_path: Path) -> list[ast.Module]:
    """Parse each code cell of a notebook. IPython's magic commands become function calls."""
    from IPython.core.inputtransformer2 import TransformerManager

    trees = []
    for cell in read_json(notebook_path)["cells"]:
        if cell["cell_type"] == "code":
            source = TransformerManager().transform_cell("".join(cell["source"]))
            try:
                trees.append(ast.parse(source))
            except SyntaxError as error:
                raise HazardError(f"{notebook_path}: {error.msg} in the line {error.text!r}.") from error
    return trees


def list_study_names(notebook_path: Path) -> list[str]:
    """Return the name of each `Study("name", ...)` that a notebook constructs, in order."""
    names = []
    for tree in parse_code_cells(notebook_path):
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Name(id="Study"), args=[ast.Constant(value=str(name)), *_]):
                    names.append(name)
    return names
