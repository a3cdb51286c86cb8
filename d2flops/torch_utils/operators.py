"""What a torch operator's schema, tags and name say about it, and pricing a call of it."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch

from d2flops.costs import FORMULAS, Cost, Formula, Record, Shape, Unpriceable
from d2flops.costs.free import is_free, is_free_composite
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import SCALARS, tensors_in

#: An index of one of these types is a mask, and not a list of positions.
MASK_TYPES = (torch.bool, torch.uint8)
_FREE_TAGS = {
    getattr(torch.Tag, tag, None) for tag in ("pointwise", "reduction", "inplace_view", "view_copy")
}
_ALLOCATION = re.compile(r"aten::(new_\w+|\w+_like|empty\w*|zeros|_new_zeros_with\w+)")
_ALIAS = re.compile(r"aten::(_unsafe_view|unsafe_split\w*|sym_\w+|is_\w+)|(prim|profiler)::\w+")
_COPY = re.compile(r"aten::(clone|_to_copy|copy_|lift_fresh_copy)")
_PAD_OR_RESIZE = re.compile(r"aten::(constant_pad_nd|\w+_pad2d|_?upsample_\w+2d(_aa)?)")
_NMS = re.compile(r"\w+::(batched_)?nms(_rotated)?|autograd::NMSop")


def allocates(name: str) -> bool:
    """Whether the operator makes a tensor, and uses no argument for more than its shape."""
    return _ALLOCATION.fullmatch(name) is not None


def is_nms(name: str) -> bool:
    """Whether the operator takes boxes and returns the indices of those that it keeps."""
    return _NMS.fullmatch(name) is not None


def is_named_like_nms(name: str) -> bool:
    """Whether it is a variant of NMS, such as soft-NMS, which may return boxes and scores."""
    return re.search(r"NMS|Nms|(::|_)nms", name) is not None


class Operator:
    """The facts about one overload, such as `aten.add.Tensor`. Get it from `operator_of`."""

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        schema = private.schema(overload)
        self.name: str = schema.name if schema else f"higher_order::{overload.name()}"
        self.arguments = list(schema.arguments) if schema else []
        tags = set(getattr(overload, "tags", ()))
        #: It has no kernel of its own, and runs as other operators.
        self.is_composite = schema is not None and private.is_composite(overload)
        is_declared_a_view = getattr(overload, "is_view", False) or torch.Tag.inplace_view in tags
        #: It touches no element: the result shares the input's memory, or is metadata.
        self.is_view = bool(is_declared_a_view or _ALIAS.fullmatch(self.name))
        self.is_pointwise = torch.Tag.pointwise in tags
        self.allocates = allocates(self.name)
        self.leaves_uninitialised = self.allocates and "empty" in self.name
        self.copies = bool(_COPY.fullmatch(self.name))
        self.pads_or_resizes = bool(_PAD_OR_RESIZE.fullmatch(self.name))
        #: It is not one of torch's tensor operators, and so is usually an extension's.
        self.is_foreign = not self.name.startswith(("aten::", "quantized::", "higher_order::"))
        #: It draws random numbers. Attention and recurrent kernels have the tag for their dropout.
        self.draws = torch.Tag.nondeterministic_seeded in tags and self.name not in FORMULAS
        self.is_nms = is_nms(self.name)
        #: The values of its inputs decide a shape, or come back as a Python value.
        self.decides = (
            self.is_nms
            or self.name.startswith("aten::_to_sparse")
            or bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
        )
        tagged_free = self.name.startswith("aten::") and bool(tags & _FREE_TAGS)
        made_of_free = self.is_composite and is_free_composite(self.name)
        is_a_query = schema is not None and not self.arguments  # such as for a library's version
        #: It is known to do none of the work that is counted.
        self.is_free = (
            self.is_view or tagged_free or made_of_free or is_a_query or is_free(self.name)
        )
        self._written = [
            position
            for position, argument in enumerate(self.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        self.mutates = bool(self._written)
        self.has_out_arguments = any(argument.is_out for argument in self.arguments)
        self.returned_count = len(schema.returns) if schema else 1
        self.returns_new_tensors = bool(schema) and any(not r.alias_info for r in schema.returns)
        # Batch norm updates its statistics without declaring it.
        self._statistics = [
            position
            for position, argument in enumerate(self.arguments)
            if argument.name in ("running_mean", "running_var")
            and not re.search("backward|no_training|no_update", self.name)
        ]
        self.may_write = self.mutates or bool(self._statistics)

    @property
    def formula(self) -> Formula | None:
        """What prices it. Looked up each time, since the user may register a rule at any moment."""
        return FORMULAS.get(self.name)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments in the schema's order, with defaults filled in."""
        bound = list(args)
        for argument in self.arguments[len(args) :]:
            name = argument.name
            if name == "self" and name not in kwargs:
                name = "input"  # as Python callers spell it
            bound.append(kwargs.get(name, argument.default_value))
        return bound

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that the schema says are overwritten."""
        if self._written == [0] and args:
            return flat_tensors(args[:1])
        bound = self.bind(args, kwargs)
        return flat_tensors(bound[position] for position in self._written)

    def at_risk(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that the call may change: those of `written`, and running statistics."""
        tensors = self.written(args, kwargs) if self.mutates else []
        if self._statistics:
            bound = self.bind(args, kwargs)
            after = self._statistics[-1] + 1
            if not any(flag is False for flag in bound[after : after + 1]):  # `training`
                tensors += flat_tensors(bound[position] for position in self._statistics)
        return tensors


_OPERATORS: dict[int, Operator] = {}


def operator_of(overload: Any) -> Operator:
    # By id, because hashing an overload runs Python code. The Operator keeps the overload alive.
    known = _OPERATORS.get(id(overload))
    if known is None:
        known = _OPERATORS[id(overload)] = Operator(overload)
    return known


@cache
def operator_named(name: str, overload: str = "") -> Operator | None:
    """The given overload of `namespace::name`, or else its first."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if not isinstance(packet, private.OperatorPacket):
        return None
    overloads = packet.overloads()
    wanted = overload or "default"
    return operator_of(getattr(packet, wanted if wanted in overloads else overloads[0]))


def flat_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one list deep."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) is list or isinstance(value, tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def _shape_of(tensor: torch.Tensor) -> Shape:
    if tensor.is_nested:
        raise Unpriceable
    shape = Shape(map(int, tensor.shape))
    if tensor.requires_grad:
        shape.requires_grad = True
    if tensor.dtype.is_complex:
        shape.is_complex = True
    if tensor.layout is not torch.strided and not tensor.is_mkldnn:
        shape.stored = private.stored_elements(tensor)
    return shape


def _as_shapes(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return _shape_of(value)
    if isinstance(value, list | tuple):
        return [_as_shapes(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_shapes(item) for key, item in value.items()}
    if isinstance(value, torch.ScriptObject):
        weight = private.packed_weight(value)
        return value if weight is None else _shape_of(weight)
    return value


def price(
    formula: Formula, inputs: Sequence[Any], result: Any, module: Any = None
) -> tuple[Cost, ...] | None:
    """The costs of a finished call, or None where shapes do not determine them."""
    outputs = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
    try:
        record = Record(tuple(map(_as_shapes, inputs)), tuple(map(_shape_of, outputs)), module)
        return tuple(formula(record))
    except Unpriceable:
        return None
