"""Parse file and directory names: stems, split keywords and location keys."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from anchordet.data.images.decoding import IMAGE_SUFFIXES

_SPLIT_PATTERNS = {
    "trainval": "trainval(?:id(?:ation)?)?",
    "train": "train(?:ing)?|trn",
    "val": "val(?:id(?:ation|ate|ating)?)?",
    "test": "test(?:ing|s)?|tst|holdout|heldout|unseen",
    "eval": "eval(?:uation|uate)?|dev",
}
# Words for the type of file in a directory. They do not identify which images the files describe.
_CONTENT_WORDS = (
    "(?:jpe?g|png)?images?|imgs?|jpe?g|png|photos?|pictures?|pics?|annotations?|annots?|annos?|anns?|labels?|"
    "xmls?|jsons?|txts?|instances"
)
_STOP_WORDS = "data|(?:data|sub)?sets?|splits?|obj|files?|list|folder|dir|samples?|frames|part|final|new|my|v"
_SPLIT_WORD = re.compile(
    f"(?:{_STOP_WORDS}|"
    f"{_CONTENT_WORDS})?(?:{'|'.join(f'(?P<{name}>{words})' for name, words in _SPLIT_PATTERNS.items())})"
    f"(?:{_STOP_WORDS}|{_CONTENT_WORDS})?"
)
_MATCH_CONTENT_WORD = re.compile(_CONTENT_WORDS).fullmatch
_MATCH_STOP_WORD = re.compile(rf"{_STOP_WORDS}|{_CONTENT_WORDS}|\d+").fullmatch


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def get_stem(path: str) -> str:
    return get_basename(path).rpartition(".")[0]


def find_nearest_paths(directory: str, paths: Sequence[str]) -> list[str]:
    """Return the `paths` in `directory` or its nearest ancestor; if none, those with the longest common prefix."""

    def rank_path(path: str) -> tuple[bool, int]:
        parts = get_directory(path).split("/")
        common_count = len(list(takewhile(bool, map(eq, parts, directory.split("/")))))
        return common_count == len(parts), common_count

    best_rank = max(map(rank_path, paths), default=None)
    return [path for path in paths if rank_path(path) == best_rank]


def strip_image_suffix(name: str) -> str:
    """Remove an image suffix, and no other suffix: `a.1.jpg` and `a.1` both give `a.1`."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def normalise_file_name(name: str) -> str:
    """Remove the differences that URLs, macOS and Windows introduce: percent-encoding, Unicode form and case."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()


@lru_cache(maxsize=1 << 16)
def split_words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub(r"\b(hold|held)[-_ ]out", r"\1out", spaced.replace("_", " "))))


def _match_split_word(word: str) -> str | None:
    match = _SPLIT_WORD.fullmatch(word)
    return match.lastgroup if match else None


@lru_cache(maxsize=1 << 16)
def find_split_keyword(name: str) -> str | None:
    """Return the split that a word of `name` denotes, as in `instances_val2017` or `cars_test`."""
    splits = set(filter(None, map(_match_split_word, split_words(name))))
    if len(splits) > 1:
        splits.discard("eval")  # as in test-dev
    return "trainval" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else None


def _get_other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in split_words(name) if not _match_split_word(word) and not _MATCH_STOP_WORD(word))


def parse_split_name(name: str) -> str | None:
    """Return the split if `name` has only a split keyword and stop words: `valid`, `Validation Set`, `val2017`."""
    return None if _get_other_words(name) else find_split_keyword(name)


def infer_sibling_splits(siblings: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `siblings`, the names in one directory, that denotes one.

    `test_tubes` alone is not a split. `cars_test` is one next to `cars_train`, as is `test_night` next to `train`.
    """
    keywords = {name: split for name in siblings if (split := find_split_keyword(name))}
    splits_by_other_words = defaultdict(set)
    for name, split in keywords.items():
        splits_by_other_words[_get_other_words(name)].add(split)
    has_training = not {"train", "trainval"}.isdisjoint(keywords.values())
    return {
        name: split
        for name, split in keywords.items()
        if parse_split_name(name)
        or len(splits_by_other_words[_get_other_words(name)]) > 1
        or (has_training and len({*keywords.values()}) > 1)
    }


def is_stop_word(key_part: str) -> bool:
    """Whether `key_part`, an item of a location key, has only generic words such as `data`."""
    return all(map(_MATCH_STOP_WORD, key_part.split())) and not any(map(str.isdecimal, key_part.split()))


def sanitise_upload_name(name: str) -> str:
    """Return `name` as Label Studio stores it: spaces become underscores, and other punctuation is dropped."""
    return re.sub(r"[^-\w.]", "", normalise_file_name(name).strip().replace(" ", "_"))


def has_content_keyword(name: str) -> bool:
    return any(map(_MATCH_CONTENT_WORD, split_words(name)))


@lru_cache(maxsize=1 << 16)
def get_location_key(directory: str) -> tuple[str, ...]:
    """Return the parts of `directory` without file type words: `images/day1` and `day1/labels` have equal keys."""
    parts = (
        " ".join(_match_split_word(word) or word for word in split_words(part) if not _MATCH_CONTENT_WORD(word))
        for part in directory.split("/")
    )
    return tuple(filter(None, parts))
