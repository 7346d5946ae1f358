"""Hide the credentials that are written in source code or in a configuration file.

Nothing here is remembered as a secret, since a wrong guess would then change what a run stores of
its episodes.
"""

import re

from config.secrets import ASSIGNMENT, HIDDEN, OPTION, is_secret_name, redacted, secrets_in_variable

# Unlike `key` or `token`, these words have no other meaning in code.
CERTAIN_NAME = re.compile(r"passw|passphrase|secret|api[_-]?key", re.IGNORECASE)
# This finds `name = "x"`, `name: str = "x"`, `"name": "x"`, `get("name", "x")` and `f() or "x"`.
LITERAL = re.compile(
    r"""(?<![\w.-])([\w.-]+)
    (?: ["']?\]?\s*(?::[\w\[\] |.]{1,40})?(?:==?|:) | ["']\s*, | ["']\)\s*or )
    [\s(\[]*[rbfRBF]{0,2}(?:"{3}|'{3}|["'])(?=([^"'\n]+))""",
    re.VERBOSE,
)
# This finds the items of `name = [...]`, `name=(...)` and `"name": {...}`, but no dict's keys.
COLLECTION = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?\s*(?::[\w\[\] |.,]{1,40})?[=:]\s*[(\[{](?=([^()\[\]{}]*))"""
)
ITEM = re.compile(r"""(["'])([^"'\n]*)\1(\s*:)?""")
PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*")
SCHEME = re.compile(r"^(Bearer|Basic|Token) ")
# These are the characters of hexadecimal and of both kinds of base64.
LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{32,}")
LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
LONGEST_RANDOM_PIECE = 3.5


def code_without_secrets(text: str, is_python: bool) -> str:
    """Return a file's text without known secrets, values named as one, and long random words."""
    named = [(found[1], found[2], found.span(2)) for found in LITERAL.finditer(text)]
    for found in COLLECTION.finditer(text):
        items = ITEM.finditer(text, *found.span(2))
        named += [(found[1], item[2], item.span(2)) for item in items if item[2] and not item[3]]
    for found in (*ASSIGNMENT.finditer(text), *OPTION.finditer(text)):
        # In Python, a value without quotes is mostly an expression.
        is_expression = re.search(r"[()\[\].]", found[2]) or not re.search(r"\d", found[2])
        if not (is_python and is_expression):
            named.append((found[1], found[2], found.span(2)))
    kept, position = [], 0
    for start, end in sorted(span for name, value, span in named if _is_credential(name, value)):
        if start >= position:
            kept += [text[position:start], HIDDEN]
        position = max(position, end)
    text = redacted(PRIVATE_KEY.sub(HIDDEN, "".join([*kept, text[position:]])))
    return LONG_WORD.sub(lambda word: HIDDEN if _looks_random(word[0]) else word[0], text)


def _looks_random(word: str) -> bool:
    """Return whether a long run of letters and digits in a word falls into short pieces.

    A name such as Qwen2ForCausalLM consists of words and numbers. In random text, the case changes
    or a number begins about every second character.
    """
    runs = LONG_RUN.findall(word)
    return any(len(run) / len(PIECE.findall(run)) <= LONGEST_RANDOM_PIECE for run in runs)


def _is_credential(name: str, value: str) -> bool:
    value = SCHEME.sub("", value)
    if not is_secret_name(name) or value.startswith(("$", "{")):
        return False
    if CERTAIN_NAME.search(name):
        return True
    return " " not in value and bool(secrets_in_variable(name, value))
