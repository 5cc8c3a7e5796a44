"""Prints a kernel as LLVM IR with explicit vectors.

The entry point is `void run(int64 *slots, int64 begin, int64 end)`. The slots hold the grid's width and height
and then the parameters; `begin` and `end` number the grid's vectors, row by row.
"""

from itertools import pairwise

import numpy as np

from tensight.kernel.codegen.llvm_lanes import VectorWriter
from tensight.kernel.codegen.llvm_text import scalar_type, suffix, vector_literal, vector_type
from tensight.kernel.ir import COMPARISONS, Function, Memory, Op, bool_, f16, walk

# For floats, signed integers, and unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "unfused_add": ("fadd", "", ""),
    "unfused_sub": ("fsub", "", ""),
    "unfused_mul": ("fmul", "", ""),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "rint": "rint",
    "popcount": "ctpop",
    "fma": "fmuladd",
}
# Operations with no scalar form, whose operands are expanded to vectors even if their strides are known.
_VECTOR_ONLY = frozenset(
    [
        "every",
        "ballot",
        "first_lane",
        "shuffle_xor",
        "shuffle_up",
        "pair_dot",
        "quad_dot",
        "short_quad_dot",
        "bfloat_dot",
        "scale",
    ]
)
_PAIR_DOTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def _instruction(kind: str, operand: Op) -> str:
    return _INSTRUCTIONS[kind][{"f": 0, "i": 1}.get(operand.dtype.kind, 2)]


