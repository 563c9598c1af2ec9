"""Edits the CUDA source that TVM writes.

Upstream, every source includes `<cuda/std/type_traits>` and few use it, but reading it takes most
of NVRTC's time. And the result of a reduction across warps is read as volatile, although a barrier
follows its one write. So whatever depends on it, such as a division, is repeated at each use.
"""

import re

_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{[^}]*\}")
_VOLATILE_RESULT = re.compile(r"\(volatile ([\w ]+\*\)red_result)")


def without_unused_traits(source: str) -> str:
    lean = _TYPE_TRAITS.sub("", source, count=1)
    return source if re.search(r"(?<!cuda::)std::", lean) else lean


def with_plain_results(source: str) -> str:
    return _VOLATILE_RESULT.sub(r"(\1", source)
