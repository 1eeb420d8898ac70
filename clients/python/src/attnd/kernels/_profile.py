"""Reading what a kernel recorded in a `profile` tensor."""

import ctypes
from ctypes import c_size_t, c_void_p

from torch import Tensor

from . import _abi


def profile_trace(profile: Tensor, title: str = "attnd") -> bytes:
    """A Perfetto trace of the launch that filled `profile`. Waits for the GPU."""
    records, size = profile.cpu().contiguous(), c_size_t()
    given = c_void_p(records.data_ptr()), c_size_t(records.nbytes), title.encode()
    _abi.call("profile_trace", *given, None, c_size_t(0), ctypes.byref(size))
    trace = ctypes.create_string_buffer(size.value)
    _abi.call("profile_trace", *given, trace, size, ctypes.byref(size))
    return trace.raw
