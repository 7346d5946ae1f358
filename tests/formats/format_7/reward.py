def compute_score(solution_str):
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    return {"score": letters / 6, "letters": letters}
