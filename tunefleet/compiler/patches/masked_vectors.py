"""Loads and stores that leave some lanes of a vector alone, in LLVM IR.

Upstream, a vector under a condition is cut into scalars, unless the target has SVE.

Each function here gives a name to call and its definition. Elements are integers of some width,
and positions count elements from a pointer.
"""

from tunefleet.compiler.patches import llvm_imports

Definition = tuple[str, str]


def load(bits: int, lanes: int, is_scattered: bool) -> Definition:
    """Takes a pointer, a position or a vector of them, and a mask. The other lanes are 0."""
    kind, vector, mask = "gather" if is_scattered else "load", *_types(bits, lanes)
    position, pointer, suffix, address = _address(bits, lanes, is_scattered)
    body = (
        f"{address} %x = call {vector} @llvm.masked.{kind}.{suffix}"
        f"({pointer} %p, {mask} %mask, {vector} zeroinitializer) ret {vector} %x"
    )
    name = f"tunefleet_{kind}_{lanes}x{bits}"
    parameters = {"base": "ptr", "at": position, "mask": mask}
    return name, llvm_imports.function(name, vector, parameters, body)


def store(bits: int, lanes: int, is_scattered: bool) -> Definition:
    """Takes what `load` does, and then the vector."""
    kind, vector, mask = "scatter" if is_scattered else "store", *_types(bits, lanes)
    position, pointer, suffix, address = _address(bits, lanes, is_scattered)
    body = (
        f"{address} call void @llvm.masked.{kind}.{suffix}"
        f"({vector} %x, {pointer} %p, {mask} %mask) ret i32 0"
    )
    name = f"tunefleet_{kind}_{lanes}x{bits}"
    parameters = {"base": "ptr", "at": position, "mask": mask, "x": vector}
    return name, llvm_imports.function(name, "i32", parameters, body)


def same_mask(lanes: int) -> Definition:
    """Hides a comparison of vectors from TVM's analyser, which fails when one is given a name."""
    name, mask = f"tunefleet_mask_{lanes}", f"<{lanes} x i1>"
    return name, llvm_imports.function(name, mask, {"mask": mask}, f"ret {mask} %mask")


def any_lane(lanes: int) -> Definition:
    name, mask = f"tunefleet_any_{lanes}", f"<{lanes} x i1>"
    body = f"%x = call i1 @llvm.vector.reduce.or.v{lanes}i1({mask} %mask) ret i1 %x"
    return name, llvm_imports.function(name, "i1", {"mask": mask}, body)


def _types(bits: int, lanes: int) -> tuple[str, str]:
    return f"<{lanes} x i{bits}>", f"<{lanes} x i1>"


def _address(bits: int, lanes: int, is_scattered: bool) -> tuple[str, str, str, str]:
    """The types of the position and of the pointer, the intrinsic's suffix, and code for `%p`."""
    position, pointer, suffix = "i64", "ptr", f"v{lanes}i{bits}.p0"
    if is_scattered:
        position, pointer = f"<{lanes} x i64>", f"<{lanes} x ptr>"
        suffix = f"v{lanes}i{bits}.v{lanes}p0"
    address = f"%p = getelementptr i{bits}, ptr %base, {position} %at"
    return position, f"{pointer} align {bits // 8}", suffix, address
