"""Turns a PDF, a DOCX or a text file into text, on the premises. The way in is `reading.read_document`."""
