"""Typed, frozen settings, and their overrides from the command line and from YAML."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML, YAMLError

from allsky.errors import UserError, unknown

MAX_YAML_BYTES = 1 << 18
_NOTHING = ("null", "none", "~")


class Settings(BaseModel):
    """A group of options. Each is declared once, and the docstring under it is its manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


S = TypeVar("S", bound=Settings)


def split_commas(names: object) -> object:
    """Lets a list of names be written `a,b`."""
    if not isinstance(names, str):
        return names
    return [name for name in names.split(",") if name.strip()]


def flatten(settings: Settings) -> dict[str, Any]:
    """Every option by its dotted key, with values as JSON holds them."""
    flat: dict[str, Any] = {}
    for name, value in settings.model_dump(mode="json").items():
        if isinstance(group := getattr(settings, name), Settings):
            flat |= {f"{name}.{key}": inner for key, inner in flatten(group).items()}
        else:
            flat[name] = value
    return flat


def explain(settings: Settings, key: str) -> str:
    """The manual of an option, by its dotted key."""
    name, _, rest = key.partition(".")
    if rest:
        return explain(getattr(settings, name), rest)
    return " ".join((type(settings).model_fields[name].description or "").split())


def override(settings: S, changes: Mapping[str, Any]) -> S:
    """A copy with `changes`, whose keys are dotted or nested. Text takes the option's type."""
    tree = settings.model_dump()
    for key, value in dotted(changes, settings).items():
        *groups, name = key.split(".")
        branch = tree
        for group in groups:
            branch = branch[group]
        branch[name] = None if isinstance(value, str) and value.lower() in _NOTHING else value
    try:
        return type(settings).model_validate(tree)
    except ValidationError as error:
        raise UserError(describe(error)) from None


def dotted(changes: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Nested changes by their dotted keys, each of which must be an option of `settings`."""
    return _leaves(changes, flatten(settings))


def _leaves(changes: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> dict:
    leaves = {}
    for name, value in changes.items():
        key = f"{prefix}{name}"
        inside = [option for option in known if option.startswith(f"{key}.")]
        if key in known:
            leaves[key] = value
        elif inside and isinstance(value, Mapping):
            leaves |= _leaves(value, known, f"{key}.")
        elif inside and value != "":
            raise UserError(f"'{key}' is a group of options. Set one of them, such as {inside[0]}.")
        elif not inside:
            elsewhere = [option for option in known if option.endswith(f".{key.split('.')[-1]}")]
            if elsewhere:
                raise UserError(f"Unknown key '{key}'. Did you mean '{elsewhere[0]}'?")
            raise unknown("key", key, known)
    return leaves


def describe(error: ValidationError) -> str:
    """The first thing that pydantic refused, in a sentence."""
    first = error.errors()[0]
    parts = [str(part) for part in first["loc"]]
    if parts[:1] in (["model"], ["objective"]):
        del parts[1:2]  # pydantic names the member of the union here
    key = ".".join(parts)
    reason = first["msg"].removeprefix("Value error, ")
    if not key or isinstance(first["input"], Mapping) or first["type"] == "missing":
        return f"{key}: {reason}.".removeprefix(": ")
    return f"{key} cannot be {reprlib.repr(first['input'])}: {reason[0].lower()}{reason[1:]}."


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `key=value` words into changes. A list is written `[a, b]`."""
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"'{assignment}' is not of the form key=value.")
        changes[key.strip()] = _parse_yaml(text, key) if text[:1] in ("[", "{") else text
    return changes


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than a recipe may be ({MAX_YAML_BYTES >> 10} KiB).")
    content = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return content


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    # The base loader leaves every scalar as text, so that `007` stays a name and `no` a word.
    try:
        return YAML(typ="base").load(text)
    except (YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def parse_versioned(kind: type[S], content: str | bytes, origin: Path) -> S:
    """Parse a record that allsky wrote, refusing one that is damaged or from a later release."""
    try:
        fields = json.loads(content)
        version, readable = fields["format_version"], kind.model_fields["format_version"].default
        if version > readable:
            raise UserError(
                f"{origin} has format version {version}, and this allsky reads up to {readable}. "
                "Upgrade allsky."
            )
        return kind.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        reason = describe(error) if isinstance(error, ValidationError) else repr(error)
        raise UserError(f"{origin} is damaged: {reason} Restore it from a copy.") from None
