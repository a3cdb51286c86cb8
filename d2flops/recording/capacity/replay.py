"""Reusing the books of a module's method when it is called again with the same shapes.

Images of many sizes pad to a few, so most backbone calls repeat. A call is reused only if it is
a pure function of what `describe` sees, and only after a real repeat has confirmed that.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from d2flops.recording.capacity.placeholders import Spec, is_plain, spec_of
from d2flops.recording.entries import Entry
from d2flops.recording.marks import HOLDS_VALUES, Mark
from d2flops.runtime import private
from d2flops.runtime.guard import randomness
from d2flops.runtime.objects import (
    SCALARS,
    Indescribable,
    describe,
    map_tensors,
    memory_of,
    tensors_in,
)
from d2flops.runtime.state import Contents, survey

if TYPE_CHECKING:
    from d2flops.recording.capacity.recorder import CapacityRecorder

_LEAST_OPERATORS = 6  # below this, running is as quick as looking up
_LARGEST_KNOWN_INPUT = 256
_BUDGET_BYTES = 32 << 20
_BYTES_PER_ENTRY = 100
_MOST_MISSES = 100  # in a row; its inputs then differ for every size


class _Slot(NamedTuple):
    mark: Mark | None
    spec: Spec
    origin: object


class _Effect(NamedTuple):
    entries: list[Entry]
    flags: tuple[bool, bool, bool]
    #: The result, over tensors that carry no mark.
    template: Any
    #: By the id of each of those tensors.
    slots: dict[int, _Slot]
    nbytes: int


@dataclass
class _Standing:
    """What is known of one method of one module."""

    reusable: bool = True
    confirmed: bool = False
    calls: int = 0
    misses: int = 0
    state: Contents | None = field(default=None, repr=False)


class Replay:
    def __init__(self, recorder: "CapacityRecorder") -> None:
        self._recorder, self._execution = recorder, recorder.execution
        self._standing: dict[str, _Standing] = {}
        self._effects: OrderedDict[Hashable, _Effect] = OrderedDict()
        self._nbytes = 0
        #: Large known results, such as anchors, go by where they came from and not by value.
        self._origins: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def forget_calls(self) -> None:
        self._effects.clear()
        self._nbytes = 0

    def call(self, name: str, module: nn.Module, inputs: Any, run: Callable[[], Any]) -> Any:
        standing = self._standing.setdefault(name, _Standing())
        if (
            not standing.reusable
            or self._recorder.snapshot.saw_writes
            or self._recorder.watches.by_key
        ):
            return run()
        standing.calls += 1
        if standing.calls == 1:  # a single count should not pay for any of this
            before = self._recorder.operators_run
            result = run()
            standing.reusable = self._recorder.operators_run - before >= _LEAST_OPERATORS
            return result
        with private.no_function_modes():
            if standing.state is None:
                modules, containers, _ = survey(module)
                standing.state = Contents(containers)
                standing.reusable = not any(map(private.has_forward_hooks, modules))
            given = self._describe(inputs)
            standing.reusable &= standing.state.unchanged()
            key = name, given, self._flags()
            effect = self._effects.get(key) if standing.reusable else None
            if effect is not None and standing.confirmed:
                self._effects.move_to_end(key)
                standing.misses = 0
                return self._apply(effect)
        standing.misses += 1
        standing.reusable &= standing.misses <= _MOST_MISSES
        if given is None or not standing.reusable:
            return run()
        return self._learn(standing, key, inputs, run, effect)

    def _flags(self) -> tuple[bool, bool, bool]:
        return self._execution.decided, self._execution.lost, self._recorder.ledger.saw_input

    def _describe(self, value: Any, largest_known: float = _LARGEST_KNOWN_INPUT) -> Hashable:
        def of_tensor(tensor: Tensor) -> Hashable:
            mark = self._execution.marks.of(tensor)
            if not is_plain(tensor) or mark is Mark.CAPPED:
                raise Indescribable
            layout = mark, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
            if mark is not None and mark not in HOLDS_VALUES:
                return layout
            if tensor.numel() > largest_known:
                origin, version = self._origins.get(tensor, (None, None))
                if version != private.version(tensor):
                    raise Indescribable
                return layout, origin
            small = tensor.numel() <= _LARGEST_KNOWN_INPUT
            return layout, str(tensor.tolist()) if small else None

        try:
            return describe(value, of_tensor)
        except Indescribable:
            return None

    def _learn(
        self, standing: _Standing, key: Any, inputs: Any, run: Any, expected: _Effect | None
    ) -> Any:
        marked, entries = self._execution.marks.by_key, self._execution.entries
        start, alive, drawn = len(entries), set(marked), randomness()
        result = run()
        with private.no_function_modes():
            outputs = tensors_in(result)
            # An unknown tensor that outlives the call, and is no output, went somewhere else.
            escaped = marked.keys() - alive - {id(memory_of(tensor)) for tensor in outputs}
            assert standing.state is not None
            standing.reusable = (
                not escaped
                and randomness() == drawn
                and not (_is_mutable(result) and any(result is given for given in inputs[0]))
                and standing.state.unchanged()
                and not self._recorder.snapshot.saw_writes
                and not any(map(self._recorder.snapshot.owns, outputs))
                and self._describe(inputs) == key[1]
                and self._describe(result, largest_known=float("inf")) is not None
            )
            if standing.reusable:
                effect = self._capture(entries[start:], result)
                if expected is None:
                    self._remember(key, effect)
                else:
                    standing.reusable = standing.confirmed = _agree(effect, expected)
        return result

    def _capture(self, entries: list[Entry], result: Any) -> _Effect:
        slots, nbytes = {}, _BYTES_PER_ENTRY * (len(entries) + 10)

        def keep(tensor: Tensor, _: Any) -> Tensor:
            nonlocal nbytes
            mark = self._execution.marks.of(tensor)
            holds_values = mark is None or mark in HOLDS_VALUES
            twin = tensor.clone() if holds_values else tensor.new_empty(0)
            nbytes += twin.numel() * twin.element_size()
            slots[id(twin)] = _Slot(mark, spec_of(tensor), object())
            self._note_origin(tensor, slots[id(twin)])
            return twin

        with private.no_dispatch():
            template = map_tensors(result, keep)
        return _Effect(entries, self._flags(), template, slots, nbytes)

    def _note_origin(self, tensor: Tensor, slot: _Slot) -> None:
        if slot.mark is None and tensor.numel() > _LARGEST_KNOWN_INPUT:
            self._origins[tensor] = slot.origin, private.version(tensor)

    def _remember(self, key: Hashable, effect: _Effect) -> None:
        self._effects[key] = effect
        self._nbytes += effect.nbytes
        while self._nbytes > _BUDGET_BYTES:
            self._nbytes -= self._effects.popitem(last=False)[1].nbytes

    def _apply(self, effect: _Effect) -> Any:
        execution = self._execution
        execution.entries += effect.entries
        execution.decided, execution.lost, self._recorder.ledger.saw_input = effect.flags

        def fresh(twin: Tensor, _path: Any) -> Tensor:
            slot = mark, spec, _ = effect.slots[id(twin)]
            if mark is not None and mark not in HOLDS_VALUES:
                return execution.unknown(spec, twin.device, mark)
            tensor = twin.clone()
            self._note_origin(tensor, slot)
            if mark is not None:
                execution.marks.set(tensor, mark)
            return tensor

        with private.no_dispatch():
            return map_tensors(effect.template, fresh)


def _is_mutable(value: Any) -> bool:
    return type(value) not in SCALARS and not isinstance(value, Tensor)


def _agree(one: _Effect, other: _Effect) -> bool:
    same_outputs = [s[:2] for s in one.slots.values()] == [s[:2] for s in other.slots.values()]
    return same_outputs and one.entries == other.entries and one.flags == other.flags
