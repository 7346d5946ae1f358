"""GRPO on a session teaches SmolLM2-135M-Instruct sums. Arguments are passed on as settings."""

import random
import re
import sys

import numpy as np

import tandem

SETTINGS = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "rollout.max_model_len=80"]
STEPS, PROMPTS, GROUP_SIZE, MAX_TOKENS, RATE = 10, 8, 8, 16, 1e-5


def problem() -> tuple[list[dict[str, str]], str]:
    a, b = random.randrange(50), random.randrange(50)
    return [{"role": "user", "content": f"What is {a} + {b}?"}], str(a + b)


def reward(text: str, answer: str) -> float:
    return float(re.findall(r"-?\d+", text)[-1:] == [answer])


def advantages_of(rewards: list[float]) -> np.ndarray:
    return (np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)


def learn(policy: tandem.Session, groups: list, rewards: list[list[float]]) -> None:
    """Take one step. A loss is a sum, so dividing by the tokens makes it their mean."""
    tokens = sum(len(sample.tokens) for group in groups for sample in group)
    rows = [
        sample.row(weights=advantage / tokens)
        for group, scores in zip(groups, rewards, strict=True)
        for sample, advantage in zip(group, advantages_of(scores), strict=True)
        if advantage
    ]
    if rows:
        # On fresh samples, the policy gradient is that of cross-entropy weighted by advantage.
        policy.forward_backward(rows, "cross_entropy")
        policy.optim_step(RATE).result()


if __name__ == "__main__":
    random.seed(0)
    with tandem.Session(SETTINGS + sys.argv[1:]) as session:
        for step in range(1, STEPS + 1):
            chats, answers = zip(*(problem() for _ in range(PROMPTS)), strict=True)
            futures = [session.sample(chat, GROUP_SIZE, max_tokens=MAX_TOKENS) for chat in chats]
            groups = [future.result() for future in futures]
            rewards = [
                [reward(sample.text, answer) for sample in group]
                for group, answer in zip(groups, answers, strict=True)
            ]
            learn(session, groups, rewards)
            print(f"step {step}: reward {np.mean(rewards):.2f}")
        session.save("runs/session-grpo")
