"""The ONNX operators that a model may use, each with the forms that are known to come out right.

Anything else is refused when the model is submitted. `tests/fuzz` must have a recipe for each
operator here, which covers each attribute that its entry accepts.
"""

import sys
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax import op

from tunefleet.core import dtypes
from tunefleet.models.operators import arithmetic, boxes, indexing, layers, resizing
from tunefleet.models.operators.source import (
    Conversion,
    Source,
    Unsupported,
    dtype_of,
    is_constant,
    is_tensor,
)

ALL = range(sys.maxsize)


@dataclass(frozen=True)
class Operator:
    attributes: str = ""
    """The names of those that may have any value."""
    conversion: Conversion | None = None
    """None where TVM's own is right."""
    varying: Container[int] = (0,)
    """The positions of the operands that the model may compute. The others must be stored."""
    limited: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """Attributes that may have only these values."""
    outputs: int = 1
    since: int = 1
    """The first opset whose form of it is understood."""
    takes_sizes: bool = False
    """Whether any operand may be a shape that depends on the data."""

    def convert(self, source: Source) -> Any:
        self._check_form(source)
        self._check_operands(source)
        result = self.conversion(source) if self.conversion else source.by_tvm()
        if isinstance(result, relax.Expr):
            result = source.builder.normalize(result)
        if is_tensor(result):
            _check_type(result, "it gives")
        return result

    def _check_form(self, source: Source) -> None:
        if source.opset < self.since:
            raise Unsupported(
                f"it has the form of opset {source.opset}; convert the model to opset "
                f"{self.since} or later with onnx.version_converter"
            )
        if source.outputs > self.outputs:
            name = source.node.output[source.outputs - 1]
            raise Unsupported(f"its output '{name}' cannot be computed; export it without that")
        for name, value in source.attributes.items():
            if name in self.limited and value not in self.limited[name]:
                allowed = " or ".join(map(repr, self.limited[name]))
                raise Unsupported(f"its {name} is {value!r}; export it with {allowed}")
            if name not in (*self.limited, *self.attributes.split()):
                raise Unsupported(f"it has the attribute '{name}'; export it without that")

    def _check_operands(self, source: Source) -> None:
        for position, value in enumerate(source.inputs):
            name = source.node.input[position]
            if is_tensor(value):
                _check_type(value, f"its input '{name}' holds")
            if _is_open_size(value):
                is_allowed = self.takes_sizes or (position in self.varying and not self.conversion)
            else:
                is_allowed = position in self.varying or value is None or is_constant(value)
            if not is_allowed:
                formal = onnx.defs.get_schema(source.node.op_type, source.opset).inputs[position]
                raise Unsupported(
                    f"its operand '{formal.name}' comes from '{name}', which is not a constant; "
                    "store that value in the model, as an initializer"
                )


def _is_open_size(value: Any) -> bool:
    """Whether it is such a shape, or one of its sizes."""
    return isinstance(getattr(value, "ty", None), relax.ShapeType | tvm.ir.PrimType)


def _check_type(tensor: Any, subject: str) -> None:
    if (dtype := dtype_of(tensor)) not in dtypes.SUPPORTED:
        raise Unsupported(f"{subject} {dtype}; use one of {', '.join(dtypes.SUPPORTED)}")


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


_WINDOW = "auto_pad dilations kernel_shape pads strides"
_REDUCTION = "axes keepdims noop_with_empty_axes"
_FLOAT32_STASH = {"stash_type": (onnx.TensorProto.FLOAT,)}
_RESIZE = (
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
    "extrapolation_value keep_aspect_ratio_policy mode nearest_mode"
)

