"""What is read of a PDF, and what is noted."""

from documents import SCAN, pdf_from, pdf_of, printed

from midspan.shared.documents.pdf import read_pdf


def test_scanned_pages_are_named_in_the_notes_and_in_the_prompt_and_blank_ones_are_not():
    stamped = SCAN + printed("Envelope 77")
    recognised = SCAN + "3 Tr " + printed("Found by OCR")
    logo = SCAN.replace("612 0 0 792", "60 0 0 60") + printed("Signed")
    document = read_pdf(pdf_from([printed("One"), SCAN, SCAN, "", SCAN, stamped, recognised, logo]))
    assert document.pages == 8
    assert document.notes == [
        "No text could be read on pages 2-3, 5, which may be scanned.",
        "Little text could be read on page 6, which may be scanned.",
    ]
    assert f"Note: {document.notes[1]}\n[Page 1]\nOne\n\n[Page 2]\n\n" in document.prompt
    assert document.text.endswith("[Page 7]\nFound by OCR\n\n[Page 8]\nSigned")


def test_a_word_split_across_lines_is_joined_and_a_double_name_keeps_its_hyphen():
    assert read_pdf(pdf_of(["Ms Oka-\nfor and Mr Smith-\nJones\nagree"])).text == "Ms Okafor and Mr Smith-Jones\nagree"


def test_filled_fields_typed_text_and_comments_follow_their_page():
    annotations = [
        "/Subtype /Widget /FT /Tx /T (f1) /TU (Tenant) /V <FEFF005A006F00EB>",
        "/Subtype /Widget /FT /Tx /T (Guarantor)",
        "/Subtype /Widget /FT /Btn /T (Pets) /V /Yes /AS /Yes /AP << /N << /Yes 3 0 R >> >>",
        "/Subtype /Widget /FT /Btn /T (Parking) /V /Off /AS /Off /AP << /N << /Yes 3 0 R >> >>",
        "/Subtype /Widget /FT /Ch /Ff 131072 /T (Term) /Opt [[(1) (One year)] [(2) (Two years)]] /V (2)",
        "/Subtype /FreeText /Contents (1 May)",
        "/Subtype /Text /Contents (Too high)",
    ]
    form = "/AcroForm << /Fields [4 0 R 5 0 R 6 0 R 7 0 R 8 0 R] >>"
    assert read_pdf(pdf_from([printed("Lease")], annotations, form)).text.splitlines() == [
        "Lease",
        "[Form field] Tenant: Zoë",
        "[Form field] Pets: ticked (Yes)",
        "[Form field] Term: Two years",
        "[Typed on the page] 1 May",
        "[Comment] Too high",
    ]
    assert "[Form field] f1: Zoë" in read_pdf(pdf_from([printed("Lease")], annotations)).text


def test_a_file_that_had_to_be_repaired_says_so():
    document = read_pdf(pdf_of(["Lease"]).replace(b"startxref", b"startxxxx"))
    assert (document.text, document.notes) == (
        "Lease",
        ["The file is damaged and was repaired, so parts may be missing."],
    )
