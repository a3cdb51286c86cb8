"""Flattening, `TracingAdapter` and the fvcore subclasses."""

import json
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import fvcore.nn
import pytest
import torch
from counting_cases import Net, conv, lin
from helpers import detectron2_model, image_inputs, python, training_inputs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops
from d2flops import FlopCountAnalysis, TracingAdapter, flatten_to_tuple

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Holder:
    value: object


structures = st.recursive(
    st.integers() | st.text(max_size=2) | st.none(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Holder, inner),
        st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(OrderedDict),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(lambda d: defaultdict(list, d)),
    ),
    max_leaves=10,
)


@given(structures)
def test_round_trip(value):
    leaves, schema = flatten_to_tuple(value)
    assert all(isinstance(leaf, int | str | None) for leaf in leaves)
    assert repr(schema(leaves)) == repr(value)
    assert flatten_to_tuple(schema(leaves))[1] == schema


def test_keys_are_sorted_and_a_dict_may_come_twice():
    twice = {"b": 1, "a": 2}
    assert flatten_to_tuple([twice, twice])[0] == (2, 1, 2, 1)
    assert flatten_to_tuple(twice)[1] == flatten_to_tuple({"a": 0, "b": 0})[1]


def test_library_containers():
    from torchvision.models.detection.image_list import ImageList
    from transformers.modeling_outputs import BaseModelOutput

    x = torch.ones(1, 3, 4, 4)
    leaves, schema = flatten_to_tuple([BaseModelOutput(x, attentions=(x,)), ImageList(x, [(3, 4)])])
    output, images = schema(leaves)
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    assert isinstance(output, BaseModelOutput) and output[0] is x and output.hidden_states is None
    assert images.tensors is x and images.image_sizes == [(3, 4)]


@pytest.mark.detectron2
def test_detectron2s_structures():
    from detectron2 import structures as s

    fields = {
        "a": s.Boxes(torch.rand(1, 4)),
        "b": s.RotatedBoxes(torch.rand(1, 5)),
        "c": s.BitMasks(torch.ones(1, 2, 2)),
        "d": s.ROIMasks(torch.rand(1, 2, 2)),
        "e": s.Keypoints(torch.rand(1, 2, 3)),
        "f": s.PolygonMasks([[[0, 0, 1, 1, 0, 1]]]),
    }
    leaves, schema = flatten_to_tuple(
        (s.Instances((5, 6), **fields), s.ImageList(torch.ones(1, 3, 8, 8), [(5, 6)]))
    )
    assert leaves[0] is fields["a"].tensor and leaves[6].tolist() == [5, 6]
    instances, images = rebuilt = schema(leaves)
    assert [type(field) for field in instances.get_fields().values()] == list(
        map(type, fields.values())
    )
    assert all(map(torch.equal, flatten_to_tuple(rebuilt)[0], leaves))
    assert images.image_sizes == [(5, 6)]


def test_a_registered_type():
    class Tagged:
        def __init__(self, data, tag):
            self.data, self.tag = data, tag

    model, inputs = (
        Net(lambda m, t: Tagged(m.fc(t.data), t.tag), fc=lin(4, 5)),
        Tagged(torch.ones(1, 4), "a"),
    )
    assert FlopCountAnalysis(model, inputs).total() == 20  # unregistered, it is still no zero
    d2flops.register_type(
        Tagged, lambda t: ([t.data], t.tag), lambda parts, tag: Tagged(parts[0], tag)
    )
    adapter = TracingAdapter(model, inputs)
    output = adapter(*adapter.flattened_inputs)
    assert adapter.outputs_schema(output).tag == "a"


def test_errors_name_the_field():
    with pytest.raises(ValueError, match=r"inputs\[0\]\[0\]\['meta'\]\.second is a str"):
        TracingAdapter(nn.Identity(), [{"image": torch.ones(1), "meta": Pair(torch.ones(1), "a")}])
    with pytest.raises(ValueError, match=r"outputs\['name'\] is a str"):
        TracingAdapter(Net(lambda m, x: {"name": "a", "x": x}), torch.ones(1))(torch.ones(1))
    loop = []
    loop.append(loop)
    with pytest.raises(d2flops.Error, match="contains itself"):
        flatten_to_tuple(loop)


@pytest.mark.detectron2
def test_a_traced_mask_rcnn_gives_the_eager_outputs():
    model = detectron2_model("mask_rcnn_small.yaml", MODEL__ROI_HEADS__SCORE_THRESH_TEST=0)

    def infer(model, inputs):
        return model.inference(inputs, do_postprocess=False)

    first, second = image_inputs(96, 128), image_inputs(128, 160)
    for function, inputs in [(None, first), (infer, second)]:
        adapter = TracingAdapter(model, first, function)
        traced = torch.jit.trace(adapter, adapter.flattened_inputs)
        rebuilt = adapter.outputs_schema(traced(inputs[0]["image"]))
        with torch.no_grad():
            eager = function(model, inputs) if function else model(inputs)
        (ours, schema), (theirs, eager_schema) = flatten_to_tuple(rebuilt), flatten_to_tuple(eager)
        assert schema == eager_schema and len(theirs[0]) > 0
        torch.testing.assert_close(ours, theirs)


