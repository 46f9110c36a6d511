"""The text of each kind of file, and the cause where there is none."""

import io
import sys

import docx
import pytest
from docx.oxml import OxmlElement

from orchestrator.safety.documents import ReaderFailed, Unreadable, extract, read_document
from tests.support.pdf import pdf

PAGE = """<!DOCTYPE html><html><head><meta charset="windows-1251"><title>Цены &amp; fees</title>
<style>p { color: red }</style><script>let a = "<p>no</p>"</script></head><body>
<nav><ul><li>Home<li><nav>Inner</nav>Shop</ul></nav>
<h2>Prices</h2><p>One <b>bold</b>
  word, 10<sup>2</sup>.<ul><li><p>First<li>Second</ul>
<table><tr><th>Plan<th>Seats<th>Price<tr><td colspan=2><p>Pro</p><p>Plus</p><td>$9</table>
<pre>a
  b</pre><footer>Imprint</footer>"""
TEXT = """## Prices

One bold word, 10^2.

- First
- Second

| Plan | Seats | Price |
| Pro Plus | | $9 |

a
  b"""


def word_file():
    document = docx.Document()
    document.add_heading("Prices", 2)
    paragraph = document.add_paragraph("Valid until ")
    inserted = OxmlElement("w:ins")  # a tracked change
    inserted.append(paragraph.add_run("May.")._r)
    paragraph._p.append(inserted)
    table = document.add_table(2, 2)
    for cell, text in zip(table._cells, ["Plan", "Price", "Pro", "$9"], strict=True):
        cell.text = text
    document.add_paragraph("No refunds", "List Bullet")
    document.sections[0].header.paragraphs[0].text = "Internal"
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


async def test_html_keeps_its_headings_lists_and_tables():
    page = await extract(PAGE.encode("cp1251"), media_type="text/html", web_page=True)
    assert page == (TEXT, "Цены & fees", None)
    whole = await extract(PAGE.encode())  # known by its first bytes, and kept whole
    assert "Shop" in whole.text and "Imprint" in whole.text and "red" not in whole.text


async def test_word_keeps_its_tables_insertions_and_headers():
    text = "## Prices\n\nValid until May.\n\n| Plan | Price |\n| Pro | $9 |\n\n"
    text += "- No refunds\n\nInternal"
    assert (await extract(word_file())).text == text
    assert await read_document(word_file()) == text


async def test_text_is_read_with_a_byte_order_mark_and_despite_a_stray_nul():
    assert (await extract("Größe\0 – 5 €".encode("utf-8-sig"), "a.md")).text == "Größe – 5 €"


async def test_an_encoding_is_never_guessed():
    with pytest.raises(Unreadable, match="Save it as UTF-8"):
        await extract("Łódź".encode("cp1250"), "a.txt")


async def test_cells_stay_under_their_headings_and_steps_keep_their_numbers():
    page = """<table><tr><th>Region<th>Plan<tr><td rowspan=2>EU<td>Pro<tr><td>Max<tr><td>US<td>Go
    </table><ol start=3><li>Pay<ul><li>Card</ul><li>Wait</ol><main>One</main><address>Two"""
    table = "| Region | Plan |\n| EU | Pro |\n| | Max |\n| US | Go |"
    steps = "3. Pay\n\n- Card\n\n4. Wait"
    assert (await extract(page.encode(), "a.html")).text == f"{table}\n\n{steps}\n\nOne\nTwo"


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("iso-8859-1", "cp1252", "Zoë’s 30 €"),
        ("windows-1250", "cp1250", "Łódź"),
        ("gb2312", "gbk", "镕炉"),
        ("Shift_JIS", "cp932", "①東京"),
        ("iso-2022-jp", "iso-2022-jp", "東京"),
    ],
)
async def test_a_charset_is_taken_as_its_writers_mean_it(label, encoding, text):
    assert (await extract(text.encode(encoding), "a", f"text/plain; charset={label}")).text == text


async def test_a_scripts_charset_is_not_its_pages():
    page = "<script charset=koi8-r></script><meta charset=windows-1251>Цены"
    assert (await extract(page.encode("cp1251"), "a.html")).text == "Цены"


async def test_a_missing_extra_is_named(monkeypatch):
    data = word_file()
    monkeypatch.setattr(sys, "path", [])
    with monkeypatch.context() as patch, pytest.raises(ReaderFailed, match=r"\[files\]"):
        patch.setattr(sys, "executable", sys._base_executable)  # outside this environment
        await extract(data)


@pytest.mark.parametrize(
    ("data", "name", "why"),
    [
        (pdf("Secret", encrypted=True), "a.pdf", "needs a password"),
        (pdf("", ""), "a.pdf", "may be a scan"),
        (b"PK\3\4word/document.xml", "a.docx", "damaged"),
        (b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "a.docx", "password"),
        (b"\xd0\xcf\x11\xe0\0\0", "a.doc", "Save it as .docx"),
        (b"\x89PNG\r\n\x1a\n\0\0", "a.png", "only PDF, Word"),
        ("Договор аренды".encode("cp1251"), "a.txt", "Save it as UTF-8"),
        (b"", "a.txt", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unreadable_file_names_its_cause(data, name, why):
    with pytest.raises(Unreadable, match=why):
        await extract(data, name)
