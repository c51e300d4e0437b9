"""Cuts the example's part out of a file that stays.

Outside Markdown, that part is between two lines, which say `# example` and `# /example`. In Markdown it is between
two comments with the same words. Those stand on lines of their own, or inside a line but not at its start, where they
would end the paragraph. Around a table's whole first cell they take its row, and around a header cell its column.
"""

import re
from itertools import groupby

_IN_MARKDOWN = re.compile(r"<!-- example -->(?:(?!<!-- example -->).)*?<!-- /example -->", re.DOTALL)
_ELSEWHERE = re.compile(r"(?m)^[ \t]*# example\n(?:(?![ \t]*# example\n).*\n)*?[ \t]*# /example$")
# Stands where something was cut, until the text around it has been closed up.
_CUT = "\0"
# A line with nothing left but the sign of a list's item or of a heading.
_EMPTIED = rf"[ \t]*(?:[-*] |\d+\. |#+ )?{_CUT}+(?:\n|\Z)"


def without_marked(text: str, *, is_markdown: bool) -> str:
    text = (_IN_MARKDOWN if is_markdown else _ELSEWHERE).sub(_CUT, text)
    if is_markdown:
        blocks = groupby(text.splitlines(keepends=True), lambda line: line.startswith("|"))
        text = "".join(_table(list(lines)) if is_table else "".join(lines) for is_table, lines in blocks)
    # A whole paragraph takes one of the blank lines around it along.
    text = re.sub(rf"(?m)(?<=\n)\n(?:{_EMPTIED})+(?=\n|\Z)|^{_EMPTIED}", "", text)
    return re.sub(rf"(?m) {_CUT}(?=[ .,;:)]|$)|^{_CUT} |{_CUT}", "", text)


def _table(lines: list[str]) -> str:
    rows = [re.split(r"(?<!\\)\|", line) for line in lines]
    cut_columns = {number for number, cell in enumerate(rows[0]) if cell.strip() == _CUT}
    kept = (row for row in rows if row[1].strip() != _CUT)
    return "".join("|".join(cell for number, cell in enumerate(row) if number not in cut_columns) for row in kept)
