"""The interface through which the commands and notebooks use a chapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hazardnb.data.datasets import (
    DEFAULT_LOADER_OPTIONS,
    LoaderOptions,
    is_builtin_data,
    reject_ambiguous_dataset_name,
)
from hazardnb.errors import HazardError
from hazardnb.files import PROJECT_ROOT, get_shipped_directory
from hazardnb.training.recipe import RECORDED_PROFILE, Recipe

if TYPE_CHECKING:  # These import NumPy and ONNX Runtime, which `--help` does not need.
    from hazardnb.data.inspection import DatasetIndex
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import Predictor

COMMON_OPTION_NAMES = ("bit_depth",)


class Size(Protocol):
    """What a profile means for a chapter's networks. `training.profiles.ProfileConfig` implements it."""

    @property
    def width(self) -> float:
        """The multiplier of the paper's channel counts."""

    @property
    def recipe(self) -> Recipe:
        """The training hyperparameters."""


@dataclass(frozen=True)
class TrainOptions:
    """The options of `hazardnb train`.

    Attributes:
        device: The name of the device to train on.
        fine_tune: If True, start from the shipped model and use the short recipe.
        epochs: If given, replaces the recipe's number of epochs.
        from_imagenet: Whether the user asked for the full recipe from ImageNet weights.
    """

    device: str = "auto"
    fine_tune: bool = False
    epochs: int | None = None
    from_imagenet: bool = False

    def select_recipe(self, full_recipe: Recipe, fine_tuning_recipe: Recipe) -> Recipe:
        """Return the recipe that these options select, with `epochs` applied."""
        recipe = fine_tuning_recipe if self.fine_tune else full_recipe
        return replace(recipe, epochs=self.epochs or recipe.epochs)


class Chapter(ABC):
    """One paper's registration. A subclass imports torch only inside methods, so commands start quickly.

    In each method, `data` is "simulated", the name of a public dataset, or the path of a user's directory.
    """

    name: str  #: The name of the chapter's package, of its notebook directory, and in commands.
    headline: str  #: The primary metric, which `hazardnb train` prints.
    options: tuple[str, ...] = ()  #: The loader options that it supports, besides `bit_depth`.
    options_class: type[LoaderOptions] = LoaderOptions  #: The dataclass that declares those options.
    caveat: str = ""  #: The limitations of the shipped model, which `hazardnb predict` prints.
    real_set: str  #: The default dataset of the standard profile, whose recorded results lead.
    other_sets: tuple[str, ...] = ()  #: Further datasets that have recorded results.
    #: The keys of the variants that the primary claims compare. They get five seeds, and are trained first.
    primary_variants: tuple[str, ...] = ()

    def reading(self, data: str, given: Mapping[str, Any] | None) -> LoaderOptions:
        """Parse the loader options `given` by name for `data`. One that would be ignored is an error."""
        reject_ambiguous_dataset_name(data)
        supported_names = (*self.options, *COMMON_OPTION_NAMES)
        for name in given or {}:
            if name not in supported_names:
                raise HazardError(
                    f"The {self.name} chapter has no use for the option {name}. "
                    f"Its options are: {', '.join(supported_names)}."
                )
        if given and is_builtin_data(data):
            raise HazardError(f"Reading options are for your own directory, and not for {data}.")
        return self.options_class(**given or {})

    @abstractmethod
    def size(self, profile: str) -> Size:
        """Return the width, recipe and data size of the profile "quick", "standard" or "paper"."""

    @abstractmethod
    def check_data(self, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS) -> None:
        """Raise HazardError if `data` is missing or cannot be split for training."""

    @abstractmethod
    def train(
        self, data: str, bundle: Path, training: TrainOptions, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> None:
        """Train the deployment model on `data`, and write it into the empty directory `bundle`."""

    @abstractmethod
    def evaluate(
        self, data: str, bundle: Path, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> dict[str, Any]:
        """Evaluate the model in `bundle` on a named dataset's test split, or on all of a directory."""

    @abstractmethod
    def contents(self, data: str, options: LoaderOptions, split: bool) -> "DatasetIndex":
        """Index `data` for `hazardnb check`. Without `split`, every sample counts as a test sample."""

    @abstractmethod
    def predictor(self, model: "Bundle") -> "Predictor":
        """Create the object that `hazardnb predict` calls for each frame."""

    @property
    def notebooks(self) -> list[Path]:
        """The chapter's notebooks, in reading order."""
        return sorted((PROJECT_ROOT / "notebooks" / self.name).glob("*.ipynb"))

    @property
    def recorded_sets(self) -> tuple[str, ...]:
        """The datasets that have recorded results, which are `real_set` and then `other_sets`."""
        return self.real_set, *self.other_sets

    @property
    def results(self) -> Path:
        """The directory of the chapter's records, with a subdirectory for each recorded dataset."""
        return PROJECT_ROOT / "book" / "results" / self.name

    def get_records_directory(self, data: str, profile: str = RECORDED_PROFILE) -> Path:
        """Return the directory of the records that `profile` made on the dataset called `data`."""
        return self.results / data if profile == RECORDED_PROFILE else self.results / data / profile

    @property
    def shipped(self) -> Path:
        """The directory of the pretrained model bundle."""
        return get_shipped_directory(self.name)
