"""The parse settings that a fit stores for each column, and their application to cells."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phifit.data.cells import DurationCells, NumberCells, TextCells, TypedCells, get_values
from phifit.data.date_text import ISO
from phifit.data.dates import Timestamps, compute_utc_offsets, parse_timestamps
from phifit.data.durations import is_two_field_duration, parse_duration
from phifit.data.errors import AmbiguousFormatError
from phifit.data.missing import MISSING, MISSING_NUMBERS
from phifit.data.numbers import BOOLEANS, CURRENCIES, find_ambiguous_number, parse_literal, parse_number, split_unit
from phifit.graph.node import Array

_TYPE_NAMES = {NumberCells: "numbers", DurationCells: "durations", Timestamps: "dates"}
_MAX_OFFSET_CHANGE = 1.01 / 24  # in days: daylight saving time


@dataclass(frozen=True)
class ColumnFormat:
    """The parse settings of a column. `missing_codes` denote a missing value, in addition to the standard ones."""

    missing_codes: tuple[str, ...] = ()

    def parse(self, cells: TypedCells) -> Array:
        """Return the cells as floats, with NaN where missing."""
        raise NotImplementedError

    def describe(self) -> Iterator[str]:
        """Yield a phrase for each setting that a user may want to check."""
        if self.missing_codes:
            yield f"{', '.join(map(repr, self.missing_codes))} read as missing"

    def find_missing(self, labels: list[str]) -> Array:
        return np.array([label.lower() in MISSING_NUMBERS or label in self.missing_codes for label in labels], bool)


@dataclass(frozen=True)
class LabelFormat(ColumnFormat):
    """The cells are labels, which a `Column` maps to codes."""


@dataclass(frozen=True)
class NumberFormat(ColumnFormat):
    """Numbers as they are printed, so that "25%" is 25.

    Attributes
    ----------
    decimal : str or None
        The decimal separator, which also determines the thousands separators. None if training did not show it.
    unit : str or None
        The currency symbol, percent sign or unit. None accepts any, as a format-1 file does not store it.
    bounds : tuple or None
        The minimum and maximum in training.
    """

    decimal: str | None = None
    unit: str | None = ""
    bounds: tuple[float, float] | None = None

    @cached_property
    def missing_numbers(self) -> tuple[float, ...]:
        """The codes as numbers, which match however a cell spells them."""
        numbers = (parse_literal(code.replace(self.decimal or ".", ".")) for code in self.missing_codes)
        return tuple(number for number in numbers if not math.isnan(number))

    def parse(self, cells: TypedCells) -> Array:
        if isinstance(cells, TextCells):
            if self.decimal is None and (text := find_ambiguous_number(text for text in cells.labels if "," in text)):
                raise build_ambiguous_number_error(text)
            numbers, units, is_invalid = self.parse_labels(cells)
            is_invalid[[index for index, unit in units.items() if not self._accepts_unit(unit)]] = True
            cells.require_valid(is_invalid, f"a number in {self.unit}" if self.unit else "a number")
            values = numbers[cells.codes]
            has_unit = bool(units)
        elif isinstance(cells, NumberCells) or (isinstance(cells, DurationCells) and self.unit is None):
            values = cells.values
            has_unit = False
        else:
            return _require_all_missing(cells, "numbers")
        if self.missing_codes:
            values = np.where(np.isin(values, self.missing_numbers), np.nan, values)
        if self.unit == "%" and not has_unit and (self.bounds is None or self.has_percent_scale()):
            _require_no_fractions(values)
        return values

    def parse_labels(self, texts: TextCells) -> tuple[Array, dict[int, str], Array]:
        """Return each label's number, the units by index of those that have one, and a mask of the non-numbers."""
        labels = texts.labels
        decimal = self.decimal or "."
        literals = labels if decimal == "." else (label.replace(".", "?").replace(",", ".") for label in labels)
        numbers = np.fromiter(map(parse_literal, literals), float, len(labels))
        if texts.numbers is not None:
            numbers = np.where(np.isnan(texts.numbers), numbers, texts.numbers)
        unparsed_indexes = np.flatnonzero(np.isnan(numbers))
        unparsed_indexes = unparsed_indexes[~self.find_missing([labels[index] for index in unparsed_indexes])]
        parts = {index: split_unit(labels[index]) for index in unparsed_indexes.tolist()}
        numbers[unparsed_indexes] = [
            BOOLEANS.get(text.lower(), parse_number(text, decimal)) for text, _ in parts.values()
        ]
        failed_indexes = unparsed_indexes[np.isnan(numbers[unparsed_indexes])]
        # The other separator is unambiguous if no cell is a number with a separator under the stored one.
        parsed_labels = (label for label, number in zip(labels, numbers, strict=True) if number == number)
        if len(failed_indexes) and not any("." in label or "," in label for label in parsed_labels):
            numbers[failed_indexes] = [parse_number(parts[index][0], ",."[decimal == ","]) for index in failed_indexes]
        is_invalid = np.zeros(len(labels), bool)
        is_invalid[failed_indexes] = np.isnan(numbers[failed_indexes])
        return (
            numbers,
            {index: unit for index, (_, unit) in parts.items() if unit and not is_invalid[index]},
            is_invalid,
        )

    def describe(self) -> Iterator[str]:
        if self.unit:
            yield f"numbers in {self.unit}"
        if self.decimal == ",":
            yield "text has decimal commas"
        yield from super().describe()

    def _accepts_unit(self, unit: str) -> bool:
        if self.unit is None or unit == self.unit:
            return True
        return not self.unit and (unit in CURRENCIES or (unit == "%" and self.has_percent_scale()))

    def has_percent_scale(self) -> bool:
        """Return whether the training values were too large to be fractions of one."""
        return self.bounds is not None and max(map(abs, self.bounds)) > 2


