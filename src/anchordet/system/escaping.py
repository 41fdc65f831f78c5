"""Make untrusted text safe to display. Standard library only, since the ONNX-only install imports it."""

import re

# C0 and C1 controls except tab and newline, line separators, and the controls that reorder bidirectional text.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    r"""Replace each control character by its Python escape, such as `\x1b`. Tabs and newlines are kept."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
