"""Works around an LLVM miscompilation on AVX-512 (llvm/llvm-project#157929, present in LLVM 22).

When a `select` between integer vectors is folded into the `vpternlog` that computes one of them, the instruction can
get the wrong truth table. An `llvm.arithmetic.fence` between the two prevents the folding, and emits no instruction.
The optimiser creates such selects out of others, so the fences are inserted into its output.
"""

import re

_BITWISE = re.compile(r"(%[\w.]+) = x?or ")
_SELECT = re.compile(r"^.* = select <(\d+) x i1> [^,]+, <\d+ x i(32|64)> .*$", re.MULTILINE)


def fenced(optimised: str) -> str | None:
    """A module's text with the fences that it needs, or None if it needs none."""
    bitwise, declarations = set(_BITWISE.findall(optimised)), set()

    def fence(select: re.Match[str]) -> str:
        line, lanes, bits = select.group(0, 1, 2)
        integers, floats = f"<{lanes} x i{bits}>", f"<{lanes} x {'float' if bits == '32' else 'double'}>"
        function, before = f"{floats} @llvm.arithmetic.fence.v{lanes}f{bits}", []

        def arm(found: re.Match[str]) -> str:
            if found[1] not in bitwise:
                return found[0]
            name = f"%fence{select.start()}.{found.start()}"
            declarations.add(f"declare {function}({floats})")
            before.append(f"{name}.in = bitcast {found[0]} to {floats}")
            before.append(f"{name}.out = call {function}({floats} {name}.in)")
            before.append(f"{name} = bitcast {floats} {name}.out to {integers}")
            return f"{integers} {name}"

        line = re.sub(rf"{integers} (%[\w.]+)", arm, line)
        return "\n".join([*before, line])

    text = _SELECT.sub(fence, optimised)
    missing = sorted(line for line in declarations if line not in text)
    return "\n".join([text, *missing]) if declarations else None
