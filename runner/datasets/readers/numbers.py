"""Numbers as people write them. Each function takes a whole column of trimmed strings."""

import pyarrow as pa
import pyarrow.compute as pc

_CURRENCY = r"(?:[A-Z]{0,2}\$|\p{Sc}|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD) )"
# A unit that touches its number must be a known one, or else 11th and 12A would be numbers.
_UNIT = r"(?: ?(?:%|\p{Sc}|°[CF]?|[mk]?g|[mck]m|ml|lbs?|ms)| \pL[\pL/]*[23]?)"
_PARTS = (
    rf"^(?P<open>\(?)(?P<sign>[-+]?)(?P<currency>{_CURRENCY}?) ?(?P<inner>[-(]?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>(?:[eE][-+]?\d+)?)(?P<unit>{_UNIT}?)(?P<close>[-)]?)$"
)


def split(strings: pa.Array) -> pa.StructArray:
    """Each cell's signs, digits, exponent, currency and unit; null where the cell does not match."""
    if not pc.all(pc.string_is_ascii(strings)).as_py():
        # Full-width digits and no-break spaces fold to ASCII. So would the 2 of 10², which must not.
        strings = pc.utf8_normalize(pc.replace_substring_regex(strings, r"(\d)\p{No}", r"\1^"), "NFKC")
        strings = pc.replace_substring_regex(strings, "[\u2212\u2010-\u2013]", "-")
        strings = pc.replace_substring(strings, "\u2019", "'")
    parts = pc.extract_regex(strings, _PARTS)  # These are short, however long the cells that are no numbers.
    return parts.cast(pa.struct([(field.name, pa.string()) for field in parts.type]))


def units(parts: pa.StructArray) -> list[str]:
    """The currencies and units that stand beside the numbers."""
    found = pc.binary_join_element_wise(pc.struct_field(parts, "currency"), pc.struct_field(parts, "unit"), "")
    return sorted({unit.strip() for unit in pc.unique(found).to_pylist() if unit})


def normalize(parts: pa.StructArray, decimal: str, thousands: str | None = None) -> pa.Array:
    """Each number in a form that Arrow parses, such as -1234.5; null where it does not fit the given separators."""
    part = {field.name: pc.struct_field(parts, field.name) for field in parts.type}
    group = "[" + (thousands or ".,' ".replace(decimal, "")) + "]"
    grouped = "" if thousands == "" else rf"|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    valid = pc.match_substring_regex(part["digits"], rf"^(?:\d*{grouped})(?:[{decimal}]\d*)?$")
    valid = pc.and_(valid, pc.less_equal(pc.count_substring(part["digits"], decimal), 1))
    signs = pc.binary_join_element_wise(part["open"], part["sign"], part["inner"], "n", part["close"], "")
    valid = pc.and_(valid, pc.is_in(signs, pa.array(["n", "+n", "-n", "n-", "(n)"])))
    digits = part["digits"]
    for mark in ".,' ".replace(decimal, ""):
        digits = pc.replace_substring(digits, mark, "")
    percent = pc.ends_with(part["unit"], "%")
    valid = pc.and_not(valid, pc.and_(percent, pc.not_equal(part["power"], "")))
    sign = pc.if_else(pc.is_in(signs, pa.array(["n", "+n"])), "", "-")
    power = pc.if_else(percent, "e-2", part["power"])  # dividing by 100 would round a second time
    return pc.if_else(valid, pc.binary_join_element_wise(sign, pc.replace_substring(digits, ",", "."), power, ""), None)


def is_identifier(strings: pa.Array) -> bool:
    """Whether a column of numerals would lose something as numbers: the zeros of 007, or digits beyond int64."""
    lengths = pc.binary_length(strings)
    padded = pc.and_(pc.starts_with(strings, "0"), pc.greater(lengths, pa.scalar(1, lengths.type)))
    suspects = strings.filter(pc.or_(padded, pc.greater(lengths, pa.scalar(18, lengths.type))))
    if not len(suspects):
        return False
    if pc.any(pc.match_substring_regex(suspects, r"^0(?:\d+|[xX]\w+)$")).as_py():
        return True
    whole = suspects.filter(pc.match_substring_regex(suspects, r"^[-+]?\d+$"))
    return try_cast(pc.ascii_ltrim(whole, "+"), pa.int64()) is None


def try_cast(strings: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The column as Arrow parses it, or None if it cannot."""
    try:
        strings[:100].cast(kind)  # a failing cast is slow, since it formats an error for every cell
        return strings.cast(kind)
    except pa.ArrowInvalid:
        return None
