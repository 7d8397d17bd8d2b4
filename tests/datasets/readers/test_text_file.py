import base64
import codecs
import io

import numpy as np
import pytest

from runner.datasets.readers.text_file import to_utf8
from runner.errors import UsageError

ROWS = "id,name,price\n" + "".join(f"{row},plain,{row / 7:.2f}\n" for row in range(5000))
WESTERN = "name,town\nJosé,São Paulo\nMüller,Köln\n"
SYMBOLS = "x,y\n0,25°C\n1,±0.5\n2,½\n3,£3\n4,m²\n5,€5\n"
TEXTS = {
    "one letter": "a",
    "one symbol": "€",
    "ascii": ROWS,
    "symbols": SYMBOLS,
    "punctuation": "^_^,<=>\n$$,{}\n",
    "base64": base64.b64encode(bytes(range(256))).decode(),
    "emoji": "🎉🎉,👍🏽\n",
    "cjk": "东京,价格\n我的卡丢了,1\n",
    "late accent": ROWS + "0,café,1\n",
    "stray zero byte": "0,café\0,1\n" + ROWS,
    "declares another encoding": "# coding: cp1252\ncafé\n",
}


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8], ids=["plain", "bom"])
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_valid_utf8_is_read_as_utf8(text, bom):
    assert to_utf8(bom + text.encode(), None, "a.csv") == (text.encode(), "utf-8")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", [WESTERN, SYMBOLS, TEXTS["late accent"]], ids=["western", "symbols", "late accent"])
def test_other_encodings_are_detected_and_named(text, encoding):
    assert to_utf8(text.encode(encoding), None, "a.csv") == (text.encode(), encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("cell", ["£5", "5°", "µg", "à", "ÅÄÖ"])
def test_a_table_of_symbols_or_lone_letters_is_text(cell, rows, encoding):
    text = "name,x\n" + f"{cell},1\n" * rows
    assert to_utf8(text.encode(encoding), None, "a.csv") == (text.encode(), encoding)


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (codecs.BOM_UTF8 + WESTERN.encode("cp1252"), 2),
        (WESTERN.encode() + "é".encode()[:1], 4),
        ("город,цена".encode("cp1251"), 1),
        (("名前,値\n" + "東京,1\nおおさか,2\n" * 50).encode("shift_jis"), 1),
    ],
    ids=["cp1252 after a utf-8 bom", "truncated utf-8", "cp1251", "shift_jis"],
)
def test_damaged_or_unsupported_text_is_refused_with_its_line(data, line):
    with pytest.raises(UsageError, match=rf"a.csv, line {line}: .* not utf-8 .* data.read.encoding"):
        to_utf8(data, None, "a.csv")


def test_a_numpy_file_is_not_taken_for_text():
    file = io.BytesIO()
    np.save(file, np.arange(100))
    with pytest.raises(UsageError, match="data=arrays"):
        to_utf8(file.getvalue(), None, "a.npy")
