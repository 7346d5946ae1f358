"""The model that a server offers, and what a request may ask of it."""

import os
from dataclasses import dataclass
from pathlib import Path

from config.errors import UserError
from config.schema.serve import ServeConfig
from tandem_internal.session_values import Array
from trainer.serve.store import EXTERNAL, Record
from trainer.session.session import Session


@dataclass(frozen=True)
class Offer:
    """It checks what needs no computation, so that a request past a limit fails at once."""

    config: ServeConfig
    names: tuple[str, ...]
    """What a client may call the model. The server uses the first."""
    vocab_size: int
    context_length: int
    max_rank: int

    @classmethod
    def of(cls, session: Session) -> "Offer":
        config = session.config
        names = model_names(config.model.path, config.serve.model_name)
        rank = config.session.max_rank or 0
        return cls(config.serve, names, session.vocab_size, session.context_length, rank)

    @property
    def name(self) -> str:
        return self.names[0]

    def require_model(self, name: str) -> None:
        if os.path.normpath(name) not in map(os.path.normpath, self.names):
            raise UserError(
                f"This server has only the base model {self.name}, not {name!r:.200}. Use that "
                "name, or start a server with the other model.path."
            )

    def require_loadable(self, record: Record) -> None:
        if record.kind == EXTERNAL:
            raise UserError(f"{record.path} is only for download. Name another checkpoint.")
        self.require_model(record.run.base_model)
        self.require_rank(record.run.rank)

    def require_rank(self, rank: int) -> None:
        if not 0 < rank <= self.max_rank:
            raise UserError(
                f"The rank is {rank}, and this server takes 1 to {self.max_rank}. Lower it, or "
                "start the server with a higher session.max_rank."
            )

    def require_length(self, what: str, length: int) -> None:
        if not 0 < length < self.context_length:
            raise UserError(
                f"{what} has {length:,} tokens, and this server takes 1 to "
                f"{self.context_length - 1:,}. Change it, or raise rollout.max_model_len."
            )

    def require_tokens(self, what: str, ids: Array) -> None:
        if ids.dtype.kind != "i":
            raise UserError(f"{what} must be token ids, of dtype int64.")
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise UserError(
                f"{what} has the token {outside[0]}, and the model's are 0 to "
                f"{self.vocab_size - 1}. Use the tokenizer of {self.name}."
            )

    def require_width(self, what: str, width: int) -> None:
        if not 0 <= width <= (most := min(self.config.max_top_k, self.vocab_size)):
            raise UserError(
                f"{what} asks for {width} tokens at each position, and this server takes up to "
                f"{most}. Ask for fewer, or raise serve.max_top_k."
            )


def model_names(path: str, chosen: str | None) -> tuple[str, ...]:
    """Return the names of the model. A client loads its tokenizer by the first."""
    names = [path]
    if (folder := Path(path).expanduser()).is_dir():
        # The SDK takes the third of exactly three parts for a variant's name, and drops it.
        absolute = str(folder.absolute())
        names.insert(0, f"{absolute}/." if absolute.count("/") == 2 else absolute)
    return (chosen, *names) if chosen else tuple(names)
