"""A recipe as a type of `products.cuh`, with the tensor-core instruction that it multiplies by."""

from tunefleet.compiler.cuda.pipelines.recipe import FRAGMENT_DEPTH_BYTES, Recipe, Unit

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


def type_for(recipe: Recipe) -> tuple[str, str]:
    """Its name, and the definition of its instruction."""
    instruction, definition = _instruction_for(recipe)
    tiles = ", ".join(
        f"tunefleet::Tile<{side.item_size}, {side.tile}, {side.warps}, {recipe.tile_depth}, "
        f"{side.is_staged_along_depth:d}, {recipe.staged_bytes(side)}, {recipe.strip(n)}, "
        f"{recipe.panel(n)}>"
        for n, side in enumerate(recipe.sides)
    )
    options = f"{recipe.ahead}, {recipe.overlaps:d}"
    return f"Product<{recipe.unit:d}, {instruction}, {tiles}, {options}>", definition


def _instruction_for(recipe: Recipe) -> tuple[str, str]:
    """The name of a struct, and its definition."""
    if recipe.unit == Unit.FMA:
        return "void", ""
    left, right = recipe.sides
    is_integer, depth = left.item_size == 1, FRAGMENT_DEPTH_BYTES // left.item_size
    total, kind, constraint = ("s32", "int", "r") if is_integer else ("f32", "float", "f")
    types = f"{total}.{PTX_TYPES[left.dtype]}.{PTX_TYPES[right.dtype]}"
    count = 4 if recipe.unit == Unit.MMA else right.warp_tile // 2
    sums = "{" + ", ".join(f"%{n}" for n in range(count)) + "}"
    if recipe.unit == Unit.MMA:
        name, ending = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}.{total}", ""
        operands = f"{sums}, {{%4, %5, %6, %7}}, {{%8, %9}}, {sums}"
        parameters = "const unsigned* a, const unsigned* b"
        inputs = [*(f'"r"(a[{n}])' for n in range(4)), '"r"(b[0])', '"r"(b[1])']
    else:
        name = f"wgmma.mma_async.sync.aligned.m64n{right.warp_tile}k{depth}.{types}"
        # Floats have two signs, and say whether each operand is transposed.
        flags = [1, 1, *(int(not side.is_staged_along_depth) for side in recipe.sides)]
        options = [1] if is_integer else [1, *flags]
        operands = ", ".join([sums, f"%{count}", f"%{count + 1}", *map(str, options)])
        parameters, inputs = "unsigned long long a, unsigned long long b", ['"l"(a)', '"l"(b)']
        ending = "".join(f"_{option}" for option in options)
    struct = name.replace(".", "_") + ending
    outputs = ", ".join(f'"+{constraint}"(d[{n}])' for n in range(count))
    return struct, (
        f"\n#ifndef tunefleet_{struct}\n#define tunefleet_{struct}\n"
        f"struct {struct} {{\n  using Sum = {kind};\n"
        f"  static __device__ __forceinline__ void run(Sum* d, {parameters}) {{\n"
        f'    asm volatile("{name} {operands};" : {outputs} : {", ".join(inputs)});\n'
        "  }\n};\n#endif\n"
    )
