"""The steps of a sorting network, as straight-line vector code that LLVM compiles for the CPU at hand.

Each step is called from Numba with a flat integer array, and counts positions in vectors, not in elements.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

VECTOR_BYTES = 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 32

Pairs = Sequence[tuple[int, int]]


class _Vectors:
    """Emits instructions on one array."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any, in_elements: bool = False) -> None:
        self._builder, self._item_bytes = builder, array_type.dtype.bitwidth // 8
        self.lanes = VECTOR_BYTES // self._item_bytes
        self._type = ir.VectorType(ir.IntType(array_type.dtype.bitwidth), self.lanes)
        data = context.make_array(array_type)(context, builder, array).data
        self._data = data if in_elements else builder.bitcast(data, self._type.as_pointer())

    def _address(self, start: Any, stride: Any, count: int) -> Any:
        place = self._builder.add(start, self._builder.mul(stride, stride.type(count)))
        return self._builder.bitcast(self._builder.gep(self._data, [place]), self._type.as_pointer())

    def load(self, start: Any, stride: Any, count: int) -> list[Any]:
        return [self._builder.load(self._address(start, stride, i), align=self._item_bytes) for i in range(count)]

    def store(self, vectors: Sequence[Any], start: Any, stride: Any) -> None:
        for i, vector in enumerate(vectors):
            self._builder.store(vector, self._address(start, stride, i), align=self._item_bytes)

    def ordered(self, a: Any, b: Any) -> tuple[Any, Any]:
        less = self._builder.icmp_signed("<", a, b)
        low = self._builder.select(less, a, b)
        return low, self._xor_of_three(a, b, low) if VECTOR_BYTES == 64 else self._builder.select(less, b, a)

    def _xor_of_three(self, *vectors: Any) -> Any:
        """It gives the maximum from the minimum. Intel has one port for those at 512 bits, and two for logic."""
        name, table = f"llvm.x86.avx512.pternlog.{'d' if self._item_bytes == 4 else 'q'}.512", ir.IntType(32)(0x96)
        kind = ir.FunctionType(self._type, [self._type] * 3 + [table.type])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, name), [*vectors, table])

    def shuffle(self, a: Any, b: Any, source: Callable[[int], int]) -> Any:
        """Lane i takes element ``source(i)`` of ``a`` followed by ``b``."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), self.lanes), [source(i) for i in range(self.lanes)])
        return self._builder.shuffle_vector(a, b, mask)

    def swap_lanes(self, vector: Any, bits: int) -> Any:
        return self.shuffle(vector, vector, lambda lane: lane ^ bits)

    def blend(self, a: Any, b: Any, bit: int) -> Any:
        """``b`` in the lanes whose number has ``bit`` set, and ``a`` in the others."""
        return self.shuffle(a, b, lambda lane: lane + self.lanes * bool(lane & bit))


def _step(emit: Callable[[_Vectors, Any, Any], None]) -> Any:
    @intrinsic
    def step(_: Any, keys: Any, start: Any, stride: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit(_Vectors(context, builder, keys, arguments[0]), *arguments[1:])

        return types.void(keys, types.intp, types.intp), generate

    return step


def _network(pairs: Pairs) -> Any:
    """Compare vectors lane by lane. A negative stride orders them the other way."""

    def emit(code: _Vectors, start: Any, stride: Any) -> None:
        vectors = code.load(start, stride, 1 + max(high for _, high in pairs))
        for low, high in pairs:
            vectors[low], vectors[high] = code.ordered(vectors[low], vectors[high])
        code.store(vectors, start, stride)

    return _step(emit)


def _halvings(count: int) -> Iterator[int]:
    return (count >> level for level in range(1, count.bit_length()))


def _bitonic_merge(count: int) -> Pairs:
    """Any even length halves into two bitonic sequences, the lower and the upper values. An odd one is just sorted."""
    if count % 2:
        return _odd_even_sort(count)
    half = count // 2
    rest = [(low + shift, high + shift) for shift in (0, half) for low, high in _bitonic_merge(half)]
    return [*((i, i + half) for i in range(half)), *rest]


def _odd_even_sort(count: int) -> Pairs:
    """Batcher's network (1968), which needs fewer comparisons than the bitonic one."""
    return [
        (i, i + gap)
        for run in reversed(list(_halvings(1 << (count - 1).bit_length())))
        for gap in _halvings(2 * run)
        for i in range(gap % run, count - gap)
        if not (i - gap % run) & gap and i // (2 * run) == (i + gap) // (2 * run)
    ]


def _fold(group: int) -> Any:
    """The steps of a merge that cross lanes, within each ``group`` of lanes, for a vector and its mirror image."""

    def emit(code: _Vectors, start: Any, stride: Any) -> None:
        if group > code.lanes:
            return
        first, last = code.load(start, stride, 2)
        low, high = code.ordered(first, code.swap_lanes(last, group - 1))
        pair = [code.blend(low, high, group // 2), code.swap_lanes(code.blend(high, low, group // 2), group - 1)]
        for gap in _halvings(group // 2):
            pair = [code.blend(*code.ordered(vector, code.swap_lanes(vector, gap)), gap) for vector in pair]
        code.store(pair, start, stride)

    return _step(emit)


@intrinsic
def transpose_tile(_: Any, source: Any, start: Any, target: Any, place: Any, stride: Any) -> Any:
    """Copy a square of neighbouring vectors, transposed, to places that are ``stride`` elements apart."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Vectors(context, builder, source, arguments[0])
        rows, half = code.load(arguments[1], arguments[1].type(1), code.lanes), code.lanes // 2
        interleavings = [lambda lane, at=at: at + lane // 2 + lane % 2 * code.lanes for at in (0, half)]
        for _ in _halvings(code.lanes):
            rows = [code.shuffle(rows[i], rows[i + half], mix) for i in range(half) for mix in interleavings]
        _Vectors(context, builder, target, arguments[2], in_elements=True).store(rows, *arguments[3:])

    return types.void(source, types.intp, target, types.intp, types.intp), generate


sort_8, sort_9, sort_10, sort_12, sort_14, sort_16 = (_network(_odd_even_sort(n)) for n in (8, 9, 10, 12, 14, 16))
merge_2, merge_4, merge_8, merge_10, merge_12, merge_14, merge_16 = (
    _network(_bitonic_merge(n)) for n in (2, 4, 8, 10, 12, 14, 16)
)
fold_2, fold_4, fold_8, fold_16 = (_fold(group) for group in (2, 4, 8, 16))
