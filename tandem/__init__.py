"""Tandem from Python. Each call runs the command of the same name in a process of its own.

This package imports none of Tandem's others, so a caller's own `config` or `reward` stays theirs.
"""

from tandem.calls import dpo, evaluate, rm, sft, train
from tandem.environment import Environment
from tandem.errors import InfrastructureError, PolicyError, RunError, TemporaryError, UserError
from tandem.results import Evaluation, Result
from tandem.session import Session
from tandem.tables import episodes
from tandem_internal.session_values import Output, Row, Sample
from tandem_internal.step import Step

__all__ = [
    "Environment",
    "Evaluation",
    "InfrastructureError",
    "Output",
    "PolicyError",
    "Result",
    "Row",
    "RunError",
    "Sample",
    "Session",
    "Step",
    "TemporaryError",
    "UserError",
    "dpo",
    "episodes",
    "evaluate",
    "rm",
    "sft",
    "train",
]
