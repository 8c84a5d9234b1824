"""The type inference: the format of a column from its training cells."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from phifit.data.cells import MAX_EXACT_INTEGER, DurationCells, NumberCells, TextCells, TypedCells
from phifit.data.date_text import has_offset, infer_date_order, is_date_like
from phifit.data.dates import Timestamps
from phifit.data.durations import is_two_field_duration, parse_duration
from phifit.data.errors import InvalidCellError
from phifit.data.formats import (
    ColumnFormat,
    DateFormat,
    DurationFormat,
    LabelFormat,
    NumberFormat,
    build_ambiguous_number_error,
)
from phifit.data.missing import MISSING, is_missing_label, select_missing_labels
from phifit.data.numbers import (
    BOOLEANS,
    CURRENCIES,
    count_decimal_votes,
    find_ambiguous_number,
    is_quantity,
    split_unit,
)
from phifit.graph.node import Array

INFERENCE_SAMPLE_SIZE = 200  # labels that decide which parsers are worth running on all of them
# Up to this many distinct words among numbers are invalid values; more make a categorical column.
_MAX_INVALID_LABELS = 3
_MIN_DISTINCT_NUMBERS = 10  # fewer distinct numbers or dates beside a word may be labels too
_MAX_INVALID_FRACTION = 0.05
_MAX_QUANTITY_LABELS = 30  # more labels such as "5 kg" and "300 g" are measurements, and not package sizes
_MAX_WIDE_CODES = 20  # more 19-digit integers than this that do not repeat may be times in nanoseconds
_VERSION = re.compile(r"(?!\d\d\.\d\d\.\d\d)[1-9]?\d(\.[1-9]?\d){2}")  # a field of one digit, and no padding
# Like "3.10". Minor numbers stop at 29, so that prices such as "1.5" and "1.50" remain numbers.
_MINOR_VERSION = re.compile(r"\d\d?\.[12]?\d")
_RATIO = re.compile(r"([1-9]\d*):([1-9]\d*)")  # unlike "1:05" and "0:30", neither term has a leading zero
_YEAR_AND_MONTH = re.compile(r"(\d{4})[-/]\d\d?|\d\d?[-/](\d{4})")
_RECORDED_YEARS = range(1600, 2200)
# Numbers that are written with leading zeros: a month or minute, a bearing or day of the year, and a time as HHMM.
_PADDED_NUMBERS = tuple(map(re.compile, (r"[0-5]?\d", r"[0-2]\d\d|3[0-6]\d", r"([01]\d|2[0-4])[0-5]\d")))
_POSTCODE_NAME = re.compile(r"(?i)(.*[_ .-])?(zip|plz|fips|post(al)?(?=.?code))[_ .-]?(code)?\d?")


@dataclass(frozen=True)
class ParseOptions:
    """What is known about a table beyond the cells of one column.

    Attributes
    ----------
    missing_codes, decimal, dayfirst
        The user's settings. A setting that is None is inferred.
    delimiter : str or None
        The delimiter of the file that the cells are from. A file has no types, so its digits are not text by choice.
    table_decimals : frozenset
        The decimal separators that any column shows unambiguously.
    """

    missing_codes: tuple[str, ...] = ()
    decimal: str | None = None
    dayfirst: bool | None = None
    delimiter: str | None = None
    table_decimals: frozenset[str] = frozenset()


def find_table_decimals(columns: Iterable[TypedCells]) -> frozenset[str]:
    texts = (cells for cells in columns if isinstance(cells, TextCells) and not cells.is_declared)
    return frozenset(
        decimal for cells in texts for decimal in count_decimal_votes(cells.labels[:INFERENCE_SAMPLE_SIZE])
    )


def infer_format(cells: TypedCells, options: ParseOptions) -> ColumnFormat:
    """Return the format that the cells are written in.

    Numbers or dates with a few words among them are still numbers or dates, and parsing them names the word.
    """
    codes = options.missing_codes
    match cells:
        case NumberCells():
            return NumberFormat(codes)
        case DurationCells():
            return DurationFormat()
        case Timestamps():
            return DateFormat().with_timezone(cells)
    missing_labels = select_missing_labels(cells.labels)
    markers = {label for label in cells.labels if 0 < len(label) < 5 and is_missing_label(label, missing_labels)}
    label_format = LabelFormat((*codes, *sorted(markers - set(codes))) if options.delimiter else codes)
    if cells.is_declared:
        return label_format
    sample = _drop_missing(cells.labels[:: 1 + len(cells.labels) // INFERENCE_SAMPLE_SIZE], label_format)
    if not sample:
        return NumberFormat(codes) if set(cells.labels) <= {MISSING, *markers, *codes} else label_format
    if all(label.lower() in BOOLEANS for label in sample) or _are_versions(cells, sample) or _are_part_numbers(sample):
        return label_format
    if sum(map(is_date_like, sample)) > len(sample) / 2 and (date_format := _infer_dates(cells, sample, options)):
        return date_format
    if sum(np.isfinite(parse_duration(label)) for label in sample) > len(sample) / 2:
        return label_format if _are_ratios(cells, sample) else _infer_durations(cells, options) or label_format
    if len(cells.labels) > INFERENCE_SAMPLE_SIZE and sum(map(is_quantity, sample)) < len(sample) / 2:
        return label_format
    return _infer_numbers(cells, options) or label_format


def select_input_format(
    name: str | int, cells: TypedCells, column_format: ColumnFormat, options: ParseOptions
) -> ColumnFormat:
    """Return the inferred `column_format` of an input, or labels if its numbers are codes such as postcodes."""
    if isinstance(column_format, NumberFormat) and isinstance(cells, TextCells) and _are_codes(name, cells, options):
        markers = [label for label in cells.labels if label and not label.isdecimal()]
        return LabelFormat(tuple(sorted({*markers, *options.missing_codes})))
    return column_format


def infer_decimal(labels: list[str], options: ParseOptions) -> str | None:
    """Return the decimal separator that `labels` show, or else the one that the other columns show."""
    if options.decimal:
        return options.decimal
    if votes := count_decimal_votes(labels):
        return max(".,", key=votes.__getitem__)
    table_decimal = next(iter(options.table_decimals)) if len(options.table_decimals) == 1 else None
    if (text := find_ambiguous_number(labels)) is None:
        return table_decimal if options.delimiter else None
    has_point_currency = split_unit(text)[1] in ("$", "£")
    is_point_likely = has_point_currency or ("." in text and options.delimiter != ";" and table_decimal != ",")
    if is_point_likely and not ("." in text and _has_three_digit_integers(labels)):
        return "."
    # Where commas also separate, another column's "1,2" may be a list.
    if table_decimal == "." or (table_decimal and not ("." in text and options.delimiter in (",", None))):
        return table_decimal
    raise build_ambiguous_number_error(text)


def infer_date_format(cells: TextCells, options: ParseOptions) -> DateFormat:
    """Return the format of cells that must be dates. Parsing names any that is not."""
    date_format = DateFormat(options.missing_codes)
    if inferred := infer_date_order(_drop_missing(cells.labels, date_format), options.dayfirst):
        return replace(date_format, order=inferred[0], max_year=inferred[1])
    return date_format


def infer_number_format(cells: TextCells, options: ParseOptions) -> tuple[NumberFormat, Array, Array]:
    """Return the format of cells that must be numbers, each label's number, and a mask of the invalid labels."""
    number_format = NumberFormat(options.missing_codes, infer_decimal(cells.labels, options))
    numbers, units, is_invalid = number_format.parse_labels(cells)
    if not units:
        return number_format, numbers, is_invalid
    row_counts = cells.count_rows()
    unit_counts = Counter[str]()
    for index, unit in units.items():
        unit_counts[unit] += row_counts[index]
    unit = max(sorted(unit_counts), key=unit_counts.__getitem__)
    # A word after a few of the numbers is an error, and not a unit.
    if unit not in CURRENCIES and unit_counts[unit] <= row_counts[np.abs(numbers) > 0].sum() / 2:
        unit = ""
    is_invalid[[index for index in units if units[index] != unit]] = True
    return replace(number_format, unit=unit), numbers, is_invalid


