"""The protocol buffer messages of TFRecord and TensorBoard files, defined without TensorFlow."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field's number and type. A list marks a repeated field. A map is encoded as repeated entries.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Example": {"features": (1, "Features")},
    "Features": {"feature": (1, ["Entry"])},
    "Entry": {"key": (1, "string"), "value": (2, "Feature")},
    # Packed floats have the wire format of one byte string, which NumPy reads directly.
    "Feature": {"strings": (1, "Strings"), "floats": (2, "Strings"), "integers": (3, "Integers")},
    "Strings": {"value": (1, ["bytes"])},
    "Integers": {"value": (1, ["int64"])},
    "Event": {
        "wall_time": (1, "double"),
        "step": (2, "int64"),
        "file_version": (3, "string"),
        "summary": (5, "Summary"),
        "session_log": (7, "SessionLog"),
    },
    "Summary": {"value": (1, ["Scalar"])},
    "Scalar": {"tag": (1, "string"), "simple_value": (2, "float")},
    "SessionLog": {"status": (1, "int32")},
}


@functools.cache
def get_message_class(name: str) -> Any:
    """Returns the generated class of a protocol buffer message.

    Args:
        name: A key of `_MESSAGES`, such as "Example" or "Event".
    """
    return message_factory.GetMessageClass(_build_pool().FindMessageTypeByName(name))


@functools.cache
def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="rem_tsrl")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, field_type) in fields.items():
            field = message.field.add(name=field_name, number=number, label="LABEL_OPTIONAL")
            if isinstance(field_type, list):
                (field_type,) = field_type
                field.label = field.LABEL_REPEATED
                if field_type == "int64":
                    field.options.packed = True
            if field_type in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{field_type}"
            else:
                field.type = getattr(field, f"TYPE_{field_type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
