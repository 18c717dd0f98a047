"""`OrtDevice`, of which there is only the CPU."""

from __future__ import annotations

from onnxite.ort import errors


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise errors.NotImplemented(f"values are on the CPU, not on {device_type!r}")


class OrtDevice:
    @classmethod
    def make(cls, ort_device_name: str, device_id: int) -> OrtDevice:
        require_cpu(ort_device_name)
        return cls()
