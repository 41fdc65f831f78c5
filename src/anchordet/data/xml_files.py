"""Read an XML label file. Entities are never expanded."""

from typing import Any

from lxml import etree

from anchordet.data.record import FileReadError
from anchordet.data.text_files import read_bytes

MAX_XML_BYTES = 16 << 20  # for a file that describes one image
_PARSER = etree.XMLParser(
    resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True, remove_blank_text=True
)


def read_xml(path: str, limit: int) -> Any:
    """Return the root element of a file of at most `limit` bytes, with any default namespace removed."""
    try:
        # Some tools leave a blank line before the XML declaration.
        root = etree.fromstring(read_bytes(path, limit).lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        raise FileReadError(path, f"broken XML: {error.msg}") from error
    doctype: Any = root.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or next(root.iter(etree.Entity), None) is not None):
        raise FileReadError(path, "the XML uses entities, which are never expanded")
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    return root
