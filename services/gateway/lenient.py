"""Refuses the fields of a body that would otherwise be dropped without a word."""

from typing import Any, ClassVar, TypeVar

import msgspec

from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import decode_body


class Lenient(msgspec.Struct):
    """An object that clients send back as some server gave it, often with empty fields that we do not know.

    Those pass, as do the `ignored` ones, which cannot change an answer. `refuse_unread` refuses the rest.
    """

    ignored: ClassVar[tuple[str, ...]] = ()


Read = TypeVar("Read", bound=Lenient)


def read_object(sent: Any, kind: type[Read], path: str) -> Read:
    """Reads the object that a decoded body has at this path, and refuses what it leaves unread."""
    try:
        read = msgspec.convert(sent, kind)
    except msgspec.ValidationError as error:
        cause, _, inner_path = str(error).partition(" - at `$")
        raise invalid(cause, path + inner_path.removesuffix("`")) from None
    _refuse_unread(sent, read, path)
    return read


def refuse_unread(body: bytes, request: msgspec.Struct, *names: str) -> None:
    """Looks through the `Lenient` objects under these fields of a request that was decoded from `body`."""
    sent = decode_body(body, dict[str, msgspec.Raw])
    for name in names:
        if name not in sent:
            continue
        try:
            _refuse_unread(decode_body(bytes(sent[name]), object), getattr(request, name), name)
        except RecursionError:
            raise invalid("this is nested too deeply", name) from None


def _refuse_unread(sent: Any, read: object, path: str) -> None:
    if isinstance(read, list):
        for index, item in enumerate(read):
            _refuse_unread(sent[index], item, f"{path}[{index}]")
    elif isinstance(read, Lenient):
        for name, value in sent.items():
            if name in read.__struct_fields__:
                _refuse_unread(value, getattr(read, name), f"{path}.{name}")
            elif value and name not in read.ignored:
                raise invalid("this field is not supported", f"{path}.{name[:100]}")
