"""Fill an HTML template. Whatever goes in is escaped, so that users' text stays text."""

from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """`template` is a file's name in one of the folders' `page`, which are all searched."""
    pages = [jinja2.PackageLoader("hookscope", f"{folder}/page") for folder in ("api", "explain", "report")]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(pages), autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**values)
