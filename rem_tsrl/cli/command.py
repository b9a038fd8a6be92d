"""Parses a command's flags from settings, prints its help, and exits without a traceback."""

import collections
import dataclasses
import sys
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from absl import flags

from rem_tsrl import errors, settings

Field = dataclasses.Field[Any]
_EXIT_UNVERIFIED = 3
_EXIT_STOPPED = 75  # EX_TEMPFAIL: the same command resumes the run.
_EXIT_INTERRUPTED = 130
_HELP_WIDTH = 100


class Group(NamedTuple):
    """Flags under one heading of the help.

    Attributes:
        title: The heading.
        fields: The flags by name, as `settings.setting` declares them.
        is_brief: Whether only their names are listed, unless --helpfull is given.
    """

    title: str
    fields: Mapping[str, Field]
    is_brief: bool = False


@dataclasses.dataclass(frozen=True)
class Command:
    """One subcommand of `rem-tsrl`.

    Attributes:
        usage: The text at the top of the help.
        function: Takes the positional arguments, and the flags that were given as keywords.
        groups: The flags, or a function that returns them for the arguments. If several groups
            declare a flag, the first declaration applies.
        required: The names of the required flags.
        positional: A description of the required positional arguments, if there are any.
    """

    usage: str
    function: Callable[..., None]
    groups: list[Group] | Callable[[list[str]], list[Group]]
    required: tuple[str, ...] = ()
    positional: str = ""

    def run(self, arguments: list[str]) -> None:
        """Runs the command or prints its help. An error exits with a message.

        Args:
            arguments: The arguments after the command's name.
        """
        try:
            arguments = _expand_flag_files(arguments)
            if {"--help", "-h", "--helpfull"} & set(arguments):
                print(self._format_help(arguments))
            else:
                positional, keywords = self.parse(arguments)
                self.function(*positional, **keywords)
        except (errors.StoppedError, errors.UnverifiedPolicyError) as error:
            print(error, file=sys.stderr)
            sys.exit(_EXIT_STOPPED if isinstance(error, errors.StoppedError) else _EXIT_UNVERIFIED)
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)
        except MemoryError as error:
            sys.exit(f"Error: out of memory. {error}")
        except (errors.Error, OSError, flags.Error) as error:
            sys.exit(f"Error: {error}")

    def parse(self, arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
        """Returns the positional arguments, and the validated value of each flag that was given.

        Args:
            arguments: The arguments after the command's name, with flag files expanded.
        """
        values = flags.FlagValues()
        values.set_gnu_getopt(True)
        fields = collections.ChainMap(*(dict(group.fields) for group in self.get_groups(arguments)))
        for name, field in fields.items():
            # `settings` converts and validates the values, for flags and keywords alike.
            define: Any = flags.DEFINE_boolean if field.type is bool else flags.DEFINE_multi_string
            define(name, None, field.metadata["doc"], flag_values=values)
        try:
            _, *positional = values(["rem-tsrl", *arguments])
        except flags.UnrecognizedFlagError as error:
            names = [f"--{name}" for name in fields]
            raise errors.create_unknown_name_error("flag", f"--{error.flagname}", names) from None
        except flags.Error as error:
            raise errors.InputError(str(error)) from None
        passed_names = (name for name in fields if values[name].present)
        keywords = {name: _convert_flag(values[name], fields[name]) for name in passed_names}
        if positional and not self.positional:
            raise errors.InputError(
                f"{positional[0]!r} belongs to no flag. A boolean flag takes the form --name=false."
            )
        missing = [f"--{name}" for name in self.required if keywords.get(name, "") == ""]
        if self.positional and not positional:
            missing.append(self.positional)
        if missing:
            raise errors.InputError(f"Give {' and '.join(missing)}. See --help.")
        return positional, keywords

    def get_groups(self, arguments: list[str]) -> list[Group]:
        """Returns the groups of flags.

        Args:
            arguments: The command's arguments, on which the groups may depend.
        """
        return self.groups(arguments) if callable(self.groups) else self.groups

    def _format_help(self, arguments: list[str]) -> str:
        lines = [self.usage.strip()]
        for title, fields, is_brief in self.get_groups(arguments):
            lines += [f"\n{title}:"] if fields else []
            if is_brief and "--helpfull" not in arguments:
                names = " ".join(f"--{name}" for name in fields)
                lines += textwrap.wrap(f"  {names}", _HELP_WIDTH, subsequent_indent="  ")
            else:
                lines += map(self._format_flag, fields, fields.values())
        return "\n".join(lines)

    def _format_flag(self, name: str, field: Field) -> str:
        text = field.metadata["doc"]
        if symbol := field.metadata["symbol"]:
            text = f"{symbol}: {text}"
        if choices := " ".join(filter(None, field.metadata["choices"])):
            text += f" One of: {choices}"
        if name in self.required:
            text += " [required]"
        elif field.default is not None and "By default" not in text:
            text += f" [{format_default(field.default)}]"
        return textwrap.fill(f"  --{name:22} {text}", _HELP_WIDTH, subsequent_indent=" " * 27)


def _expand_flag_files(arguments: list[str]) -> list[str]:
    try:
        return flags.FlagValues().read_flags_from_files(arguments, force_gnu=True)
    except UnicodeDecodeError as error:
        raise errors.InputError(f"--flagfile must be {error.encoding} text: {error}") from None


def _convert_flag(flag: Any, field: Field) -> Any:
    if flag.present > 1 and flag.name != "data":
        raise errors.InputError(f"--{flag.name} is given {flag.present} times. Give it once.")
    texts = [flag.value] if field.type is bool else flag.value
    values = [settings.validate_value(flag.name, field, text) for text in texts]
    return values if len(values) > 1 else values[0]


def format_default(default: Any) -> str:
    """Returns a default value as it would be typed, or "unset" if it is empty.

    Args:
        default: A setting's value.
    """
    if isinstance(default, bool):
        return str(default).lower()
    return ",".join(map(str, default if isinstance(default, tuple) else [default])) or "unset"
