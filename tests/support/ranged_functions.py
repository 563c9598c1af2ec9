"""Functions with symbolic sizes, like a model's kernels, each with its ranges."""

from dataclasses import dataclass

from tvm import te, tirx

from tunefleet.compiler import rounding
from tunefleet.core.ranges import SizeRange


@dataclass
class Case:
    function: tirx.PrimFunc
    ranges: tuple[SizeRange, ...]
    constants: tuple[int, ...]


CASES = {}


def case(*ends, constants=()):
    def register(write):
        def make():
            sizes = [te.var(f"size{n}", "int32") for n in range(len(ends))]
            ranges = tuple(SizeRange(min=low, max=high) for low, high in ends)
            return Case(te.create_prim_func([*write(*sizes), *sizes]), ranges, constants)

        CASES[write.__name__] = make
        return write

    return register


def tensor(name, *shape, dtype="float32"):
    return te.placeholder(shape, dtype, name)


def over(extent, name="k"):
    return te.reduce_axis((0, extent), name)


def padded(x, widths):
    def at(*index):
        inner = [i - width for i, width in zip(index, widths, strict=True)]
        sides = zip(inner, x.shape, widths, strict=True)
        inside = [test for i, size, width in sides if width for test in (i >= 0, i < size)]
        return tirx.if_then_else(tirx.all(*inside), x(*inner), tirx.const(0, x.dtype))

    return te.compute([n + 2 * width for n, width in zip(x.shape, widths, strict=True)], at, "pad")


@case((1, 3), (0, 40), constants=(1, 2))
def dense_gelu(b, s):
    x, w, bias, k = tensor("x", b * s, 48), tensor("w", 48, 100), tensor("bias", 100), over(48)
    sums = te.compute((b * s, 100), lambda i, j: te.sum(x[i, k] * w[k, j], k), "sums")

    def gelu(value):
        return value * (1.0 + tirx.erf(value * 0.7))

    return x, w, bias, te.compute(sums.shape, lambda i, j: gelu(sums[i, j] + bias[j]), "y")


@case((1, 40), (0, 70))
def scores(s, past):
    q, keys, k = tensor("q", 3, s, 24), tensor("keys", 3, past + s, 24), over(24)
    shape = 3, s, past + s
    sums = te.compute(shape, lambda h, i, j: te.sum(q[h, i, k] * keys[h, j, k], k), "sums")

    def causal(h, i, j):
        return tirx.Select(j <= i + past, sums[h, i, j] * 0.25, -9.0)

    return q, keys, te.compute(shape, causal, "y")


@case((0, 40), (0, 90), (0, 70))
def matmul(m, n, depth):
    a, b, k = tensor("a", m, depth), tensor("b", depth, n), over(depth)
    return a, b, te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[k, j], k), "y")


@case((1, 50))
def gram_plus_transpose(n):
    """At n=24 every axis has the same extent, and the epilogue reads the operand too."""
    a, k = tensor("a", n, n), over(n)
    b = te.compute((n, n), lambda i, j: tirx.tanh(a[j, i]), "b")
    sums = te.compute((n, n), lambda i, j: te.sum(b[i, k] * a[k, j], k), "sums")
    return a, te.compute((n, n), lambda i, j: sums[i, j] + a[j, i], "y")


@case((1, 5), (1, 40))
def broadcast_sums(b, n):
    """With b=1, the last block looks like an epilogue of the first."""
    a, w, k = tensor("a", b, 9, 16), tensor("w", 16, n), over(16)
    sums = te.compute((b, 9, n), lambda p, i, j: te.sum(a[p, i, k] * w[k, j], k), "sums")
    return a, w, te.compute(sums.shape, lambda p, i, j: sums[b - 1 - p, i, j] * 2.0, "y")


@case((1, 40), constants=(1,))
def bytes_dense(m):
    x, w, k = tensor("x", m, 64, dtype="uint8"), tensor("w", 40, 64, dtype="int8"), over(64)

    def term(i, j):
        return te.sum(x[i, k].astype("int32") * w[j, k].astype("int32"), k)

    return x, w, te.compute((m, 40), term, "y")


@case((1, 20), (1, 70), (0, 64))
def bytes_matmul(m, n, depth):
    a, b = tensor("a", m, depth, dtype="uint8"), tensor("b", depth, n, dtype="int8")
    k = over(depth)

    def term(i, j):
        return te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k)

    return a, b, te.compute((m, n), term, "y")


@case((1, 20), (1, 70), (0, 65))
def rounded_matmul(m, n, depth):
    given, k = (tensor("a", m, depth), tensor("b", depth, n)), over(depth)

    def rounded(x):
        return te.compute(x.shape, lambda *i: rounding.to_bfloat16(x(*i)), f"{x.op.name}_rounded")

    def term(i, j):
        return te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k)

    a, b = map(rounded, given)
    return *given, te.compute((m, n), term, "y")