@pytest.mark.detectron2
@pytest.mark.parametrize("config", ["mask_rcnn_small.yaml", "retinanet_small.yaml"])
def test_detections_operators_raise_no_warning(config, caplog):
    model = detectron2_model(config)
    for analysis in (FlopCountAnalysis, d2flops.ActivationCountAnalysis):
        assert not analysis(model, image_inputs(96, 128) + image_inputs(64, 64)).unsupported_ops()
    assert "no output" not in caplog.text
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    assert d2flops.find_unused_parameters(model.train(), training_inputs()) == frozen


def small_model():
    return nn.Sequential(conv(3, 4, 1), nn.BatchNorm2d(4)), torch.ones(2, 3, 2, 2)


def test_it_is_an_fvcore_analysis():
    model, x = small_model()
    flops = FlopCountAnalysis(nn.DataParallel(model), x)
    assert isinstance(flops, fvcore.nn.FlopCountAnalysis)
    assert flops.by_module() == {"": 96 + 160, "model": 96 + 160, "model.0": 96, "model.1": 5 * 32}
    assert "96" in fvcore.nn.flop_count_table(
        flops, activations=d2flops.ActivationCountAnalysis(model, x)
    )
    assert "96" in fvcore.nn.flop_count_str(flops)
    assert d2flops.flop_count_operators(model, x) == {"conv": 96e-9, "batch_norm": 2 * 32 / 1e9}


def test_handles_and_copies():
    model, x = small_model()
    flops = FlopCountAnalysis(model, x).set_op_handle(
        "aten::_convolution",
        lambda inputs, outputs: sum(outputs[0].type().sizes()),
        "aten::batch_norm",
        None,
    )
    twin = flops.copy(new_inputs=torch.ones(7, 3, 2, 2))
    assert type(twin) is FlopCountAnalysis
    assert (flops.by_operator(), twin.total()) == ({"_convolution": 2 + 4 + 2 + 2}, 7 + 4 + 2 + 2)
    assert twin.clear_op_handles().total() == 0
    handles = {"aten::batch_norm": lambda inputs, outputs: {"norm": 10**6}}
    assert d2flops.activation_count_operators(model, x, supported_ops=handles) == {
        "conv": 32e-6,
        "norm": 1,
    }


def test_the_parameter_table_is_indented():
    lines = d2flops.parameter_count_table(
        nn.Sequential(nn.Sequential(lin(40, 50))), max_depth=3
    ).splitlines()
    cells = [[cell.rstrip() for cell in line.split("|")[1:3]] for line in lines[2:]]
    assert cells == [
        [" model", " 2.0K"],
        ["  0", "  2.0K"],
        ["   0.0", "   2.0K"],
        ["    0.0.weight", "    (50, 40)"],
    ]


@pytest.mark.detectron2
@given(structures)
def test_a_schema_survives_detectron2s_json(value):
    from detectron2.config.instantiate import dump_dataclass, instantiate

    leaves, schema = flatten_to_tuple(value)
    loaded = instantiate(json.loads(json.dumps(dump_dataclass(schema))))
    assert loaded == schema and repr(loaded(leaves)) == repr(value)


@pytest.mark.detectron2
def test_another_process_rebuilds_an_adapters_outputs(tmp_path):
    from detectron2.config.instantiate import dump_dataclass

    adapter = TracingAdapter(detectron2_model("mask_rcnn_small.yaml"), image_inputs(64, 64))
    torch.save(adapter(*adapter.flattened_inputs), tmp_path / "outputs.pt")
    (tmp_path / "schema.json").write_text(json.dumps(dump_dataclass(adapter.outputs_schema)))
    script = """
import json, torch
from detectron2.config import instantiate
schema = instantiate(json.load(open("schema.json")))
found = schema(torch.load("outputs.pt"))[0]["instances"]
print(found.image_size.tolist(), type(found.pred_boxes).__name__)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "[64, 64] Boxes\n", done.stderr


def test_a_dataclass_keeps_attributes_that_are_not_fields():
    holder = Holder(torch.ones(1))
    vars(holder).update(stride=8, cached=torch.zeros(1))
    leaves, schema = flatten_to_tuple(holder)
    assert len(leaves) == 1 and vars(schema(leaves)) == {"value": leaves[0], "stride": 8}


def test_dropped_work_is_not_called_uncalled(caplog):
    model = Net(lambda m, x: (m.aux(x), m.fc(x))[1], fc=lin(4, 5), aux=lin(4, 6), idle=lin(4, 7))
    flops = FlopCountAnalysis(model, torch.ones(1, 4))
    assert (flops.total(), flops.uncalled_modules()) == (20, {"model.idle"})
    (dropped,) = (record.message for record in caplog.records if "no output" in record.message)
    assert dropped.endswith("\nmodel.aux")
