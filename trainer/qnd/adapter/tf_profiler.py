"""The profiler's own format."""

from typing import Any

from qnd.adapter.capability import needed_to

_needed = needed_to("write a profile")


@_needed
def parse_profile(content: bytes) -> Any:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(content)
