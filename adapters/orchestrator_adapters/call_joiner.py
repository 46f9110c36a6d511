"""Telling which call a fragment belongs to, whatever an engine makes of indexes, ids and names.

In doubt a fragment joins the call before it. Two values in a row are not JSON, so the gate refuses
them, whereas a wrong split could run a draft of a call, or run a call twice.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from orchestrator.engine import CallFragment
from orchestrator_adapters.chunks import CallDelta, StreamedFunction

_NOTHING = StreamedFunction()


@dataclass(slots=True)
class _Begun:
    number: int
    index: int | None
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    named_again: bool = False  # since its last arguments
    compared: bool = False  # its arguments were joined in vain, which is not done twice


class CallJoiner:
    def __init__(self) -> None:
        self._count = 0
        self._last: _Begun | None = None
        self._by_index: dict[int | None, _Begun] = {}
        self._by_id: dict[str | None, _Begun] = {}

    def fragment(self, delta: CallDelta) -> CallFragment | None:
        """One that adds nothing begins no call, but counts against the engine's allowance."""
        function = delta.function or _NOTHING
        call = self._last
        more = function.arguments
        if more and call and call.index == delta.index:
            labelled = delta.id or function.name or delta.name or call.named_again
            if not labelled:  # as nearly every fragment is
                call.arguments.append(more)
                return CallFragment(call.number, "", more)
        name = function.name or delta.name or ""
        arguments = function.arguments or delta.arguments or ""
        if not (name or arguments or delta.id):
            return CallFragment(self._last.number) if self._last else None
        call = self._find(delta, name)
        if call is None or (name and _is_another(call, delta.id, name)):
            call = self._begin(delta)
        elif (name or call.named_again) and call.arguments and call.name:
            before = _whole_arguments(call) if arguments.startswith("{") else None
            if before == arguments and call.id:
                return CallFragment(call.number)  # the whole call once more
            if before not in (None, "{}", arguments) and not call.id:
                name = call.name
                call = self._begin(delta)
        self._last = call
        if name and name == call.name:  # some engines repeat it with every fragment
            name = ""
            call.named_again = True
        call.name += name
        if arguments:
            call.arguments.append(arguments)
            call.named_again = False
        if delta.id and not call.id:
            call.id = delta.id
            self._by_id[delta.id] = call
        return CallFragment(call.number, name, arguments)

    def _find(self, delta: CallDelta, name: str) -> _Begun | None:
        with_id = self._by_id.get(delta.id)
        if delta.index is None:
            return with_id or self._last
        if with_id and with_id.index == delta.index:
            return with_id
        call = self._by_index.get(delta.index)
        if call or name or delta.index < 0:
            return call
        last = self._last
        return with_id or (last if last and last.index is None and not delta.id else None)

    def _begin(self, delta: CallDelta) -> _Begun:
        call = self._by_index[delta.index] = _Begun(self._count, delta.index, None)
        self._count += 1
        return call


def _is_another(call: _Begun, id: str | None, name: str) -> bool:
    """Some engines give every call the same index, or none. Some the same id, too."""
    if id and call.id and id != call.id:
        return bool(call.name)
    # Before any arguments, another name is the rest of the first.
    return bool(call.name and call.arguments) and name != call.name


def _whole_arguments(call: _Begun) -> str | None:
    if call.compared or not call.arguments[-1].rstrip().endswith("}"):
        return None
    text = "".join(call.arguments)
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        call.compared = True
        return None
    return text