class _LlvmPrinter(VectorWriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.position: dict[str, str] = {"lane": "0"}
        self.has_halves = any(op.kind == "from_half" for op in walk(function.body))
        self.loaded: dict[Op, list[str]] = {}

    def block(self, block: list[Op]) -> None:
        for op in block:
            match op.kind:
                case "if":
                    self.branches(op)
                case "loop":
                    self.loop(op)
                case "var":
                    self.names[op] = self.alloca(self.type(op.dtype, self.strides[op] is None))
                    self.assign(op, op.args[0], masked=False)
                case "assign":
                    self.assign(*op.args, masked=op in self.strides.masked)
                case "load":
                    self.loaded[op] = self.load(op)
                case "store":
                    self.store(op)
                case "compress_store":
                    self.compress_store(op)
                case "prefetch":
                    self.prefetch(op)
                case "atomic_add" | "atomic_max":
                    self.atomic(op)
                case "barrier":
                    pass  # a workgroup is one vector, whose lanes run in step
                case _:
                    self.names[op] = self.vector_only(op) or self.expression(op)

    def assign(self, variable: Op, source: Op, *, masked: bool) -> None:
        vector = self.strides[variable] is None
        kind, value = self.type(variable.dtype, vector), self.operand(source, vector)
        if masked:
            old = self.value(f"load {kind}, ptr {self.names[variable]}")
            value = self.value(f"select {self.mask_type} {self.mask}, {kind} {value}, {kind} {old}")
        self.do(f"store {kind} {value}, ptr {self.names[variable]}")

    def branches(self, op: Op) -> None:
        outer, condition = self.mask, op.args[0]
        vector = self.strides[condition] != 0
        taken = self.operand(condition, vector)
        for block, test in zip(op.blocks, (taken, self.negated(taken, vector)), strict=True):
            if block:
                self.mask = self.and_mask(outer, test) if vector else outer
                # Skipping a branch that no lane takes also makes its uniform loads safe.
                with self.when(self.any(self.mask) if vector and self.mask else test):
                    self.block(block)
        self.mask = outer

    def loop(self, op: Op) -> None:
        (*head, test), body = op.blocks
        outer, vector = self.mask, self.strides[test.args[0]] != 0
        top, inside, after = self.fresh("loop"), self.fresh("body"), self.fresh("after")
        running = self.alloca(self.mask_type)
        self.do(f"store {self.mask_type} {outer or 'splat (i1 true)'}, ptr {running}")
        self.jump(top)
        self.start(top)
        if vector:
            self.mask = self.value(f"load {self.mask_type}, ptr {running}")
        self.block(head)
        again = self.operand(test.args[0], vector)
        if vector:
            self.mask = self.and_mask(self.mask, again)
            self.do(f"store {self.mask_type} {self.mask}, ptr {running}")
            again = self.any(self.mask)
        self.branch(again, inside, after)
        self.start(inside)
        self.block(body)
        self.jump(top)
        self.start(after)
        self.mask = outer

    def negated(self, condition: str, vector: bool) -> str:
        return self.value(
            f"xor {self.type(bool_, vector)} {condition}, {'splat (i1 true)' if vector else 'true'}"
        )

    def vector_only(self, op: Op) -> str | None:
        """The result of a cross-lane operation or an x86 intrinsic, or None for any other kind of statement."""
        if op.kind not in _VECTOR_ONLY:
            return None
        kind, vectors = self.type(op.dtype, True), [self.vector(arg) for arg in op.args]
        if op.kind == "every":
            return self.negated(self.any(self.and_mask(self.mask, self.negated(vectors[0], True))), False)
        if op.kind == "ballot":
            bits = self.value(f"bitcast {self.mask_type} {vectors[0]} to i{self.lanes}")
            return self.value(f"zext i{self.lanes} {bits} to i32")
        if op.kind == "pair_dot":
            halves = vector_type("i16", 2 * self.lanes)
            pairs = [(halves, self.value(f"bitcast {kind} {vector} to {halves}")) for vector in vectors]
            result = self.call(kind, _PAIR_DOTS[self.lanes], *pairs)
        elif op.kind == "bfloat_dot":
            words, halves = vector_type("i32", self.lanes), vector_type("bfloat", 2 * self.lanes)
            pairs = [(halves, self.value(f"bitcast {words} {vector} to {halves}")) for vector in vectors[1:]]
            result = self.call(kind, "llvm.x86.avx512bf16.dpbf16ps.512", (kind, vectors[0]), *pairs)
        elif op.kind == "quad_dot":
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"  # AVX-VNNI's goes by this name too
            result = self.call(kind, name, *((kind, vector) for vector in vectors))
        elif op.kind == "short_quad_dot":
            halves, octets = vector_type("i16", 2 * self.lanes), vector_type("i8", 4 * self.lanes)
            quads = [(octets, self.value(f"bitcast {kind} {vector} to {octets}")) for vector in vectors[1:]]
            totals = self.value(f"bitcast {kind} {vectors[0]} to {halves}")
            sums = self.value(
                f"add {halves} {totals}, {self.call(halves, 'llvm.x86.avx2.pmadd.ub.sw', *quads)}"
            )
            result = self.value(f"bitcast {halves} {sums} to {kind}")
        elif op.kind == "scale":
            result = self.scalef(op, vectors)
        elif op.kind == "first_lane":
            lane = self.scalar(op.args[1]) if op.args[1:] else 0
            return self.value(f"extractelement {kind} {vectors[0]}, i32 {lane}")
        else:
            lanes = range(self.lanes)
            up = (lane - op.attr if lane >= op.attr else lane for lane in lanes)
            picks = up if op.kind == "shuffle_up" else (lane ^ op.attr for lane in lanes)
            result = self.shuffle(kind, vectors[0], "poison", picks)
        return result if self.strides[op] is None else self.value(f"extractelement {kind} {result}, i32 0")

    def scalef(self, op: Op, vectors: list[str]) -> str:
        """x * 2**exponent by AVX-512's `vscalef`, one register at a time."""
        element, size = scalar_type(op.dtype), 64 // op.dtype.itemsize
        whole, kind = self.type(op.dtype, True), vector_type(element, size)
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if size == 16 else 'd'}.512"
        options = [(kind, "poison"), (f"i{size}", "-1"), ("i32", "4")]  # all lanes, rounded as usual
        parts = []
        for start in range(0, self.lanes, size):
            args = [(kind, self.shuffle(whole, x, "poison", range(start, start + size))) for x in vectors]
            parts.append(self.call(kind, name, *args, *options))
        return self.joined(element, size, parts, range(self.lanes))

    def expression(self, op: Op) -> str:
        vector = self.strides[op] is None
        kind = self.type(op.dtype, vector)
        if op.kind in ("x", "y", "lane"):
            return self.position[op.kind]
        if op.kind == "part":
            return self.loaded[op.args[0]][int(op.attr)]
        if op.kind == "read":
            return self.value(f"load {kind}, ptr {self.names[op.args[0]]}")
        args = [self.operand(arg, vector) for arg in op.args]
        source = self.type(op.args[0].dtype, vector)
        match op.kind:
            case "select":
                return self.value(f"select {source} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
            case "min" | "max":
                low, high = args if op.kind == "min" else args[::-1]
                first = self.value(f"{_instruction('lt', op)} {kind} {low}, {high}")
                return self.value(
                    f"select {self.type(bool_, vector)} {first}, {kind} {args[0]}, {kind} {args[1]}"
                )
            case "neg":
                return self.value(f"fneg {kind} {args[0]}")
            case "not":
                return self.negated(args[0], vector)
            case "bitcast":
                return self.value(f"bitcast {source} {args[0]} to {kind}")
            case "to_half" | "from_half":
                half, bits = self.type(f16, vector), self.type(np.dtype(np.int16), vector)
                path = [source, half, bits, kind] if op.kind == "to_half" else [source, bits, half, kind]
                steps = (
                    ("fptrunc", "bitcast", "zext") if op.kind == "to_half" else ("trunc", "bitcast", "fpext")
                )
                for how, (before, after) in zip(steps, pairwise(path), strict=True):
                    args[0] = self.value(f"{how} {before} {args[0]} to {after}")
                return args[0]
            case "cast":
                # Inactive lanes hold anything, and LLVM must not reason from their overflow.
                result = self.value(f"{_conversion(op)} {source} {args[0]} to {kind}")
                return self.value(f"freeze {kind} {result}") if op.args[0].dtype.kind == "f" else result
            case name if name in _INTRINSICS:
                overload = suffix(scalar_type(op.dtype), self.lanes if vector else None)
                if name in ("floor", "rint") and self.has_halves:
                    # Without a fence, LLVM would do the rounding in float16, one element at a time.
                    args[0] = self.call(kind, f"llvm.arithmetic.fence.{overload}", (kind, args[0]))
                return self.call(kind, f"llvm.{_INTRINSICS[name]}.{overload}", *((kind, arg) for arg in args))
        instruction = _instruction(op.kind, op.args[0])
        if op.kind in ("div", "rem") and op.dtype.kind != "f" and self.mask and self.strides[op.args[1]] != 0:
            one = self.splat(scalar_type(op.dtype), "1")  # an inactive lane must not divide by zero
            args[1] = self.value(f"select {self.mask_type} {self.mask}, {kind} {args[1]}, {kind} {one}")
        if instruction in ("add", "sub", "mul") and op.dtype.kind == "i" and not vector:
            instruction += " nsw"  # lets LLVM fold constant offsets into addresses
        return self.value(f"{instruction} {source if op.kind in COMPARISONS else kind} {args[0]}, {args[1]}")

    def slot(self, number: int, kind: str) -> str:
        return self.value(f"load {kind}, ptr {self.value(f'getelementptr i64, ptr %slots, i64 {number}')}")

    def as_index(self, value: str) -> str:
        index = scalar_type(self.function.index_type)
        return value if index == "i64" else self.value(f"trunc nsw i64 {value} to {index}")

    def one_vector(self, vector: str) -> None:
        """The kernel's body, for the threads of one vector, which `vector` numbers within its row."""
        first = (
            "0"
            if self.function.subgroup
            else self.as_index(self.value(f"mul nsw i64 {vector}, {self.lanes}"))
        )
        self.position["x"] = first
        self.block(self.function.body)

    def grid(self) -> None:
        """Walk the rows that hold vectors `begin` to `end`; a row's last, partial vector runs under a mask."""
        width = self.slot(0, "i64")
        per_row = self.value(f"udiv i64 {self.value(f'add i64 {width}, {self.lanes - 1}')}, {self.lanes}")
        whole = per_row if self.function.padded else self.value(f"udiv i64 {width}, {self.lanes}")
        last_row = self.value(f"udiv i64 {self.value('sub i64 %end, 1')}, {per_row}")
        with self.counting(
            self.value(f"udiv i64 %begin, {per_row}"), self.value(f"add i64 {last_row}, 1")
        ) as row:
            self.position["y"] = self.as_index(row)
            before = self.value(f"mul i64 {row}, {per_row}")
            start, stop = (self.value(f"sub i64 {edge}, {before}") for edge in ("%begin", "%end"))
            start = self.call("i64", "llvm.smax.i64", ("i64", start), ("i64", "0"))
            with self.counting(
                start, self.call("i64", "llvm.smin.i64", ("i64", stop), ("i64", whole))
            ) as vector:
                self.one_vector(vector)
            if self.function.padded:
                return
            stop = self.call("i64", "llvm.smin.i64", ("i64", stop), ("i64", per_row))
            with self.when(self.value(f"icmp slt i64 {whole}, {stop}")):
                left = self.value(f"trunc i64 {self.value(f'urem i64 {width}, {self.lanes}')} to i32")
                lanes = vector_literal("i32", range(self.lanes))
                self.mask = self.value(f"icmp slt <{self.lanes} x i32> {lanes}, {self.splat('i32', left)}")
                self.one_vector(whole)
                self.mask = None


def _conversion(cast: Op) -> str:
    source, result = cast.args[0].dtype, cast.dtype
    grows = source == bool_ or result.itemsize > source.itemsize
    if source.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[result.kind]
    if result.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if grows:
        return "sext" if source.kind == "i" else "zext"
    return "bitcast" if result.itemsize == source.itemsize else "trunc"


def print_llvm(function: Function) -> str:
    """The text of a module that defines `run`."""
    printer = _LlvmPrinter(function)
    loads, arguments = [], []
    for slot, parameter in enumerate(function.parameters, start=2):
        if isinstance(parameter, Memory):
            printer.pointers[parameter] = f"%{parameter.name}"
            arguments.append(f"ptr noalias %{parameter.name}")
            loads.append(f"  %slot{slot} = getelementptr i64, ptr %slots, i64 {slot}")
            loads.append(f"  %{parameter.name} = load ptr, ptr %slot{slot}")
        else:
            printer.names[parameter] = printer.slot(slot, scalar_type(parameter.dtype))
    for memory in function.scratch:
        printer.pointers[memory] = printer.alloca(
            f"[{memory.size} x {scalar_type(memory.dtype, stored=True)}]"
        )
    printer.grid()
    # Only a function's arguments can be declared not to overlap, hence the inner function. If it were inlined, LLVM
    # would optimise it twice.
    signature = ", ".join(["ptr noalias %slots", "i64 %begin", "i64 %end", *arguments])
    return "\n".join([
        *printer.declarations,
        f"define internal void @{function.name}_kernel({signature}) noinline #0 {{",
        *printer.entry, *printer.lines, "  ret void", "}",
        "define void @run(ptr %slots, i64 %begin, i64 %end) #0 {",
        *loads, f"  call void @{function.name}_kernel({signature.replace(' noalias', '')})", "  ret void", "}",
        # Without a frame pointer LLVM does not align the stack, and spilled vectors then straddle cache lines.
        'attributes #0 = { nounwind "frame-pointer"="all"',
        f'"min-legal-vector-width"="{32 * function.target.lanes}" }}\n',
    ])  # fmt: skip
