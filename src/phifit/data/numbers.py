"""The parser of numbers in text: separators, signs, currency symbols and units."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

BOOLEANS = {"true": 1.0, "false": 0.0}
_CURRENCY_CODES = ("USD", "EUR", "GBP", "CHF", "JPY", "CNY", "INR", "AUD", "US$", "R$", "A$", "C$")
CURRENCIES = frozenset({*"$€£¥₹", *_CURRENCY_CODES})

# A code needs a space, so that a label such as "EUR42" remains a label.
_PREFIXES = "|".join(re.escape(code) + ("" if "$" in code else "(?= )") for code in _CURRENCY_CODES)
_SYMBOL = re.compile(rf" ?(\b(?:{_PREFIXES})|[$€£¥₹%]) ?")
# Without a space only these count as units, so that labels such as "1A" and "2nd" remain labels.
_ATTACHED_UNITS = r"[mk]?g|[mck]?m|m[lL]|m?s|min|h|[kM]?Wh?|[kMG]?Hz|[kMGT]B|lbs?|ft|°[CF]?"
_UNIT = re.compile(rf"(?<=\d)(?: ([^\W\d][\w/.]*)| ?({_ATTACHED_UNITS}))$")
_PLURAL = re.compile(r"(?<=[a-z]{2})s$")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_INTEGER_PARTS = {
    ".": r"[1-9]\d{0,2}(?:[, '\u2019]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d*",
    ",": r"[1-9]\d{0,2}(?:[. '\u2019]\d{3})+|\d*",
}
_NUMBERS = {
    decimal: re.compile(rf"[-+]?(?=\{decimal}?\d)({integer_part})(\{decimal}\d*)?([eE][-+]?\d+)?")
    for decimal, integer_part in _INTEGER_PARTS.items()
}
_AMBIGUOUS = re.compile(r"[-+($€£¥₹A-Z \u2212]*[1-9]\d{0,2}[.,]\d{3}(?:[^\d.,eE].*)?")
_MAX_VOTES = 50  # for each separator; more cost time on wide tables, and a dissenting cell fails to parse anyway


def split_unit(text: str) -> tuple[str, str]:
    """Return `text` without its currency symbol, percent sign or unit, and that unit in the singular.

    Examples
    --------
    >>> split_unit("12 kg"), split_unit("-$4"), split_unit("7")
    (('12', 'kg'), ('-4', '$'), ('7', ''))
    """
    text = unicodedata.normalize("NFKC", text)
    unit = ""
    for pattern in (_SYMBOL, _UNIT):
        if match := pattern.search(text):
            text = text[: match.start()] + text[match.end() :]
            unit += match[0].strip()
    is_accounting_zero = text == "-" and unit in CURRENCIES
    return "0" if is_accounting_zero else text, _PLURAL.sub("", unit)


def parse_number(text: str, decimal: str) -> float | None:
    """Return the value of `text`, which has no unit, with `decimal` as the decimal separator; None if it has none.

    Examples
    --------
    >>> parse_number("(1.234,5)", ","), parse_number("1,5", ".")
    (-1234.5, None)
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    if not _NUMBERS[decimal].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))


def parse_literal(text: str) -> float:
    """Return the value of a plain literal such as "-1.5e3", or NaN. It is ten times as fast as `parse_number`."""
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan


def is_quantity(text: str) -> bool:
    """Return whether `text` is a number, with any unit, under either decimal separator."""
    number_text, _ = split_unit(text)
    return any(parse_number(number_text, decimal) is not None for decimal in ".,")


def count_decimal_votes(texts: Sequence[str]) -> Counter[str]:
    """Count, for each decimal separator, a sample of the `texts` that are numbers under that one only."""
    votes = Counter[str]()
    for separator in ".,":
        candidates = (text for text in texts if separator in text and not _AMBIGUOUS.fullmatch(text))
        for text in islice(candidates, _MAX_VOTES):
            number_text, _ = split_unit(text)
            valid_separators = [decimal for decimal in ".," if parse_number(number_text, decimal) is not None]
            if len(valid_separators) == 1:
                votes[valid_separators[0]] += 1
    return votes


def find_ambiguous_number(texts: Iterable[str]) -> str | None:
    """Return a text such as "1,234", whose value depends on the decimal separator."""
    return next((text for text in texts if _AMBIGUOUS.fullmatch(text) and is_quantity(text)), None)
