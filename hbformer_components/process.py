"""Process-wide settings. Only entry points call this module."""

import ctypes
import platform
import signal
import sys
from types import FrameType, TracebackType

from hbformer_components.errors import describe_error

# Parameter ids from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_INT_MAX = 2**31 - 1
# glibc's upper limit for M_MMAP_THRESHOLD. Activations are smaller than this, and scans are larger.
_MAX_MMAP_THRESHOLD_BYTES = 32 << 20


def keep_freed_memory(large_blocks: bool = False) -> None:
    """Make glibc reuse freed blocks instead of returning them to the system. With another C library, do nothing.

    By default, page faults on freed memory take a fifth of each forward pass on a CPU.

    Args:
        large_blocks: also keep blocks larger than 32 MiB, such as the tensors of a training batch.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_TRIM_THRESHOLD, _INT_MAX)
        mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
        if large_blocks:
            mallopt(_M_MMAP_MAX, 0)


def configure_process() -> None:
    """Make SIGTERM unwind the stack as Ctrl+C does, and report expected errors in one line."""
    signal.signal(signal.SIGTERM, _raise_termination)
    sys.excepthook = _print_exception


def _raise_termination(signal_number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt(signal.Signals(signal_number).name)


def _print_exception(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if message := describe_error(error):
        print(f"Error: {message}", file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
