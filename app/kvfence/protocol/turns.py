"""What the conversational APIs have in common."""

from kvfence.protocol.reading import Json


def final_question(body: Json, field: str) -> tuple[str, Json] | None:
    """The text of the last of the turns in `field`, if it is the user's and one piece of text, and all the rest."""
    *earlier, last = body[field]
    text = last.get("content")
    if isinstance(text, list) and len(text) == 1:
        text = text[0].get("text")
    if last.get("role") != "user" or not isinstance(text, str):
        return None
    return text, {**body, field: [*earlier, {**last, "content": None}]}
