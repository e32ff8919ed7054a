import numpy as np

from hazardnb.coal.captions import classify_by_caption, draw_caption, read_original_frames
from hazardnb.coal.chapter import COAL
from hazardnb.coal.task import CoalTask
from hazardnb.segmentation.boxes import erase_rectangles


def erase_text(images):
    return np.array([erase_rectangles(image, COAL.text_regions["coal-belt"]) for image in images])


def test_caption_reveals_the_label_until_it_is_erased():
    labels = np.array([True, False, True])
    background = np.full((320, 320, 3), 60, np.uint8)
    images = np.array([draw_caption(background, "ALARM" if label else "normal") for label in labels])
    assert classify_by_caption(images, labels, images).tolist() == [True, False, True]
    erased_images = erase_text(images)
    assert np.array_equal(erased_images[0], erased_images[1])
    assert classify_by_caption(erased_images, labels, erased_images).all()


def test_coal_belt_captions_reveal_objects_as_the_notebook_states(coal_dataset):
    dataset = COAL.load("coal-belt")
    train_images, train_labels = read_original_frames(dataset, "train")
    images, labels = read_original_frames(dataset, "val", "test")
    accuracy = (classify_by_caption(train_images, train_labels, images) == labels).mean()
    assert (len(labels), round(100 * accuracy), round(100 * labels.mean())) == (256, 92, 61)


def test_coal_belt_samples_have_the_publishers_boxes_and_no_text(coal_dataset):
    dataset = COAL.load("coal-belt")
    counts = {}
    for split in ("train", "val", "test"):
        samples = [entry.read() for entry in dataset.get_split(split)]
        counts[split] = (len(samples), sum(len(sample.boxes) for sample in samples))
        # The scenes are gray, and the text is yellow.
        assert (
            max((sample.picture[..., 1].astype(int) - sample.picture[..., 2]).max() for sample in samples)
            <= 20
        )
    assert counts == {"train": (336, 449), "val": (101, 53), "test": (155, 150)}


def test_task_scores_coal_belt_against_boxes_only(coal_dataset):
    task = CoalTask.load(COAL.load("coal-belt"), COAL.size("quick")).create_subset(2)
    logits = {
        split: np.where(task.splits[split]["instance_map"] > 0, 9, -9).astype(np.float32)
        for split in ("val", "test")
    }
    scores = task.score_logits(logits)
    assert scores["object_f_score"] == scores["val_object_f_score"] == scores["crf/0/object_f_score"] == 1
    assert not [name for name in scores if "iou" in name]
    whole_frame_scores = task.score_logits(
        {split: np.full_like(values, 9) for split, values in logits.items()}
    )
    assert (whole_frame_scores["found/all"], whole_frame_scores["false_objects"]) == (0, 1)
