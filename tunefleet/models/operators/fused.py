"""What onnxruntime's optimiser makes of several operators, taken apart to be fused again."""

from tunefleet.models.graph import Tensor, constant
from tunefleet.models.operators.arithmetic import gelu, gelu_tanh
from tunefleet.models.operators.indexing import looked_up
from tunefleet.models.operators.layers import WINDOW, scaled, statistics_of
from tunefleet.models.operators.registry import convert_as, converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul, normalize, reduce

_EPSILON = 1e-12


@converts("com.microsoft.Gelu com.microsoft.BiasGelu com.microsoft.FastGelu")
def _gelu(source: Source) -> Tensor:
    formula = gelu_tanh if source.node.op_type == "FastGelu" else gelu
    return op.each("gelu", formula, _plus(source.x, source.operand(1)), copies=4)


@converts("com.microsoft.QuickGelu", "alpha")
def _quick_gelu(source: Source) -> Tensor:
    return op.multiply(
        source.x, op.function("sigmoid", scaled(source.x, source.get("alpha", 1.702)))
    )


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in filter(None, others):
        x = op.add(x, other)
    return x


@converts(
    "com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization", "epsilon"
)
def _skip_normalization(source: Source) -> tuple[Tensor, ...]:
    is_centred, epsilon = "Simplified" not in source.node.op_type, source.get("epsilon", _EPSILON)
    total = _plus(source.x, source[1], source.operand(4 if is_centred else 3))
    beta = source.operand(3) if is_centred else None
    result = normalize(total, [-1], epsilon, source[2], beta, is_centred)
    return result, *statistics_of(total, [-1], epsilon, is_centred), total


@converts("com.microsoft.EmbedLayerNormalization", "epsilon mask_index_type")
def _embedding_normalization(source: Source) -> tuple[Tensor, ...]:
    batch, tokens = source.x.shape
    positions = source.operand(8) or move.positions(tokens)
    total = op.add(looked_up(source, 2, source.x), looked_up(source, 3, positions))
    total = op.add(total, looked_up(source, 4, source[1])) if source.operand(1) else total
    result = normalize(total, [-1], source.get("epsilon", _EPSILON), source[5], source[6])
    if (mask := source.operand(7)) is None:
        return result, move.filled([batch], 0, "int32"), total
    return result, reduce("sum", op.cast(op.compare("eq", mask, 1), "int32"), [1], False), total


@converts(
    "com.microsoft.FusedMatMul com.microsoft.TransposeMatMul",
    "alpha transA transB transBatchA transBatchB",
)
def _fused_matmul(source: Source) -> Tensor:
    def operand(x: Tensor, letter: str) -> Tensor:
        if source.get(f"transBatch{letter}"):
            x = move.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return move.swap(x) if source.get(f"trans{letter}") and x.rank > 1 else x

    return scaled(matmul(operand(source.x, "A"), operand(source[1], "B")), source.get("alpha", 1))


@converts(
    "com.microsoft.FusedGemm",
    "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
)
def _fused_gemm(source: Source) -> Tensor:
    own = {key: value for key, value in source.attributes.items() if not key.startswith("activ")}
    settings = {key.partition("_")[2]: x for key, x in source.attributes.items() if "_" in key}
    return _activated(source, convert_as("Gemm", source, *source.values, **own), settings)


@converts("com.microsoft.FusedConv", f"{WINDOW} activation activation_params group")
def _fused_convolution(source: Source) -> Tensor:
    own = {key: value for key, value in source.attributes.items() if not key.startswith("activ")}
    total = _plus(convert_as("Conv", source, *source.values[:3], **own), source.operand(3))
    given = source.get("activation_params", [])
    if source.get("activation") == "Clip":
        return convert_as("Clip", source, total, *(constant(limit, total.dtype) for limit in given))
    return _activated(source, total, dict(zip(("alpha", "beta"), given, strict=False)))


def _activated(source: Source, x: Tensor, settings: dict[str, float]) -> Tensor:
    return convert_as(name, source, x, **settings) if (name := source.get("activation")) else x
