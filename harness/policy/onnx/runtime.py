"""Loads onnxruntime, and starts its sessions."""

import importlib
import os
from types import ModuleType
from typing import Any


def import_onnxruntime() -> ModuleType:
    """Import and return onnxruntime, with its reports to Microsoft turned off."""
    # It reads this variable when it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def session_for(model: bytes) -> Any:
    """Return an onnxruntime session for `model` that uses one thread."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
