"""The catalog's operators and their parameters. `compiler.operators` builds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from tunefleet.core import dtypes
from tunefleet.errors import BadInput, Cause, suggest

Value = bool | int | float | str
Kind = Literal["size", "count", "flag", "fraction", "layout"]


def refuse_bool(value: object) -> object:
    """Pydantic would read `true` as the number 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


_KINDS: dict[Kind, tuple[Any, str]] = {
    "size": (
        Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(refuse_bool)],
        "a positive whole number below 2147483648",
    ),
    "count": (
        Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(refuse_bool)],
        "a whole number, 0 or more",
    ),
    "flag": (bool, "true or false"),
    "fraction": (Annotated[float, Field(gt=0, lt=1)], "a number between 0 and 1"),
    "layout": (
        Annotated[Literal["NHWC", "NCHW"], BeforeValidator(lambda value: str(value).upper())],
        "NHWC or NCHW",
    ),
}


class Parameter(BaseModel, frozen=True):
    name: str
    description: str
    kind: Kind = "size"
    default: Value | None = None
    required: bool = True


class Operator(BaseModel, frozen=True):
    name: str
    description: str
    parameters: tuple[Parameter, ...]
    dtypes: tuple[str, ...]
    example: str


@dataclass(frozen=True)
class OperatorCall:
    """An operator with a checked value for every parameter."""

    name: str
    params: dict[str, Any]
    dtype: str


def _sizes(**descriptions: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name=name, description=text) for name, text in descriptions.items())


def _optional(name: str, description: str, kind: Kind, default: Value) -> Parameter:
    return Parameter(name=name, description=description, kind=kind, default=default, required=False)


_FLOATS = ("float32", "float16", "bfloat16", "float64")
_NUMBERS = (*_FLOATS, "int8", "uint8", "int32")
_PRODUCT = _sizes(m="rows of the result", n="columns of the result", k="length of each sum")
_ROWS = _sizes(m="rows", n="length of each row")
_EPSILON = _optional("eps", "added under the square root", "fraction", 1e-5)
_EPILOGUE = (
    _optional("bias", "add a bias to each output channel", "flag", False),
    _optional("relu", "apply ReLU last", "flag", False),
)
_IMAGE = (_optional("n", "batch size", "size", 1), *_sizes(h="input height", w="input width"))
_WINDOW = (
    *_sizes(kh="kernel height", kw="kernel width"),
    _optional("stride", "step of the window", "size", 1),
    _optional("padding", "zeros added on each side", "count", 0),
    _optional("dilation", "spacing of the kernel's taps", "size", 1),
    _optional("layout", "NHWC (HWIO weights) or NCHW (OIHW weights)", "layout", "NHWC"),
    *_EPILOGUE,
)

OPERATORS = {
    operator.name: operator
    for operator in (
        Operator(
            name="matmul",
            description="C[m,n] = A[m,k] @ B[k,n]",
            parameters=_PRODUCT,
            dtypes=_NUMBERS,
            example="matmul:m=512,n=512,k=512",
        ),
        Operator(
            name="dense",
            description="Y[m,n] = X[m,k] @ W[n,k].T",
            parameters=(*_PRODUCT, *_EPILOGUE),
            dtypes=_NUMBERS,
            example="dense:m=128,n=768,k=768,bias=true",
        ),
        Operator(
            name="batch_matmul",
            description="C[b,m,n] = A[b,m,k] @ B[b,k,n]",
            parameters=(
                *_sizes(b="batch size"),
                *_PRODUCT,
                _optional("transpose_b", "B is [b,n,k]", "flag", False),
            ),
            dtypes=_NUMBERS,
            example="batch_matmul:b=12,m=128,n=128,k=64",
        ),
        Operator(
            name="conv2d",
            description="2-D convolution",
            parameters=(
                *_IMAGE,
                *_sizes(ci="input channels", co="output channels"),
                _optional("groups", "independent groups of channels", "size", 1),
                *_WINDOW,
            ),
            dtypes=_NUMBERS,
            example="conv2d:h=56,w=56,ci=64,co=64,kh=3,kw=3,padding=1",
        ),
        Operator(
            name="depthwise_conv2d",
            description="2-D convolution with one filter for each channel",
            parameters=(*_IMAGE, *_sizes(c="channels"), *_WINDOW),
            dtypes=_NUMBERS,
            example="depthwise_conv2d:h=56,w=56,c=128,kh=3,kw=3,padding=1",
        ),
        Operator(
            name="softmax",
            description="softmax of each row of X[m,n]",
            parameters=_ROWS,
            dtypes=_FLOATS,
            example="softmax:m=1024,n=1024",
        ),
        Operator(
            name="layer_norm",
            description="layer norm of each row of X[m,n], with gamma[n] and beta[n]",
            parameters=(*_ROWS, _EPSILON),
            dtypes=_FLOATS,
            example="layer_norm:m=128,n=768",
        ),
        Operator(
            name="rms_norm",
            description="RMS norm of each row of X[m,n], with gamma[n]",
            parameters=(*_ROWS, _EPSILON),
            dtypes=_FLOATS,
            example="rms_norm:m=128,n=4096",
        ),
        Operator(
            name="embedding",
            description="Y[n,dim] = table[vocab,dim] at the int32 ids[n]",
            parameters=_sizes(n="ids to look up", vocab="rows of the table", dim="row length"),
            dtypes=_NUMBERS,
            example="embedding:n=128,vocab=30522,dim=384",
        ),
    )
}


