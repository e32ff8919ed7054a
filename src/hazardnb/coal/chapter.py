"""The coal chapter's registration and profiles. Heavy imports are deferred, so that commands start fast."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from hazardnb.segmentation.chapter import MaskChapter
from hazardnb.training.recipe import Recipe

if TYPE_CHECKING:
    from hazardnb.segmentation.marked import Collection
    from hazardnb.segmentation.task import Size

# The paper gives no batch size. Its epoch has 14,972 images; a smaller dataset is repeated. We apply its
# decay of 5e-4 per epoch: per step, the learning rate would fall to a third within the first epoch.
PAPER_STEPS_PER_EPOCH = 14_972 // 4
PAPER_RECIPE = Recipe(
    epochs=30,
    batch=4,
    rate=1e-5,
    weight_decay=0,
    rate_decay=5e-4 / PAPER_STEPS_PER_EPOCH,
    most_steps=PAPER_STEPS_PER_EPOCH,
)


class CoalChapter(MaskChapter):
    """Segmentation of foreign objects on a conveyor belt."""

    name = "coal"
    primary_variants = ("focal", "entropy", "unet")
    real_set = "conveyor"
    other_sets = ("pits",)
    dataset_labels: ClassVar[Mapping[str, tuple[Sequence[str], Sequence[str]]]] = {
        "coal-belt": (["Anchor_rod", "Gangue", "Foreign_body", "Wood"], []),
        "conveyor": (["wood", "rubber"], ["brick", "concrete"]),
        "pits": (["Pitting"], []),
    }
    # The time, the name of the mine's own alarm, and the camera's label.
    text_regions: ClassVar[Mapping[str, Sequence[tuple[int, int, int, int]]]] = {
        "coal-belt": ((0, 0, 256, 36), (0, 36, 136, 68), (0, 284, 96, 320)),
    }
    piles = True
    has_grasp_points = True
    shipped_data = "coal-belt"
    shipped_extra_data: ClassVar[Mapping[str, float]] = {"conveyor": 0.425, "simulated": 0.125}
    columns = ("objects", "area_px")
    caveat = (
        "Its real coal is a few grey camera views of one dataset, labelled with boxes. There it marks the "
        "middle of an object and not its outline, and it counts large stones as foreign objects. "
        "It misses most thin ropes on simulated belts."
    )

    def size(self, profile: str) -> "Size":
        """Return the settings of `profile`: "quick", "standard" or "paper"."""
        from hazardnb.segmentation.task import Size

        profile_configs = {
            "quick": Size(
                width=0.125,
                pixel_count=96 * 192,
                pretrained=False,
                recipe=Recipe(epochs=8, batch=8, rate=8e-3, most_steps=24),
            ),
            "standard": Size(
                width=0.5,
                pixel_count=96 * 192,
                pretrained=True,
                recipe=Recipe(epochs=10, batch=4, rate=8e-3, most_steps=160),
            ),
            "paper": Size(
                width=1.0,
                pixel_count=256 * 512,
                pretrained=True,
                recipe=PAPER_RECIPE,
                max_epochs_without_improvement=5,
            ),
        }
        return profile_configs[profile]

    def simulated(self) -> "Collection":
        """Return the simulated conveyor dataset."""
        from hazardnb.coal.simulator import build_simulated_dataset

        return build_simulated_dataset()


COAL = CoalChapter()
