"""A program that prints the text of the PDF on its input, with a form feed after each page.

The parser is native code and the file is a stranger's, so they get a process of their own. Its
arguments are its limits: bytes of memory, seconds of CPU, and bytes of text.
"""

import sys
from contextlib import suppress

LOCKED = 3  # the exit codes for a file that cannot be opened
DAMAGED = 4
_PASSWORD_ERROR = 4  # PDFium's


def _limit(memory: int, seconds: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_CPU: seconds, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with suppress(ValueError, OSError):  # it is lower already, or this system has none
            resource.setrlimit(kind, (most, most))


def _print_pages(room: int) -> int:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
    except pypdfium2.PdfiumError as error:
        return LOCKED if getattr(error, "err_code", None) == _PASSWORD_ERROR else DAMAGED
    for number in range(len(document)):
        try:
            page = document[number]
            text = page.get_textpage().get_text_bounded()
            page.close()
        except pypdfium2.PdfiumError:
            text = "[This page is damaged.]"
        # PDFium marks a hyphen at the end of a line with U+0002.
        text = text.replace("\r\n", "\n").replace("\f", "\n").replace("\x02", "-")
        room -= sys.stdout.buffer.write(f"{text}\f".encode(errors="replace")[:room])
        sys.stdout.buffer.flush()  # what is read so far counts, if a limit ends the process
        if room <= 0:
            break
    return 0


if __name__ == "__main__":
    _limit(int(sys.argv[1]), int(sys.argv[2]))
    sys.exit(_print_pages(int(sys.argv[3])))
