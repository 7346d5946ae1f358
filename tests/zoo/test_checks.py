import re

from tests.support.workers import config_for
from trainer.algorithms.choice import roles_of
from trainer.checks.models import model_problems


def test_the_advice_for_a_short_context_works_on_a_multimodal_model(zoo):
    def problems(*overrides):
        config = config_for(zoo("qwen3_5"), "data.max_response_length=5000", *overrides)
        roles = roles_of(config)
        return list(model_problems(config, roles, roles["actor"].tokenizer()))

    [problem] = problems()
    key = re.search(r"\S+max_position_embeddings", problem)[0]
    assert not problems(f"+{key}=8192")
