"""GRPO whose groups also hold an expert's answer, and replayed samples of earlier steps.

A group in which every sample is wrong teaches GRPO nothing. Here it gets the expert's answer, and
a prompt that comes again gets its last right sample. Arguments are passed on as settings.
"""

import random
import sys

import numpy as np
from grpo import MAX_TOKENS, RATE, SETTINGS, advantages_of, problem, reward

import tandem

STEPS, PROBLEMS, PROMPTS, GROUP_SIZE = 10, 24, 8, 4

random.seed(0)
problems = [problem() for _ in range(PROBLEMS)]
replay: dict[int, tandem.Sample] = {}

with tandem.Session(SETTINGS + sys.argv[1:]) as session:
    tokenizer = session.tokenizer
    for step in range(1, STEPS + 1):
        futures = {
            index: session.sample(problems[index][0], GROUP_SIZE, max_tokens=MAX_TOKENS)
            for index in random.sample(range(PROBLEMS), PROMPTS)
        }
        rows, fresh_rewards, experts, replayed = [], [], 0, 0
        for index, future in futures.items():
            samples, answer = future.result(), problems[index][1]
            group = [sample.row() for sample in samples]
            rewards = [reward(sample.text, answer) for sample in samples]
            fresh_rewards += rewards
            right = [sample for sample, score in zip(samples, rewards, strict=True) if score]
            if index in replay:
                # Its row has the log-probs of the weights that sampled it, for PPO's ratio.
                group.append(replay[index].row())
                rewards.append(1.0)
                replayed += 1
            elif not right:
                # No sampler wrote this, so the present policy's log-probs stand in for one's.
                tokens = [*tokenizer.encode(f"It is {answer}."), tokenizer.eos_token_id]
                expert = tandem.Row(samples[0].prompt, tokens)
                [expert.columns["sampler_log_probs"]] = session.forward([expert]).result().log_probs
                group.append(expert)
                rewards.append(1.0)
                experts += 1
            if right:
                replay[index] = right[0]
            for row, advantage in zip(group, advantages_of(rewards), strict=True):
                row.columns["advantages"] = advantage / (PROMPTS * GROUP_SIZE * MAX_TOKENS)
                rows += [row] if advantage else []
        if rows:
            session.forward_backward(rows, "ppo")
            session.optim_step(RATE)
        print(
            f"step {step}: reward {np.mean(fresh_rewards):.2f}, "
            f"with {experts} expert and {replayed} replayed answers"
        )
