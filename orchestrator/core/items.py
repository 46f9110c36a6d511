"""Items of input, output and history, in the shape of the Responses API."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType, field, json

from orchestrator.core.notes import left_out
from orchestrator.core.tools import ClientToolSpec, HostedKind, Schema, ToolToggle

Status = Literal["in_progress", "completed", "incomplete"]


def _always_sent() -> list[Any]:
    """An empty list that `omit_defaults` does not leave out: clients require the key."""
    return []


class _Tagged(Struct, tag_field="type", frozen=True, omit_defaults=True):
    pass


# There may be millions, and with `gc=False` each is smaller and costs the collector nothing.
class Alternative(Struct, frozen=True, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(Alternative, frozen=True):
    top_logprobs: list[Alternative] = []


class InputText(_Tagged, tag="input_text", frozen=True):
    text: str


class OutputText(_Tagged, tag="output_text", frozen=True, omit_defaults=False):
    text: str
    annotations: list[Any] = []
    logprobs: list[Logprob] = []


class InputImage(_Tagged, tag="input_image", frozen=True, omit_defaults=False):
    image_url: str
    detail: str = "auto"
    options: dict[str, int | float] | UnsetType = UNSET  # an engine's own, for how it is read


class Screenshot(InputImage, tag="computer_screenshot", frozen=True):
    pass


class InputAudio(_Tagged, tag="input_audio", frozen=True):
    kind: ClassVar[str] = "audio"
    url: str = field(name="audio_url")  # a data URL, once the request is logged

    @property
    def text(self) -> str:
        return left_out("Audio", "the model cannot be given it here")


class InputVideo(_Tagged, tag="input_video", frozen=True):
    kind: ClassVar[str] = "video"
    url: str = field(name="video_url")
    options: dict[str, int | float] = {}

    @property
    def text(self) -> str:
        return left_out("A video", "the model cannot be given it here")


class InputEmbeds(_Tagged, tag="input_embeds", frozen=True):
    """Embeddings, which only the engine reads."""

    kind: ClassVar[str] = "embeds"
    part: dict[str, Any]  # as the engine takes it

    @property
    def url(self) -> str:
        return embedded(self.part)

    @property
    def text(self) -> str:
        return left_out("An embedding", "the model cannot be given it here")


def embedded(part: dict[str, Any]) -> str:
    """The data of a part that holds embeddings, as text."""
    data = part.get(part["type"], part.get("data"))
    return data if type(data) is str else json.encode(data).decode()


class InputFile(_Tagged, tag="input_file", frozen=True):
    """Replaced by its text before a request is logged."""

    file_url: str  # a link, or a data URL. Empty for a stored file
    filename: str | None = None
    file_id: str | None = None
    detail: str | None = None  # if the stored file is an image

    @property
    def text(self) -> str:
        return left_out("A file", "files are not read in this place")


class Refusal(_Tagged, tag="refusal", frozen=True):
    refusal: str


class ReasoningText(_Tagged, tag="reasoning_text", frozen=True):
    text: str


class SummaryText(_Tagged, tag="summary_text", frozen=True):
    text: str


Clip = InputAudio | InputVideo | InputEmbeds
Part = InputText | OutputText | InputImage | Clip | InputFile | Refusal


class _Item(_Tagged, frozen=True, kw_only=True):
    prefix: ClassVar[str]
    id: str | None = None


_TEXT_PARTS = (InputText, OutputText)


class Message(_Item, tag="message", frozen=True, kw_only=True):
    prefix = "msg"
    role: Literal["user", "assistant", "system", "developer"]
    content: list[Part]
    status: Status | None = None
    phase: str | None = None
    abandoned: bool = False  # cut off by a crash: shown in every view, rendered into no prompt

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.content if isinstance(part, _TEXT_PARTS)])


class Reasoning(_Item, tag="reasoning", frozen=True, kw_only=True):
    prefix = "rs"
    summary: list[SummaryText] = field(default_factory=_always_sent)
    content: list[ReasoningText] = field(default_factory=_always_sent)
    encrypted_content: str | None = None
    status: Status | None = None
    abandoned: bool = False

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class FunctionCall(_Item, tag="function_call", frozen=True, kw_only=True):
    prefix = "fc"
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None
    status: Status | None = None


class CustomToolCall(_Item, tag="custom_tool_call", frozen=True, kw_only=True):
    prefix = "ctc"
    call_id: str
    name: str
    input: str
    namespace: str | None = None
    status: Status | None = None


class ToolSearchCall(_Item, tag="tool_search_call", frozen=True, kw_only=True):
    prefix = "tsc"
    call_id: str | None = None
    arguments: Any
    execution: str | None = None
    status: Status | None = None


class ActionCall(_Item, frozen=True, kw_only=True):
    """A call of an `ActionTool`. To the model it is a function's, with a name and arguments."""

    name: ClassVar[str]
    call_id: str
    status: Status | None = None

    @property
    def asked(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def arguments(self) -> str:
        # Clients resend what was absent as null. Spaced as models write it.
        given = {name: value for name, value in self.asked.items() if value is not None}
        return json.format(json.encode(given), indent=0).decode()


class ShellCall(ActionCall, tag="shell_call", frozen=True, kw_only=True):
    prefix = "sh"
    name = "shell"
    action: dict[str, Any]
    environment: dict[str, Any] | None = None

    @property
    def asked(self) -> dict[str, Any]:
        return self.action


class LocalShellCall(ActionCall, tag="local_shell_call", frozen=True, kw_only=True):
    prefix = "lsh"
    name = "local_shell"
    action: dict[str, Any]

    @property
    def asked(self) -> dict[str, Any]:
        return self.action | {"type": None, "env": self.action.get("env") or None}


class ApplyPatchCall(ActionCall, tag="apply_patch_call", frozen=True, kw_only=True):
    prefix = "apc"
    name = "apply_patch"
    operation: dict[str, Any]

    @property
    def asked(self) -> dict[str, Any]:
        return self.operation


class ComputerCall(ActionCall, tag="computer_call", frozen=True, kw_only=True):
    prefix = "cu"
    name = "computer"
    action: dict[str, Any] | None = None  # `computer_use_preview` has this, `computer` the list
    actions: list[dict[str, Any]] | None = None
    pending_safety_checks: list[Any] = field(default_factory=_always_sent)

    @property
    def asked(self) -> dict[str, Any]:
        if not self.actions:
            return self.action or {}
        return self.actions[0] if len(self.actions) == 1 else {"actions": self.actions}


class ActionOutput(_Item, frozen=True, kw_only=True):
    call_id: str

    @property
    def result(self) -> str | list[Part]:
        """What the model is told."""
        raise NotImplementedError


class Exited(_Tagged, tag="exit", frozen=True):
    exit_code: int


class TimedOut(_Tagged, tag="timeout", frozen=True):
    pass


class CommandOutput(Struct, frozen=True):
    stdout: str
    stderr: str
    outcome: Exited | TimedOut

    @property
    def text(self) -> str:
        outcome = self.outcome
        end = f"[exit code {outcome.exit_code}]" if isinstance(outcome, Exited) else "[timed out]"
        parts = (self.stdout, self.stderr and f"[stderr]\n{self.stderr}", end)
        return "\n".join(part.removesuffix("\n") for part in parts if part)


class ShellCallOutput(ActionOutput, tag="shell_call_output", frozen=True, kw_only=True):
    prefix = "sho"
    output: list[CommandOutput]
    max_output_length: int | None = None
    status: Status | None = None

    @property
    def result(self) -> str:
        return "\n\n".join(command.text for command in self.output)


class LocalShellCallOutput(ActionOutput, tag="local_shell_call_output", frozen=True, kw_only=True):
    prefix = "lsho"
    output: str
    status: Status | None = None

    @property
    def result(self) -> str:
        return self.output


class ApplyPatchCallOutput(ActionOutput, tag="apply_patch_call_output", frozen=True, kw_only=True):
    prefix = "apco"
    status: Literal["completed", "failed"]
    output: str | None = None

    @property
    def result(self) -> str:
        return f"{self.status}: {self.output}" if self.output else self.status


class ComputerCallOutput(ActionOutput, tag="computer_call_output", frozen=True, kw_only=True):
    prefix = "cuo"
    output: Screenshot
    status: Status | None = None

    @property
    def result(self) -> list[Part]:
        return [InputImage(self.output.image_url, self.output.detail)]


class FunctionCallOutput(_Item, tag="function_call_output", frozen=True, kw_only=True):
    prefix = "fco"
    call_id: str | None = None
    output: str | list[Part]
    status: Status | None = None


class CustomToolCallOutput(_Item, tag="custom_tool_call_output", frozen=True, kw_only=True):
    prefix = "ctco"
    call_id: str
    output: str | list[Part]
    status: Status | None = None


class ToolSearchOutput(_Item, tag="tool_search_output", frozen=True, kw_only=True):
    prefix = "tso"
    call_id: str | None = None
    tools: list[ClientToolSpec]
    execution: str | None = None
    status: Status | None = None


class AdditionalTools(_Item, tag="additional_tools", frozen=True, kw_only=True):
    prefix = "at"
    role: str | None = None
    tools: list[ClientToolSpec]
    toggles: list[ToolToggle] = []  # of several for one tool, the history's last one holds


class McpToolEntry(Struct, frozen=True):
    name: str
    input_schema: Schema
    description: str | None = None
    annotations: dict[str, Any] | None = None


class McpListTools(_Item, tag="mcp_list_tools", frozen=True, kw_only=True):
    prefix = "mcpl"
    server_label: str
    tools: list[McpToolEntry] = field(default_factory=_always_sent)


class ExecutionError(_Tagged, tag="mcp_tool_execution_error", frozen=True):
    content: Any

    @property
    def text(self) -> str:
        blocks = self.content if isinstance(self.content, list) else [self.content]
        return "\n".join(str(b.get("text", b) if isinstance(b, dict) else b) for b in blocks)


class ProtocolError(_Tagged, tag="mcp_protocol_error", frozen=True):
    code: int
    message: str


class HttpError(_Tagged, tag="http_error", frozen=True):
    code: int
    message: str


CallError = ExecutionError | ProtocolError | HttpError


class McpCall(_Item, tag="mcp_call", frozen=True, kw_only=True, omit_defaults=False):
    """A server call and its result. Status `incomplete` means that the gate refused it.

    Status `calling` means that it is suspended. A later item shows it resumed.
    A call to a tool that no server offers has the label "". Each API shows one of a `hosted` tool
    in a shape of its own.
    """

    prefix = "mcp"
    server_label: str
    name: str
    arguments: str
    output: str | None = None
    error: CallError | str | None = None
    approval_request_id: str | None = None
    status: Literal["in_progress", "calling", "completed", "incomplete", "failed"] | None = None
    images: list[str] | UnsetType = UNSET  # data URLs
    notice: str | UnsetType = UNSET  # ours, which the model reads after the result
    hosted: HostedKind | UnsetType = UNSET
    container_id: str | UnsetType = UNSET

    @property
    def result_text(self) -> str | None:
        """What the model is told, or None if there is no result."""
        if isinstance(self.error, ExecutionError):
            return self.error.text
        if isinstance(self.error, ProtocolError | HttpError):
            return self.error.message
        return self.error or self.output


class McpApprovalRequest(_Item, tag="mcp_approval_request", frozen=True, kw_only=True):
    prefix = "mcpr"
    server_label: str
    name: str
    arguments: str


class McpApprovalResponse(_Item, tag="mcp_approval_response", frozen=True, kw_only=True):
    prefix = "mcpa"
    approval_request_id: str
    approve: bool
    reason: str | None = None


class ItemReference(_Item, tag="item_reference", frozen=True, kw_only=True):
    """Replaced by the item itself before a request is logged."""

    prefix = "ref"


class Compaction(_Item, tag="compaction", frozen=True, kw_only=True):
    """Stands for the history before it."""

    prefix = "cmp"
    encrypted_content: str
    summary: str = ""
    automatic: bool = False  # an agent's own, which leaves the session's two ends as they are
    first_room: int = 0  # for how many characters of the first message


ClientCall = FunctionCall | CustomToolCall | ToolSearchCall | ActionCall
Item = (
    Message
    | Reasoning
    | FunctionCall
    | CustomToolCall
    | ToolSearchCall
    | FunctionCallOutput
    | CustomToolCallOutput
    | ToolSearchOutput
    | AdditionalTools
    | McpListTools
    | McpCall
    | McpApprovalRequest
    | McpApprovalResponse
    | ItemReference
    | Compaction
    | ShellCall
    | ShellCallOutput
    | LocalShellCall
    | LocalShellCallOutput
    | ApplyPatchCall
    | ApplyPatchCallOutput
    | ComputerCall
    | ComputerCallOutput
)


def has_any(items: Iterable[Item], *kinds: type[Item]) -> bool:
    """With no loop in Python, for the kinds that few histories hold."""
    return not set(kinds).isdisjoint(map(type, items))


def user_message(text: str) -> Message:
    return Message(role="user", content=[InputText(text)])
