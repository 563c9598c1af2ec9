"""What an ELF file says of itself. Nothing here loads one."""

import io

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

ARCHITECTURES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_ENTRY_PREFIX = "__tvm_ffi_"


def is_shared_library(content: bytes) -> bool:
    return _header_field(content, "e_type") == "ET_DYN"


def architecture_of(library: bytes) -> str | None:
    return ARCHITECTURES.get(_header_field(library, "e_machine"))


def has_entry(library: bytes, name: str) -> bool:
    """Whether TVM can call a function of this name in it."""
    return has_symbol(library, _ENTRY_PREFIX + name)


def has_symbol(library: bytes, name: str) -> bool:
    """Whether its table for the loader lists the name, as defined there or as needed."""
    try:
        table = ELFFile(io.BytesIO(library)).get_section_by_name(".dynsym")
    except ELFError:
        # Whoever loads it will say what is wrong with it.
        return False
    return isinstance(table, SymbolTableSection) and bool(table.get_symbol_by_name(name))


def _header_field(content: bytes, name: str) -> str:
    try:
        return str(ELFFile(io.BytesIO(content)).header[name])
    except ELFError:
        return ""
