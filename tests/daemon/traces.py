"""Reads a trace with Perfetto's own protobuf definitions."""

from collections import defaultdict
from typing import NamedTuple

import pytest


class Slice(NamedTuple):
    name: str
    begin_ns: int
    end_ns: int
    detail: str = ""


def read_trace(data):
    """Each track's slices by time, under the path of names that leads to it."""
    protos = pytest.importorskip("perfetto.protos.perfetto.trace.perfetto_trace_pb2")
    paths, tracks, begun, latest = {0: ()}, {}, defaultdict(list), defaultdict(int)
    for packet in protos.Trace.FromString(data).packet:
        assert packet.trusted_packet_sequence_id
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in paths
            paths[track.uuid] = (*paths[track.parent_uuid], track.name)
            tracks.setdefault(paths[track.uuid], [])
            continue
        event, uuid = packet.track_event, packet.track_event.track_uuid
        assert packet.timestamp >= latest[uuid], "slices of one track must nest"
        latest[uuid] = packet.timestamp
        if event.type == event.TYPE_SLICE_BEGIN:
            begun[uuid].append(packet)
            continue
        assert event.type == event.TYPE_SLICE_END
        begin = begun[uuid].pop()
        detail = "".join(annotation.string_value for annotation in begin.track_event.debug_annotations)
        tracks[paths[uuid]].append(Slice(begin.track_event.name, begin.timestamp, packet.timestamp, detail))
    assert not any(begun.values()), "every slice must end"
    return {path: sorted(slices, key=lambda s: (s.begin_ns, -s.end_ns)) for path, slices in tracks.items()}
