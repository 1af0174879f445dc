"""Text files as people save them."""

import csv
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.data import read, rows_of
from trainhooks import ConfigError
from trainhooks.plugins.huggingface._io import decoding as _text

ROWS = [
    {"code": "007", "name": "Zoë Müller", "price": 1.5, "count": 3, "day": "2024-01-02"},
    {"code": "12", "name": "NA", "price": None, "count": -4, "day": "2024-01-03"},
    {"code": "345", "name": "null", "price": 20.25, "count": 0, "day": "2024-01-04"},
]
PLAIN = """code,name,price,count,day
007,Zoë Müller,1.5,3,2024-01-02
12,NA,NA,-4,2024-01-03
345,null,20.25,0,2024-01-04
"""
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
LEGACY = [
    ("é", "cp1252"),
    ("L\u2019élève a été déçu à Noël", "cp1252"),
    ("żółć", "cp1250"),
    ("Dvořák píše česky", "cp1250"),
    ("Ayşe öğrenci", "cp1254"),
]
GREETING = "Привет как дела"

SAVED = {
    "plain": PLAIN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t").encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-le"),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "no last newline": PLAIN.strip().encode(),
    "blank rows": ("\n" + PLAIN.replace("\n", "\n\n,,,,\n  \n")).encode(),
    "title": ("Sales report\n" + PLAIN).encode(),
    "padded title": ("Sales report;;;;\n;;;;\n" + EUROPEAN).encode(),
    "title with a comma": ("Sales, by day\n\n" + PLAIN).encode(),
    "sep line": ("sep=;\n" + EUROPEAN).encode(),
    "empty last column": PLAIN.replace("\n", ",\n").encode(),
}


@pytest.fixture
def rows(tmp_path):
    def read_back(content, name="file.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rows_of(read(tmp_path / name, **options))

    return read_back


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(rows, saved):
    assert rows(SAVED[saved]) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a;b\n1,234;x\n", "decimal=", {"decimal": ","}, [{"a": 1.234, "b": "x"}]),
        ("a;b\n1.234;x\n", "decimal=", {"decimal": ","}, [{"a": 1234, "b": "x"}]),
        ("a,b;c\nx,y;z\n", "delimiter=", {"delimiter": ";"}, [{"a,b": "x,y", "c": "z"}]),
        ("in,,out\na,b,c\n1,2,3\n", "skip_rows=1", {"skip_rows": 1}, [{"a": 1, "b": 2, "c": 3}]),
        ("a,\n1,2\n", "skip_rows=", {"skip_rows": 0}, [{"a": 1, "column_2": 2}]),
        (
            "t\n日本語のテキスト\n".encode("shift_jis"),
            "encoding=",
            {"encoding": "sjis"},
            [{"t": "日本語のテキスト"}],
        ),
        *[
            (f"t\n{text}\n".encode(encoding), "encoding='cp1252'", {"encoding": encoding}, [{"t": text}])
            for text, encoding in LEGACY
        ],
        ("1.5,2\n", "column_names=", {"column_names": ["a", "b"]}, [{"a": 1.5, "b": 2}]),
        ("2020,2021\n1,2\n", "skip_rows=0", {"skip_rows": 0}, [{"2020": 1, "2021": 2}]),
        ("by,me\na,b,c\n1,2,3\n", "skip_rows=", {"skip_rows": 1}, [{"a": 1, "b": 2, "c": 3}]),
        ("t\nyes, sir\nno, sir\n", "delimiter=", {"delimiter": "\t"}, [{"t": "yes, sir"}, {"t": "no, sir"}]),
        (
            f"t\n{GREETING}\n".encode("cp1251"),
            "encoding=",
            {"encoding": "cp1251"},
            [{"t": GREETING}],
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(rows, content, message, options, expected):
    with pytest.raises(ConfigError, match=message) as error:
        rows(content)
    assert "file.csv" in str(error.value)
    assert rows(content, **options) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+4912", "5"], ["+4912", "5"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["NA", "null"], ["NA", "null"]),
        (["TRUE", "false"], [True, False]),
        (["1e-3", " 2 "], [0.001, 2.0]),
        (["1e3", "2.5"], [1000.0, 2.5]),
        (["12E3", "45E1"], ["12E3", "45E1"]),
        (["1,5", "2"], [1.5, 2.0]),
    ],
)
def test_a_column_is_text_unless_nothing_would_be_lost(rows, cells, expected):
    assert [row["v"] for row in rows("\n".join(["v", *cells]))] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3"),
        ("a,b\n" + "1,2\n" * 500 + "3\n", "has 1 cells"),
        ('a,b\n1,"never closed\n2,x\n', "never closed"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
    ],
)
def test_a_broken_table_is_refused(rows, content, message):
    with pytest.raises(ValueError, match=message):
        rows(content)


def test_a_late_cell_decides_type_and_encoding(rows):
    content = ("n,t\n" + "1,abcdefghijklmnopqrstuvwxyz\n" * 40_000 + "007,é\n").encode("cp1252")
    with pytest.raises(ConfigError, match="encoding="):
        rows(content)
    read_back = rows(content, encoding="cp1252")
    assert (read_back[0]["n"], read_back[-1]) == ("1", {"n": "007", "t": "é"})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("éa{→ñéñ{日", "utf-8"),
        *[("日😀" * 30_000, one) for one in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
    ],
    ids=lambda value: value[:9],
)
@pytest.mark.parametrize("heading", ["t", "tx", "txt", "text"])
def test_text_reads_right_however_noisy_and_wherever_the_sample_ends(rows, heading, text, encoding):
    assert rows(f"{heading}\n{text}\n".encode(encoding)) == [{heading: text}]


