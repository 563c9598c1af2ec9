import platform
import subprocess

import pytest

from tunefleet.formats import shared_libraries

SOURCE = """
const char* note = "__tvm_ffi_widened";
extern void needed(void);
void __tvm_ffi_main(void) { needed(); }
"""


def compiled(folder, *options):
    command = ["gcc", "-fPIC", *options, "-xc", "-", "-o", folder / "output"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return (folder / "output").read_bytes()


def test_symbols_come_from_the_loaders_table_and_not_from_text(tmp_path):
    library = compiled(tmp_path, "-shared", "-s")

    assert b"__tvm_ffi_widened" in library
    assert [shared_libraries.has_entry(library, name) for name in ("main", "widened")] == [
        True,
        False,
    ]
    assert shared_libraries.has_symbol(library, "needed")
    assert shared_libraries.architecture_of(library) == platform.machine()
    assert shared_libraries.is_shared_library(library)
    assert not shared_libraries.is_shared_library(compiled(tmp_path, "-c"))


@pytest.mark.parametrize("content", [b"", b"\x7fELF", b"__tvm_ffi_main" * 100])
def test_what_is_no_library_has_nothing(content):
    assert not shared_libraries.is_shared_library(content)
    assert not shared_libraries.has_entry(content, "main")
    assert shared_libraries.architecture_of(content) is None
