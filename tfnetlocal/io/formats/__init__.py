"""File formats: text, workbooks, arrays and JSON."""
