"""Pictures, given and synthetic."""

import numpy as np
import pytest
from PIL import Image
from support.onnx_models import build
from support.workloads import first_feeds, passing, saved

import narrowcast

ANY_SIZE = "float[b,3,h,w] pixel_values"
PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "photos/a.PNG")
    (tmp_path / "photos/labels.txt").write_text("a cat")
    return tmp_path / "photos"


def test_a_picture_is_cropped_and_normalised_and_its_labels_are_passed_over(tmp_path, photo):
    settings = {"do_resize": False, "crop_size": 20, "image_mean": [0, 0.5, 1], "image_std": 0.25}
    [feeds] = first_feeds(saved(tmp_path, passing(ANY_SIZE), preprocessor_config=settings), photo)
    wanted = (PIXELS[5:25, 10:30] / 255 - [0, 0.5, 1]) * 4
    assert np.allclose(feeds["pixel_values"][0].transpose(1, 2, 0), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": {"height": 10, "width": 12}}, (10, 12)),
        ({"size": 16}, (16, 16)),
        ({"size": {"shortest_edge": 60}}, (60, 80)),
        ({"size": {"shortest_edge": 60, "longest_edge": 60}}, (45, 60)),
        ({"size": 28, "crop_pct": 0.875, "feature_extractor_type": "ConvNext"}, (28, 28)),
        ({"size": {"longest_edge": 20}, "do_pad": True, "pad_size": 24}, (24, 24)),
    ],
)
def test_sizes_follow_the_settings(tmp_path, photo, settings, size):
    model = passing(f"{ANY_SIZE}, int64[b,y,x] pixel_mask")
    path = saved(tmp_path, model, preprocessor_config=settings | {"do_resize": True})
    [feeds] = first_feeds(path, photo)
    assert feeds["pixel_values"].shape[2:] == feeds["pixel_mask"].shape[1:] == size


FOLLOWED = """Beit Bit Blip CLIP Chameleon ConvNext DPT DeiT Detr EfficientNet Gemma3 GroundingDino
    Levit Mask2Former MobileNetV2 MobileViT OwlViT PoolFormer RTDetr Sam Segformer Siglip
    SuperPoint Swin2SR TextNet ViT Yolos"""
# A processor, and settings that differ from its defaults.
CHANGED = [
    ("ConvNext", {"size": {"shortest_edge": 56}}),
    ("DPT", {"keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ("CLIP", {"size": {"shortest_edge": 20}, "crop_size": {"height": 25, "width": 30}}),
    ("RTDetr", {"size": {"max_height": 50, "max_width": 60}}),
    (
        "Detr",
        {
            "size": {"shortest_edge": 50, "longest_edge": 60},
            "pad_size": {"height": 64, "width": 64},
        },
    ),
    ("ViT", {"do_rescale": False, "do_resize": False}),
    ("LayoutLMv2", {"apply_ocr": False}),
]


@pytest.mark.parametrize(("kind", "changes"), [(kind, {}) for kind in FOLLOWED.split()] + CHANGED)
def test_preparation_is_that_of_transformers(tmp_path, kind, changes):
    process = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")(**changes)
    process.save_pretrained(tmp_path)
    pictures = {"wide.png": PIXELS, "tall.png": PIXELS[:, :13]}
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(tmp_path / name)
    path = saved(tmp_path, passing(ANY_SIZE))
    found = first_feeds(path, *(tmp_path / name for name in pictures))
    for feeds, pixels in zip(found, pictures.values(), strict=True):
        wanted = process(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(feeds["pixel_values"], wanted, atol=1e-4)


@pytest.mark.parametrize("kind", ["Donut", "Janus", "LlavaNext", "Owlv2", "Perceiver", "Qwen2VL"])
def test_a_processor_with_steps_of_its_own_is_refused(tmp_path, photo, kind):
    process = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")()
    process.save_pretrained(tmp_path)
    with pytest.raises(narrowcast.InputError, match="is not supported"):
        first_feeds(saved(tmp_path, passing(ANY_SIZE)), photo)


def test_a_model_that_scales_its_pictures_needs_no_settings(photo):
    dividing = build("g (float[b,h,w,3] x) => (float[b,h,w,3] y) { y = Div(x, k) }", k=255.0)
    for model in (dividing, passing("uint8[b,h,w,3] x")):
        assert np.array_equal(first_feeds(model, photo)[0]["x"][0], PIXELS)
        assert all(feeds["x"].max() == 255 for feeds in first_feeds(model))


def test_synthetic_pictures_have_the_stated_size_and_levels(tmp_path):
    settings = {"size": 56, "image_mean": 0.5, "image_std": 0.1}
    for feeds in first_feeds(saved(tmp_path, passing(ANY_SIZE), preprocessor_config=settings)):
        assert feeds["pixel_values"].shape == (1, 3, 56, 56)
        assert 4.5 < np.abs(feeds["pixel_values"]).max() <= 5.001


def test_a_mask_for_inpainting_covers_part_of_the_picture():
    feeds = first_feeds(passing("float[b,3,h,w] image, float[b,1,h,w] mask"))[0]
    assert feeds["mask"].shape[2:] == feeds["image"].shape[2:] and feeds["mask"].mean() == 0.5


def test_synthetic_pictures_hold_flat_areas_and_print():
    pictures = [feeds["x"][0].mean(0) for feeds in first_feeds(passing("float[1,3,320,320] x"))]
    steps = np.abs(np.diff(pictures[2])) / np.ptp(pictures[2])
    assert np.median(steps) < 0.02 and (steps[42] > 0.2).sum() > 20
    [line] = first_feeds(passing("float[1,1,32,256] x"))[0]["x"][0]
    assert line[2].std() < line[16].std() / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"put its preprocessor_config\.json in .* `narrowcast image`"),
        ({"do_resize": True, "size": "large"}, "cannot be followed"),
        ({"do_resize": True, "size": 10**6}, "a side must be"),
        ({"do_resize": True, "do_image_splitting": True}, "'do_image_splitting' is not supported"),
    ],
)
def test_what_is_missing_is_named(tmp_path, photo, settings, message):
    path = saved(tmp_path, passing(ANY_SIZE), preprocessor_config=settings)
    with pytest.raises(narrowcast.InputError, match=message):
        first_feeds(path, photo)
    assert first_feeds(path)
