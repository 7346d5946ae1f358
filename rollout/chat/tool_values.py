"""Describe a user's function as a tool, and split a tool's result into text and images."""

import base64
import inspect
import io
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pydantic

from tandem_internal.json_values import to_json_value

OUTAGE = "outage"
"""The fault of a call that has failed for a reason that the model cannot have caused."""


class Outcome(NamedTuple):
    """What has come of a tool call."""

    text: str
    images: Sequence[str] = ()
    reward: float = 0.0
    fault: str | None = None
    """How the call has failed, if it has."""
    fields: dict[str, Any] | None = None
    """The `extra_fields` of its episode."""
    note: str = ""
    """What the user should be told."""


def function_schema(function: Any) -> dict[str, Any]:
    """Return a tool's schema in OpenAI's format, from the function's type hints and docstring."""
    parameters = pydantic.TypeAdapter(function).json_schema()
    parameters.pop("additionalProperties", None)
    for parameter in parameters.get("properties", {}).values():
        parameter.pop("title", None)
    return {
        "type": "function",
        "function": {
            "name": function.__name__,
            "description": inspect.getdoc(function) or "",
            "parameters": parameters,
        },
    }


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False)


def text_and_images(value: Any, write: Callable[[Any], str] = as_text) -> tuple[str, list[str]]:
    """Return a value's text, and its images as data URLs.

    A list may mix text, PIL images and content parts.
    """
    items = list(map(_from_mcp, value)) if isinstance(value, list | tuple) else [value]
    urls = list(map(_image_url, items))
    if not (any(urls) or (items and all(map(_is_text_part, items)))):
        return write(value), []
    texts = [
        item["text"] if _is_text_part(item) else write(item)
        for item, url in zip(items, urls, strict=True)
        if not url
    ]
    return "\n".join(texts), [url for url in urls if url]


def describe_error(error: BaseException) -> str:
    """Return an error as a message for the model. pydantic's own is too long for its context."""
    if not isinstance(error, pydantic.ValidationError):
        return f"{type(error).__name__}: {error}"
    problems = (
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()
    )
    return f"ValidationError: {'; '.join(problems)}"


def _from_mcp(item: Any) -> Any:
    """Return a resource or a sound in MCP's content as a part with text or an image.

    Base64 is no use to a model.
    """
    match item:
        case {"type": "resource", "resource": {"text": str(text)}}:
            pass
        case {"type": "resource", "resource": {"blob": str(data), "uri": uri} as resource}:
            kind = resource.get("mimeType") or resource.get("mime_type") or "binary data"
            if kind.startswith("image/"):
                return {"type": "image", "data": data}
            is_text = kind.startswith("text/") or kind.endswith("json")
            text = (
                base64.b64decode(data).decode(errors="replace") if is_text else f"[{uri}: {kind}]"
            )
        case {"type": "resource_link", "uri": uri, "name": name}:
            text = f"[{name}]({uri}) {item.get('description') or ''}".rstrip()
        case {"type": "audio", "data": str()}:
            text = "[audio]"
        case _:
            return item
    return {"type": "text", "text": text}


def _is_text_part(item: Any) -> bool:
    return (
        isinstance(item, dict) and item.get("type") == "text" and isinstance(item.get("text"), str)
    )


def _image_url(item: Any) -> str | None:
    match item:
        case {"type": "image", "image": image}:
            # This is TRL's form, the next is OpenAI's, and the third is MCP's.
            return _image_url(image)
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url
        case {"type": "image", "data": str(data)}:
            return f"data:image;base64,{data}"
    # The class is known by its module's name, so that no process imports PIL just for this test.
    if not any(kind.__module__ == "PIL.Image" for kind in type(item).__mro__):
        return None
    item.convert("RGBA").save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
