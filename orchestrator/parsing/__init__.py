"""Raw model output to reasoning, text and calls: one scanner, a reader per family, formats as data.

Pure: no I/O, and of the orchestrator only `schema_refs` is imported.
"""

from orchestrator.parsing.envelope import JsonEnvelope, PythonCalls
from orchestrator.parsing.format import THINK, CallSpelling, Format
from orchestrator.parsing.named import NameThenJson
from orchestrator.parsing.parser import Parsed, Parser, parse
from orchestrator.parsing.prose import Channel, Piece, Prose
from orchestrator.parsing.reading import Markers, ParsedCall
from orchestrator.parsing.registry import format_names, get_format, recognise, register
from orchestrator.parsing.tagged import NestedTags, TaggedValues

__all__ = [
    "THINK",
    "CallSpelling",
    "Channel",
    "Format",
    "JsonEnvelope",
    "Markers",
    "NameThenJson",
    "NestedTags",
    "Parsed",
    "ParsedCall",
    "Parser",
    "Piece",
    "Prose",
    "PythonCalls",
    "TaggedValues",
    "format_names",
    "get_format",
    "parse",
    "recognise",
    "register",
]
