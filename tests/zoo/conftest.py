import functools

import pytest

from tests.support.peers import PEERS
from tests.zoo.families import FAMILIES

IN_CI = ("qwen3_5", "gpt_oss")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Give the folder of a family's checkpoint."""
    from tests.zoo.checkpoints import write_checkpoint

    if not PEERS.is_dir():
        pytest.skip("`make env` has not installed trl's chat templates")
    return functools.cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in FAMILIES
    ]
)
def family(request):
    return request.param


@pytest.fixture(autouse=True)
def title_for_the_table(request, record_property):
    if "family" in request.fixturenames:
        record_property("family", FAMILIES[request.getfixturevalue("family")].title)