def narrow_dense(m, dtype):
    x, w, k = tensor("x", m, 20, dtype=dtype), tensor("w", 35, 20, dtype=dtype), over(20)

    def term(i, j):
        return te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k)

    sums = te.compute((m, 35), term, "sums")
    return x, w, te.compute((m, 35), lambda i, j: sums[i, j].astype(dtype), "y")


@case((1, 30), constants=(1,))
def float16_dense(m):
    return narrow_dense(m, "float16")


@case((1, 30), constants=(1,))
def bfloat16_dense(m):
    return narrow_dense(m, "bfloat16")


@case((1, 30), constants=(1,))
def derived_weights(m):
    x, w, k, r = tensor("x", m, 32), tensor("w", 32, 48), over(32), over(32, "r")
    lengths = te.compute((48,), lambda j: te.sum(w[r, j] * w[r, j], r), "lengths")
    unit = te.compute((32, 48), lambda i, j: w[i, j] / tirx.sqrt(lengths[j]), "unit")
    return x, w, te.compute((m, 48), lambda i, j: te.sum(x[i, k] * unit[k, j], k), "y")


@case((1, 12), (1, 33), constants=(1,))
def conv_nhwc(h, w):
    x, weights = tensor("x", 1, h, w, 5), tensor("w", 3, 3, 5, 24)
    pad, taps = padded(x, (0, 1, 1, 0)), [over(3, "ry"), over(3, "rx"), over(5, "rc")]

    def term(n, row, column, c):
        return te.sum(pad[n, row + taps[0], column + taps[1], taps[2]] * weights(*taps, c), taps)

    sums = te.compute((1, h, w, 24), term, "sums")
    return x, weights, te.compute(sums.shape, lambda *i: tirx.max(sums(*i), 0.0), "y")


