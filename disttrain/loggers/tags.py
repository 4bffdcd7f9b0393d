"""A parameter's or module's name as a part of a tag, and back."""

import re

# A percent sign is escaped only where it would read as an escape, so that ordinary names keep their tags.
_SPECIAL = re.compile(r"/|%(?=2F|25)")
_ESCAPE = re.compile(r"%(2F|25)")


def name_to_tag(name: str) -> str:
    """Dots become the slashes by which TensorBoard groups, so a name's own slash becomes %2F."""
    return _SPECIAL.sub(lambda found: f"%{ord(found[0]):X}", name).replace(".", "/")


def tag_to_name(tag: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), tag.replace("/", "."))
