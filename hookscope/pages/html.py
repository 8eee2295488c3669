"""Fill an HTML template. Whatever goes in is escaped, so that users' text stays text."""

from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """`template` names a folder of hookscope and a file in its `page`, as "pages/shaded_texts.html" does.

    It may include the files beside it, and the shared ones in `pages/page`.
    """
    folder, _, name = template.rpartition("/")
    pages = [jinja2.PackageLoader("hookscope", f"{where}/page") for where in (folder, "pages")]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(pages), autoescape=True, trim_blocks=True)
    return environment.get_template(name).render(**values)


def one_line(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"
