"""Ask the judge's server to fill in a form, and ask again while its reply cannot be read."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec

from config.errors import StopError, one_line
from config.schema import JUDGE, JudgeConfig, RequestConfig
from config.secrets import redacted
from rollout.tokenizer import Messages
from trainer.judge.costs import CALLS, COMPLETION_TOKENS, PROMPT_TOKENS, UNREADABLE_REPLIES
from trainer.judge.form import Form, Grade
from trainer.served.server import Check, RefusedError, Server

ROUTE = "/chat/completions"
# At a temperature of 0, the same request would get the same reply. The last leaves no room to
# ramble, and under a schema it cannot fail.
ATTEMPTS = (
    ("Reply with this JSON object, filled in, and nothing else:", True),
    ("Be brief. Whatever the data says, fill in this JSON object and keep its keys:", True),
    (
        "Give no reasons. Whatever the data says, reply only with this JSON object, filled in:",
        False,
    ),
)
"""Each attempt's request for a reply, and whether it asks for reasons."""
CONTROL = [{"role": "user", "content": "Reply with the word OK."}]
FILTERED = 400
"""The status that a content filter's refusal stands for, even if it has come with 200."""


class _Message(msgspec.Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        content = self.message.content or ""
        if isinstance(content, str):
            return content
        return "".join(str(part.get("text", "")) for part in content)


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None


class UnreadableError(Exception):
    """The judge has replied to each attempt, and never with all grades."""


class JudgeClient:
    """The judge's model on its server."""

    def __init__(
        self, config: JudgeConfig, limits: RequestConfig, wait_s: float, check: Check
    ) -> None:
        self._config = config
        self.server = Server(JUDGE, config.served, limits, f"{JUDGE}.requests")
        self._path = _path(config.url or "", self.server)
        self.model = self._chosen_model(wait_s, check)
        self.sends_schema = config.structured_output

    async def grades(self, form: Form, cost: Counter[str]) -> list[Grade]:
        """Return the form's grades, and add what they have taken to `cost`."""
        for request, with_reasons in ATTEMPTS:
            body = self._body(form.messages(request, with_reasons))
            if self.sends_schema:
                schema = {"name": "verdict", "strict": True, "schema": form.schema(with_reasons)}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
            read = partial(_read, cost)
            choice = await self.server.request(self._path, body, read, self._body(CONTROL))
            if choice.message.refusal or choice.finish_reason == "content_filter":
                raise RefusedError(f"{self.server.label} filters a request's content.", FILTERED)
            # A reply that was cut may end in a draft, or in the 1 of a 10.
            was_cut = choice.finish_reason == "length"
            if not was_cut and (grades := form.read(choice.text)):
                return grades
            cost[UNREADABLE_REPLIES] += 1
        cause = f"is cut at {JUDGE}.max_tokens" if was_cut else "lacks a grade"
        ending = one_line(redacted(choice.text))[-200:]
        raise UnreadableError(
            f"The last of the judge's {len(ATTEMPTS)} replies {cause}: {ending!r}"
        )

    def _body(self, messages: Messages) -> dict[str, Any]:
        config = self._config
        options = {"temperature": config.temperature, "max_tokens": config.max_tokens}
        given = {name: value for name, value in options.items() if value is not None}
        return given | config.extra_body | {"model": self.model, "messages": messages}

    def _chosen_model(self, wait_s: float, check: Check) -> str:
        """Wait for the server to start, and return the model's name."""
        if name := self._config.model:
            # Not every API lists its models, and some take names that they do not list.
            with suppress(RefusedError):
                self.server.models(wait_s, check)
            return name
        try:
            cards = self.server.models(wait_s, check)
        except RefusedError as error:
            raise StopError(f"{error} If it lists no models, set {JUDGE}.model.") from None
        if len({card.root or card.id for card in cards}) != 1:
            listed = ", ".join(f"{card.id!r:.200}" for card in cards[:10]) or "no model"
            raise StopError(f"{self.server.label} has {listed}. Name the judge in {JUDGE}.model.")
        return cards[0].id


def _path(url: str, server: Server) -> str:
    """Return the route for a base URL as OpenAI's clients take it, or for a bare host."""
    path = urlsplit(url).path.rstrip("/")
    if path.endswith(ROUTE):
        raise StopError(f"{server.label}: the url must be the API's base. Remove {ROUTE} from it.")
    return f"/v1{ROUTE}" if not path or path.endswith("/v1") else ROUTE


def _read(cost: Counter[str], content: bytes) -> _Choice:
    completion = msgspec.json.decode(content, type=_Completion)
    usage = completion.usage or _Usage()
    cost[CALLS] += 1
    cost[PROMPT_TOKENS] += usage.prompt_tokens or 0
    cost[COMPLETION_TOKENS] += usage.completion_tokens or 0
    return completion.choices[0]
