import sys

import pytest

from runner.user_code.cache import SourceCache
from runner.user_code.syntax import Syntax, read_syntax

PLAIN = "import os\nclass A:\n    def f(self, x=1):\n        return {'a': x + 2}\n    def g(self): pass\n"

EVERY_KIND_OF_NODE = r"""
from . import a as b
@decorated(1, *args, key=b"\xff", **rest)
class A(B, metaclass=M):
    x: int = 0x10 ** -2.5j
    async def f(self, a, /, b=None, *c, d: list[int] = ..., **e) -> "A":
        global g
        async with a as (b, c), d:
            await e[1:2, ::3]
        text = f"{a!r:>{b}} {c=} {d:{e}.{f}} {{\U0001fae8}}" "joined" f"{a:}" u"" f"{f'{b}'}"
        try:
            yield from (x async for x in y if (z := x) is not None)
        except* E as error:
            raise F from error
        finally:
            del a.b, c[0]
match p:
    case [1, *rest] | {"k": None, **rest} | A(x=_) if not p < q <= r: assert lambda x, *, y=1: {**x, y: {y}}, "no"
while 1 and 2: x @= [i for i in j] if k else {i: j for i in k}
"""


def hash_of(text):
    return read_syntax(text if isinstance(text, bytes) else text.encode()).hash


@pytest.mark.parametrize(
    "text",
    [
        "# A comment.\n" + PLAIN.replace("2}", "2}  # type: ignore"),
        '"""A docstring."""\n' + PLAIN.replace("pass", '"""Another."""').replace("A:", 'A:\n    "And one."'),
        PLAIN.replace("{'a': x + 2}", '({\n"a" : (x+0x2),\n})').replace("    ", "\t").replace("A:", "A():"),
        b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
        ("# coding: latin-1\n# é\n" + PLAIN).encode("latin-1"),
    ],
)
def test_comments_docstrings_and_formatting_do_not_count(text):
    assert hash_of(text) == hash_of(PLAIN)


def test_every_other_edit_counts():
    edits = [
        ("1", "1.0"),
        ("1", "True"),
        ("1", "'1'"),
        ("+", "-"),
        ("'a'", "b'a'"),
        ("os", "os as o"),
        ("x=1", "*, x=1"),
    ]
    edits += [
        ("    def g", "def g"),
        ("'a':", "**"),
        ("pass", "return"),
        ("def f", "def ("),
        ("def f", "def (("),
        ("", ""),
    ]
    assert len({hash_of(PLAIN.replace(*edit)) for edit in edits}) == len(edits)


def test_the_hash_is_the_same_on_every_python():
    assert hash_of(EVERY_KIND_OF_NODE) == "b10252839097593ac70da27b1b91d54a92d9af421044a46c4d5b15eeeddebc12"


def test_a_long_expression_and_a_huge_number_are_hashed():
    assert hash_of("x = " + "+".join(["1"] * 900)) != hash_of("x = 0x" + "f" * 9000)


def test_a_later_start_parses_only_what_was_edited(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project))
    sources, parsed = [(PLAIN * 300).encode(), b"import a"], []

    def start(*sources):
        cache = SourceCache(Syntax, lambda source: parsed.append(source) or read_syntax(source))
        assert [cache.read(source) for source in sources] == list(map(read_syntax, sources))
        cache.save()

    start(*sources)
    start(sources[0], b"import b")
    assert parsed == [*sources, b"import b"]
    (file,) = project.glob("runner/*")
    whole, digest = file.read_bytes(), hash_of(sources[0]).encode()
    for damaged in b"", whole[:-9], whole.replace(digest, digest[::-1]):
        file.write_bytes(damaged)
        parsed.clear()
        start(*sources)
        assert parsed == sources
    monkeypatch.setattr(sys, "version", f"{sys.version}, with a patch")
    start(*sources)
    assert parsed == sources * 2


def test_imports_are_found_in_every_kind_of_block():
    source = (
        "try: import a\nexcept E: import b\nelse: import c\nfinally: import d\nmatch x:\n case 1: from ..e import f"
    )
    assert sorted(read_syntax(source.encode()).imports) == ["..e.f", "a", "b", "c", "d"]
