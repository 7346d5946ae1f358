"""Read a number exactly, and split a quantity into its value and its unit."""

import re
from fractions import Fraction
from typing import NamedTuple

DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
FRACTION = (
    rf"(?:{DECIMAL}\s*/\s*{DECIMAL}|\\[dt]?frac\s*\{{\s*-?{DECIMAL}\s*\}}\s*\{{\s*{DECIMAL}\s*\}})"
)
MAGNITUDES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?P<whole>\d+(?:\s+|(?=\\)))?(?P<fraction>{FRACTION})|(?P<decimal>{DECIMAL})"
    r"(?:(?:[eE]|\s*(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}])\s*10\^)"
    r"\{?(?P<exponent>[-+]?\d{1,3})\}?)?)"
    rf"(?:\s*(?P<magnitude>(?i:{'|'.join(MAGNITUDES)}))s?)?"
)
TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
# The spellings of one unit stand between two commas, the standard one first. A plural needs none.
UNIT_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
    in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound,
    oz ounce, mL ml milliliter millilitre, L l liter litre, ms millisecond, s sec second,
    min minute, h hr hour, yr year, dollar USD, euro EUR, cent, degree deg, rad radian, celsius,
    fahrenheit, percent, N newton, J joule, W watt, V volt, Hz hertz, Pa pascal, mW, MW, mV, kB KB,
    Mb, MB, Gb, GB, kW kilowatt, kJ kilojoule, per, square sq, cubic cu
"""
UNITS = {name: names[0] for names in map(str.split, UNIT_SPELLINGS.split(",")) for name in names}
CURRENCIES = {
    "$": "dollar",
    "\N{EURO SIGN}": "euro",
    "\N{POUND SIGN}": "pound",
    "\N{YEN SIGN}": "yen",
}
SYMBOLS = CURRENCIES | {
    "%": "percent",
    "\N{CENT SIGN}": "cent",
    "\N{DEGREE SIGN}": "degree",
    "/": "per",
}
ABBREVIATIONS = {
    "mph": "mile per hour",
    "kph": "km per hour",
    "degree C": "celsius",
    "degree F": "fahrenheit",
    "degree celsius": "celsius",
    "degree fahrenheit": "fahrenheit",
    "per cent": "percent",
}
FILLERS = {"each", "total", "altogether", "old", "long", "left", "of"}
# After a number, these words change its value, make it a date or a time, or take it back.
NOT_A_UNIT = re.compile(
    rf"(?i)({'|'.join(MAGNITUDES)}|lakh|crore|half|halve|third|(four|fif|six|seven|eigh|nin|ten|hundred|thousand)th"
    r"|squared|cubed|factorial|root|sqrt|plus|minus|over|negative|and|or|to|not|maybe|wrong|incorrect|least|most|than"
    r"|[ap]m|bce?|ad|sin|cos|tan|log|pi|e|i|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)s?"
)
UNIT_WORD = re.compile(r"[^\W\d_]+(?:\^\{?-?\d\}?)?|\S")
UNIT_START = re.compile(
    rf"(?<=[\d}})])\s*(?=[^\W\d_]|[{''.join(SYMBOLS)}]|\\(?:text|mbox|mathrm))|(?<=\\pi)\s+"
)
BASE = re.compile(r"(\d[\dA-F.]*)_\{?(\d+)\}?")
MOST_UNIT_WORDS = 4


class Quantity(NamedTuple):
    """An answer's value as it is written, and its unit's words, each in one standard spelling."""

    value: str
    unit: tuple[str, ...] = ()


def number_in(text: str) -> Fraction | None:
    """Return the exact value of a text that is one number, such as 1,200.5, 3/4 or "5 million"."""
    if not (number := NUMBER.fullmatch(TEXT.sub(r" \1", text).strip())):
        return None
    if number["fraction"]:
        top, bottom = (
            Fraction(part.replace(",", ""))
            for part in re.findall(rf"-?{DECIMAL}", number["fraction"])
        )
        if not bottom:
            return None
        value = int(number["whole"] or 0) + top / bottom
    else:
        exponent = int(number["exponent"] or 0)
        value = Fraction(number["decimal"].replace(",", "")) * Fraction(10) ** exponent
    value *= MAGNITUDES.get((number["magnitude"] or "").lower(), 1)
    return -value if number["sign"] == "-" else value


def quantity_in(text: str, letters_are_variables: bool = False) -> Quantity:
    """Split off a currency sign and a trailing unit.

    The base of a number such as 101_2 counts as its unit.
    """
    if in_base := BASE.fullmatch(text):
        return Quantity(in_base[1], ("base", in_base[2]))
    currency: tuple[str, ...] = ()
    if priced := re.match(rf"(-?)([{''.join(CURRENCIES)}])\s*", text):
        text = priced[1] + text[priced.end() :]
        currency = (UNITS.get(CURRENCIES[priced[2]], CURRENCIES[priced[2]]),)
    # A magnitude belongs to the value, even if it shares one \text with the unit.
    text = re.sub(
        rf"(?i)\s*\\text\s*\{{\s*({'|'.join(MAGNITUDES)})\b", r" \1\\text{", text
    ).removesuffix(r"\text{}")
    starts = [
        *UNIT_START.finditer(text),
        *re.finditer(rf"(?i)(?:{'|'.join(MAGNITUDES)})s?\b\s*()", text),
    ]
    for start in starts:
        value, rest = text[: start.end()], text[start.end() :]
        if unit := _unit(rest, value[-1:].isspace(), letters_are_variables):
            return Quantity(
                value.strip(),
                tuple(dict.fromkeys(word for word in currency + unit if word not in FILLERS)),
            )
    return Quantity(text, currency)


def _unit(text: str, is_spaced: bool, letters_are_variables: bool) -> tuple[str, ...]:
    """Return the standard words of a unit, or none if `text` could be part of the value."""
    is_marked = bool(TEXT.search(text))
    written = UNIT_WORD.findall(TEXT.sub(r" \1", text).replace(".", ""))
    spelled = " ".join(map(_standard, written))
    for short, long in ABBREVIATIONS.items():
        spelled = re.sub(rf"\b{short}\b", " ".join(map(_standard, long.split())), spelled)
    words = spelled.split()
    if not 0 < len(words) <= MOST_UNIT_WORDS or words[0] == "per":
        return ()
    if re.fullmatch(r"[A-Za-z](\^.*)?", text) and (letters_are_variables or not is_spaced):
        return ()
    for word in words:
        name = word.partition("^")[0]
        is_word = name.isalpha() and (is_marked or (is_spaced and len(name) >= 3))
        if NOT_A_UNIT.fullmatch(name) or not (name in UNITS or name in FILLERS or is_word):
            return ()
    # Capitalised words make a name, such as "12 Angry Men".
    long_titles = (word for word in written if word.istitle() and len(word) > 3)
    if not is_marked and any(_standard(word) not in UNITS for word in long_titles):
        return ()
    return tuple(
        re.sub(r"cubic (\w+)", r"\1^3", re.sub(r"square (\w+)", r"\1^2", " ".join(words))).split()
    )


def _standard(word: str) -> str:
    """Return the standard spelling of a unit. Case matters only in a symbol, as in mW and MW."""
    name, caret, power = SYMBOLS.get(word, word).partition("^")
    if name not in UNITS and (len(name) > 3 or name.islower()) and len(name) > 2:
        name = name.lower()
        name = (
            name
            if name in UNITS
            else re.sub(r"(?<=[sxh])es$|(?<!s)s$", "", re.sub("ies$", "y", name))
        )
    return UNITS.get(name, name) + caret + power.strip("{}")