@dataclass(frozen=True)
class DurationFormat(ColumnFormat):
    """Durations and times of day, in days.

    `has_two_fields` is whether training had text such as "12:30". It is None if training had no text.
    """

    has_two_fields: bool | None = None

    def parse(self, cells: TypedCells) -> Array:
        if isinstance(cells, DurationCells):
            return cells.values
        if not isinstance(cells, TextCells):
            return _require_all_missing(cells, "durations")
        days = np.array(list(map(parse_duration, cells.labels)))
        if self.has_two_fields is False:  # beside "1:02:10", the text "59:30" may be minutes and seconds
            days[list(map(is_two_field_duration, cells.labels))] = np.nan
        is_missing = self.find_missing(cells.labels)
        cells.require_valid(np.isnan(days) & ~is_missing, "a duration such as '1:30:00'")
        return np.asarray(np.where(is_missing, np.nan, days)[cells.codes])

    def describe(self) -> Iterator[str]:
        yield "durations or times of day, in days" + (", with text as hours:minutes" if self.has_two_fields else "")
        yield from super().describe()


@dataclass(frozen=True)
class DateFormat(ColumnFormat):
    """Dates as days since 1970 in local time. A naive date is in local time already.

    Attributes
    ----------
    order : str or None
        The order of the fields in text, as for `parse_dates`. None if training had no text.
    max_year : int or None
        The last year that two digits can mean.
    zone : str or None
        The name of the time zone in training.
    offsets : tuple
        The offsets from UTC in training, in days, if they came without the name of a zone.
    """

    order: str | None = None
    max_year: int | None = None
    zone: str | None = None
    offsets: tuple[float, ...] = ()

    def read_timestamps(self, cells: TypedCells) -> Timestamps:
        if isinstance(cells, Timestamps):
            return cells
        if not isinstance(cells, TextCells):
            return Timestamps(_require_all_missing(cells, "dates"))
        labels = [MISSING if label in self.missing_codes else label for label in cells.labels]
        return parse_timestamps(labels, cells.codes, self.order, self.max_year)

    def with_timezone(self, timestamps: Timestamps) -> DateFormat:
        """Return the format with the time zone of the training `timestamps`."""
        if timestamps.zone or timestamps.offsets is None:
            return replace(self, zone=timestamps.zone)
        offsets = tuple(np.unique(timestamps.offsets[~np.isnan(timestamps.days)]).tolist())
        return replace(self, offsets=offsets) if any(offsets) else replace(self, zone="UTC")

    def parse(self, cells: TypedCells) -> Array:
        timestamps = self.read_timestamps(cells)
        if timestamps.offsets is None:
            return timestamps.days
        if self.zone:
            offsets = (
                timestamps.offsets if timestamps.zone == self.zone else compute_utc_offsets(self.zone, timestamps.days)
            )
            return np.asarray(timestamps.days + offsets)
        # An offset within a daylight saving change of training's is local time. UTC is not, unless training had it.
        distances = np.abs(timestamps.offsets[:, None] - np.array(self.offsets)).min(axis=1, initial=np.inf)
        is_local = np.where(timestamps.offsets == 0, distances == 0, distances < _MAX_OFFSET_CHANGE) | np.isnan(
            timestamps.days
        )
        if len(self.offsets) == 1:
            return np.asarray(timestamps.days + np.where(is_local, timestamps.offsets, self.offsets[0]))
        is_other_zone = ~is_local if self.offsets else timestamps.offsets != 0
        if is_other_zone.any():
            row = int(is_other_zone.argmax())
            hours = [round(24 * offset, 2) for offset in self.offsets]
            training_offsets = f"offsets of {hours} hours" if hours else "none"
            raise ValueError(
                f"the date at row {row} has a time zone offset of {24 * timestamps.offsets[row]:+g} hours, but "
                f"training had {training_offsets}. Convert it to the local time of the training data"
            )
        return np.asarray(timestamps.days + timestamps.offsets)

    def describe(self) -> Iterator[str]:
        order = "" if self.order in (None, ISO) else f" in the order {self.order!r}"
        zone_text = f" in {self.zone}" if self.zone else " on their local clock" if self.offsets else ""
        yield f"dates{order}, as days since 1970{zone_text}"
        yield from super().describe()


def build_ambiguous_number_error(text: str) -> AmbiguousFormatError:
    return AmbiguousFormatError(f"the separator in {text!r} may mark decimals or thousands", "decimal")


def _require_all_missing(cells: NumberCells | DurationCells | Timestamps, expected: str) -> Array:
    """Return NaN for each row of cells of the wrong type, which is valid only if they have no value."""
    values = get_values(cells)
    if not np.isnan(values).all():
        row = int(np.isnan(values).argmin())
        example = f"{values[row]:g} at row {row}" if isinstance(cells, NumberCells) else f"the value at row {row}"
        raise ValueError(f"it holds {_TYPE_NAMES[type(cells)]}, such as {example}, but held {expected} in training")
    return values


def _require_no_fractions(values: Array) -> None:
    max_magnitude = np.fmax.reduce(np.abs(values))
    if 0 < max_magnitude <= 1:
        raise ValueError(
            f"it held percentages such as '25%' in training, but holds numbers of at most {max_magnitude:g}, "
            "which may be fractions. Write them with a percent sign"
        )
