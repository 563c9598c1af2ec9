"""Has GNU's assembler, and not the LLVM that made a library, judge which instructions it needs."""

import re
import subprocess

_V2 = "+cx16+popcnt+sse4.2"
_V3 = f"{_V2}+avx2+fma+f16c+bmi+bmi2+lzcnt+movbe+xsave"
_X86_EXTENSIONS = {
    "x86-64": "",
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": f"{_V3}+avx512f+avx512bw+avx512cd+avx512dq+avx512vl",
}
# Jumps, whose targets are printed as addresses, and what every CPU takes for padding.
_HARMLESS = re.compile(r"<|\bnop|^endbr64|^(bti|[a-z]+iasp|udf)\b")


def instructions_in(library, tools=""):
    dump = [f"{tools}objdump", "--disassemble", "--no-show-raw-insn", library]
    lines = re.findall(r"^ +[0-9a-f]+:\t(.*)$", subprocess.check_output(dump, text=True), re.M)
    found = {re.split(r"\s+(?:# |//)", line)[0].strip() for line in lines}
    assert len(found) > 20, f"{library} was not disassembled"
    return sorted(line for line in found if not _HARMLESS.search(line))


def beyond(isa, library):
    """The library's instructions that the instruction set lacks."""
    if isa in _X86_EXTENSIONS:
        tools, march = "", f"generic64{_X86_EXTENSIONS[isa]}"
    else:
        tools, march = "aarch64-linux-gnu-", isa
    listed = instructions_in(library, tools)
    command = [f"{tools}as", f"-march={march}", "-o", f"{library}.o"]
    done = subprocess.run(command, input="\n".join([*listed, ""]), capture_output=True, text=True)
    refused = [listed[int(n) - 1] for n in re.findall(r":(\d+): Error", done.stderr)]
    assert bool(refused) == bool(done.returncode), done.stderr
    return refused