@case((1, 12), (1, 70), constants=(1,))
def strided_conv_nchw(h, w):
    x, weights = tensor("x", 1, 3, h, w), tensor("w", 3, 3, 3, 16)
    pad, (ry, rx, rc) = padded(x, (0, 0, 1, 1)), (over(3, name) for name in ("ry", "rx", "rc"))

    def term(n, c, row, column):
        pixel = pad[n, rc, 2 * row + ry, 2 * column + rx]
        return te.sum(pixel * weights[ry, rx, rc, c], [ry, rx, rc])

    return x, weights, te.compute((1, 16, (h + 1) // 2, (w + 1) // 2), term, "y")


@case((1, 20), (1, 30), constants=(1,))
def depthwise(h, w):
    x, weights = tensor("x", 1, h, w, 40), tensor("w", 3, 3, 40)
    pad, ry, rx = padded(x, (0, 1, 1, 0)), over(3, "ry"), over(3, "rx")

    def term(n, row, column, c):
        return te.sum(pad[n, row + ry, column + rx, c] * weights[ry, rx, c], [ry, rx])

    return x, weights, te.compute(x.shape, term, "y")


@case((1, 100), constants=(1,))
def grouped_dilated_conv(length):
    x, weights = tensor("x", 1, length, 8), tensor("w", 5, 4, 64)
    pad, rx, rc = padded(x, (0, 6, 0)), over(5, "rx"), over(4, "rc")

    def term(n, at, c):
        return te.sum(pad[n, at + 3 * rx, c // 32 * 4 + rc] * weights[rx, rc, c], [rx, rc])

    return x, weights, te.compute((1, length, 64), term, "y")


@case((1, 40), constants=(1,))
def transposed_conv(length):
    x, weights, rx, rc = tensor("x", 6, length), tensor("w", 4, 6, 16), over(4), over(6, "rc")

    def term(c, at):
        source = at + 1 - rx
        lands = tirx.all(source % 2 == 0, source >= 0, source // 2 < length)
        value = tirx.if_then_else(lands, x[rc, source // 2], 0.0)
        return te.sum(value * weights[rx, rc, c], [rx, rc])

    return x, weights, te.compute((16, 2 * length), term, "y")


@case((1, 9), (1, 11), constants=(1,))
def im2col(h, w):
    x, weights = tensor("x", 2, h, w, 8), tensor("w", 3, 3, 8, 32)
    taps = [over(3, "ry"), over(3, "rx"), over(8, "rc")]

    def patch(at, ry, rx, c):
        row, column = at % (h * w) // w + ry - 1, at % (h * w) % w + rx - 1
        inside = tirx.all(row >= 0, row < h, column >= 0, column < w)
        return tirx.if_then_else(inside, x[at // (h * w), row, column, c], 0.0)

    patches = te.compute((2 * h * w, 3, 3, 8), patch, "patches")

    def term(at, c):
        return te.sum(patches(at, *taps) * weights(*taps, c), taps)

    return x, weights, te.compute((2 * h * w, 32), term, "y")


@case((1, 20), constants=(1,))
def transformed_tiles(count):
    """As in Winograd's convolution, a row chooses its formula."""
    x, weights, r = tensor("x", 2 * count + 1, 16), tensor("w", 3, 16, 32), over(16)

    def point(t, i, c):
        first, last = x[2 * t, c] - x[2 * t + 1, c], x[2 * t + 2, c] * 2.0
        return tirx.if_then_else(i < 1, first, tirx.if_then_else(i < 2, x[2 * t + 1, c], last))

    points = te.compute((count, 3, 16), point, "points")
    shape = count, 3, 32
    sums = te.compute(shape, lambda t, i, c: te.sum(points[t, i, r] * weights[i, r, c], r), "sums")

    def back(y, c):
        return sums[y // 2, y % 2, c] + sums[y // 2, y % 2 + 1, c]

    return x, weights, te.compute((2 * count, 32), back, "y")


@case((0, 20), (0, 150))
def softmax(m, n):
    x, k, r = tensor("x", 2, m, n), over(n), over(n, "r")
    peak = te.compute((2, m), lambda h, i: te.max(x[h, i, k], k), "peak")
    power = te.compute(x.shape, lambda h, i, j: tirx.exp(x[h, i, j] - peak[h, i]), "power")
    total = te.compute((2, m), lambda h, i: te.sum(power[h, i, r], r), "total")
    return x, te.compute(x.shape, lambda h, i, j: power[h, i, j] / total[h, i], "y")


@case((1, 40), constants=(1,))
def layer_norm(m):
    x, gamma, k, r = tensor("x", m, 72), tensor("gamma", 72), over(72), over(72, "r")
    mean = te.compute((m,), lambda i: te.sum(x[i, k] / 72, k), "mean")

    def centred(i, j):
        return x[i, j] - mean[i]

    squares = te.compute((m,), lambda i: te.sum(centred(i, r) * centred(i, r), r), "squares")
    scale = te.compute((m,), lambda i: 1.0 / tirx.sqrt(squares[i] + 1e-5), "scale")
    return x, gamma, te.compute(x.shape, lambda i, j: centred(i, j) * scale[i] * gamma[j], "y")


@case((1, 9), (0, 3000))
def scaled_by_the_least(m, n):
    x, i, k = tensor("x", m, n), over(m, "i"), over(n)
    least = te.compute((1,), lambda _: te.min(x[i, k], [i, k]), "least")
    return x, te.compute((m, n), lambda i, j: (x[i, j] - least[0] > 0.5).astype("uint8"), "y")


@case((0, 12), (0, 12))
def pooled(h, w):
    x, ry, rx = tensor("x", h, w, 20), over(h, "ry"), over(w, "rx")
    return x, te.compute((20,), lambda c: te.sum(x[ry, rx, c], [ry, rx]), "y")


@case((0, 40), (0, 40))
def gathered_and_joined(n, past):
    table, ids = tensor("table", 3, 7), tensor("ids", n, dtype="int64")
    cache, divisors = tensor("cache", 3, past), tensor("divisors", n, dtype="int32")

    def at(i, j):
        row = (ids[j - past] // (tirx.abs(divisors[j - past]) + 1) % 7).astype("int32")
        return tirx.if_then_else(j < past, cache[i, j], tirx.log(2.0 + table[i, row]))

    return table, ids, cache, divisors, te.compute((3, past + n), at, "y")


@case((0, 9), (0, 37))
def flattened_mask(m, n):
    x, keep = tensor("x", m, n), tensor("keep", n, dtype="bool")

    def at(i):
        return tirx.all(keep[i % n], x[i // n, i % n] > 0)

    return x, keep, te.compute((m * n,), at, "y")


@case((0, 20))
def one_total(n):
    x, k = tensor("x", n), over(n)
    total = te.compute((), lambda: te.sum(x[k], k), "total")
    return x, te.compute((), lambda: total() + n.astype("float32"), "y")


@case((1, 5), (0, 20))
def peak_and_position(m, n):
    """One reduction has two results, which no space recognises."""
    x, k = tensor("x", m, n), over(n)

    def later(a, b):
        return tirx.Select(a[1] >= b[1], a[0], b[0]), tirx.max(a[1], b[1])

    def start(first, second):
        return tirx.const(-1, first), tirx.const(-9, second)

    reducer = te.comm_reducer(later, start)
    return x, *te.compute((m,), lambda i: reducer((k, x[i, k]), axis=k), "y")
