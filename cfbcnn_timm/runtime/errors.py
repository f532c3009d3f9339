"""The exception type for errors that a user can cause and fix."""

from collections.abc import Mapping, Sequence

MAX_LISTED_ERRORS = 50


class UserError(ValueError):
    """An invalid path, option or file. The message names the cause and can be printed as it is."""


def lookup_option[T](kind: str, name: str, options: Mapping[str, T]) -> T:
    """Return `options[name]`, or raise a `UserError` that lists the valid names."""
    if not isinstance(name, str) or name not in options:
        raise UserError(f"unknown {kind} {name!r}; choose from {', '.join(options) or '(none)'}")
    return options[name]


def raise_validation_errors(errors: Sequence[str]) -> None:
    """Raise one `UserError` that lists `errors`, if there are any."""
    if len(errors) == 1:
        raise UserError(errors[0])
    if errors:
        lines = list(errors[:MAX_LISTED_ERRORS])
        if len(errors) > MAX_LISTED_ERRORS:
            lines.append(f"and {len(errors) - MAX_LISTED_ERRORS} more")
        raise UserError("\n  ".join([f"{len(errors)} errors in the data:", *lines]))


def escape_control_characters(value: object) -> str:
    """Return `value` as text that cannot control a terminal, and None as `-`."""
    return "-" if value is None else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
