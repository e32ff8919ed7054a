import numpy as np
import pytest

from hazardnb.physics.camera import capture, convert_to_float
from hazardnb.smoke.background import BackgroundFilter
from hazardnb.smoke.simulator import Plume
from hazardnb.smoke.structures import SUPPRESSION_FACTOR

FRAME_INTERVAL = 0.25  # seconds
CONSTANT_DENSITY = np.full((240, 320), 0.8, np.float32)


def filter_video(frames, densities=None, interval=FRAME_INTERVAL):
    background_filter = BackgroundFilter()
    densities = densities or [CONSTANT_DENSITY] * len(frames)
    return [
        background_filter.filter_density(frame, density, interval if index else 0)
        for index, (frame, density) in enumerate(zip(frames, densities, strict=True))
    ]


def test_static_scene_is_suppressed_after_two_seconds_despite_noise_and_exposure_drift(simulated_clip):
    rng = np.random.default_rng(0)
    scene = convert_to_float(simulated_clip.frames[0])
    results = filter_video([capture(scene * gain, rng, 0.02) for gain in np.linspace(1, 0.7, 20).tolist()])
    assert [status for _, status in results] == ["learning"] * 8 + ["used"] * 12
    assert all((density == CONSTANT_DENSITY).all() for density, _ in results[:8])
    assert max(density.max() for density, _ in results[8:]) == pytest.approx(0.8 * SUPPRESSION_FACTOR)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("first_smoke_index", [0, 12], ids=["from_the_first_frame", "starts_later"])
def test_drifting_plume_is_kept(simulated_clip, seed, first_smoke_index):
    rng = np.random.default_rng(seed)
    scene = convert_to_float(simulated_clip.frames[0])
    plume = Plume.sample(rng, (160, 200), length=200)
    frames = [capture(scene, rng, 0.005)] * first_smoke_index
    densities = [np.zeros_like(CONSTANT_DENSITY)] * first_smoke_index
    for age in np.linspace(0.9, 1.2, 16):
        intensity, density = plume.composite_over(scene, age)
        frames.append(capture(intensity, rng, 0.005))
        densities.append(density)
    filtered_density, status = filter_video(frames, densities)[-1]
    assert status == "used"
    assert filtered_density.max() > 0.8 * densities[-1].max()
    assert (filtered_density <= densities[-1]).all()


def test_passing_object_does_not_restore_a_static_detection(simulated_clip):
    frames = [simulated_clip.frames[0].copy() for _ in range(20)]
    for position, frame in enumerate(frames[10:]):
        frame[150:180, 30 * position : 30 * position + 30] = 255
    assert max(density.max() for density, _ in filter_video(frames)[10:]) < 0.2


@pytest.mark.parametrize(("density_level", "is_kept"), [(0.8, True), (0.1, False)])
def test_lasting_change_is_absorbed_only_if_it_is_not_smoke(simulated_clip, density_level, is_kept):
    changed_frame = simulated_clip.frames[0].copy()
    changed_frame[100:160, 100:160] = 230
    frames = [simulated_clip.frames[0]] * 2 + [changed_frame] * 60
    densities = [np.full((240, 320), density_level, np.float32)] * len(frames)
    density, _ = filter_video(frames, densities, interval=60)[-1]
    assert density[130, 130] == pytest.approx(density_level * (1 if is_kept else SUPPRESSION_FACTOR))


def test_background_is_learned_again_after_the_camera_moves(simulated_clip):
    frame = simulated_clip.frames[0]
    results = filter_video([frame] * 10 + [np.roll(frame, (20, 40), (0, 1))] * 10)
    assert [status for _, status in results[9:]] == ["used"] + ["unusable"] * 8 + ["used"] * 2
    assert all((density == CONSTANT_DENSITY).all() for density, _ in results[10:18])


@pytest.mark.parametrize("shape", [(2, 2), (2, 800), (300, 3)])
@pytest.mark.parametrize("level", [0, 255])
def test_uniform_frames_of_any_shape_are_a_static_scene(shape, level):
    frames = [np.full((*shape, 3), level, np.uint8)] * 10
    density, status = filter_video(frames, [np.ones(shape, np.float32)] * 10)[-1]
    assert status == "used"
    np.testing.assert_allclose(density, np.full(shape, SUPPRESSION_FACTOR), rtol=1e-5)
