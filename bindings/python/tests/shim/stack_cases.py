"""Cases for stacks.c that need no PyTorch, so that any Python can run them: see `make test-pythons`."""

import ctypes
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
import threading
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[4]
PACKAGE = CHECKOUT / "bindings/python/moonpool"
PROBE = """
#include "stacks.c"
int probe_line(PyCodeObject *code, int index) { return line_of(code, index); }
"""


def all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_code(constant)


class Stacks(unittest.TestCase):
    library: str
    check: Any
    both: Callable[[], tuple[list[tuple[str, str, int]], list[tuple[str, str, int]]]]

    @classmethod
    def setUpClass(cls) -> None:
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.library = f"{folder.name}/stacks.so"
        headers = f"-I{PACKAGE}/_shim", f"-I{CHECKOUT}/core/include", "-isystem", sysconfig.get_path("include")
        flags = "-O2", "-DNDEBUG", "-Wall", "-Werror", "-shared", "-fPIC"
        subprocess.run(["cc", *flags, *headers, "-xc", "-", "-o", cls.library], input=PROBE.encode(), check=True)
        spec = importlib.util.spec_from_file_location("check", PACKAGE / "_runtime/stack_check.py")
        assert spec and spec.loader
        cls.check = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(cls.check)
        cls.both = staticmethod(cls.check.reader(cls.library))

    def test_it_passes_the_check_that_comes_before_its_use(self) -> None:
        result = subprocess.run([sys.executable, "-S", self.check.__file__, self.library], capture_output=True)
        self.assertEqual((result.returncode, result.stderr), (0, b""))

    def test_it_calls_nothing_that_might_need_an_attached_thread(self) -> None:
        imports = subprocess.check_output(["nm", "-Du", self.library], text=True).split()
        self.assertEqual([name for name in imports if "Py" in name], ["PyGILState_GetThisThreadState"])

    def test_each_instruction_has_the_line_that_python_gives_it(self) -> None:
        line_of = ctypes.PyDLL(self.library).probe_line
        line_of.argtypes = ctypes.py_object, ctypes.c_int
        library = Path(sysconfig.get_path("stdlib"))
        sources = [(library / name).read_text("utf-8") for name in ("argparse.py", "asyncio/base_events.py")]
        sources.append("f(" + "\n" * 70_000 + "x, [" + "y," * 300 + "])")  # far forwards, and far back
        expected, found = [], []
        for code in (code for source in sources for code in all_code(compile(source, "", "exec"))):
            for start, end, line in code.co_lines():
                expected += [line or 0] * ((end - start) // 2)
                found += [line_of(code, index) for index in range(start // 2, end // 2)]
        self.assertTrue(found == expected and len(found) > 10_000 and 0 in found)

    def test_code_without_a_line_table_has_line_0(self) -> None:
        code = compile("both()", "stripped", "eval").replace(co_linetable=b"")
        self.assertEqual(eval(code, {"both": self.both})[0][0], ("stripped", "<module>", 0))

    def test_a_tracer_changes_nothing(self) -> None:
        def tracer(*_: object) -> Any:
            return tracer

        sys.settrace(tracer)
        try:
            ours, theirs = (lambda: self.both())()
        finally:
            sys.settrace(None)
        self.assertEqual(ours, theirs)

    def test_a_generator_may_move_between_threads(self) -> None:
        def inner() -> Iterator[Any]:
            try:
                yield
            except KeyError:
                yield self.both()

        def outer() -> Iterator[Any]:
            yield from inner()

        generator: Any = outer()
        thread = threading.Thread(target=next, args=[generator])
        thread.start()
        thread.join()
        ours, theirs = generator.throw(KeyError())
        self.assertEqual(ours, theirs)

    def test_many_threads_may_start_on_the_same_code_at_once(self) -> None:
        """On a free-threaded Python, the table of each function's copies grows meanwhile."""
        functions = [eval("lambda: both()", {"both": self.both}) for _ in range(100)]
        start, agreed = threading.Barrier(40), []

        def work() -> None:
            start.wait()
            agreed.extend([ours == theirs for ours, theirs in (function() for function in functions)])

        threads = [threading.Thread(target=work) for _ in range(start.parties)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(agreed, [True] * 4000)


if __name__ == "__main__":
    unittest.main()
