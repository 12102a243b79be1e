"""What a message would take once parsed. A limit that admits a photo must not admit as many bytes of empty fields."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from lockstep.router.errors import InvalidRequest
from lockstep.router.limits import LARGE_BODY_BYTES, MAX_JSON_CONTAINERS

_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_PER_PACKED_BYTE = 8  # it may be a 32-bit number, in an array that grows by doubling


def array_bytes(raw: bytes, descriptor: Descriptor) -> int:
    """The most that a large message's arrays of numbers may take. It raises if there are too many fields."""
    pending, fields, packed = [(0, len(raw), descriptor)] if len(raw) > LARGE_BODY_BYTES else [], 0, 0
    while pending:
        at, end, message = pending.pop()
        while at < end:
            if (fields := fields + 1) > MAX_JSON_CONTAINERS:
                raise InvalidRequest(
                    f"a message above {LARGE_BODY_BYTES} bytes must have at most {MAX_JSON_CONTAINERS} fields"
                )
            tag, at = _varint(raw, at)
            if tag & 7 == _VARINT:
                _, at = _varint(raw, at)
            elif tag & 7 == _SIZED:
                size, at = _varint(raw, at)
                field = message.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
                if field and field.message_type:
                    pending.append((at, at + size, field.message_type))
                elif field and field.type not in _TEXTS:
                    packed += size
                at += size
            else:
                at += _FIXED_SIZES.get(tag & 7, 0)
    return _PER_PACKED_BYTE * min(packed, len(raw))


def _varint(raw: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(raw[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError
