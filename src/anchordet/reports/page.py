"""Render self-contained HTML pages: no external files, all values escaped, and only `page.js` allowed to run."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchordet.system.escaping import escape_controls
from anchordet.system.files import encode_utf8, open_atomic


def write_page(path: Path, template: str, **variables: Any) -> None:
    """Render the file `template` of `templates/` with `variables`, and write it to `path` atomically."""
    environment = Environment(
        loader=PackageLoader("anchordet.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        # An exact type check, because Markup is a subclass of str whose text is already escaped.
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
    )
    environment.filters["number"] = "{:,}".format
    script = (files("anchordet.reports") / "templates/page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # for the Content-Security-Policy
    with open_atomic(path) as file:
        file.write(encode_utf8(environment.get_template(template).render(variables, script=script, digest=digest)))
