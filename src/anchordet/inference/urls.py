"""Download the image at an HTTP URL, and distinguish it from a video stream."""

import urllib.request
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from pathlib import PurePosixPath
from string import punctuation
from urllib.parse import quote, unquote, urlsplit

from anchordet.data.images.decoding import MAX_BYTES
from anchordet.data.record import FileReadError
from anchordet.inference.sources import STILL_IMAGE_SUFFIXES, VIDEO_SUFFIXES, redact_url

TIMEOUT_SECONDS = 20
PLAYLIST_SUFFIXES = (".m3u8", ".mpd")
_STREAM_TYPES = ("video/", "multipart/")
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"BM")


@dataclass
class RemoteImage:
    url: str  # redacted
    content: bytes = field(repr=False)


def get_url_path(url: str) -> PurePosixPath:
    """Return the percent-decoded path of `url`."""
    return PurePosixPath("/", unquote(redact_url(url).partition("://")[2].partition("/")[2]))


def _may_be_image_url(source: object) -> bool:
    is_http = isinstance(source, str) and source.lower().startswith(("http://", "https://"))
    return is_http and get_url_path(str(source)).suffix.lower() not in (*VIDEO_SUFFIXES, *PLAYLIST_SUFFIXES)


def has_image_suffix(url: str) -> bool:
    return _may_be_image_url(url) and get_url_path(url).suffix.lower() in STILL_IMAGE_SUFFIXES


def resolve_url(url: str) -> RemoteImage | FileReadError | str:
    """Return the image at `url`, the error that prevents its download, or `url` itself if it is a video stream."""
    if not _may_be_image_url(url):
        return url
    public_url = redact_url(url)
    try:
        with _open_url(url) as response:
            content_type = response.headers.get_content_type()
            if content_type.startswith(_STREAM_TYPES):
                return url
            header = response.read(16)
            has_signature = header.startswith(_IMAGE_SIGNATURES) or header[8:12] in (b"WEBP", b"avif", b"heic")
            if not (content_type.startswith(("image/", "text/html")) or has_signature or has_image_suffix(url)):
                return url
            content = bytearray(header)
            while len(content) <= MAX_BYTES and (chunk := response.read(1 << 20)):
                content += chunk
            return RemoteImage(public_url, bytes(content))
    except OSError as error:
        return FileReadError(public_url, f"cannot download it: {error}")
    except (ValueError, HTTPException) as error:  # their text may quote the URL's secrets
        return FileReadError(public_url, f"cannot download it: invalid URL or response ({type(error).__name__})")


def _open_url(url: str) -> HTTPResponse:
    """Send a GET request. Credentials in `url` answer a Basic or Digest challenge from its host only."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username:
        passwords.add_password(
            None, f"{parts.scheme}://{host}/", unquote(parts.username), unquote(parts.password or "")
        )
    handlers = urllib.request.HTTPDigestAuthHandler(passwords), urllib.request.HTTPBasicAuthHandler(passwords)
    path, query = (quote(text, safe=punctuation) for text in (parts.path, parts.query))
    target = parts._replace(netloc=host, path=path, query=query).geturl()
    request = urllib.request.Request(target, headers={"User-Agent": "anchordet"})  # many hosts reject urllib's
    return urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT_SECONDS)
