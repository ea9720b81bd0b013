"""The layout of `--help`."""

import textwrap
from collections.abc import Iterable

import click


class _Formatter(click.HelpFormatter):
    """click breaks lines at hyphens, which cuts options and paths in two."""

    def write_text(self, text: str) -> None:
        paragraphs = (self._fold(one, self.current_indent) for one in text.split("\n\n"))
        self.write("\n".join(paragraphs))

    def write_dl(
        self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2
    ) -> None:
        rows, widest = list(rows), min(col_max, self.width // 3)
        fitting = (len(term) for term, _ in rows if len(term) <= widest)
        column = self.current_indent + max(fitting, default=2) + col_spacing
        for term, meaning in rows:
            head, body = " " * self.current_indent + term, self._fold(meaning, column)
            beside = meaning and len(head) + col_spacing <= column
            self.write(head + (body[len(head) :] if beside else f"\n{body}"))

    def _fold(self, text: str, indent: int) -> str:
        width = self.width - indent
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        return "".join(f"{' ' * indent}{line}\n" for line in lines)


class Context(click.Context):
    formatter_class = _Formatter
