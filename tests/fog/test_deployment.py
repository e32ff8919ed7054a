"""Training on a user's directory, and the commands that use the model."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hazardnb import api
from hazardnb.deploy.bundle import Bundle
from hazardnb.deploy.export import load_pretrained_weights
from hazardnb.errors import HazardError
from hazardnb.fog.deployment import ExportWrapper, VisibilityRegressor
from hazardnb.fog.simulator import TowerView
from hazardnb.fog.sources import load_dataset


@pytest.fixture(scope="module")
def camera_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tour 塔")
    dataset = load_dataset("simulated", 20)
    for index, time in dataset.table["time"].items():
        Image.fromarray(dataset.read_frame(index)).save(directory / f"cam {time:%Y-%m-%d_%H.%M.%S}.JPG")
    dataset.table[["time", "visibility_m"]].replace(0, np.nan).to_csv(directory / "readings.csv", index=False)
    return directory


def test_trained_model_reads_its_camera(camera_directory, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "hazardnb"):
        card = api.train("fog", camera_directory, tmp_path / "model", epochs=3, from_imagenet=True)
    assert "--epochs 3 has no effect" in caplog.text
    assert "--from-imagenet has no effect" in caplog.text
    assert [len(card["days"][split]) for split in ("train", "val", "test")] == [8, 3, 3]
    assert card["days"]["test"] == ["2024-11-12", "2024-11-13", "2024-11-14"]
    record = card["validation"]
    assert (record["selected"], record["warning"]) == ("the ridge regression", None)
    assert record["after"]["rmse_log10"] == pytest.approx(card["scores"]["val"]["rmse_log10"], abs=1e-4)
    assert list(load_file(tmp_path / "model/weights.safetensors")) == ["gauge.line"]

    scores = api.evaluate("fog", camera_directory, tmp_path / "model")
    assert scores["images"] == 280
    assert scores["rmse_log10"] < 0.4 * load_dataset("simulated", 20).table["reading"].std()
    assert "trained on 160 of these 280 images" in scores["problems"][-1]


def test_model_that_loses_to_the_mean_is_replaced_by_it(camera_directory, tmp_path, capsys):
    directory = shutil.copytree(camera_directory, tmp_path / "camera")
    readings = pd.read_csv(directory / "readings.csv")
    is_held_out = readings["time"] >= "2024-11-09"
    # On the held-out days the sensor reads high in fog and low in clear air.
    readings.loc[is_held_out, "visibility_m"] = (4e6 / readings["visibility_m"]).clip(50, 20_000).round()
    readings.to_csv(directory / "readings.csv", index=False)
    card = api.train("fog", directory, tmp_path / "model")
    record = card["validation"]
    assert "only the training frames' mean" in capsys.readouterr().err
    assert record["candidates"]["the ridge regression"]["rmse_log10"] > record["after"]["rmse_log10"]
    assert card["scores"]["test"]["rmse_log10"] == pytest.approx(
        card["scores"]["baseline"]["rmse_log10"], abs=0.02
    )
    forecast_scores = card["scores"]["test"]["ahead"]["1"]
    assert forecast_scores["rmse_log10"] < 1.2 * forecast_scores["persistence"]

    messages = []
    api.predict("fog", min(directory.glob("*.JPG")), tmp_path / "output", tmp_path / "model", messages.append)
    assert messages == [f"Warning: {record['warning']}"]


def test_threshold_is_refused(camera_directory, format_1_model, tmp_path):
    with pytest.raises(HazardError, match="--threshold does not apply to fog"):
        api.predict("fog", camera_directory, tmp_path / "output", format_1_model, threshold=0.5)


def test_dark_first_frame_stops_neither_predict_nor_evaluate(camera_directory, format_1_model, tmp_path):
    directory = tmp_path / "camera"
    directory.mkdir()
    for path in [*sorted(camera_directory.glob("*.JPG"))[::10], camera_directory / "readings.csv"]:
        shutil.copy(path, directory)
    Image.new("RGB", (320, 320)).save(min(directory.glob("*.JPG")))
    assert api.predict("fog", directory, tmp_path / "output", format_1_model) == 28
    estimates = np.log10(pd.read_csv(tmp_path / "output/results.csv")["visibility_m"])
    assert np.flatnonzero(estimates.isna()).tolist() == [0]
    assert estimates.corr(load_dataset("simulated", 20).table["reading"][::10].reset_index(drop=True)) > 0.9
    assert api.evaluate("fog", directory, format_1_model)["unrecognised"] == 1


def test_other_camera_is_refused(format_1_model, tmp_path, save_frames, simulated_clip):
    directory = save_frames(tmp_path / "other", simulated_clip.frames[:2], "2024-11-30-08-0{}.png")
    (directory / "readings.csv").write_text("time,vis_m\n2024-11-30 08:00,500\n2024-11-30 08:01,600\n")
    with pytest.raises(HazardError, match="another view"):
        api.predict("fog", directory, tmp_path / "output", format_1_model)
    assert not (tmp_path / "output/results.csv").exists()
    with pytest.raises(HazardError, match=r"another view.*none of the 2 frames"):
        api.evaluate("fog", directory, format_1_model)


def test_format_1_weights_load_and_match_onnx_graph(format_1_model):
    wrapper = ExportWrapper(VisibilityRegressor(), image_size=161)
    load_pretrained_weights(wrapper, format_1_model)
    frame = TowerView().frame(900)
    expected = float(Bundle(format_1_model, "fog")(frame))
    assert wrapper(torch.from_numpy(frame)[None]).item() == pytest.approx(expected, abs=0.01)
