"""Sums of four products of bytes with Arm's `sdot` and `udot`.

Upstream, the intrinsics take only four sums, and no operands of which just one is signed.
"""

_PART, _BYTES = "<4 x i32>", "<16 x i8>"
_OPERANDS = ("sums", "vector", "broadcast")


def body(vector_type: str, broadcast_type: str, lanes: int) -> str:
    """From `%sums`, `%vector` and `%broadcast`, as 4 or 16 words each, it makes `%new`."""
    steps, words = [], f"<{lanes} x i32>"
    for n in range(lanes // 4):
        picked = _lanes(range(4 * n, 4 * n + 4))
        steps += [
            f"%{x}{n} = shufflevector {words} %{x}, {words} poison, {picked}" for x in _OPERANDS
        ]
        steps += [f"%{x}.b{n} = bitcast {_PART} %{x}{n} to {_BYTES}" for x in _OPERANDS[1:]]
        steps += _four_sums(n, vector_type, broadcast_type)
    if lanes == 4:
        return " ".join([*steps, f"%new = freeze {_PART} %new0"])
    for name, (low, high) in {"low": (0, 1), "high": (2, 3)}.items():
        steps.append(
            f"%{name} = shufflevector {_PART} %new{low}, {_PART} %new{high}, {_lanes(range(8))}"
        )
    steps.append(f"%new = shufflevector <8 x i32> %low, <8 x i32> %high, {_lanes(range(16))}")
    return " ".join(steps)


def _four_sums(n: int, vector_type: str, broadcast_type: str) -> list[str]:
    operands = f"%vector.b{n}", f"%broadcast.b{n}"
    if vector_type == broadcast_type:
        return [_dot(f"%new{n}", f"%sums{n}", *operands, is_signed=vector_type == "int8")]
    # An unsigned byte is its top bit flipped, read as signed, less -128.
    unsigned, signed = operands if vector_type == "uint8" else operands[::-1]
    return [
        f"%flipped{n} = xor {_BYTES} {unsigned}, splat (i8 -128)",
        _dot(f"%part{n}", f"%sums{n}", f"%flipped{n}", signed),
        _dot(f"%offset{n}", "zeroinitializer", "splat (i8 -128)", signed),
        f"%total{n} = sub {_PART} %part{n}, %offset{n} %new{n} = freeze {_PART} %total{n}",
    ]


def _dot(result: str, sums: str, left: str, right: str, is_signed: bool = True) -> str:
    name = f"llvm.aarch64.neon.{'s' if is_signed else 'u'}dot.v4i32.v16i8"
    return f"{result} = call {_PART} @{name}({_PART} {sums}, {_BYTES} {left}, {_BYTES} {right})"


def _lanes(numbers: range) -> str:
    return f"<{len(numbers)} x i32> <{', '.join(f'i32 {n}' for n in numbers)}>"
