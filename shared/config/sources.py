"""Reads the settings from flags, MIDSPAN_* variables and a TOML file, in that order of precedence."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource

from midspan.shared.config.group import USER_PATH, flag_of
from midspan.shared.config.settings import Settings
from midspan.shared.host.text import decode_text
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)

SETTINGS_FILE = "midspan.toml"
FILE_VERSION = 1
"""Of a settings file, and so of the folder that `midspan init` writes around it. A file that names none has 1."""
_KUBERNETES_VARIABLE = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_\w+)")
"""A pod gets these for each Service whose name starts with ours, and also NAME_PORT=tcp://..."""


class _GivenSettings(Settings):
    """Takes its arguments alone, and no variable."""

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


def read_settings(flags: Mapping[str, Any], file: Path | None = None) -> Settings:
    from_file = _read_toml(file) if file else {}
    from_variables = EnvSettingsSource(Settings)()
    return _validated(Settings, {**from_file, **from_variables, **flags})


def read_settings_file(file: Path) -> Settings:
    """Reads another machine's file, so this machine's variables do not count."""
    return checked_settings(_read_toml(file))


def checked_settings(values: Mapping[str, Any]) -> Settings:
    return _validated(_GivenSettings, values)


def _validated(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # A rule on several settings names them itself.
        raise MidspanError(reason)
    flag = flag_of(str(problem["loc"][0]))
    if flag == "--api-key":  # Its value is a secret.
        raise MidspanError("--api-key must be printable ASCII, with no spaces")
    raise MidspanError(f"{flag} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}")


def _read_toml(file: Path) -> dict[str, Any]:
    """pydantic-settings' own TOML source would pass over a missing file, and refuse a byte order mark."""
    try:
        written = tomllib.loads(decode_text(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise MidspanError(f"cannot read the settings in {file}: {error}") from None
    version = written.pop("version", 1)
    if version != FILE_VERSION:
        raise MidspanError(f"{file} has version {version!r}, and this Midspan reads version {FILE_VERSION}")

    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise MidspanError(f"{file} has a table, {key!r}; write every setting at the top level")
        if name in values:
            raise MidspanError(f"{file} sets {name!r} twice, with dashes and with underscores")
        if name not in Settings.model_fields:
            near = difflib.get_close_matches(name, Settings.model_fields, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise MidspanError(f"{file} has an unknown setting, {name!r}{hint}")
        is_path = USER_PATH in Settings.model_fields[name].metadata
        if is_path and isinstance(value, str) and not value.startswith("~"):
            # A folder of settings and certificates then works wherever it is copied.
            value = file.absolute().parent / value
        values[name] = value
    return values


def check_variables() -> None:
    """Refuses a near miss of a setting. Any other name that begins like ours may be someone else's, and only warns."""
    known = [*Settings.model_fields, "config"]
    for variable, value in sorted(os.environ.items()):
        if not value or not variable.upper().startswith("MIDSPAN_"):
            continue
        name = variable.lower().removeprefix("midspan_")
        is_service_port = variable.upper().endswith("_PORT") and value.startswith("tcp://")
        if name in known or is_service_port or _KUBERNETES_VARIABLE.fullmatch(name):
            continue
        if near := difflib.get_close_matches(name, known, 1, cutoff=0.8):
            raise MidspanError(f"{variable} is not a setting; did you mean MIDSPAN_{near[0].upper()}?")
        log.warning("%s is not a setting, and has no effect", variable)