def could_be_versions(texts: Iterable[str]) -> bool:
    """Return whether all decimals among `texts` are like "3.10", so that their type depends on their spelling."""
    return all(_MINOR_VERSION.fullmatch(text) for text in texts if "." in text)


def _drop_missing(labels: list[str], column_format: ColumnFormat) -> list[str]:
    return list(compress(labels, (~column_format.find_missing(labels)).tolist()))


def _has_three_digit_integers(labels: list[str]) -> bool:
    """Return whether several labels are like "950", beside which "1.200" may be 1200. One may be a code such as 999."""
    number_texts = {split_unit(label)[0] for label in labels if "." not in label}
    return sum(len(text) == 3 and text.isdecimal() for text in number_texts) > 1


def _are_versions(cells: TextCells, sample: list[str]) -> bool:
    """Return whether the labels in `sample` are version numbers, and not decimals or dates.

    Those like "3.10" are if floats would merge two of them, unless most occur both with and without a trailing zero.
    Those like "3.10.11" are if a few labels repeat, or if the year would have one digit.
    """
    if all(map(_MINOR_VERSION.fullmatch, sample)):
        is_merged = [f"{label}0" in sample for label in set(sample) if label[-2] == "."]
        return len(cells.codes) >= 2 * len(sample) and 0 < sum(is_merged) <= max(1, len(is_merged) / 2)
    if not all(map(_VERSION.fullmatch, sample)):
        return False
    return _are_repeated(cells, sample) or any(label[-2] == "." for label in sample)


def _are_part_numbers(sample: list[str]) -> bool:
    """Return whether labels such as "1001-02" look like months, but mostly of years that no monthly record has."""
    matches = list(map(_YEAR_AND_MONTH.fullmatch, sample))
    return (
        all(matches)
        and sum(int(match[1] or match[2]) in _RECORDED_YEARS for match in matches if match) < len(sample) / 2
    )