_VARYING = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d"), ("n", "h", "w")),
    **{"layer_norm": ("m",), "rms_norm": ("m",), "embedding": ("n",)},
}


def find_operator(name: str) -> Operator:
    try:
        return OPERATORS[name.strip().lower()]
    except KeyError:
        raise BadInput(f"unknown operator '{name}' ({suggest(name, OPERATORS)})") from None


def may_vary(name: str) -> set[str]:
    """The parameters that may have a range, or a list of sizes."""
    name = name.strip().lower()
    sizes = (
        {p.name for p in OPERATORS[name].parameters if p.kind == "size"}
        if name in OPERATORS
        else set()
    )
    return sizes & {*_VARYING.get(name, sizes)}


def resolve(name: str, params: Mapping[str, object], dtype: str | None = None) -> OperatorCall:
    """Check a request against the catalog and fill in the defaults."""
    operator = find_operator(name)
    known = [parameter.name for parameter in operator.parameters]
    for given in params:
        if given not in known:
            raise BadInput(
                f"{operator.name}: unknown parameter '{given}' ({suggest(given, known)})"
            )
    values = {p.name: _value(operator, p, params) for p in operator.parameters}
    element = dtypes.canonical(dtype or "float32")
    if element not in operator.dtypes:
        raise BadInput(
            f"{operator.name}: dtype '{dtype}' is not supported "
            f"(choose from {', '.join(operator.dtypes)})"
        )
    if "kh" in values:
        _check_convolution(operator.name, values)
    return OperatorCall(operator.name, values, element)


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """A convolution's output size along one axis."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def _value(operator: Operator, parameter: Parameter, params: Mapping[str, object]) -> Any:
    if parameter.name not in params:
        if not parameter.required:
            return parameter.default
        *most, last = (p.name for p in operator.parameters if p.required)
        raise BadInput(
            f"{operator.name}: parameter '{parameter.name}' is missing "
            f"(give {', '.join(most)} and {last}, as in {operator.example})"
        )
    annotation, expected = _KINDS[parameter.kind]
    given = params[parameter.name]
    try:
        return TypeAdapter(annotation).validate_python(
            given.strip() if isinstance(given, str) else given
        )
    except ValidationError:
        cause = f"must be {expected}, not {given!r}"
        raise BadInput.of(
            [Cause(f"params.{parameter.name}", f"It {cause}")],
            f"{operator.name}: parameter '{parameter.name}' {cause} (as in {operator.example})",
        ) from None


def _check_convolution(name: str, values: dict[str, Any]) -> None:
    for size, kernel in (("h", "kh"), ("w", "kw")):
        geometry = values["stride"], values["padding"], values["dilation"]
        if window_count(values[size], values[kernel], *geometry) < 1:
            raise BadInput.about(
                f"params.{kernel}",
                f"{name}: the window ({kernel}={values[kernel]}, dilation={values['dilation']}) "
                f"is larger than the input ({size}={values[size]}); add padding or shrink it",
            )
    for channels in ("ci", "co"):
        if channels in values and values[channels] % values["groups"]:
            raise BadInput.about(
                "params.groups",
                f"{name}: groups={values['groups']} does not divide "
                f"{channels}={values[channels]}; choose a divisor of both ci and co",
            )
