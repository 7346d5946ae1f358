"""Write what a reward model's training adds to each row into its chat template.

RL, a server and transformers all give a reward model bare messages. With this template they give it
the tokens that it has learnt from, whatever their own settings are.
"""

from typing import Any

from rollout.tokenizer import Tokenizer
from trainer.data.preferences import RewardPairSet

# Jinja reads Python's literals. transformers removes the newline after each tag.
SYSTEM_PROMPT = """\
{%% if messages[0]['role'] not in ['system', 'developer'] %%}
{%% set messages = [{'role': 'system', 'content': %(value)r}] + messages %%}
{%% endif %%}
"""
# transformers passes `tools` and `documents` as None if the caller has none.
VARIABLE = """\
{%% if %(name)s is not defined or %(name)s is none %%}
{%% set %(name)s = %(value)r %%}
{%% endif %%}
"""


def scoring_template(rows: RewardPairSet) -> str | None:
    """Return the chat template for a reward model of these rows, or None if its own will do."""
    system_prompt = rows.encoder.config.system_prompt
    if rows.is_plain_text:
        return with_defaults(_plain_text_template(rows.tokenizer), system_prompt, {})
    variables = rows.shared_variables()
    if not (system_prompt or variables):
        return None
    template = rows.tokenizer.backend.get_chat_template(tools=variables.get("tools"))
    return with_defaults(template, system_prompt, variables)


def with_defaults(template: str, system_prompt: str | None, variables: dict[str, Any]) -> str:
    """Return a template that has this system prompt and these variables, unless it gets others."""
    defaults = [SYSTEM_PROMPT % {"value": system_prompt}] if system_prompt else []
    for name, value in variables.items():
        if name.isidentifier():  # No template can read any other name.
            defaults.append(VARIABLE % {"name": name, "value": value})
    return "".join([*defaults, template])


def _plain_text_template(tokenizer: Tokenizer) -> str:
    """Return a chat template that only joins the messages, as rows of plain text are trained."""
    joined = (
        "{% for message in messages %}{{ message['content'] }}"
        "{{ '\\n\\n' if message['role'] == 'system' }}{% endfor %}"
    )
    ending = "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    return ("{{ bos_token }}" if tokenizer.start_ids else "") + joined + ending