OPERATORS: dict[str, Operator] = {
    # Element by element.
    **_each(
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Erf Exp Floor HardSwish "
        "Identity IsNaN Log Mish Neg Not Reciprocal Relu Round Sigmoid Sin Softplus Softsign "
        "Sqrt Tan Tanh",
        Operator(),
    ),
    **_each(
        "Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
        "LessOrEqual Mean Mul Or PRelu Sub Where Xor",
        Operator(varying=ALL),
    ),
    "BitShift": Operator("direction", arithmetic.bit_shift, ALL),
    # Both attributes concern only 8-bit floats, which are refused.
    "Cast": Operator("to saturate round_mode"),
    "CastLike": Operator("saturate round_mode", varying=ALL),
    "Clip": Operator("min max", arithmetic.clip, ALL),
    "Cosh": Operator("", arithmetic.hyperbolic(op.add)),
    "Dropout": Operator("ratio seed", layers.dropout, (0, 1), outputs=2),
    "Elu": Operator("alpha"),
    "Gelu": Operator("approximate"),
    "HardSigmoid": Operator("alpha beta"),
    "IsInf": Operator("detect_negative detect_positive", arithmetic.is_inf),
    "LeakyRelu": Operator("alpha", arithmetic.leaky_relu),
    "Max": Operator("", arithmetic.pairwise(op.maximum), ALL),
    "Min": Operator("", arithmetic.pairwise(op.minimum), ALL),
    "Mod": Operator("fmod", varying=ALL),
    "Pow": Operator("", arithmetic.power, ALL),
    "Selu": Operator("alpha gamma"),
    "Shrink": Operator("bias lambd", arithmetic.shrink),
    "Sign": Operator("", arithmetic.sign),
    "Sinh": Operator("", arithmetic.hyperbolic(op.subtract)),
    "Sum": Operator("", arithmetic.pairwise(op.add), ALL),
    "ThresholdedRelu": Operator("alpha", arithmetic.thresholded_relu),
    # Quantisation.
    "DequantizeLinear": Operator("axis output_dtype", varying=ALL, limited={"block_size": (0,)}),
    "DynamicQuantizeLinear": Operator("", arithmetic.dynamic_quantize, outputs=3),
    "MatMulInteger": Operator(varying=ALL),
    "QuantizeLinear": Operator(
        "axis output_dtype saturate", varying=ALL, limited={"block_size": (0,), "precision": (0,)}
    ),
    # Along axes.
    **_each("ArgMax ArgMin", Operator("axis keepdims select_last_index")),
    **_each("Hardmax LogSoftmax Softmax", Operator("axis")),
    **_each(
        "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
        Operator(_REDUCTION, arithmetic.reduction()),
    ),
    **_each("ReduceL1 ReduceL2", Operator(_REDUCTION, arithmetic.reduction(op.abs))),
    "ReduceLogSum": Operator(_REDUCTION, arithmetic.reduction(op.log)),
    "ReduceLogSumExp": Operator(_REDUCTION, arithmetic.log_sum_exp),
    "ReduceSumSquare": Operator(_REDUCTION, arithmetic.reduction(lambda x: op.multiply(x, x))),
    "CumSum": Operator("exclusive reverse"),
    "TopK": Operator("axis k largest", limited={"sorted": (1,)}, outputs=2),
    # Layers.
    "AveragePool": Operator(f"{_WINDOW} ceil_mode count_include_pad", layers.pool),
    "BatchNormalization": Operator(
        "epsilon momentum training_mode", layers.batch_norm, ALL, {"spatial": (1,)}, outputs=3
    ),
    "Conv": Operator(f"{_WINDOW} group", varying=ALL),
    "ConvTranspose": Operator(
        f"{_WINDOW} group output_padding output_shape", layers.conv_transpose, ALL
    ),
    "Einsum": Operator("equation", varying=ALL),
    "Gemm": Operator("alpha beta transA transB", layers.gemm, ALL),
    **_each("GlobalAveragePool GlobalMaxPool", Operator()),
    "GlobalLpPool": Operator("p"),
    "GroupNormalization": Operator("epsilon num_groups", varying=ALL, limited=_FLOAT32_STASH),
    "InstanceNormalization": Operator("epsilon", varying=ALL),
    "LayerNormalization": Operator("axis epsilon", layers.layer_norm, ALL, _FLOAT32_STASH, 3),
    "LpPool": Operator(f"{_WINDOW} ceil_mode p", layers.lp_pool),
    "LRN": Operator("alpha beta bias size"),
    "MatMul": Operator(varying=ALL),
    # The order of storage concerns only its second output.
    "MaxPool": Operator(f"{_WINDOW} ceil_mode storage_order", layers.pool),
    "MaxUnpool": Operator("kernel_shape pads strides", indexing.max_unpool, (0, 1)),
    "MeanVarianceNormalization": Operator("axes", since=9),
    "RMSNormalization": Operator("axis epsilon", layers.rms_norm, ALL, _FLOAT32_STASH),
    # Images and boxes.
    "AffineGrid": Operator("align_corners"),
    "GridSample": Operator("align_corners mode padding_mode", varying=ALL),
    "MaxRoiPool": Operator("pooled_shape spatial_scale", varying=ALL),
    "NonMaxSuppression": Operator("center_point_box", boxes.non_max_suppression, ALL),
    "Resize": Operator(_RESIZE, resizing.resize),
    "RoiAlign": Operator(
        "coordinate_transformation_mode output_height output_width sampling_ratio spatial_scale",
        layers.roi_align,
        ALL,
        {"mode": ("avg",)},
    ),
    "Upsample": Operator("mode scales", resizing.resize),
    # Shapes, and moving elements.
    "Compress": Operator("axis", indexing.compress, ALL),
    "Concat": Operator("axis", varying=ALL),
    "Constant": Operator("value"),
    "ConstantOfShape": Operator("value", indexing.constant_of_shape, takes_sizes=True),
    "DepthToSpace": Operator("blocksize mode"),
    "Expand": Operator("", indexing.expand, ALL, takes_sizes=True),
    "EyeLike": Operator("dtype k"),
    "Flatten": Operator("axis"),
    "Gather": Operator("axis", indexing.gather, ALL, takes_sizes=True),
    "GatherElements": Operator("axis", indexing.gather_elements, ALL),
    "GatherND": Operator("batch_dims", indexing.gather_nd, ALL),
    **_each("NonZero Size", Operator()),
    "OneHot": Operator("axis", indexing.one_hot, (0, 2)),
    "Pad": Operator("mode pads value", indexing.pad, (0, 2)),
    "Range": Operator(varying=ALL),
    "Reshape": Operator("allowzero", takes_sizes=True),
    **_each("Scatter ScatterElements", Operator("axis reduction", indexing.scatter_elements, ALL)),
    "ScatterND": Operator("reduction", indexing.scatter_nd, ALL),
    "Shape": Operator("start end"),
    "Slice": Operator(varying=ALL, since=10),
    "SpaceToDepth": Operator("blocksize"),
    "Split": Operator("axis num_outputs split", indexing.split, outputs=len(ALL)),
    **_each("Squeeze Unsqueeze", Operator("axes", varying=ALL)),
    "Tile": Operator(varying=ALL),
    "Transpose": Operator("perm"),
    "Trilu": Operator("upper", varying=ALL),
    "Unique": Operator("axis sorted", outputs=4),
    # Sequences and optional values, which are resolved during the import, and branches.
    "ConcatFromSequence": Operator("axis new_axis"),
    "If": Operator("then_branch else_branch", outputs=len(ALL)),
    "Optional": Operator("type"),
    **_each("OptionalGetElement OptionalHasElement", Operator()),
    **_each("SequenceAt SequenceErase SequenceLength", Operator()),
    "SequenceConstruct": Operator(varying=ALL),
    "SequenceEmpty": Operator("dtype"),
    "SequenceInsert": Operator("", indexing.sequence_insert, (0, 1)),
    "SplitToSequence": Operator("axis keepdims", indexing.split_to_sequence),
}
