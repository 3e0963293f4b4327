"""What a store holds, as far as that is known without reading its data."""

import html
from typing import Any

from epistore.core.errors import counted
from epistore.core.fields import FINAL, Field
from epistore.format.column import Column
from epistore.format.part import Part
from epistore.inspection.wording import printable
from epistore.reading.view import View, episodes_of

_FIELDS_IN_TEXT = 20
_FIELDS_IN_HTML = 200


def describe(store: View) -> dict[str, Any]:
    """The sizes are the whole store's, also for a view. Finding them opens every column."""
    snapshot = episodes_of(store).snapshot
    fields = {name: _describe_stored(store, name) for name in store.fields}
    return {
        "path": str(store.path),
        "format": "epistore",
        "format_version": snapshot.record.format,
        "written_by": sorted({part.written_by or "unknown" for part in snapshot.record.parts}),
        "unfinished": not snapshot.record.complete or snapshot.record.pending is not None,
        "episodes": len(store),
        "steps": int(store.seq_lengths.sum()),
        "parts": len(snapshot.parts),
        "bytes": sum(field["bytes"] for field in fields.values()),
        "fields": fields,
    }


def describe_field(field: Field, has_final: bool) -> dict[str, Any]:
    return {
        "kind": field.kind,
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "names": field.names and list(field.names),
        "final": has_final,
        "codecs": None,
        "bytes": None,
    }


def as_text(view: View) -> str:
    rows = _rows(view, _FIELDS_IN_TEXT)
    width = max((len(name) for name, _ in rows), default=0)
    lines = [f"  {name:{width}}  {field}".rstrip() for name, field in rows]
    return "\n".join([f"<Store {str(view.path)!r}: {_size(view)}", *lines]) + ">"


def as_html(view: View) -> str:
    def row(tag: str, *cells: str) -> str:
        # Notebooks typeset what lies between dollar signs, except in code.
        texts = (f"<code>{html.escape(cell)}</code>" if tag == "td" else cell for cell in cells)
        return "<tr>" + "".join(f'<{tag} align="left">{t}</{tag}>' for t in texts) + "</tr>"

    path = html.escape(printable(str(view.path)))
    body = "".join(row("td", *cells) for cells in _rows(view, _FIELDS_IN_HTML))
    return (
        f"<div><p><b>Store</b> <code>{path}</code>: {_size(view)}</p>"
        f"<table><thead>{row('th', 'field', 'one step')}</thead><tbody>{body}</tbody></table></div>"
    )


def _size(view: View) -> str:
    total, steps = len(episodes_of(view).snapshot.lengths), int(view.seq_lengths.sum())
    some = "" if len(view) == total else f"{len(view):,} of "
    return f"{some}{counted(total, 'episode')}, {counted(steps, 'step')}"


def _rows(view: View, limit: int) -> list[tuple[str, str]]:
    rows = [(printable(name), str(field)) for name, field in view.fields.items()]
    if len(rows) > limit:
        rows[limit - 1 :] = [(f"and {len(rows) - limit + 1:,} more", "")]
    return rows


def _describe_stored(store: View, name: str) -> dict[str, Any]:
    def columns_of(part: Part) -> list[Column]:
        finals = [part.column(f"{FINAL}/{name}")] if name in part.has_final else []
        return [part.column(name), *finals]

    by_part = episodes_of(store).snapshot.each_part(columns_of)
    has_final = any(len(columns) > 1 for columns in by_part)
    return describe_field(store.fields[name], has_final) | {
        "codecs": sorted({columns[0].codec.name for columns in by_part}),
        "bytes": sum(column.size for columns in by_part for column in columns),
    }
