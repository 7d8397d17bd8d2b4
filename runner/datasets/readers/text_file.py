"""From a path to its text: the checks on the file, decompression and the encoding."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from pathlib import Path

from runner.errors import UsageError, suggest

MAX_DECOMPRESSED_BYTES = 16 << 30
MAX_COMPRESSION_RATIO = 200  # This stops zip bombs. Real tables compress by a factor of 3 to 30.
MIN_DECOMPRESSION_LIMIT = 256 << 20

_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    rb"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook. Save it as a plain .xlsx or as CSV",
    rb"\x93NUMPY|PK\x03\x04(?s:.{26})\w+\.npy": "a binary NumPy file. Read it with data=arrays",
    rb"PK\x03\x04(?s:.{26})mimetype": "an OpenDocument file. Save it as .xlsx or as CSV",
    rb"PK\x03\x04": "a zip archive. Unpack it, and name the file inside",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.{257})ustar[\0 ]": "an archive, and not plain gzip. Unpack it first",
    rb"%PDF-": "a PDF. Export its content as CSV or text",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class NoRows(UsageError):
    """A file is empty, as a table's part may be."""


def read_text(path: str | os.PathLike[str], encoding: str | None, where: str, notes: list[str]) -> str:
    """The text of a file, with every line end as "\\n". `where` is the config key that named the file."""
    found: list[str] = []
    data, _ = to_utf8(read_bytes(Path(path), where), encoding, f"{where}: {path}", found, "data.encoding")
    notes += [f"{path}: {note}" for note in found]
    return unicodedata.normalize("NFC", data.decode())


def read_bytes(path: Path, where: str) -> bytes:
    """The content of a file, decompressed if it is gzip."""
    label = f"{where}: {path}"
    try:
        data = path.expanduser().read_bytes()
        return _decompress(data, label) if data.startswith(_GZIP) else data
    except FileNotFoundError:
        folder = path.expanduser().parent
        hint = suggest(path.name, sorted(os.listdir(folder))) if folder.is_dir() else f"Nor does the folder {folder}."
        raise UsageError(f"{label} does not exist. {hint}") from None
    except IsADirectoryError:
        inside = suggest("", sorted(os.listdir(path.expanduser())))
        raise UsageError(f"{label} is a directory. Name a file in it. {inside}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{label} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UsageError(f"{label} cannot be read: {error.strerror}.") from None


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP


def check_decompressed_size(size: int, compressed_size: int, label: str) -> None:
    limit = min(MAX_DECOMPRESSED_BYTES, max(MIN_DECOMPRESSION_LIMIT, MAX_COMPRESSION_RATIO * compressed_size))
    if size > limit:
        raise UsageError(
            f"{label} unpacks to more than {limit >> 20:,} MiB, the limit for a packed file of its size. "
            "If that is meant, save it as an uncompressed CSV."
        )


def to_utf8(
    data: bytes, given: str | None, label: str, notes: list[str] | None = None, key: str = "data.read.encoding"
) -> tuple[bytes, str]:
    """Text as UTF-8 without a byte-order mark and with "\\n" line ends, and the encoding that it had."""
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, data):
            raise UsageError(f"{label} is {what}.")
    encoding = codecs.lookup(given or _guess_encoding(data, label)).name
    if notes is not None and not given and encoding != "utf-8":
        detail = _show_cp1252_cells(data, key) if encoding == "cp1252" else f" ({key})"
        notes.append(f"The text is read as {encoding}{detail}.")
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).lstrip("\ufeff").encode()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(
                f"{label}, line {line}: the byte {data[error.start]:#x} is not {encoding} text. Save the whole file "
                f"as UTF-8, or set {key} (such as cp1252, cp1250, cp1251, shift_jis or gbk)."
            ) from None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data or data.isspace():
        raise NoRows(f"{label} is empty. Check the export or download that made it.")
    return data, encoding


def _decompress(data: bytes, label: str) -> bytes:
    stream, unpacked = gzip.open(io.BytesIO(data)), io.BytesIO()  # noqa: SIM115 (it is in memory)
    while unpacked.write(stream.read(1 << 22)):
        check_decompressed_size(unpacked.tell(), len(data), label)
    return unpacked.getvalue()


def _guess_encoding(data: bytes, label: str) -> str:
    """The encoding to decode with. For an unsupported one this is UTF-8, so that decoding names the first bad byte."""
    # The library ranks candidates by how much their text looks like prose, and no argument makes it prefer valid
    # UTF-8. Asked about them all at once, it reads a short table with °C or é as cp1252 or UTF-16.
    head = data[:4096]
    is_wide = head.count(0) > len(head) / 30 or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    candidates = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"] if is_wide else ["cp1252"]
    if not is_wide:
        try:
            if not data.isascii():
                data.decode()
            return "utf-8"
        except UnicodeDecodeError as error:
            # cp1252 would garble damaged UTF-8, and other scripts, whose letters are long runs of high bytes.
            runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data[error.start : error.start + 65536])]
            if not data[: error.start].isascii() or sum(run for run in runs if run > 3) > sum(runs) / 3:
                candidates = ["utf_8"]
    from charset_normalizer import from_bytes

    # The high threshold admits tables full of symbols and lone letters.
    match = from_bytes(data, cp_isolation=candidates, threshold=4, preemptive_behaviour=False).best()
    if match is None and b"\0" in head:
        raise UsageError(f"{label} is a binary file, not text. Check the path, or save the data as CSV.")
    return "utf-8" if match is None else match.encoding


def _show_cp1252_cells(data: bytes, key: str) -> str:
    """What cp1252 makes of some cells. Those that another Latin code page would read differently come first."""
    high = [bytes([byte]) for byte in sorted(set(data.translate(None, bytes(range(128)))))]
    high.sort(key=lambda byte: [byte.decode(page, "ignore") == byte.decode("cp1252") for page in ("cp1250", "cp1254")])
    split, places = re.compile(rb'[,;|"\t\r\n]').split, map(data.find, high[:20])
    cells = [split(data[max(0, at - 25) : at])[-1] + split(data[at : at + 25])[0] for at in places]
    shown = ", ".join(repr(cell.decode("cp1252").strip()) for cell in list(dict.fromkeys(cells))[:3])
    return f", which gives {shown}. If that is garbled, set {key}, such as to cp1250 for Central Europe"
