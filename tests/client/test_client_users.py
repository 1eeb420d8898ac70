"""A client and a daemon under different users."""

import os
import shutil
import tempfile

import attnd
import numpy as np
import pytest
from harness import BINARY, Daemon


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a daemon as another user")
def test_shared_memory_through_the_sockets_group():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        flags = ["--device", "cpu", "--allow-shm", "--listen", f"unix:{folder}/s", "--socket-group", 4002]
        other_user = ["setpriv", "--reuid=4001", "--regid=4001", "--groups=4002"]
        with (
            Daemon(*flags, binary=shutil.copy(BINARY, folder), prefix=other_user),
            attnd.Client(f"unix:{folder}/s") as client,
            client.shared_tensor((1, 1, 32), np.float16) as rows,
        ):
            rows.array[:] = 3
            assert (client.prefill(rows, rows, rows).o == 3).all()