def test_a_mix_of_two_encodings_is_refused(rows):
    with pytest.raises(ConfigError, match="encoding="):
        rows("t\nZoë\n".encode() + "José\n".encode("cp1252"))


def test_a_record_has_a_size_limit(rows, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_CHARS", 16)
    monkeypatch.setattr(_text, "MAX_RECORD_CHARS", 64)
    with pytest.raises(ValueError, match="record of over"):
        rows('a,b\n1,2\n1,"' + "x" * 500 + '"\n')


@pytest.mark.slow
@settings(max_examples=60)
@given(texts=st.lists(st.text('a,;"\r\n é', max_size=12).map("x{}".format), min_size=1, max_size=12))
def test_any_text_survives_being_cut_into_blocks(tmp_path_factory, texts):
    sink, path = io.StringIO(), tmp_path_factory.mktemp("text") / "file.csv"
    csv.writer(sink).writerows([("id", "text"), *enumerate(texts)])
    path.write_bytes(sink.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "BLOCK_CHARS", 16)
        assert rows_of(read(path)) == [{"id": at, "text": text} for at, text in enumerate(texts)]


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_json_however_it_is_saved(rows, content):
    assert rows(content, "file.json") == ROWS


def test_json_with_several_keys_needs_the_field(rows):
    content = json.dumps({"version": 1, "data": ROWS})
    with pytest.raises(ConfigError, match=r"json_field=.*\['data'\]"):
        rows(content, "file.json")
    assert rows(content, "file.json", json_field="data") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2', "not valid JSON"),
        ('{"a": 1}\n{"a": "x"}', "/a"),
        ("{}\n{}", "no columns"),
        ("[1, 2]", "must be JSON objects"),
        ('{"a": 123456789012345678901234567890}', "64 bits"),
        ('{"a": 9007199254740993}\n{"a": 0.5}', "would round"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "nests deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_json_is_refused(rows, content, message):
    with pytest.raises(ValueError, match=message) as error:
        rows(content, "file.jsonl")
    assert "file.jsonl" in str(error.value)


def test_brackets_in_json_strings_are_not_nesting(rows):
    assert rows(json.dumps({"a": "[" * 500}), "file.jsonl") == [{"a": "[" * 500}]


def test_json_with_the_nan_that_python_writes(rows):
    content = "\n".join(json.dumps({"a": value}) for value in (1.5, float("inf"), float("nan")))
    assert str(rows(content, "file.jsonl")) == "[{'a': 1.5}, {'a': inf}, {'a': nan}]"


def test_thousands_separators(rows):
    assert str(rows("a;b\n1.200;1.234,5\n3;0,5\n")) == "[{'a': 1200, 'b': 1234.5}, {'a': 3, 'b': 0.5}]"


def test_what_may_be_a_slip_is_logged(rows, caplog):
    assert rows("a,b\n1,x\n#DIV/0!,y\n")[0] == {"a": "1", "b": "x"}
    assert "#DIV/0!" in caplog.text
    assert rows("") == []
    assert "no rows" in caplog.text


def test_quotes_that_do_not_enclose_a_cell_stay_in_the_text(rows):
    content = 'text\tn\n"Hi" she said\t1\n"open\t2\n5" disk\t3\n'
    expected = [{"text": '"Hi" she said', "n": 1}, {"text": '"open', "n": 2}, {"text": '5" disk', "n": 3}]
    assert rows(content, "file.tsv") == expected
    assert rows('text\tn\n"a\tb"\t1\n', "file.tsv") == [{"text": "a\tb", "n": 1}]
    with pytest.raises(ValueError, match="quotes=False"):
        rows(content.replace("\t", ","))
    assert rows(content.replace("\t", ","), quotes=False) == expected


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('n,note\n1,"two\nlines"\n\n2,x\nTotal,y\n', 6),
        ("Title\nn,m\nkg,cm\n1,10\n2,20\n", 3),
        ("n,m\n" + "1,2\n" * 300 + "n,m\n" + "1,2\n" * 300, 302),
    ],
    ids=["total", "units", "second header"],
)
def test_a_stray_cell_among_numbers_is_logged_with_its_line(rows, caplog, monkeypatch, content, line):
    monkeypatch.setattr(_text, "BLOCK_CHARS", 2 * len(content) // 3)
    assert "1" in [row["n"] for row in rows(content)]
    assert re.search(rf"read as text.*line={line}\b", caplog.text)


def test_text_with_a_number_in_it_is_not_logged(rows, caplog):
    assert len(rows("title,n\nEmma,1\n1984,2\nUlysses,3\nDune,4\n")) == 4
    assert not caplog.text


def test_a_space_after_each_delimiter_is_dropped(rows):
    assert rows("id, colour\n1, red\n2, \n") == [{"id": 1, "colour": "red"}, {"id": 2, "colour": None}]
    assert rows("id,colour\n1, red\n") == [{"id": 1, "colour": " red"}]


@pytest.mark.parametrize("block", [16, 1 << 20])
@pytest.mark.parametrize("gap", ["", " "])
@pytest.mark.parametrize("delimiter", ",;")
def test_a_space_is_dropped_where_some_cells_are_quoted(rows, monkeypatch, delimiter, gap, block):
    monkeypatch.setattr(_text, "BLOCK_CHARS", block)
    content = f'id; colour; n\n1; red; 2\n"2; b";{gap}"x; ""y""\nz"; 3\n3; 5" disk; 4\n'
    expected = [("1", "red", 2), ("2; b", 'x; "y"\nz', 3), ("3", '5" disk', 4)]
    found = [tuple(row.values()) for row in rows(content.replace(";", delimiter))]
    assert str(found) == str(expected).replace(";", delimiter)
