import json
import zlib
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from hazardnb import api
from hazardnb.data.datasets import LoaderOptions, get_public_dataset
from hazardnb.data.splits import SPLITS, leaked_groups
from hazardnb.errors import HazardError
from hazardnb.fire.scoring import to_coco
from hazardnb.fire.sources import NEGATIVE_DATASETS, load_external_negatives, load_stills, resample_by_scene

BOX = [6, 4, 30, 20]
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
YOLO_ROW = "0 0.3 0.3 0.4 0.4"


def write_dataset(directory, image_names, texts, **save_options):
    """Write distinct 60×40 images, and text files by name."""
    for name in (*image_names, *texts):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name in image_names:
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (40, 60, 3), np.uint8)
        Image.fromarray(pixels).save(directory / name, **save_options)
    for name, text in texts.items():
        (directory / name).write_text(text, "utf-8-sig")


def format_csv(image_names, label="fire"):
    return CSV_HEADER + "".join(f"{name},60,40,{label},6,4,30,20\n" for name in image_names)


def format_coco(image_names, **fields):
    content = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(image_names)],
        "categories": [{"id": 1, "name": "fire"}],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [6, 4, 24, 16]} | fields
            for index in range(len(image_names))
        ],
    }
    return json.dumps(content)


def format_voc(image_name="", box=BOX):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    fire = f"<object><name>fire</name><bndbox>{corners}</bndbox></object>"
    return f"<annotation><filename>{image_name}</filename>{fire}</annotation>"


def load_boxes(directory):
    return {sample.name: sample.boxes.tolist() for sample in load_stills(str(directory), split=False).samples}


def count_problems(directory):
    return load_stills(str(directory), split=False).count_problems()


@given(st.tuples(st.integers(0, 28), st.integers(0, 18), st.integers(30, 60), st.integers(20, 40)))
def test_every_layout_gives_the_same_box(tmp_path_factory, box):
    x0, y0, x1, y1 = box
    yolo = f"{(x0 + x1) / 120:.6f} {(y0 + y1) / 80:.6f} {(x1 - x0) / 60:.6f} {(y1 - y0) / 40:.6f}"
    labelme = {"shapes": [{"label": "fire", "shape_type": "rectangle", "points": [[x0, y0], [x1, y1]]}]}
    layouts = {
        "train/images/a.jpg": {
            "train/labels/a.txt": f"0 .5 .5 .1 .1\r\n1 {yolo}\r\n\r\n",
            "data.yaml": "names: [smoke, fire]",
        },
        "images/val/a.jpg": {"labels/val/a.txt": f"0 {yolo}", "data.yaml": "names: {0: fire, 1: smoke}"},
        "a.JPG": {"a.TXT": f"0 {yolo}", "classes.txt": "fire", "README.txt": "My images"},
        "obj_train_data/a.jpg": {
            "obj_train_data/a.txt": f"0 {yolo}",
            "obj.names": "fire\n",
            "train.txt": "data/obj_train_data/a.jpg",
        },
        "images/a.b.jpg": {
            "labels/a.b.txt": f"5 {yolo}",
            "classes.txt": "smoke\nfire",
            "notes.json": '{"categories": [{"id": 1, "name": "smoke"}, {"id": 5, "name": "fire"}]}',
        },
        "JPEGImages/a.jpg": {"Annotations/a.xml": format_voc(box=box), "ImageSets/Main/train.txt": "a"},
        "a.png": {"a.csv": f"My boxes\n{CSV_HEADER}a.png,60,40,fire,{x0},{y0},{x1},{y1}"},
        "b.png": {"b.json": json.dumps(labelme), "manifest.csv": "file,source\nb.png,camera"},
    }
    for image_name, texts in layouts.items():
        directory = tmp_path_factory.mktemp("火")
        write_dataset(directory, [image_name], texts)
        assert load_boxes(directory) == {image_name: [list(box)]}


def test_keypoint_shape_in_yaml_keeps_keypoints_out_of_the_box(tmp_path):
    texts = {"a.txt": f"{YOLO_ROW} .9 .9 .8 .8", "data.yaml": "names: [fire]\nkpt_shape: [2, 2]"}
    write_dataset(tmp_path, ["a.jpg"], texts)
    assert load_boxes(tmp_path) == {"a.jpg": [BOX]}
    assert count_problems(tmp_path) == {"keypoints: not used": 1}


def test_images_without_boxes_are_negatives_and_unused_files_are_reported(tmp_path):
    texts = {"boxes.csv": format_csv(["a.jpg"]) + "empty.PNG,60,40\n", "a.xml": format_voc(), "v.mp4": ""}
    write_dataset(tmp_path, ["a.jpg", "empty.PNG", "unlisted.jpg", "SegmentationClass/a.png"], texts)
    assert load_boxes(tmp_path) == {"a.jpg": [BOX], "empty.PNG": [], "unlisted.jpg": []}
    assert sorted(reason.split(":")[0] for reason in count_problems(tmp_path)) == [
        "image in no label file",
        "second label file of an image",
        "segmentation mask",
        "video",
    ]


