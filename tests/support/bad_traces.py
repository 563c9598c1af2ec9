"""Schedules of a matmul that bring code of their own."""


def importing(code):
    """Link LLVM IR into the kernel, or read it from the file that `code` names."""

    def write(schedule):
        loop = schedule.get_loops(schedule.get_sblock("C"))[0]
        schedule.annotate(loop, "pragma_import_llvm", str(code))

    return write


def calling_on_load(symbol, declaration):
    entry = "{i32, ptr, ptr}"
    table = f"[1 x {entry}] [{entry} {{i32 0, ptr @{symbol}, ptr null}}]"
    return importing(f"{declaration}\n@llvm.global_ctors = appending global {table}")
