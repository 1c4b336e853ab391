"""Tells a model why the sandbox made its command fail."""

from ravelin import Result


def format_notes(result: Result, preceding_text: str) -> str:
    """Returns `result.notes` as the command line prints them, to be appended to `preceding_text`."""
    separator = "\n" if result.notes and preceding_text and not preceding_text.endswith("\n") else ""
    return separator + "".join(f"ravelin: {note}\n" for note in result.notes)


def append_notes(text: str, result: Result) -> str:
    return text + format_notes(result, text)