def test_label_file_that_names_another_image(tmp_path):
    texts = {"a.xml": format_voc("b.jpg"), "export-17.xml": format_voc("C:\\photos\\c.jpg")}
    write_dataset(tmp_path, ["a.jpg", "b.jpg", "c.jpg"], texts)
    assert load_boxes(tmp_path) == {"a.jpg": [BOX], "b.jpg": [], "c.jpg": [BOX]}
    name, reason = load_stills(str(tmp_path), split=False).problems[0]
    assert (name, reason.split(":")[0]) == ("a.xml", "label file that names another image")


def test_coco_export_round_trips_boxes_and_ignore_regions(tmp_path):
    texts = {"boxes.csv": format_csv(["火 é\\1.jpg"]), "crowd.json": format_coco(["2.jpg"], iscrowd=1)}
    write_dataset(tmp_path, ["火 é/1.jpg", "火 é/2.jpg"], texts)
    content = to_coco(load_stills(str(tmp_path), split=False).samples)
    for name in texts:
        (tmp_path / name).unlink()
    (tmp_path / "export.json").write_text(json.dumps(content))
    samples = load_stills(str(tmp_path), split=False).samples
    assert [(each.boxes.tolist(), each.ignore_boxes.tolist()) for each in samples] == [
        ([BOX], []),
        ([], [BOX]),
    ]


def test_boxes_refer_to_the_image_after_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_dataset(tmp_path, ["a.jpg"], {"boxes.csv": CSV_HEADER + "a.jpg,40,60,fire,5,30,20,55"}, exif=exif)
    (sample,) = load_stills(str(tmp_path), split=False).samples
    assert sample.size == sample.load_image().shape[1::-1] == (40, 60)
    assert sample.boxes.tolist() == [[5, 30, 20, 55]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"b.csv": format_csv(["cam1/a.jpg"])}, "matches 0 images"),
        ({"b.csv": format_csv(["a.jpg"], label="feu")}, r"The labels are \['feu'\]"),
        ({"b.csv": format_csv(["a.jpg"]), "c.csv": format_csv(["a.jpg"], "smoke")}, "other labels in b.csv"),
        ({"b.csv": "name,x,y\n"}, "must name the columns"),
        ({"b.json": '[{"image": "a.jpg", "annotations": []}]'}, "not a COCO, Label Studio or Labelme file"),
        ({"cam2/a.txt": YOLO_ROW}, "need a data.yaml"),
        ({"cam2/a.txt": YOLO_ROW, "data.yaml": "names: fire"}, "must be a list"),
        ({"cam2/a.txt": YOLO_ROW, "data.yaml": "names: [fire]", "classes.txt": "smoke"}, "names differ"),
        ({"cam2/b.xml": format_voc()}, "0 images have its name"),
        ({"c.jpg": "text"}, "not a readable image"),
    ],
)
def test_invalid_directory_is_rejected(tmp_path, texts, message):
    write_dataset(tmp_path, ["cam2/a.jpg"], texts)
    with pytest.raises(HazardError, match=message):
        load_stills(str(tmp_path), split=False)


def test_split_directories_decide_between_images_of_one_name(tmp_path):
    for name in ("train2017", "valid", "Test"):
        write_dataset(
            tmp_path, [f"images/{name}/0.jpg"], {f"annotations/instances_{name}.json": format_coco(["0.jpg"])}
        )
    assert {sample.split: sample.name for sample in load_stills(str(tmp_path)).samples} == {
        "train": "images/train2017/0.jpg",
        "val": "images/valid/0.jpg",
        "test": "images/Test/0.jpg",
    }


@pytest.mark.parametrize("layout", ["coco", "yaml", "voc", "csv_column", "label_directories"])
def test_declared_split_is_honored(tmp_path, layout):
    expected = {f"{index}.jpg": SPLITS[index % 3] for index in range(9)}
    texts = {}
    for split in SPLITS:
        names = [name for name in expected if expected[name] == split]
        stems = [name.removesuffix(".jpg") for name in names]
        if layout == "coco":
            texts[f"annotations/fire_{split}.json"] = format_coco(names)
        elif layout == "yaml":
            texts["data.yaml"] = "names: [fire]\ntrain: train_v2.txt\nval: val_v2.txt\ntest: test_v2.txt"
            texts[f"{split}_v2.txt"] = "\n".join(f"./images/{name}" for name in names)
            texts |= {f"labels/{stem}.txt": YOLO_ROW for stem in stems}
        elif layout == "voc":
            texts[f"ImageSets/Main/{split}.txt"] = "\n".join(stems)
            texts |= {f"Annotations/{stem}.xml": format_voc() for stem in stems}
        elif layout == "csv_column":
            texts.setdefault("boxes.csv", f"split,{CSV_HEADER}")
            texts["boxes.csv"] += "".join(f"{split},{name},60,40,fire,6,4,30,20\n" for name in names)
        else:
            texts |= {f"labels/{split}/{stem}.txt": YOLO_ROW for stem in stems} | {"classes.txt": "fire"}
    write_dataset(tmp_path, [f"images/{name}" for name in expected], texts)
    dataset = load_stills(str(tmp_path))
    assert {sample.path.name: sample.split for sample in dataset.samples} == expected
    assert dataset.problems == []
    assert leaked_groups((sample.scene, sample.split) for sample in dataset.samples) == []


