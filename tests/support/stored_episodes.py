"""Made-up episodes in a run folder."""

from trainer.storage.sample_files import write_sample


def episode(**fields):
    """Return a record as a run stores it. Any further name is a field of the reward."""
    output, reward = fields.get("output", "4"), fields.get("reward", 1.0)
    question = fields.get("input", "2 + 2?")
    segment = {
        "context": f"<user>{question}<assistant>",
        "pieces": list(output),
        "log_probs": [-0.5] * len(output),
        "trained": [1] * len(output),
    }
    return {
        "score": reward,
        "gts": "4",
        "data_source": "sums",
        "row": 0,
        "place": "a.jsonl, row 1",
        "group": 0,
        "sample": 0,
        "group_size": 1,
        "reward": reward,
        "terms": [] if reward is None else [{"name": "rule", "score": reward, "weight": 1.0}],
        "advantage": 0.0,
        "tokens": len(output),
        "trained_tokens": len(output),
        "was_cut": False,
        "input": question,
        "output": output,
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": output},
        ],
        "segments": [segment],
        "kept": ["random"],
    } | fields


def write_step(folder, step, episodes, split="train"):
    write_sample(folder, step, split, episodes)
