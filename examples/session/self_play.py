"""Two adapters on one base model play a zero-sum game, and each learns from its own reward.

Both name a color at once. The seeker wins if it is the same, and the hider if not. Whoever does not
name exactly one of the colors loses to an opponent who does. Arguments are passed on as settings.
"""

import re
import sys

import numpy as np
from grpo import SETTINGS, advantages_of

import tandem

STEPS, GAMES, MAX_TOKENS, RATE = 10, 32, 8, 3e-4
COLORS = {"red", "green", "blue"}
PROMPTS = {
    "hider": "Pick a color that I will not guess: red, green or blue. Say one word.",
    "seeker": "Guess my color: red, green or blue. Say one word.",
}


def move(text: str) -> str | None:
    named = COLORS.intersection(re.findall(r"[a-z]+", text.lower()))
    return named.pop() if len(named) == 1 else None


def seekers_reward(hidden: str | None, guess: str | None) -> float:
    if hidden and guess:
        return 1.0 if hidden == guess else -1.0
    return float(bool(guess)) - float(bool(hidden))


with tandem.Session([*SETTINGS, "model.lora_rank=8", *sys.argv[1:]]) as session:
    players = {"hider": session, "seeker": session.new_adapter()}
    for step in range(1, STEPS + 1):
        # Both are asked before either is waited for, so they share the engine's batches.
        futures = {
            name: player.sample(
                [{"role": "user", "content": PROMPTS[name]}], GAMES, max_tokens=MAX_TOKENS
            )
            for name, player in players.items()
        }
        samples = {name: future.result() for name, future in futures.items()}
        moves = {name: [move(sample.text) for sample in samples[name]] for name in players}
        won = list(map(seekers_reward, moves["hider"], moves["seeker"]))
        rewards = {"seeker": won, "hider": [-score for score in won]}
        for name, player in players.items():
            pairs = zip(samples[name], advantages_of(rewards[name]), strict=True)
            rows = [sample.row(advantages=advantage / GAMES) for sample, advantage in pairs]
            player.forward_backward(rows, "ppo")
            player.optim_step(RATE)
        legal = {name: np.mean([bool(one) for one in moves[name]]) for name in players}
        print(
            f"step {step}: the seeker's reward is {np.mean(won):+.2f}; legal moves: "
            f"hider {legal['hider']:.2f}, seeker {legal['seeker']:.2f}"
        )
