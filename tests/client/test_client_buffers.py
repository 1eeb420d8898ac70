"""The client uses the memory of large replies again, but never while an array refers to it."""

import attnd
import numpy as np
from harness import Daemon

HEADS = {"num_q_heads": 1, "num_k_heads": 1, "num_v_heads": 1, "head_q": 64, "head_k": 64, "head_v": 64}


def test_a_large_reply_is_overwritten_only_once_it_is_dropped():
    with Daemon() as daemon, attnd.Client(f"127.0.0.1:{daemon.port}") as client:

        def echo(value):
            return client.qkv_split(np.full((4096, 192), value, np.float16), **HEADS).q

        kept, part = echo(1), echo(2)[5:6]
        address = echo(3).ctypes.data
        assert echo(4).ctypes.data == address and address % 16 == 0
        assert (kept == 1).all() and (part == 2).all() and kept.flags.writeable
