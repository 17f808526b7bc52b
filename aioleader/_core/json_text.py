"""The JSON objects in a Lease's annotations, as text and back."""

import json
from typing import Any

compact = json.JSONEncoder(separators=(",", ":")).encode


def fields_of(text: str) -> dict[str, Any]:
    """The object in `text`, or an empty one if `text` is garbled."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
