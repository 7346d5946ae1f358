"""Apply `data.format_prompt`, a Jinja template around each text prompt, as in EasyR1."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config.errors import UserError, first_line


def with_prompt_template(prompt: Any, file: str | None) -> Any:
    """Return a text prompt rendered through the template `file`. Any other prompt is returned as it is."""
    if not file or not isinstance(prompt, str) or not prompt.strip():
        return prompt
    try:
        return _template(file).render(content=prompt)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise UserError(
            f"data.format_prompt: {file} must be a Jinja file that uses content: {first_line(error)}"
        ) from None


@cache
def _template(file: str) -> jinja2.Template:
    text = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    if "content" not in text:
        raise ValueError("it never mentions content")
    return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(text)
