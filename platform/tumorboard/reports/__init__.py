"""Formats results for people: terminal tables, HTML pages, the model card and the PDF case report."""
