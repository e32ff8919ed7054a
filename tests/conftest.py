import os
import subprocess
import sys

import pytest
from hypothesis import settings

from hazardnb.data.datasets import get_public_dataset

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give each pytest-xdist worker one thread: these networks are too small to share between threads."""
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the tests of the built site first and on one worker, so that the book is built only once."""
    for item in items:
        if "site" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("site"))
    items.sort(key=lambda item: "site" not in item.fixturenames)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """No test may pass because of a cached run."""
    monkeypatch.setenv("HAZARDNB_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def simulated_clip():
    from hazardnb.smoke.simulator import simulate_clip

    return simulate_clip(1)


def require_datasets(*names):
    """Skip the test unless the datasets are downloaded, and return the first name."""
    is_missing = any(get_public_dataset(name).list_missing_files() for name in names)
    if is_missing and not os.environ.get("HAZARDNB_REQUIRE_DATA"):
        pytest.skip(f"run `hazardnb fetch {' '.join(names)}` first")
    return names[0]


@pytest.fixture
def smoke_dataset():
    return require_datasets("wildfire-smoke", "hard-negatives", "fire-photos")


@pytest.fixture
def fire_dataset():
    return require_datasets(
        "flames", "alarm-clips", "wildfire-smoke", "conveyor", "fire-photos", "hard-negatives"
    )


@pytest.fixture
def fog_dataset():
    return require_datasets("highway-fog")


@pytest.fixture
def coal_dataset():
    return require_datasets("conveyor", "pits", "coal-belt", "hot-metal", "hard-negatives")


@pytest.fixture
def save_frames():
    def save_frames(directory, frames, pattern="frame{}.png"):
        from PIL import Image

        directory.mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(directory / pattern.format(index))
        return directory

    return save_frames


@pytest.fixture
def save_video():
    def save_video(path, frames):
        import cv2

        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 10, frames[0].shape[1::-1])
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        return path

    return save_video


@pytest.fixture
def synthetic_task():
    from hazardnb.smoke.chapter import SMOKE
    from hazardnb.smoke.task import DensityTask

    return DensityTask({}, 1.0, SMOKE.size("quick").recipe).miniature()


@pytest.fixture
def shorten_fine_tuning(monkeypatch):
    """Fine-tune a segmentation model for two small steps."""
    from hazardnb.training.recipe import Recipe

    recipe = Recipe(epochs=1, batch=4, rate=1e-5, most_steps=2)
    monkeypatch.setattr("hazardnb.segmentation.deployment.FINE_TUNING_RECIPE", recipe)


@pytest.fixture
def run_cli():
    """Run the command in a subprocess, as a user would."""

    def run_cli(*arguments, cwd=None):
        command = [sys.executable, "-c", "from hazardnb.cli import main; main()", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd)

    return run_cli
