"""The form of a cache salt. Its label tells the vLLM plugin whose blocks these are, and any engine just hashes it."""


def labelled_salt(secret: bytes, partition: str, expires: int, weight: float = 1, engine_tokens: int = 0) -> str:
    """`secret` has 32 bytes, and `expires` is a Unix time. The result is within vLLM's limit of 128 characters."""
    return f"{secret.hex()}-kvf1-{partition}-{round(weight * 1000)}-{engine_tokens}-{expires}"
