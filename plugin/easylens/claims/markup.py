"""Flattening of Markdown, tables and JSON to lines of plain text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from easylens.claims.quantities import normalize_text

type Line = tuple[str, str]  # the enclosing heading, list item or key, and the text

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")


def flatten_markup(text: str) -> list[Line]:
    """Return the normalized lines of `text`. A table row or a JSON object becomes "key: value, key: value"."""
    lines: list[Line] = []
    with suppress(ValueError, RecursionError):  # invalid or truncated JSON stays text
        while match := re.search(r'(?:```json\s*)?((?:\[\s*)?\{\s*")', text):
            value, end = json.JSONDecoder().raw_decode(text, match.start(1))
            lines += [*flatten_markup(text[: match.start()]), *_flatten_json(value, "")]
            text = text[end:].strip().removeprefix("```")
    lines += _flatten_blocks(SyntaxTreeNode(_MARKDOWN.parse(text.rstrip(". \n"))), "")  # "3." would be an empty list
    return [(normalize_text(label[-200:]), normalize_text(line)) for label, line in lines if line]


def _flatten_json(value: Any, label: str) -> list[Line]:
    if isinstance(value, list):
        return [line for item in value for line in _flatten_json(item, label)]
    if not isinstance(value, dict):
        return [(label, str(value))]
    fields = [(re.sub("(?<=[a-z])(?=[A-Z])", " ", key), "none" if item == [] else item) for key, item in value.items()]
    scalars = ", ".join(f"{key}: {item}" for key, item in fields if isinstance(item, str | int | float))
    nested = [line for key, item in fields if isinstance(item, list | dict) for line in _flatten_json(item, key)]
    return [(label, scalars), *nested]


def _flatten_blocks(parent: SyntaxTreeNode, outer_label: str) -> Iterator[Line]:
    heading = label = outer_label
    for node in parent.children:
        if node.type == "table":
            headers, *rows = ([*map(_get_text, row.children)] for part in node.children for row in part.children)
            for number, row in enumerate(rows, 1):
                cells = list(zip(headers, row, strict=True))[row[0] == str(number) :]  # without a row number
                yield label, ", ".join(f"{header}: {cell}" for header, cell in cells if cell.strip("- "))
        elif node.type in ("paragraph", "heading", "fence", "code_block"):
            for line in (lines := _get_text(node).strip().split("\n")):
                is_title = node.type == "heading" or (node.next_sibling is not None and len(line.split()) < 3)
                yield label, f"{line}:" if is_title and not line.endswith(".") else line
                label = line if is_title or line.endswith(":") or parent.type == "list_item" else label
            heading = label if node.type == "heading" else heading
            if label == lines[-1]:
                continue  # it labels the next block
        else:
            yield from _flatten_blocks(node, label)
        label = heading


def _get_text(node: SyntaxTreeNode) -> str:
    text = "".join(map(_get_text, node.children)) if node.children or not node.token else node.content
    return "\n" if node.type.endswith("break") else text
