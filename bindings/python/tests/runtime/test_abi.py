"""What write_abi.lua makes of moonpool.h, against what a compiler does."""

import ctypes
import re
import subprocess

from moonpool._runtime import abi, layout


def test_each_struct_and_constant_is_as_the_compiler_has_it():
    header = (layout.INCLUDE / "moonpool.h").read_text()
    facts = [f"{name} == {value}" for name, value in vars(abi).items() if name.startswith("MOONPOOL_")]
    for name in re.findall(r"^} (moonpool_\w+);", header, re.M):
        struct = getattr(abi, name)
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for member, kind in struct._fields_:
            facts.append(f"offsetof({name}, {member}) == {getattr(struct, member).offset}")
            facts.append(f"sizeof((({name} *)0)->{member}) == {ctypes.sizeof(kind)}")
    assert "MOONPOOL_COMMUNICATION == 6" in facts and "offsetof(moonpool_stat, freed) == 24" in facts
    source = header + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


def test_it_has_each_function_that_the_library_exports():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", layout.LIBRARY], text=True)
    assert sorted(abi.FUNCTIONS) == sorted(re.findall(r" T (\w+)", symbols))
