"""The state that users' code keeps through a resume, as text that needs no pickle to read."""

import base64
import functools
import io
import json
import sys
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np

from harness.errors import RunError

_PLAIN = frozenset([type(None), bool, int, float, str])
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# The factories that a stored `defaultdict` may have.
_FACTORIES: dict[str, Any] = {
    each.__name__: each for each in (int, float, list, dict, set, Counter)
}


def encode_state(state: dict[Any, Any], owner: str) -> str:
    """Return `state` as JSON, or raise `RunError` for a value that cannot be stored."""
    try:
        return json.dumps(_encoded(state))
    except (TypeError, ValueError, RecursionError) as error:
        raise RunError(
            f"The state of {owner} cannot be saved: {error}. Keep only numbers, text, bytes, "
            "arrays, tensors, and lists, tuples, sets, deques and dicts of these in it."
        ) from None


def decode_state(text: str, device: Any = "cpu") -> dict[Any, Any]:
    """Return what `encode_state` was given, with its tensors on `device`."""
    state: dict[Any, Any] = json.loads(text, object_hook=functools.partial(_decoded, device))
    return state


def _encoded(value: Any) -> Any:
    """Return a JSON value. Each object in it has one key, which says what it stands for."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [each if type(each) in _PLAIN else _encoded(each) for each in value]
    if kind in (dict, Counter):
        return {kind.__name__: [_encoded(list(value)), _encoded(list(value.values()))]}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [value.default_factory.__name__, _encoded(dict(value))]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _encoded(list(value))}
    if kind is deque:
        return {"deque": [_encoded(list(value)), value.maxlen]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return {"array" if kind is np.ndarray else "scalar": _encoded(file.getvalue())}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"tensor": _encoded(value.detach().cpu().numpy())}
    raise TypeError(f"it holds a {kind.__name__}")


def _decoded(device: Any, tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    match kind:
        case "dict" | "Counter":
            return _FACTORIES[kind](dict(zip(*content, strict=True)))
        case "defaultdict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "deque":
            return deque(*content)
        case "bytes":
            return base64.b64decode(content)
        case "array" | "scalar":
            array = np.load(io.BytesIO(content), allow_pickle=False)
            return array if kind == "array" else array[()]
        case "tensor":
            import torch

            return torch.from_numpy(content).to(device)
    return _COLLECTIONS[kind](content)
