"""Recognize the names of splits in directory names, column names and cells."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
AMBIGUOUS_VAL_NAMES = ("valid", "dev")  # also plausible as a class or a status, as `valid` is beside `invalid`
_QUALIFIERS = r"(?:is|for|set|data|split|images?|imgs?|photos?|public|private|\d)*"
_SPLIT_NAME = re.compile(f"{_QUALIFIERS}({'|'.join(SPLIT_WORDS)}){_QUALIFIERS}")


def parse_split_name(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name such as `Training_set`, `val2017` or `PublicTest`, or else None."""
    match = _SPLIT_NAME.fullmatch("".join(split_into_words(name)))
    return SPLIT_WORDS[match[1]] if match else None


def parse_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that has one.

    Names that differ only in their split word, such as `cars_train` and `cars_test`, are splits too.
    """
    splits = {}
    by_affix: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        if split := parse_split_name(name):
            splits[name] = split
        elif len(split_words := SPLIT_WORDS.keys() & (words := split_into_words(name))) == 1:
            affix = tuple(word for word in words if word not in split_words)
            by_affix.setdefault(affix, {})[name] = SPLIT_WORDS[split_words.pop()]
    for siblings in by_affix.values():
        if set(siblings.values()) > {"train"}:
            splits |= siblings
    return splits


def count_common_components(paths: Iterable[Sequence[str]]) -> int:
    """Return the number of leading components that all `paths` share."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def split_into_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())
