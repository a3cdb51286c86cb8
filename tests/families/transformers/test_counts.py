"""transformers' prompted models and detectors, against PyTorch's counter on real runs."""

import json
import socket

import pytest
import timm
import torch
import transformers
from helpers import detr_config, photo, torch_macs, write_coco
from hypothesis import given
from hypothesis import strategies as st
from tiny_transformers import DETR, letter_tokenizer, tiny_config, tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel

import d2flops
from d2flops.families.registry import adopt
from d2flops.families.transformers.tokenizing import Tokenizer

PROMPT = ["cat", "red fox"]
SHAPE = (64, 96)
PROCESSORS = {
    "grounding-dino": ("GroundingDinoProcessor", "GroundingDinoImageProcessor"),
    "mm-grounding-dino": ("GroundingDinoProcessor", "GroundingDinoImageProcessor"),
    "owlvit": ("OwlViTProcessor", "OwlViTImageProcessor"),
    "owlv2": ("Owlv2Processor", "Owlv2ImageProcessor"),
    "omdet-turbo": ("OmDetTurboProcessor", "DetrImageProcessor"),
}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    tried = []

    def refuse(*address, **_):
        tried.append(address)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not tried


@pytest.fixture
def data(tmp_path):
    return write_coco(tmp_path / "data", [(60, 90), (90, 60)])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def real_macs(model, **inputs):
    """PyTorch's count, with fused attention off, which its counter misses on the CPU."""
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch_macs(model.requires_grad_(False), **inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def config_only(kind, folder, **changes):
    tiny_config(kind, **changes).save_pretrained(folder)
    return f"hf:{folder}"


def with_processor(kind, folder):
    model, (whole, for_images) = tiny_model(kind), PROCESSORS[kind]
    side = 48 if "owl" in kind else 64
    size = {"shortest_edge": 64, "longest_edge": 96} if "dino" in kind else None
    images = getattr(transformers, for_images)(size=size or {"height": side, "width": side})
    processor = getattr(transformers, whole)(
        images, letter_tokenizer(kind, folder.parent / "words")
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def notes(report):
    return " ".join(report.to_dict()["notes"])


def part_macs(report):
    return {name: part["macs"] for name, part in report.to_dict()["parts"].items()}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_folder_is_counted_as_its_own_processor_runs_it(kind, folder, data):
    model, processor = with_processor(kind, folder)
    text = "cat. red fox." if "dino" in kind else [PROMPT]
    inputs = processor(images=photo((60, 90)), text=text, return_tensors="pt")
    if kind == "omdet-turbo":
        inputs.pop("pixel_mask", None)
    expected = real_macs(model, **inputs)
    loaded = type(model).from_pretrained(folder)
    for source, mode in ((f"hf:{folder}", "measured"), (loaded, "capacity")):
        report = d2flops.count(source, data, num_inputs=1, estimate=False, mode=mode, prompt=PROMPT)
        assert (report.macs.mean, report.uncounted) == (expected, {})
        assert "estimate" not in notes(report) and "resizing" not in report.to_dict()["method"]
        assert list(part_macs(report)) == [
            part
            for part in ("backbone", "neck", "head", "text_encoder")
            if part != "neck" or "owl" not in kind
        ]


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


def point():
    return {"input_points": torch.rand(1, 1, 1, 2)}


#: The side that the config fixes, and the other inputs for the one class of `data`.
BY_HAND = {
    "owlvit": (48, {"input_ids": ones(1, 16)}),
    "owlv2": (48, {"input_ids": ones(1, 16)}),
    "oneformer": (None, {"task_inputs": ones(1, 77)}),
    "sam": (64, point()),
    "sam_hq": (64, point()),
    "sam2": (128, point()),
    "sam3": (56, {"input_ids": ones(1, 32), "attention_mask": ones(1, 32)}),
    "yolos": (None, {}),
    "eomt": (48, {}),
    "rf_detr": (84, {}),  # 70, rounded up to two windows of 14-pixel patches
}


@pytest.mark.parametrize("kind", BY_HAND)
def test_a_config_alone_gives_an_exact_count_at_a_size_that_fits(kind, folder, data):
    name, model, (side, inputs) = config_only(kind, folder), tiny_model(kind), BY_HAND[kind]
    shape = None if side else SHAPE
    expected = real_macs(model, pixel_values=torch.rand(1, 3, *(shape or (side, side))), **inputs)
    for source, mode in ((name, "capacity"), (model, "measured")):
        report = d2flops.count(source, data, shape=shape, mode=mode)
        assert (report.macs.min, report.macs.max, report.uncounted) == (expected, expected, {})
        parts = part_macs(report)
        assert "other" not in parts and parts["backbone"] and parts["head"]
        assert ("text_encoder" in parts) == bool({"input_ids", "task_inputs"} & inputs.keys())
        assert "estimate" not in notes(report) and not report.to_dict()["unknown_branches"]


def test_the_parts_of_sam_and_its_prompt(folder):
    report, model = d2flops.count(config_only("sam", folder), num_inputs=1), tiny_model("sam")
    encoder = real_macs(model.vision_encoder, pixel_values=torch.rand(1, 3, 64, 64))
    neck = 4 * 4 * (16 * 32 + 32 * 32 * 9)  # a 1x1 and a 3x3 convolution, on 4x4 patches
    assert (part_macs(report)["backbone"], part_macs(report)["neck"]) == (encoder - neck, neck)
    assert "one point" in report.to_dict()["method"]["prompt"]
    assert "64x64" in report.to_dict()["method"]["resizing"]


def test_the_text_encoder_of_owl_by_arithmetic(folder):
    report = d2flops.count(config_only("owlvit", folder), num_inputs=1, prompt=PROMPT)
    layer = 16 * (4 * 16 * 16 + 2 * 16 * 24) + 2 * 16 * 16 * 16  # 16 tokens, each 16 wide
    assert part_macs(report)["text_encoder"] == 2 * (layer + 16 * 16)


def test_without_a_tokenizer_the_tokens_are_called_an_estimate(folder):
    report = d2flops.count(config_only("grounding-dino", folder), shape=SHAPE, prompt=PROMPT)
    ids = torch.tensor([[101, 7, 1012, 8, 9, 1012, 102]])
    inputs = {"pixel_values": torch.rand(1, 3, *SHAPE), "input_ids": ids}
    assert report.macs.mean == real_macs(tiny_model("grounding-dino"), **inputs)
    assert "7 tokens are an estimate" in notes(report)


def test_a_prompt_is_never_cut_silently(cli, folder, tmp_path):
    with_processor("grounding-dino", folder)
    assert cli("analyze", f"hf:{folder}", "--prompt", "x" * 30).is_refusal(
        "33 tokens", "at most 32", "--prompt"
    )
    with_processor("owlvit", owl := tmp_path / "owl")
    fits, cut = (d2flops.count(f"hf:{owl}", num_inputs=1, prompt="x" * n) for n in (14, 15))
    assert not notes(fits) and "reads 16 tokens" in notes(cut)


@given(st.lists(st.text(max_size=40), min_size=1, max_size=4), st.integers(2, 20))
def test_estimated_tokens_fit_the_model_and_keep_their_end(texts, length):
    ids, mask, lengths = Tokenizer(None, vocabulary=50).encode(texts, length)
    assert ids.shape == (len(texts), length) and 0 <= ids.min() and ids.max() == 49
    assert mask.sum(1).tolist() == [min(count, length) for count in lengths]
    assert torch.equal(ids.argmax(1), mask.sum(1) - 1)  # where CLIP looks for the end


def test_omdets_cache_changes_no_figure_and_is_left_as_it_was(folder, data):
    _, processor = with_processor("omdet-turbo", folder)
    model = transformers.OmDetTurboForObjectDetection.from_pretrained(folder)
    inputs = processor(images=photo((60, 90)), text=[PROMPT], return_tensors="pt")
    cold = real_macs(model, **inputs)
    assert real_macs(model, **inputs) < cold
    cache, held = model.language_cache_class, list(model.language_cache_class.cache)
    report = d2flops.count(model, data, mode="measured", prompt=PROMPT)
    assert report.macs.min == report.macs.max == cold and "caches" in notes(report)
    assert model.language_cache_class is cache and list(cache.cache) == held and len(held) == 2


@pytest.mark.parametrize("mode", ["capacity", "measured"])
def test_sam3_encodes_the_image_once_for_all_texts(mode):
    model, pixels = tiny_model("sam3"), torch.rand(1, 3, 56, 56)
    image = real_macs(model.vision_encoder, pixel_values=pixels)
    one_text = real_macs(model, pixel_values=pixels, **BY_HAND["sam3"][1]) - image
    report = d2flops.count(model, num_inputs=1, mode=mode, estimate=False, prompt=["a", "b", "c"])
    assert report.macs.mean == image + 3 * one_text
    assert not model.vision_encoder._forward_hooks and not model.vision_encoder._forward_pre_hooks


@pytest.mark.parametrize("kind", [*BY_HAND, "grounding-dino", "omdet-turbo"])
def test_each_image_of_a_batch_gets_the_prompt(kind):
    model, (side, _) = tiny_model(kind), BY_HAND.get(kind, (None, None))
    shape = None if side or kind == "omdet-turbo" else SHAPE
    prompt = PROMPT if adopt(model).takes_prompt else None
    one, two = (
        d2flops.count(model, shape=shape, prompt=prompt, num_inputs=1, batch_size=images)
        for images in (1, 2)
    )
    assert part_macs(two)["backbone"] == 2 * part_macs(one)["backbone"]
    assert two.macs.mean == pytest.approx(2 * one.macs.mean, rel=0.02)  # some share a table


def test_every_crop_of_eomts_processor_is_counted(folder, data):
    (model := tiny_model("eomt")).attn_mask_probs.zero_()  # as after training
    size = {"shortest_edge": 48, "longest_edge": None}
    processor = transformers.EomtImageProcessor(size=size, do_split_image=True)
    for saved in (model, processor):
        saved.save_pretrained(folder)
    crops = processor(images=photo((60, 90)), return_tensors="pt")["pixel_values"]
    for mode in ("capacity", "measured"):
        report = d2flops.count(f"hf:{folder}", data, mode=mode)
        assert len(crops) == 2 and report.macs.mean == real_macs(model, pixel_values=crops)
    assert d2flops.count(f"hf:{folder}", data, training=True).macs.mean > 2 * report.macs.mean


def test_sizes_that_a_model_cannot_take(cli, folder, tmp_path):
    sam = config_only("sam", folder)
    assert cli("analyze", sam, "--shape=64x96").is_refusal("64x96", "64x64", "--shape")
    transformers.SamImageProcessor().save_pretrained(folder)  # for 1024x1024
    larger = ["--set=vision_config.image_size=96", "--set=prompt_encoder_config.image_size=96"]
    larger.append("--set=prompt_encoder_config.image_embedding_size=6")
    assert cli("analyze", sam, "-n1", *larger, "--format=json").json["input_sizes"] == {"96x96": 1}
    assert cli("analyze", sam, "--set=vision_config.imagesize=9").is_refusal("'image_size'")
    assert cli("analyze", config_only("rf_detr", tmp_path), "--shape=70x70").is_refusal("of 28")


def never_trained(model, **inputs):
    model.train()(**inputs).loss.backward()
    return {name for name, p in model.named_parameters() if p.requires_grad and p.grad is None}


def test_grounding_dino_trains_on_the_prompts_classes(folder, data):
    model, processor = with_processor("grounding-dino", folder)
    inputs = processor(images=photo((60, 90)), text="cat. red fox.", return_tensors="pt")
    labels = [{"class_labels": ones(1), "boxes": torch.full((1, 4), 0.5)}]
    if model(**inputs, labels=labels).loss.isfinite():
        diagnosis = d2flops.diagnose_parameters(f"hf:{folder}", shape=SHAPE, prompt=PROMPT)
        assert set(diagnosis.breaks_ddp) == never_trained(model, **inputs, labels=labels)
    else:  # as in transformers 4.40
        with pytest.raises(d2flops.Error, match="not finite"):
            d2flops.diagnose_parameters(f"hf:{folder}", shape=SHAPE, prompt=PROMPT)
    capacity, measured = (
        d2flops.count(model, data, num_inputs=1, training=True, mode=mode)
        for mode in ("capacity", "measured")
    )
    assert capacity.macs.mean == measured.macs.mean and not measured.uncounted


def test_oneformer_trains_its_text_encoder(folder, data):
    name = config_only("oneformer", folder, is_training=True)
    missed = never_trained(
        tiny_model("oneformer", is_training=True),
        pixel_values=torch.rand(1, 3, *SHAPE),
        task_inputs=ones(1, 77),
        text_inputs=ones(1, 4, 77),
        mask_labels=[torch.ones(1, *SHAPE)],
        class_labels=[ones(1)],
    )
    diagnosis = d2flops.diagnose_parameters(name, shape=SHAPE, prompt="instance")
    assert set(diagnosis.breaks_ddp) == missed
    assert not [name for name in diagnosis.reasons if "text_projector" in name]
    report = d2flops.count(name, shape=SHAPE, prompt="cat")
    assert "is_training is true" in notes(report) and "the task is panoptic" in notes(report)


def test_oneformers_processor_fetches_no_class_names(folder, data):
    name = config_only("oneformer", folder)
    published = {
        "image_processor_type": "OneFormerImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 96},
        "repo_path": "shi-labs/oneformer_demo",
        "class_info_file": "coco_panoptic.json",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(published))
    assert d2flops.count(name, data, num_inputs=1).to_dict()["input_sizes"] == {"64x96": 1}


@pytest.mark.parametrize("kind", ["owlvit", "omdet-turbo", "sam"])
def test_a_model_without_a_loss_says_so(kind, folder):
    name = config_only(kind, folder)
    assert "no loss" in notes(d2flops.count(name, num_inputs=1, training=True))
    diagnosis = d2flops.diagnose_parameters(name, num_inputs=1).to_dict()
    assert "no loss" in " ".join(diagnosis["notes"])


def test_detr_for_segmentation_trains_its_mask_head():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    model = transformers.DetrForSegmentation(detr_config(backbone, **DETR | {"d_model": 128}))
    report = d2flops.count(model, shape=SHAPE, training=True, mode="measured").to_dict()
    assert list(report["parts"]) == ["backbone", "neck", "head"] and not report["notes"]
    assert not [
        n for n in d2flops.diagnose_parameters(model, shape=SHAPE).breaks_ddp if "mask" in n
    ]


def test_a_subclass_keeps_its_family_and_shows_what_it_added():
    class Ours(transformers.OwlViTForObjectDetection):
        def __init__(self, config):
            super().__init__(config)
            self.colours = torch.nn.Conv2d(3, 3, 1)

        def forward(self, pixel_values, **others):
            return super().forward(pixel_values=self.colours(pixel_values), **others)

    theirs, ours = (
        part_macs(d2flops.count(model, num_inputs=1))
        for model in (tiny_model("owlvit"), Ours(tiny_config("owlvit")))
    )
    assert ours == theirs | {"other": 48 * 48 * 9}


def test_a_detector_keeps_its_parts_inside_a_wrapper():
    class Trainer(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.net = model

        def forward(self, pixels):
            return self.net(pixel_values=pixels, input_ids=ones(1, 16))

    model = tiny_model("owlvit")
    wrapped = d2flops.analyze(Trainer(model), torch.rand(1, 3, 48, 48))
    assert part_macs(wrapped) == part_macs(d2flops.count(model, num_inputs=1, prompt="cat"))


def test_a_stray_size_in_a_config_is_not_the_models(folder, data):
    detr_config(transformers.ResNetConfig(depths=[1] * 4), image_size=32, **DETR).save_pretrained(
        folder
    )
    assert d2flops.count(f"hf:{folder}", data, num_inputs=1).to_dict()["input_sizes"] == {
        "800x1200": 1
    }


def test_a_mapper_may_leave_the_text_to_us(data):
    def pixels(record):
        return {"pixel_values": torch.rand(3, 48, 48)}

    def with_text(record):
        return pixels(record) | {"input_ids": ones(3, 16), "pixel_values": torch.rand(1, 3, 48, 48)}

    model = tiny_model("owlvit")
    plain, ours, theirs = (
        d2flops.count(d2flops.Model(model, mapper=mapper), data, prompt=PROMPT)
        for mapper in (None, pixels, with_text)
    )
    assert plain.macs.mean == ours.macs.mean < theirs.macs.mean
    assert "text of its own" in notes(theirs) and not notes(ours)


@pytest.mark.parametrize(
    "backbone",
    [
        {"backbone": "resnet10t", "use_timm_backbone": True, "use_pretrained_backbone": True},
        {"backbone": "resnet10t", "use_timm_backbone": True, "backbone_kwargs": {"in_chans": 3}},
        {"backbone": "nobody/backbone", "use_timm_backbone": False},
    ],
)
def test_a_named_backbone_is_not_fetched(cli, folder, backbone):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "detr", **DETR, **backbone}))
    done = cli("analyze", f"hf:{folder}", "--shape=32x32", "--format=json")
    if "/" in backbone["backbone"]:
        assert done.is_refusal("nobody/backbone", "backbone_config")
    else:
        assert any("layer4" in name for name in json.dumps(done.json["modules"]).split())


def test_overriding_the_backbone_changes_it_or_is_refused(cli, folder):
    def backbone_macs(*flags):
        done = cli("analyze", folder, "--shape=64x64", "--format=json", *flags)
        return done.json["parts"]["backbone"]["macs"]

    def save(**backbone):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "detr", **DETR, **backbone}))

    def by_timm(name, **arguments):
        network = timm.create_model(name, features_only=True, **arguments)
        return torch_macs(network.eval(), torch.rand(1, 3, 64, 64))

    save(backbone="resnet10t", use_timm_backbone=True, dilation=False)
    assert backbone_macs("--set=backbone=resnet18") == by_timm("resnet18")
    assert backbone_macs("--set=dilation=True") == by_timm("resnet10t", output_stride=16)
    no_timm = {"use_timm_backbone": False, "backbone": None, "use_pretrained_backbone": False}
    save(backbone_config={"model_type": "resnet"}, **no_timm)
    assert cli("analyze", folder, "--set=dilation=True").is_refusal("dilation", "backbone_config")
