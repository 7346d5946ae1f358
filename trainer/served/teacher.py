"""Connect to a teacher's server, and check that it can teach this student."""

from collections.abc import Iterator
from dataclasses import replace

from config.errors import StopError
from config.schema import TEACHER_LOSS, TEACHERS, TeachersConfig
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from trainer.served.identity import chosen_model, vocabulary_difference
from trainer.served.language_model import ServedModel
from trainer.served.server import Check, ModelCard, RefusedError, Server

TRIAL_TEXT = "One, two, three, four."


def served_teacher(config: TeachersConfig, name: str, check: Check) -> ServedModel:
    server, card = _connect(config, name, config.requests.startup_timeout_s, check)
    return ServedModel(server, card.id, config.distillation_loss.top_k, check)


def teacher_problems(
    config: TeachersConfig, name: str, tokenizer: Tokenizer, context_length: int, wait_s: float
) -> Iterator[str]:
    """Yield what is wrong with a served teacher, given the student's tokenizer and context."""
    server, card = _connect(replace(config, requests=config.requests.for_checks), name, wait_s)
    if card.max_model_len and card.max_model_len <= context_length:
        yield (
            f"{server.label} reads {card.max_model_len} tokens, and needs one more than the "
            f"{context_length} of a prompt and a response. Start it with --max-model-len "
            f"{context_length + 1}, or lower data.max_response_length."
        )
    if difference := vocabulary_difference(server, card.id, tokenizer):
        yield (
            f"{server.label} has another vocabulary than the student: {difference}. Serve a "
            "teacher with the student's tokenizer."
        )
        return
    # The likeliest token shows best whether the server gives logits, so it is always asked for.
    top_k = config.distillation_loss.top_k or 1
    [ids] = tokenizer.encode_rendered([TRIAL_TEXT])
    try:
        ServedModel(server, card.id, top_k).forward(Batch.of_rows([(ids[:1], ids[1:])]))
    except RefusedError as error:
        cure = f"Start it with --max-logprobs {top_k}, or lower {TEACHER_LOSS}.topk."
        is_about_k = "max allowed" in str(error)
        yield f"{error} {cure if is_about_k else 'Serve a model that generates text.'}"
    except StopError as error:
        yield str(error)


def _connect(
    config: TeachersConfig, name: str, wait_s: float, check: Check = lambda: None
) -> tuple[Server, ModelCard]:
    teacher = config.teachers[name]
    server = Server(f"{TEACHERS}.{name}", teacher, config.requests, "distillation.requests")
    paths = [teacher.model_path] if teacher.model_path else []
    return server, chosen_model(server, server.models(wait_s, check), paths)
