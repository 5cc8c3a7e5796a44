"""Values, masks and memory accesses of a kernel that runs one thread in each vector lane."""

from tensight.kernel.codegen.llvm_text import (
    LlvmWriter,
    literal,
    scalar_type,
    suffix,
    vector_literal,
    vector_type,
)
from tensight.kernel.codegen.strides import LaneStrides
from tensight.kernel.ir import Access, DType, Function, Memory, Op, bool_, register_type

_WIDEST_STRIDE = 16  # past this, a gather beats loading everything in between
_WIDEST_MASKED_STRIDE = 8  # the same limit for a masked access
_CACHE_LINE = 64  # bytes


class VectorWriter(LlvmWriter):
    """Writes vector code. A value with a known stride is kept as the scalar in its first lane, others as vectors."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function
        self.lanes = function.target.lanes
        self.strides = LaneStrides(function)
        self.names: dict[Op, str] = {}
        """The LLVM name of each statement's value, or for a variable that of its stack slot."""
        self.pointers: dict[Memory, str] = {}
        self.mask: str | None = None
        """The lanes that are active, or None if all are."""
        self.mask_type = vector_type("i1", self.lanes)

    def type(self, dtype: DType, vector: bool, *, stored: bool = False) -> str:
        element = scalar_type(dtype, stored=stored)
        return vector_type(element, self.lanes) if vector else element

    def scalar(self, op: Op) -> str:
        """The first lane of a value whose stride is known."""
        return literal(op.attr, op.dtype) if op.kind == "const" else self.names[op]

    def splat(self, element: str, scalar: str) -> str:
        if not scalar.startswith("%"):
            return f"splat ({element} {scalar})"
        kind = vector_type(element, self.lanes)
        one = self.value(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        return self.value(f"shufflevector {kind} {one}, {kind} poison, <{self.lanes} x i32> zeroinitializer")

    def vector(self, op: Op) -> str:
        """All lanes of a value."""
        stride = self.strides[op]
        if stride is None:
            return self.names[op]
        element = scalar_type(op.dtype)
        same = self.splat(element, self.scalar(op))
        if stride == 0:
            return same
        steps = vector_literal(element, (lane * stride for lane in range(self.lanes)))
        return self.value(f"add {self.type(op.dtype, True)} {same}, {steps}")

    def operand(self, op: Op, vector: bool) -> str:
        return self.vector(op) if vector else self.scalar(op)

    def and_mask(self, mask: str | None, condition: str) -> str:
        return condition if mask is None else self.value(f"and {self.mask_type} {mask}, {condition}")

    def any(self, mask: str) -> str:
        bits = self.value(f"bitcast {self.mask_type} {mask} to i{self.lanes}")
        return self.value(f"icmp ne i{self.lanes} {bits}, 0")

    def _address(self, memory: Memory, index: Op, part: int, *, vector: bool = False) -> str:
        element = scalar_type(memory.dtype, stored=True)
        base = self.value(f"getelementptr {element}, ptr {self.pointers[memory]}, i64 {part}")
        # A shifted array gets its own pointer, which LLVM hoists out of loops. It would redo and widen an int32 sum.
        for term in index.args if index.kind == "add" and index.attr == "shifted" and not vector else [index]:
            offset = f"{self.type(term.dtype, vector)} {self.operand(term, vector)}"
            base = self.value(f"getelementptr {element}, ptr {base}, {offset}")
        return base

    def _recast(self, value: str, dtype: DType, vector: bool, *, loading: bool) -> str:
        """Convert between an element's forms in memory and in a register."""
        stored, register = self.type(dtype, vector, stored=True), self.type(register_type(dtype), vector)
        if stored == register:
            return value
        if not loading:
            return self.value(f"{'zext' if dtype == bool_ else 'trunc'} {register} {value} to {stored}")
        if dtype == bool_:
            return self.value(f"icmp ne {stored} {value}, zeroinitializer")
        how = "sext" if dtype.kind == "i" else "zext"
        return self.value(f"{how} {stored} {value} to {register}")

    def _masked(
        self, action: str, element: str, address: str, mask: str | None, value: str = "", *, per_lane: int = 1
    ) -> str:
        """One of LLVM's masked load, store, gather and scatter, of `per_lane` elements for each lane."""
        count = self.lanes * per_lane
        kind, is_indexed = vector_type(element, count), action in ("gather", "scatter")
        name = f"llvm.masked.{action}.{suffix(element, count)}.{suffix('p0', count if is_indexed else None)}"
        pointer = vector_type("ptr", count) if is_indexed else "ptr"
        args = [(pointer, address), ("i32", "1"), (vector_type("i1", count), mask or "splat (i1 true)")]
        if value:
            return self.call("void", name, (kind, value), *args)
        return self.call(kind, name, *args, (kind, "zeroinitializer"))

    def _element_mask(self, mask: str, stride: int, width: int) -> str:
        """Expand a mask of lanes to one of elements, where each lane takes `width` and lanes are `stride` apart."""
        picks = (at // stride if at % stride < width else self.lanes for at in range(self.lanes * stride))
        return self.shuffle(self.mask_type, mask, "zeroinitializer", picks)

    def _can_access_span(self, mask: str | None, stride: int, width: int) -> bool:
        """Whether a strided access can be one contiguous access and a shuffle, rather than a gather or a scatter."""
        return mask is None or (self.function.target.is_avx512 and width <= stride <= _WIDEST_MASKED_STRIDE)

    def load(self, op: Op) -> list[str]:
        memory, width, *_ = op.attr
        vector = self.strides[op] is None
        if vector:
            mask = self.and_mask(self.mask, self.vector(op.args[1])) if op.args[1:] else self.mask
            parts = self._load_vectors(op.attr, op.args[0], mask)
        else:
            element = scalar_type(memory.dtype, stored=True)
            addresses = [self._address(memory, op.args[0], part) for part in range(width)]
            if op.args[1:]:  # a load that is masked off reads a constant zero instead, which needs no branch
                self.declarations["@zero = private constant i64 0"] = None
                wanted = self.scalar(op.args[1])
                addresses = [self.value(f"select i1 {wanted}, ptr {at}, ptr @zero") for at in addresses]
            parts = [self.value(f"load {element}, ptr {address}, align 1") for address in addresses]
        return [self._recast(part, memory.dtype, vector, loading=True) for part in parts]

    def _load_contiguous(self, element: str, address: str, mask: str | None) -> str:
        if mask is None:
            return self.value(f"load {vector_type(element, self.lanes)}, ptr {address}, align 1")
        return self._masked("load", element, address, mask)

    def _load_strided(self, access: Access, index: Op, stride: int, mask: str | None, skip: int) -> list[str]:
        """Load the whole span that the lanes cover, from `skip` elements past `index`, and shuffle theirs out of it."""
        memory, width, *_ = access
        element = scalar_type(memory.dtype, stored=True)
        if stride == 1:
            return [
                self._load_contiguous(element, self._address(memory, index, skip + part), mask)
                for part in range(width)
            ]
        address = self._address(memory, index, skip)
        if mask is None:
            span = vector_type(element, (self.lanes - 1) * stride + width)
            whole = self.value(f"load {span}, ptr {address}, align 1")
        else:
            span = vector_type(element, self.lanes * stride)
            wanted = self._element_mask(mask, stride, width)
            whole = self._masked("load", element, address, wanted, per_lane=stride)
        picks = [range(part, part + self.lanes * stride, stride) for part in range(width)]
        return [self.shuffle(span, whole, "poison", pick) for pick in picks]

    def _load_vectors(self, access: Access, index: Op, mask: str | None) -> list[str]:
        memory, width, *_ = access
        element, stride = scalar_type(memory.dtype, stored=True), self.strides[index] or 0
        step, backward = abs(stride), range(self.lanes)[::-1]
        if step == 1 or (1 < step <= _WIDEST_STRIDE and self._can_access_span(mask, step, width)):
            if stride > 0:
                return self._load_strided(access, index, step, mask, 0)
            mask = mask and self.shuffle(self.mask_type, mask, "poison", backward)
            parts = self._load_strided(access, index, step, mask, stride * (self.lanes - 1))
            return [
                self.shuffle(vector_type(element, self.lanes), part, "poison", backward) for part in parts
            ]
        if width == 2 and memory.dtype.itemsize == 4:  # a gather costs by the element, so fetch pairs as one
            pairs = self._masked("gather", "i64", self._address(memory, index, 0, vector=True), mask)
            span = vector_type(element, 2 * self.lanes)
            whole = self.value(f"bitcast {vector_type('i64', self.lanes)} {pairs} to {span}")
            return [self.shuffle(span, whole, "poison", range(part, 2 * self.lanes, 2)) for part in (0, 1)]
        addresses = [self._address(memory, index, part, vector=True) for part in range(width)]
        return [self._gather(element, address, mask) for address in addresses]

    def _gather(self, element: str, addresses: str, mask: str | None) -> str:
        if mask or not self.function.target.slow_gather:
            return self._masked("gather", element, addresses, mask)
        gathered, kind = "poison", vector_type(element, self.lanes)
        for lane in range(self.lanes):
            address = self.value(f"extractelement {vector_type('ptr', self.lanes)} {addresses}, i32 {lane}")
            loaded = self.value(f"load {element}, ptr {address}, align 1")
            gathered = self.value(f"insertelement {kind} {gathered}, {element} {loaded}, i32 {lane}")
        return gathered

    def store(self, op: Op) -> None:
        memory, width, *_ = op.attr
        index, *values = op.args
        vector = any(self.strides[arg] != 0 for arg in op.args)
        parts = [
            self._recast(self.operand(item, vector), memory.dtype, vector, loading=False) for item in values
        ]
        element, stride = scalar_type(memory.dtype, stored=True), self.strides[index]
        kind = self.type(memory.dtype, vector, stored=True)
        if 1 < width <= _WIDEST_STRIDE and stride == width and self._can_access_span(self.mask, width, width):
            picks = [at % width * self.lanes + at // width for at in range(width * self.lanes)]
            mixed = self.joined(element, self.lanes, parts, picks)
            address = self._address(memory, index, 0)
            if self.mask is None:
                self.do(f"store {vector_type(element, len(picks))} {mixed}, ptr {address}, align 1")
            else:
                wanted = self._element_mask(self.mask, width, width)
                self._masked("store", element, address, wanted, mixed, per_lane=width)
            return
        for part, value in enumerate(parts):
            if vector and stride != 1:
                self._masked(
                    "scatter", element, self._address(memory, index, part, vector=True), self.mask, value
                )
            elif vector and self.mask:
                self._masked("store", element, self._address(memory, index, part), self.mask, value)
            elif vector and op.attr.streamed and self.lanes * memory.dtype.itemsize >= _CACHE_LINE // 2:
                self._stream(
                    f"{kind} {value}", self._address(memory, index, part), self.lanes * memory.dtype.itemsize
                )
            else:
                self.do(f"store {kind} {value}, ptr {self._address(memory, index, part)}, align 1")

    def _stream(self, value: str, address: str, size: int) -> None:
        """A non-temporal store. That needs an aligned address, so any other gets an ordinary store."""
        alignment = min(size, _CACHE_LINE)
        offset = self.value(f"and i64 {self.value(f'ptrtoint ptr {address} to i64')}, {alignment - 1}")
        with self.when(self.value(f"icmp eq i64 {offset}, 0")):
            self.do(f"store {value}, ptr {address}, align {alignment}, !nontemporal !{{i32 1}}")
        with self.when(self.value(f"icmp ne i64 {offset}, 0")):
            self.do(f"store {value}, ptr {address}, align 1")

    def compress_store(self, op: Op) -> None:
        memory, (index, value, mask) = op.attr.memory, op.args
        element = scalar_type(memory.dtype, stored=True)
        kind, address = vector_type(element, self.lanes), self._address(memory, index, 0)
        values, flags = self._recast(self.vector(value), memory.dtype, True, loading=False), self.vector(mask)
        if self.function.target.is_avx512:
            name = f"llvm.masked.compressstore.{suffix(element, self.lanes)}"
            self.call("void", name, (kind, values), ("ptr", address), (self.mask_type, flags))
            return
        # LLVM would branch on each flag, which a CPU cannot predict. Instead every lane stores. One without a flag uses
        # the place of the next flagged lane, or of the last, which then overwrites it.
        bits = self.value(f"bitcast {self.mask_type} {flags} to i{self.lanes}")
        bits = self.value(f"zext i{self.lanes} {bits} to i64")
        with self.when(self.any(flags)):
            last = self.value(
                f"sub i64 63, {self.call('i64', 'llvm.ctlz.i64', ('i64', bits), ('i1', 'true'))}"
            )
            others = self.value(f"xor i64 {bits}, {self.value(f'shl i64 1, {last}')}")
            for lane, below in [*((n, (1 << n) - 1) for n in range(self.lanes - 1)), (last, -1)]:
                count = self.call("i64", "llvm.ctpop.i64", ("i64", self.value(f"and i64 {others}, {below}")))
                place = self.value(f"getelementptr {element}, ptr {address}, i64 {count}")
                own = self.value(f"extractelement {kind} {values}, i64 {lane}")
                self.do(f"store {element} {own}, ptr {place}, align 1")

    def prefetch(self, op: Op) -> None:
        if self.strides[op.args[0]] is not None:
            address = self._address(op.attr.memory, op.args[0], 0)
            self.call("void", "llvm.prefetch.p0", ("ptr", address), ("i32", "0"), ("i32", "3"), ("i32", "1"))

    def atomic(self, op: Op) -> None:
        """There are no vector atomics, so this loops over the active lanes."""
        addresses = self._address(op.attr.memory, op.args[0], 0, vector=True)
        values = self.vector(op.args[1])
        with self.counting("0", str(self.lanes)) as lane:
            active = self.value(
                f"extractelement {self.mask_type} {self.mask or 'splat (i1 true)'}, i64 {lane}"
            )
            with self.when(active):
                address = self.value(
                    f"extractelement {vector_type('ptr', self.lanes)} {addresses}, i64 {lane}"
                )
                value = self.value(f"extractelement {self.type(op.dtype, True)} {values}, i64 {lane}")
                self.value(
                    f"atomicrmw {op.kind.removeprefix('atomic_')} ptr {address}, i32 {value} monotonic"
                )
