"""What contracts hold, and how each is read from a DOCX."""

from documents import docx_from, paragraph, run

from midspan.shared.documents.docx import read_docx


def level(depth, style, text, more=""):
    rules = f'<w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/>{more}'
    return f'<w:lvl w:ilvl="{depth}">{rules}</w:lvl>'


def clause(depth, list_id=1, more=""):
    return paragraph("", f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>{more}')


def test_clauses_are_numbered_as_word_shows_them():
    levels = level(0, "upperRoman", "Article %1") + level(1, "decimal", "%1.%2", "<w:isLgl/>")
    levels += level(2, "lowerLetter", "(%3)") + level(3, "bullet", "o")
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    for list_id, override in (1, ""), (2, restart):
        numbering += f'<w:num w:numId="{list_id}"><w:abstractNumId w:val="0"/>{override}</w:num>'
    styles = '<w:style w:styleId="Base"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
    styles += '<w:style w:styleId="Article"><w:basedOn w:val="Base"/></w:style>'
    article = paragraph("", '<w:pStyle w:val="Article"/>')
    unnumbered = clause(0, 0, '<w:pStyle w:val="Article"/>')
    deleted = clause(1, more="<w:rPr><w:del/></w:rPr>")
    body = [article, clause(1), clause(2), clause(2), deleted, clause(1), clause(2), clause(3), unnumbered]
    body += [article, clause(1), clause(0, 2), clause(0, 2)]
    text = read_docx(docx_from("".join(body), numbering=numbering, styles=styles)).text
    assert " ".join(text.split()) == "Article I 1.1 (a) (b) 1.2 (a) - Article II 2.1 Article IX Article X"


def test_tracked_changes_are_accepted_and_hidden_text_is_left_out_each_with_a_note():
    changes = f"<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins>{run('60')}</w:ins>"
    moved = f"<w:moveFrom>{run(' days')}</w:moveFrom><w:moveTo>{run(' days')}</w:moveTo>"
    rest = run(" or never", "<w:vanish/>") + run(" net", "<w:strike/>") + run(".", '<w:vanish w:val="0"/>')
    document = read_docx(docx_from(f"<w:p>{run('Pay in ')}{changes}{moved}{rest}</w:p>"))
    assert document.text == "Pay in 60 days~~ net~~."
    assert document.notes == [
        "Its hidden text is left out.",
        "It has tracked changes, and is read as if all were accepted.",
    ]


def test_a_table_keeps_its_columns():
    def cell(*lines, properties=""):
        return f"<w:tc><w:tcPr>{properties}</w:tcPr>{''.join(map(paragraph, lines))}</w:tc>"

    rows = [
        cell("Item") + cell("a|b") + cell("Sum"),
        "<w:trPr><w:del/></w:trPr>" + cell("Gone"),
        cell("Rent", "a month", properties='<w:gridSpan w:val="2"/>') + cell("90"),
    ]
    table = "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"
    assert read_docx(docx_from(table)).text == "| Item | a\\|b | Sum |\n| Rent<br>a month || 90 |"


def test_headers_footers_text_boxes_footnotes_and_comments_are_each_read_once():
    box = f"<w:pict><v:textbox><w:txbxContent>{paragraph('Urgent')}</w:txbxContent></v:textbox></w:pict>"
    boxes = f"<mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent>"
    marks = '<w:footnoteReference w:id="7"/><w:commentReference w:id="0"/>'
    section = '<w:sectPr><w:headerReference r:id="header"/><w:footerReference r:id="footer"/></w:sectPr>'
    data = docx_from(
        f"<w:p><w:pPr>{section}</w:pPr>{run('Rent')}<w:r>{marks}{boxes}</w:r></w:p>{section}",
        header=paragraph("Draft"),
        footer=paragraph("Private"),
        footnotes=f'<w:footnote w:id="7">{paragraph("With tax")}</w:footnote>',
        comments=f'<w:comment w:id="0" w:author="Ann">{paragraph("Too high")}</w:comment>',
    )
    assert read_docx(data).text.split("\n\n") == [
        "[Header] Draft",
        "Rent[Footnote 1][Comment 1]\n[Text box] Urgent",
        "[Footer] Private",
        "[Footnote 1] With tax",
        "[Comment 1] Ann: Too high",
    ]


def test_a_footnote_that_is_cited_and_missing_is_noted():
    (note,) = read_docx(docx_from('<w:p><w:r><w:footnoteReference w:id="7"/></w:r></w:p>')).notes
    assert "damaged" in note


def test_tick_boxes_and_powers_keep_their_meaning_in_strict_open_xml_too():
    def box(state):
        return f"<w:r><w:fldChar><w:ffData><w:checkBox>{state}</w:checkBox></w:ffData></w:fldChar></w:r>"

    power = run(" 10") + run("2", '<w:vertAlign w:val="superscript"/>')
    body = f"<w:p>{box('<w:checked/>')}{box('')}{power}</w:p>"
    assert read_docx(docx_from(body, "http://purl.oclc.org/ooxml/wordprocessingml/main")).text == "☒☐ 10^2"
