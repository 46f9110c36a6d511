"""What the model reads in place of something that it cannot be shown."""


def left_out(what: str, why: str) -> str:
    return f"[{what} was left out: {why}.]"
