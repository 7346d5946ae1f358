"""The fields of an episode's record, which samples, dumps, callbacks and evaluations share.

A record is flat, as verl's dumps are: the rewards' own fields stand beside these.
"""

from typing import Any

Record = dict[str, Any]
SPLITS = ("train", "validation")
FROM_REWARDS = ("score", "failure", "failure_kind")
VERLS = ("step", "input", "output", "gts")
DESCRIPTIVE = ("environment", "data_source", "row", "place", "group", "trained_tokens")
CONVERSATION = ("messages", "tools", "exchanges", "branches")
OUTCOME = ("reward", "advantage", "terms", "tokens", "was_cut", "segments")
PLACE_IN_RUN = ("split", "sample", "group_size", "kept")
OWN_FIELDS = frozenset((*VERLS, *DESCRIPTIVE, *CONVERSATION, *OUTCOME, *PLACE_IN_RUN))
"""A reward's field with one of these names is stored as `reward/<name>`."""
LISTS = (*CONVERSATION, "terms", "segments", "kept")
