"""Loads the Jinja templates of pages and cards. Inserted values are escaped, so they stay plain text."""

import re

import jinja2

MARKDOWN_SYNTAX_PATTERN = re.compile(
    r"[\\`*\[\]<>|&~]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is not markup, so `no_tumor` stays readable
    r"|:(?=//)"  # a URL would become a link
)


def load_template(name: str) -> jinja2.Template:
    """Load a file of templates/. Values are escaped as HTML in an .html file, and otherwise as Markdown."""
    is_html = name.endswith(".html")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=is_html,
        finalize=None if is_html else _escape_markdown,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = _format_percentage
    return environment.get_template(name)


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _escape_markdown(value: object) -> str:
    single_line = " ".join(str(value).split())
    return MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", single_line)