def _are_ratios(cells: TextCells, sample: list[str]) -> bool:
    """Return whether the labels in `sample` are all dilutions such as "1:10", or all percentages such as "70:30".

    Durations can have that form too, so a few labels must repeat, or else one must be no duration, as "1:100" is not.
    """
    terms = [(int(match[1]), int(match[2])) for match in map(_RATIO.fullmatch, sample) if match]
    has_ratio_terms = all(1 in pair for pair in terms) or all(sum(pair) == 100 for pair in terms)
    if len(terms) < len(sample) or not has_ratio_terms:
        return False
    return _are_repeated(cells, sample) or not all(map(is_two_field_duration, sample))


def _are_repeated(cells: TextCells, sample: list[str]) -> bool:
    return len(sample) < _MIN_DISTINCT_NUMBERS and len(cells.codes) >= 2 * len(sample)


def _infer_dates(cells: TextCells, sample: list[str], options: ParseOptions) -> DateFormat | None:
    # Labels such as "item 12" match a date pattern, and may be too many to try every order on.
    if len(cells.labels) > INFERENCE_SAMPLE_SIZE:
        with suppress(ValueError):  # an ambiguous sample is dates, and all labels may resolve it
            if not infer_date_order(sample, options.dayfirst):
                return None
    date_format = infer_date_format(cells, options)
    if not date_format.order:
        return None
    has_few_labels = len(sample) < _MIN_DISTINCT_NUMBERS
    if not has_few_labels and not any(map(has_offset, sample)):
        return date_format
    try:
        return date_format.with_timezone(date_format.read_timestamps(cells))
    except InvalidCellError:  # a few labels such as "1990-99" and "2000-09" are not dates; else parsing raises
        return None if has_few_labels else date_format


def _infer_durations(cells: TextCells, options: ParseOptions) -> DurationFormat | None:
    duration_format = DurationFormat(options.missing_codes)
    days = np.array(list(map(parse_duration, cells.labels)))
    is_invalid = np.isnan(days) & ~duration_format.find_missing(cells.labels)
    if is_invalid.any() and np.isfinite(days).sum() < _MIN_DISTINCT_NUMBERS:
        return None
    has_seconds = any(label.count(":") == 2 or "." in label for label in cells.labels)
    return replace(duration_format, has_two_fields=not has_seconds and any(map(is_two_field_duration, cells.labels)))


def _infer_numbers(cells: TextCells, options: ParseOptions) -> NumberFormat | None:
    number_format, numbers, is_invalid = infer_number_format(cells, options)
    if not is_invalid.any():
        return number_format
    row_counts = cells.count_rows()
    is_valid = ~np.isnan(numbers) & ~is_invalid
    valid_row_count = row_counts[is_valid].sum()
    invalid_row_count = row_counts[is_invalid].sum()
    has_fractions = valid_row_count > invalid_row_count and bool((numbers[is_valid] % 1).any())
    has_few_invalid_rows = invalid_row_count <= max(
        min(2, valid_row_count / 3), _MAX_INVALID_FRACTION * valid_row_count
    )
    if has_few_invalid_rows and (has_fractions or options.delimiter):
        return number_format
    if np.isfinite(numbers).sum() > _MAX_QUANTITY_LABELS and not np.isnan(numbers[is_invalid]).any():
        return number_format  # in mixed units
    has_many_numbers = len(np.unique(numbers[is_valid])) >= _MIN_DISTINCT_NUMBERS
    return number_format if has_many_numbers and (has_fractions or is_invalid.sum() <= _MAX_INVALID_LABELS) else None


def _are_codes(name: str | int, cells: TextCells, options: ParseOptions) -> bool:
    """Return whether the cells are digits with two or more indications of a categorical code."""
    find_missing = ColumnFormat(options.missing_codes).find_missing
    if not all(label.isdecimal() or find_missing([label])[0] for label in cells.labels):
        return False
    counts = {label: count for label, count in cells.count_labels().items() if label.isdecimal()}
    has_markers = any(label and not label.isdecimal() for label in cells.labels)
    has_repeats = list(counts.values()).count(1) <= sum(counts.values()) / 2
    is_padded_number = any(all(map(pattern.fullmatch, counts)) for pattern in _PADDED_NUMBERS)
    is_padded_number &= len(counts) >= _MIN_DISTINCT_NUMBERS or all(len(label) <= 2 for label in counts)
    indications = [
        any(label[0] == "0" and len(label) > 1 for label in counts) and not is_padded_number,
        has_repeats,
        isinstance(name, str) and _POSTCODE_NAME.fullmatch(name) is not None,
        # Text by choice, and not because of its source or of a cell such as "n/a".
        options.delimiter is None and cells.numbers is None and not has_markers,
    ]
    is_wide = any(len(label) > 15 and int(label) >= MAX_EXACT_INTEGER for label in counts)
    merges_as_floats = is_wide and len(set(map(float, counts))) < len(counts)
    return bool(counts) and (
        sum(indications) >= 2 or (merges_as_floats and (has_repeats or len(counts) <= _MAX_WIDE_CODES))
    )
