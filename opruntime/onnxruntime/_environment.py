"""What a program asks of the runtime as a whole. There is one device, no log and no telemetry."""

from typing import Any

VERSION = "1.32.0"
"""The release of ONNX Runtime whose API this follows. Libraries compare it with the ones that they need."""

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"opruntime, with the API of ONNX Runtime {VERSION}"


def ignored(*arguments: Any, **keywords: Any) -> None:
    """Accepted, and means nothing here."""


set_default_logger_severity = set_default_logger_verbosity = ignored
disable_telemetry_events = enable_telemetry_events = preload_dlls = ignored
