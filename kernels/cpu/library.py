"""Finds the kernel library for an instruction set, and runs programs on its thread pool."""

import ctypes
import itertools
import threading
import weakref
from functools import cache
from pathlib import Path

ISAS = ("avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "neon", "portable")  # best first
FOLDER = Path(__file__).parent


@cache
def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, returns, takes in (
        ("lockstep_cpu_supports", ctypes.c_bool, [ctypes.c_char_p]),
        ("lockstep_op_name", ctypes.c_char_p, [ctypes.c_size_t]),
        ("lockstep_open", ctypes.c_void_p, [ctypes.c_int, ctypes.c_int64]),
        ("lockstep_close", None, [ctypes.c_void_p]),
        ("lockstep_run", ctypes.c_char_p, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = returns, takes
    return library


def available_isas() -> list[str]:
    """The instruction sets that this processor has, best first."""
    portable = _load(FOLDER / "libportable.so")
    return [isa for isa in ISAS if portable.lockstep_cpu_supports(isa.encode())]


class _Call(ctypes.Structure):
    _fields_ = (("handle", ctypes.c_void_p), ("program", ctypes.c_char_p), ("num_arguments", ctypes.c_int64))


class Runtime:
    """A loaded library and its threads, which inherit the CPU affinity of the thread that makes this."""

    def __init__(self, isa: str, threads: int, spin_ns: int) -> None:
        self._library = _load(FOLDER / f"lib{isa}.so")
        self._handle = self._library.lockstep_open(threads, spin_ns)
        self._running = threading.Lock()
        # Not at exit: another thread may still be inside a step then.
        weakref.finalize(self, self._library.lockstep_close, self._handle).atexit = False
        names = itertools.takewhile(bool, map(self._library.lockstep_op_name, itertools.count()))
        self.op_numbers: dict[str, int] = {name.decode(): number for number, name in enumerate(names)}

    def run(self, program: bytes, num_arguments: int) -> None:
        """Runs without the GIL."""
        with self._running:
            error = self._library.lockstep_run(self._handle, program, num_arguments)
        if error:
            raise ValueError(error.decode())

    def callback(self, program: bytes, num_arguments: int) -> tuple[object, object]:
        """A C function and its one argument, with which other code runs the program. An error ends the process."""
        return self._library.lockstep_run_or_abort, ctypes.pointer(_Call(self._handle, program, num_arguments))
