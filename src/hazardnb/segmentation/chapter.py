"""The base class of the chapters whose task is binary segmentation."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hazardnb.chapter import Chapter, TrainOptions
from hazardnb.data.datasets import DEFAULT_LOADER_OPTIONS, SIMULATED, LoaderOptions, resolve_data_source
from hazardnb.errors import HazardError

if TYPE_CHECKING:  # These import OpenCV and ONNX Runtime, which `--help` does not need.
    from hazardnb.data.inspection import DatasetIndex
    from hazardnb.deploy.bundle import Bundle
    from hazardnb.deploy.predict import Predictor
    from hazardnb.segmentation.marked import Collection


class MaskChapter(Chapter):
    """Supplies the dataset readers, the metrics and the deployment model of a segmentation chapter."""

    headline = "foreground_iou"
    options = ("foreground",)
    piles: bool  #: Whether objects can occlude each other. If so, training uses copy-paste augmentation.
    shipped_data: str  #: The dataset that the shipped model is trained on.
    #: Further datasets that the shipped model is trained on, each with its fraction of the training images.
    shipped_extra_data: ClassVar[Mapping[str, float]] = {}
    is_luminous: bool = False  #: Whether the foreground glows; see `MobileSegmenter`.
    columns: Sequence[str]  #: The columns that `predict` writes, of "objects" and "area_px".
    has_grasp_points: bool = False  #: Whether a robot picks the objects, so that overlays show where.
    #: (foreground labels, distractor labels) by the name of each public dataset that the chapter reads.
    dataset_labels: ClassVar[Mapping[str, tuple[Sequence[str], Sequence[str]]]] = {}
    #: The rectangles (x0, y0, x1, y1) that may hold burnt-in text, by the name of a dataset with boxes.
    text_regions: ClassVar[Mapping[str, Sequence[tuple[int, int, int, int]]]] = {}

    @abstractmethod
    def simulated(self) -> "Collection":
        """Return the simulator's dataset; see `simulated_collection`."""

    def load(
        self,
        data: str,
        options: LoaderOptions = DEFAULT_LOADER_OPTIONS,
        split: bool = True,
        excluded_labels: Sequence[str] = (),
    ) -> "Collection":
        """Index a dataset. Raise HazardError if it cannot be used.

        Args:
            data: "simulated", the name of a public dataset, or a directory.
            options: How to read a directory.
            split: If False, all images of a directory are in the test split.
            excluded_labels: Labels of a directory that are not foreground unless `options` selects them.
        """
        from hazardnb.data.inspection import summarize_errors

        dataset = self._index_dataset(data, options, split, excluded_labels)
        if dataset.errors:
            raise HazardError("\n".join(summarize_errors(dataset.errors)))
        return dataset

    def check_data(self, data: str, options: LoaderOptions = DEFAULT_LOADER_OPTIONS) -> None:
        if data in self.text_regions:
            raise HazardError(
                f"{data} has boxes and no masks, so the notebooks cannot score an IoU on it. "
                "It works with `check`, `train` and `evaluate`."
            )
        self.load(data, options)

    def train(
        self, data: str, bundle: Path, training: TrainOptions, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> None:
        from hazardnb.segmentation.deployment import DeploymentConfig, train_deployment_model

        dataset = self.load(data, options)
        is_shipped_data = data == self.shipped_data
        extra_data = self.shipped_extra_data if is_shipped_data else {}
        config = DeploymentConfig(
            use_copy_paste=self.piles,
            is_luminous=self.is_luminous,
            is_upright=is_shipped_data and data != SIMULATED,
            add_random_text=data in self.text_regions,
            extra_datasets={name: (self.load(name), fraction) for name, fraction in extra_data.items()},
            caveat=self.caveat if is_shipped_data else None,
        )
        train_deployment_model(dataset, data, bundle, training, chapter_name=self.name, config=config)

    def evaluate(
        self, data: str, bundle: Path, options: LoaderOptions = DEFAULT_LOADER_OPTIONS
    ) -> dict[str, Any]:
        from hazardnb.deploy.bundle import Bundle
        from hazardnb.segmentation.inference import evaluate_bundle

        model = Bundle(bundle, self.name)
        excluded_labels = model.get_field("background", lambda value: isinstance(value, list), "a list")
        dataset = self.load(data, options, split=False, excluded_labels=excluded_labels)
        return evaluate_bundle(model, dataset, data)

    def contents(self, data: str, options: LoaderOptions, split: bool) -> "DatasetIndex":
        from hazardnb.segmentation.inference import build_dataset_index

        return build_dataset_index(self._index_dataset(data, options, split))

    def predictor(self, model: "Bundle") -> "Predictor":
        from hazardnb.segmentation.inference import MaskPredictor

        return MaskPredictor(model, self.columns, self.has_grasp_points)

    def _index_dataset(
        self, data: str, options: LoaderOptions, split: bool, excluded_labels: Sequence[str] = ()
    ) -> "Collection":
        from hazardnb.segmentation.sources import LABELS, load_directory_dataset, load_public_dataset

        labels_by_dataset = {**self.dataset_labels, **LABELS}
        source = resolve_data_source(data, self.name, labels_by_dataset)
        if source is None:
            return self.simulated()
        if isinstance(source, Path):
            return load_directory_dataset(source, options, excluded_labels, split)
        return load_public_dataset(source, *labels_by_dataset[data], self.text_regions.get(data, ()))
