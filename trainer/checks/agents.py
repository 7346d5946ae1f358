"""Check a run's agent and tools against its chat template, without running an episode."""

from collections.abc import Iterator

from config.errors import first_line
from config.findings import Finding
from config.schema import MODEL, ROLLOUT, Config
from rollout.chat.template import continuation, format_of, written_call
from rollout.chat.tool_formats import tool_parsers
from rollout.environments.tools.client import Schemas
from rollout.tokenizer import Tokenizer
from trainer.data.image_processing import ImageProcessing
from trainer.episodes.agent_setup import DEFAULT_FORMAT

FORMAT_KEY = f"{ROLLOUT}.multi_turn.format"


def agent_findings(
    config: Config, schemas: Schemas | None, tokenizer: Tokenizer, is_launch: bool
) -> Iterator[Finding]:
    """Check that the agent loads, and that the chat template's tools and calls can be used."""
    data, agent = config.data, config.rollout.agent
    if agent.verifiers.name:  # Listing its tasks has loaded and checked it.
        yield Finding("agents", "pass", f"verifiers:{agent.verifiers.name} plays the episodes.")
    elif agent.is_custom:
        # Only these runs should import the web server.
        from rollout.environments.agents.handles import Launcher

        Launcher(agent, "", config.reward.startup_timeout_s).close()
        yield Finding("agents", "pass", "The agent can be started.")
    if config.rollout.has_agents and agent.images and not ImageProcessing.of(tokenizer, data):
        yield Finding(
            "agents",
            "fail",
            f"{config.model.path} takes no images. Turn {ROLLOUT}.agent.images off.",
        )
    if not schemas:
        return
    names = [schema["function"]["name"] for schema in schemas]
    variables = data.apply_chat_template_kwargs
    try:
        prompt = tokenizer.render(
            [{"role": "user", "content": "?"}], True, **variables | {"tools": schemas}
        )
        tool_turn = continuation(tokenizer, [{"role": "tool", "content": "OUTPUT"}], variables)
        if "OUTPUT" not in tokenizer.backend.decode(tool_turn):
            raise ValueError("it leaves it out")
    except Exception as error:  # A template is a program, and may raise anything.
        yield Finding(
            "tools",
            "fail",
            f"The chat template cannot write a tool's message: {first_line(error)}. Set "
            f"{MODEL}.custom_chat_template.",
        )
        return
    if data.system_prompt or all(name in prompt for name in names):
        yield Finding("tools", "pass", ", ".join(names))
    else:
        yield Finding(
            "tools",
            "warn",
            "The chat template does not show the model its tools. Describe them in "
            "data.system_prompt, unless the model knows them already.",
        )
    call = written_call(tokenizer, variables)
    may_assume = is_launch or bool(data.system_prompt)
    yield _format_finding(config.rollout.multi_turn.format, call, may_assume)


def _format_finding(chosen: str | None, call: str | None, may_assume: bool) -> Finding:
    """Compare the user's format with the template's `call`.

    With neither, the default holds if `may_assume` is set.
    """
    found = call and format_of(call)
    known = ", ".join(tool_parsers())
    if chosen and found and tool_parsers()[chosen] is not tool_parsers()[found]:
        return Finding(
            "tools",
            "warn",
            f"{FORMAT_KEY} is {chosen}, but the chat template writes calls as {found}. Remove the "
            f"key, unless the model has learnt to write {chosen}.",
        )
    if chosen or found:
        return Finding("tools", "pass", f"Calls are read as {chosen or found}.")
    if call:
        return Finding(
            "tools",
            "fail",
            "No parser reads the tool calls that the chat template writes, such as "
            f"{call.strip()!r:.200}. Add one with register_tool_parser, or set {FORMAT_KEY}: "
            f"{known}.",
        )
    if may_assume:
        return Finding(
            "tools",
            "warn",
            "The chat template writes no tool calls, so their format is not known. They are read "
            f"as {DEFAULT_FORMAT}, unless you set {FORMAT_KEY}.",
        )
    return Finding(
        "tools",
        "fail",
        "The chat template writes no tool calls, so their format is not known. Set "
        f"{FORMAT_KEY} to the one that the model has learnt: {known}.",
    )
