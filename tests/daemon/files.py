"""safetensors files made and read by hand, so that a test can make them lie."""

import json

import numpy as np
from harness import DATATYPES
from samples import Typed

FILE_TYPES = {
    "FP16": "F16",
    "BF16": "BF16",
    "FP32": "F32",
    "FP8_E4M3": "F8_E4M3",
    "INT32": "I32",
    "UINT8": "U8",
    "INT8": "I8",
    "FP8_E8M0": "F8_E8M0",
}


def join(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def split(file):
    end = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:end]), file[end:]


def pack(tensors, **metadata):
    """With no padding, so the data is unaligned."""
    header, at = {"__metadata__": metadata} if metadata else {}, 0
    for name, (datatype, bits) in tensors.items():
        header[name] = {
            "dtype": FILE_TYPES[datatype],
            "shape": bits.shape,
            "data_offsets": [at, at + bits.nbytes],
        }
        at += bits.nbytes
    return join(header, b"".join(bits.tobytes() for _, bits in tensors.values()))


def unpack(file):
    """The tensors and the metadata."""
    header, data = split(file)
    metadata, tensors = header.pop("__metadata__", {}), {}
    for name, entry in header.items():
        datatype = next(ours for ours, theirs in FILE_TYPES.items() if theirs == entry["dtype"])
        flat = np.frombuffer(data[slice(*entry["data_offsets"])], DATATYPES[datatype])
        tensors[name] = Typed(datatype, flat.reshape(entry["shape"]))
    return tensors, metadata


def send_chunked(daemon, method, path, body, chunk_bytes=1 << 16):
    """The reply to a body whose length is not announced."""
    chunks = [body[at : at + chunk_bytes] for at in range(0, len(body), chunk_bytes)]
    framed = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    return daemon.request(method, path, framed, {"Content-Length": None, "Transfer-Encoding": "chunked"})
