"""The files of other projects that `make env` installs beside the tests' environment."""

import sys
from pathlib import Path

import pytest

PEERS = Path(sys.prefix, "peers")
TEMPLATES = PEERS / "trl" / "chat_templates"
VERL = PEERS / "verl"
OPENENV, FASTMCP_3 = Path(sys.prefix, "openenv"), Path(sys.prefix, "fastmcp_3")
TRANSFORMERS_4 = Path(sys.prefix, "transformers_4")
needs_peers = pytest.mark.skipif(
    not PEERS.is_dir(), reason="`make env` has not installed trl's and verl's files"
)
needs_verifiers = pytest.mark.skipif(
    not Path(sys.prefix, "verifiers").is_dir(), reason="`make verifiers` has not installed it"
)
