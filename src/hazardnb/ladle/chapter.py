"""The ladle chapter's registration and profiles. Heavy imports are deferred, so that commands start fast."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from hazardnb.segmentation.chapter import MaskChapter
from hazardnb.training.recipe import Recipe

if TYPE_CHECKING:
    from hazardnb.segmentation.marked import Collection
    from hazardnb.segmentation.task import Size


class LadleChapter(MaskChapter):
    """Segmentation of the eye in a steel ladle."""

    name = "ladle"
    primary_variants = ("light", "entropy", "fine", "unet")
    real_set = "pits"
    other_sets = ("simulated",)
    dataset_labels: ClassVar[Mapping[str, tuple[Sequence[str], Sequence[str]]]] = {
        "conveyor": (["wood", "rubber"], ["brick", "concrete"]),
        "hot-metal": (["#008cd2"], []),  # Bare metal. Slag, the scraper and the lance are background.
        "pits": (["Pitting"], []),
    }
    piles = False
    shipped_data = "hot-metal"
    shipped_extra_data: ClassVar[Mapping[str, float]] = {"simulated": 0.25}
    is_luminous = True
    columns = ("area_px",)
    caveat = (
        "Its real images show slag skimming, from one camera. The only argon-stirred ladles that it has "
        "seen are simulated."
    )

    def size(self, profile: str) -> "Size":
        """Return the settings of `profile`: "quick", "standard" or "paper"."""
        from hazardnb.segmentation.task import Size

        profile_configs = {
            "quick": Size(
                width=0.25,
                pixel_count=128 * 128,
                pretrained=False,
                recipe=Recipe(epochs=10, batch=8, rate=8e-3, most_steps=24),
            ),
            "standard": Size(
                width=0.5,
                pixel_count=224 * 224,
                pretrained=True,
                recipe=Recipe(epochs=10, batch=4, rate=2e-3, most_steps=40),
            ),
            # An epoch is 70% of 1,300 images. The paper gives no learning rate.
            "paper": Size(
                width=1.0,
                pixel_count=473 * 473,
                pretrained=True,
                recipe=Recipe(epochs=50, batch=4, rate=5e-4, weight_decay=0, most_steps=227),
            ),
        }
        return profile_configs[profile]

    def simulated(self) -> "Collection":
        """Return the simulated ladle dataset."""
        from hazardnb.ladle.simulator import build_simulated_dataset

        return build_simulated_dataset()


LADLE = LadleChapter()
