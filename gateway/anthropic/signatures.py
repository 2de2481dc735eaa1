"""A thinking block's signature. It proves nothing, but it carries thinking that the client is not shown."""

import base64

_PREFIX = "greenroom:"


def signature_of(omitted_thinking: str) -> str:
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Nothing, if another server wrote the signature."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
