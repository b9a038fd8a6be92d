"""Frozen groups of settings. A field is at once a keyword, a flag and an entry of config.json."""

import dataclasses
import inspect
import math
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from rem_tsrl import errors


def setting(
    default: Any,
    doc: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    symbol: str = "",
    traced: bool | Literal["nonzero"] | None = None,
) -> Any:
    """Declares a field of a `Settings` dataclass.

    Args:
        default: The default value.
        doc: The flag's help text.
        low: The smallest valid number.
        high: The largest valid number.
        choices: The valid strings. If empty, any string is valid.
        symbol: The setting's symbol in the paper, such as "β", for the help text.
        traced: For an agent's setting, whether compiled programs take it as an argument instead
            of as a constant. None means that only a float is traced. With "nonzero", a value of 0
            is a constant, so that the work that it disables can be skipped.

    Returns:
        A dataclass field, with the other arguments as its metadata.
    """
    metadata = {"doc": doc, "symbol": symbol, "traced": traced}
    limits = {"low": low, "high": high, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata | limits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A dataclass that converts and validates every field declared with `setting`."""

    def __post_init__(self) -> None:
        for name, field in self.get_fields().items():
            object.__setattr__(self, name, self._validate(name, field, getattr(self, name)))

    @classmethod
    def get_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """Returns the fields that were declared with `setting`, by name."""
        fields = {field.name: field for field in dataclasses.fields(cls) if field.metadata}
        for field in fields.values():
            if isinstance(field.type, str):  # As under `from __future__ import annotations`.
                field.type = _resolve_annotation(cls, field)
        return fields

    @classmethod
    def select_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entries of `values` that are settings of this class.

        Args:
            values: Values by name, for any number of classes.
        """
        return {name: values[name] for name in cls.get_fields() if name in values}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Returns an instance, or raises `InputError` for an unknown name or an invalid value.

        Args:
            values: Values by name. Numbers and tuples may be given as text.
        """
        reject_unknown(values, cls.get_fields())
        return cls(**values)

    def values(self) -> dict[str, Any]:
        """Returns the value of each setting, by name."""
        return self.select_values(vars(self))

    def _validate(self, name: str, field: dataclasses.Field[Any], value: Any) -> Any:
        return validate_value(name, field, value)


def reject_unknown(names: Iterable[str], valid_names: Iterable[str], noun: str = "setting") -> None:
    """Raises an `InputError`, with suggestions, for the first name that is not valid.

    Args:
        names: The names to check.
        valid_names: The names to accept.
        noun: What the message calls a name.
    """
    valid_names = list(valid_names)
    for name in names:
        if name not in valid_names:
            raise errors.create_unknown_name_error(noun, name, valid_names)


def validate_value(name: str, field: dataclasses.Field[Any], value: Any) -> Any:
    """Converts a value to a field's type, and raises `InputError` if it is invalid.

    Args:
        name: The setting's name, for error messages.
        field: A field declared with `setting`.
        value: The value, or its text. A tuple's text is separated by commas, and an optional
            setting accepts the text "None".

    Returns:
        The converted value.
    """
    value_type: Any = field.type
    arguments = set(typing.get_args(value_type))
    if types.NoneType in arguments and len(arguments) == 2:
        if str(value).lower() == "none":
            return None
        (value_type,) = arguments - {types.NoneType}
    if typing.get_origin(value_type) is not tuple:
        return _validate_scalar(name, field, value_type, value)
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = value if isinstance(value, Iterable) else [value]
    item_type = typing.get_args(value_type)[0]
    return tuple(_validate_scalar(name, field, item_type, item) for item in items)


def _resolve_annotation(cls: type, field: dataclasses.Field[Any]) -> Any:
    """Evaluates a field's string annotation in the module of the class that declared it."""
    owner = next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))
    annotated = types.SimpleNamespace(__annotations__={field.name: field.type})
    return typing.get_type_hints(annotated, vars(sys.modules[owner.__module__]))[field.name]


def _validate_scalar(name: str, field: dataclasses.Field[Any], value_type: Any, value: Any) -> Any:
    low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
    if value_type is str:
        if choices and value not in choices:
            raise errors.create_unknown_name_error(name, str(value), choices)
        return str(value)
    if value_type is bool:
        value = {"true": True, "false": False}.get(str(value).lower(), value)
        if value not in (True, False):
            raise errors.InputError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if value_type not in (int, float):
        raise errors.InputError(
            f"The setting {name} has the type {field.type}. Use int, float, bool, str or a tuple "
            "of one of them, optionally with `| None`."
        )
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise errors.InputError(f"{name} must be a number, not {value!r}.") from None
    if value_type is int and not number.is_integer():
        raise errors.InputError(f"{name} must be a whole number, not {value!r}.")
    if not (low <= number <= high and math.isfinite(number)):
        raise errors.InputError(f"{name} must be between {low} and {high}, not {value!r}.")
    return value_type(number)


def describe_differences(previous: dict[str, Any], current: dict[str, Any]) -> str:
    """Returns a clause for each setting whose value changed, or "" if none did.

    Args:
        previous: The earlier values, by name.
        current: The present values, by name. A name that only one of the two has is ignored.
    """
    return "; ".join(
        f"{name} was {value!r}, and is now {current[name]!r}"
        for name, value in previous.items()
        if current.get(name, value) != value
    )
