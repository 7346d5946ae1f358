"""The reward for the shapes task: 1 if the response is the shape's colour and nothing else."""


def compute_score(solution_str: str, ground_truth: str) -> float:
    return float(solution_str.strip(" .\n").lower() == ground_truth)