def test_train_and_val_directories_give_three_splits(tmp_path):
    names = [f"{split}/{index}.jpg" for split in ("train", "valid") for index in range(10)]
    write_dataset(tmp_path, names, {"boxes.csv": format_csv(names, label="feu")})
    dataset = load_stills(str(tmp_path), options=LoaderOptions(["Feu"]))
    assert [sample.split for sample in dataset.samples] == ["train"] * 8 + ["val"] * 2 + ["test"] * 10


@pytest.mark.parametrize("fire_scenes", list(combinations("abcdef", 3))[::4])
def test_boxes_of_other_classes_do_not_affect_the_split(tmp_path, fire_scenes):
    fire_names = [f"{scene}/0.jpg" for scene in fire_scenes]
    smoke_names = [f"{scene}/0.jpg" for scene in "abcdef" if scene not in fire_scenes]
    texts = {"fire.csv": format_csv(fire_names), "smoke.csv": format_csv(smoke_names, label="smoke")}
    write_dataset(tmp_path, fire_names + smoke_names, texts)
    samples = load_stills(str(tmp_path)).samples
    assert Counter(sample.split for sample in samples if sample.is_positive) == dict.fromkeys(SPLITS, 1)


def test_training_image_in_another_file_format_is_excluded_from_test(tmp_path):
    names = ["train/a.png", "val/b.png", "test/c.png", "test/d.bmp"]
    write_dataset(tmp_path, names, {"boxes.csv": format_csv(names)})
    with Image.open(tmp_path / "train/a.png") as image:
        image.save(tmp_path / "test/d.bmp")
    report = api.check("fire", tmp_path)
    assert (report["splits"], report["broken"]) == (dict.fromkeys(SPLITS, 1), [])
    (line,) = report["problems"]
    assert line.startswith("test/d.bmp: test image is also in train")


def test_check_lists_as_broken_what_training_rejects(tmp_path, run_cli):
    names = ["train/a.png", "val/b.png", "test/c.png"]
    write_dataset(tmp_path, names, {"boxes.csv": format_csv(names[:2])})
    with pytest.raises(HazardError, match="no fire box in test") as error:
        load_stills(str(tmp_path))
    result = run_cli("check", "fire", "--data", tmp_path, "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["broken"] == [str(error.value)]


def test_resampling_weights_a_scene_by_the_square_root_of_its_length(tmp_path):
    write_dataset(tmp_path, ["a.jpg"], {})
    (sample,) = load_stills(str(tmp_path), split=False).samples
    samples = [replace(sample, scene="long")] * 100 + [replace(sample, scene="short")] * 4
    assert Counter(each.scene for each in resample_by_scene(samples, 120)) == {"long": 100, "short": 20}


def test_public_dataset_is_split_by_scene_and_has_no_negatives(fire_dataset):
    dataset = load_stills(fire_dataset)
    assert [len(dataset.of(split)) for split in SPLITS] == [1350, 194, 398]
    assert all(sample.is_positive for sample in dataset.samples)
    assert dataset.count_problems() == {"image with no box: left out": 6, "box with no area: left out": 4}
    assert leaked_groups((sample.scene, sample.split) for sample in dataset.samples) == []
    assert leaked_groups((sample.scene, str(sample.in_frame_level_train_split)) for sample in dataset.samples)


def test_external_negatives_come_from_the_same_split(fire_dataset):
    datasets = [get_public_dataset(name) for name in NEGATIVE_DATASETS]
    splits = {each.directory / entry.file: entry.split for each in datasets for entry in each.read_manifest()}
    assert {splits[sample.load_image.args[0]] for sample in load_external_negatives("train", 50)} == {"train"}


def test_fire_photos_keeps_only_fire_boxes_and_the_manifest_split(fire_dataset):
    dataset = load_stills("fire-photos")
    assert [len(dataset.of(split)) for split in SPLITS] == [2666, 623, 694]
    assert sum(sample.is_positive for sample in dataset.samples) == 3256
    assert sum(sample.is_negative for sample in dataset.samples) == 727
    assert leaked_groups((sample.scene, sample.split) for sample in dataset.samples) == []


def test_hard_negatives_can_be_evaluated_but_not_trained_on(fire_dataset):
    samples = load_stills("hard-negatives", split=False).samples
    assert Counter(sample.split for sample in samples) == {"train": 910, "val": 226, "test": 264}
    assert all(sample.is_negative for sample in samples)
    with pytest.raises(HazardError, match="hard-negatives cannot be trained on by itself"):
        load_stills("hard-negatives")
