"""A gRPC server that answers as vLLM's, SGLang's or TensorRT-LLM's does, with scripted text."""

import io
import json
import string
import threading
import time
import zipfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256

import grpc
from smg_grpc_proto.generated import (
    common_pb2,
    sglang_scheduler_pb2,
    sglang_scheduler_pb2_grpc,
    trtllm_service_pb2,
    trtllm_service_pb2_grpc,
    vllm_engine_pb2,
    vllm_engine_pb2_grpc,
)

from orchestrator.prompting.vocabulary import load_vocabulary
from orchestrator.testing import CHATML, tool_call

KINDS = ("vllm", "sglang", "trtllm")
END = "<|im_end|>"
_MOST_CALLS = 128  # at once
_SPECIAL = ("<|im_start|>", END, "<tool_call>", "</tool_call>", "<think>", "</think>", "<|eod|>")
_DEFAULTS = {"temperature": 0.5, "top_k": 20}
_MESSAGES = dict(
    zip(KINDS, (vllm_engine_pb2, sglang_scheduler_pb2, trtllm_service_pb2), strict=True)
)
_SERVICERS = {
    "vllm": (
        vllm_engine_pb2_grpc.VllmEngineServicer,
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server,
    ),
    "sglang": (
        sglang_scheduler_pb2_grpc.SglangSchedulerServicer,
        sglang_scheduler_pb2_grpc.add_SglangSchedulerServicer_to_server,
    ),
    "trtllm": (
        trtllm_service_pb2_grpc.TrtllmServiceServicer,
        trtllm_service_pb2_grpc.add_TrtllmServiceServicer_to_server,
    ),
}
_TOO_LONG = {
    "vllm": "The decoder prompt (length {0}) is longer than the maximum model length of {1}.",
    "sglang": "Input length ({0} tokens) exceeds the maximum allowed length ({1} tokens).",
    "trtllm": "The sum of prompt length ({0}.0) should not exceed max_num_tokens ({1})",
}


def _definition():
    """Every byte is a token, so is every pair of small letters, and so is a full stop's space."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    letters = [*map(chr, printable), *map(chr, range(0x100, 0x100 + 256 - len(printable)))]
    merges = [[a, b] for a in string.ascii_lowercase for b in string.ascii_lowercase] + [[".", "Ġ"]]
    vocabulary = {token: n for n, token in enumerate([*letters, *map("".join, merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytewise = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    added = [
        {"id": len(vocabulary) + n, "content": token, "special": True, **flags}
        for n, token in enumerate(_SPECIAL)
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": model,
    }


FILES = {
    "tokenizer.json": json.dumps(_definition()),
    "tokenizer_config.json": json.dumps({"eos_token": END}),
    "generation_config.json": json.dumps(_DEFAULTS | {"eos_token_id": [934, 939]}),
    "chat_template.jinja": CHATML.read_text(encoding="utf-8"),
}
TOKENIZER = load_vocabulary(FILES["tokenizer.json"])


def ids_of(text):
    return TOKENIZER.encode([text])


def text_of(ids):
    return TOKENIZER.decode(list(ids))


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def write_files(folder):
    for name, content in FILES.items():
        (folder / name).write_text(content, encoding="utf-8")
    return folder


@dataclass
class _Script:
    ids: list
    finish: str | None = "stop"  # None: the stream just ends
    per_chunk: int = 1
    delay: float = 0  # seconds before each chunk
    hold: threading.Event | None = None  # waited for before the finish
    status: tuple | None = None  # a code and its text, which end the stream after `ids`


class GrpcDouble:
    """TensorRT-LLM's serves no tokenizer, and names `folder`.

    It runs on threads. `grpc.aio` has one queue for all the event loops of a process, so what a
    server's loop leaves behind when it closes would raise in the loop of a test.
    """

    def __init__(self, kind, folder="/models/scripted", *, context=4096, port=0, tls=None):
        self.kind = kind
        self.model = "scripted"
        self.folder = str(folder)
        self.context = context
        self.port = port
        self.bundle = zipped(FILES)
        self.checksum = None
        self.serving = True
        self.requests = []
        self.metadata = []  # of every call
        self.deep_checks = 0  # SGLang generates a token for each
        self.aborted = threading.Event()
        self._tls = tls
        self._pb = _MESSAGES[kind]
        self._scripts = deque()

    @property
    def url(self):
        return f"grpc://127.0.0.1:{self.port}"

    @property
    def prompts(self):
        return [text_of(self._prompt(request)) for request in self.requests]

    def reset(self):
        self._scripts.clear()
        self.requests.clear()
        self.aborted.clear()

    def says(self, text, finish="stop", **options):
        """`text` may be ids. The end token is among the ids of an output that stops."""
        ids = ids_of(text) if isinstance(text, str) else list(text)
        self._scripts.append(_Script(ids + ids_of(END) * (finish == "stop"), finish, **options))

    def calls(self, name, /, **arguments):
        self.says(tool_call(name, **arguments))

    def fails(self, code, text="Scripted failure.", after="", trailers=()):
        self._scripts.append(_Script(ids_of(after), status=(grpc.StatusCode[code], text, trailers)))

    def sampling(self, request):
        return request.sampling_config if self.kind == "trtllm" else request.sampling_params

    def grammar(self, request):
        """Its kind and its text, or None."""
        if self.kind == "trtllm":
            guide = request.guided_decoding
            kind = guide.GuideType.Name(guide.guide_type).removeprefix("GUIDE_TYPE_").lower()
            return (kind, guide.guide) if guide.guide else None
        kind = request.sampling_params.WhichOneof("constraint")
        return kind and (kind, getattr(request.sampling_params, kind))

    def __enter__(self):
        self._threads = ThreadPoolExecutor(_MOST_CALLS)
        server = self._server = grpc.server(self._threads)
        base, add = _SERVICERS[self.kind]
        servicer = base()
        servicer.Generate = self._generate
        servicer.GetModelInfo = self._model_info
        servicer.HealthCheck = self._health
        servicer.GetTokenizer = self._tokenizer
        add(servicer, server)
        if self.kind == "sglang":
            check = {"Check": grpc.unary_unary_rpc_method_handler(self._standard_health)}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler("grpc.health.v1.Health", check)]
            )
        address = f"127.0.0.1:{self.port}"
        if self._tls:
            pair = (self._tls.private_key_pem.bytes(), self._tls.cert_chain_pems[0].bytes())
            self.port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            self.port = server.add_insecure_port(address)
        server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def _model_info(self, request, context):
        self.metadata.append(dict(context.invocation_metadata()))
        info = self._pb.GetModelInfoResponse
        if self.kind == "trtllm":
            return info(model_id=self.folder, max_input_len=1024, max_seq_len=self.context)
        sglang = self.kind == "sglang"
        return info(
            model_path=self.folder,
            served_model_name=self.model,
            max_context_length=8192 if sglang else self.context,
            max_req_input_len=self.context - 6 if sglang else self.context,
            default_sampling_params_json=json.dumps(_DEFAULTS),
        )

    def _health(self, request, context):
        self.deep_checks += 1
        if self.kind == "trtllm":
            return self._pb.HealthCheckResponse(
                status="OK" if self.serving else "Executor is unhealthy"
            )
        return self._pb.HealthCheckResponse(healthy=self.serving)

    def _standard_health(self, request, context):
        ready = self.serving and request.endswith(b"sglang.grpc.scheduler.SglangScheduler")
        return b"\x08\x01" if ready else b"\x08\x02"

    def _tokenizer(self, request, context):
        if self.kind == "trtllm":
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not implemented!")
        for at in range(0, len(self.bundle), 4096):
            last = at + 4096 >= len(self.bundle)
            digest = self.checksum or sha256(self.bundle).hexdigest() if last else ""
            yield common_pb2.GetTokenizerChunk(data=self.bundle[at : at + 4096], sha256=digest)

    def _prompt(self, request):
        tokenized = request.tokenized
        return tokenized.input_token_ids if self.kind == "trtllm" else tokenized.input_ids

    def _generate(self, request, context):
        self.requests.append(request)
        self.metadata.append(dict(context.invocation_metadata()))
        length = len(self._prompt(request))
        if length >= self.context:
            code = "INTERNAL" if self.kind == "trtllm" else "INVALID_ARGUMENT"
            context.abort(grpc.StatusCode[code], _TOO_LONG[self.kind].format(length, self.context))
        script = self._scripts.popleft()
        ids, finish, matched = self._cut(request, script)
        counts = {"prompt_tokens": length, "cached_tokens": 2}
        last = []
        try:
            for at in range(0, len(ids), script.per_chunk):
                if script.delay:
                    time.sleep(script.delay)
                last = ids[at : at + script.per_chunk]
                written = len(last) if self.kind == "vllm" else at + len(last)
                chunk = {"token_ids": last, "completion_tokens": written, **counts}
                yield self._pb.GenerateResponse(chunk=chunk | self._scores(request, last))
            while script.hold and not script.hold.is_set():
                if not context.is_active():
                    self.aborted.set()
                    return
                time.sleep(0.005)
        except GeneratorExit:
            self.aborted.set()
            raise
        if script.status:
            code, text, trailers = script.status
            context.set_trailing_metadata(trailers)
            context.abort(code, text)
        if finish:
            repeated = {"output_token_ids": ids} if self.kind == "trtllm" else {"output_ids": last}
            written = len(last) if self.kind == "vllm" else len(ids)
            complete = {"finish_reason": finish, "completion_tokens": written, **repeated, **counts}
            yield self._pb.GenerateResponse(
                complete=complete | matched | self._scores(request, last)
            )

    def _cut(self, request, script):
        """The token that holds a stop string is sent whole. TensorRT-LLM looks only for its ids."""
        trtllm = self.kind == "trtllm"
        asked = request if trtllm else request.sampling_params
        limit = asked.max_new_tokens if self.kind == "sglang" else asked.max_tokens
        limit = min(limit, self.context - len(self._prompt(request)))
        ids = script.ids[:limit]
        for end in range(1, len(ids) + 1 if asked.stop else 0):
            for stop in asked.stop:
                if ids[:end][-len(ids_of(stop)) :] == ids_of(stop) or (
                    not trtllm and stop in text_of(ids[:end])
                ):
                    return ids[:end], "stop", {"matched_stop_str": stop}
        return ids, "length" if len(script.ids) > limit else script.finish, {}

    def _scores(self, request, ids):
        """Each token has -2, behind the tokens `a` with -0.5 and `b` with -1."""
        ranked = [(ids_of("a")[0], -0.5), (ids_of("b")[0], -1.0)]
        if self.kind == "trtllm":
            if not request.output_config.HasField("logprobs"):
                return {}
            best = ranked[: request.output_config.logprobs]
            entry = lambda pair: {"token_id": pair[0], "logprob": pair[1]}  # noqa: E731
            tops = [list(map(entry, [(id, -2), *best])) for id in ids]
            return {"logprobs": [top[0] | {"top_logprobs": top} for top in tops]}
        if self.kind == "vllm" and request.sampling_params.HasField("logprobs"):
            tops = [[(id, -2), *ranked][: request.sampling_params.logprobs] for id in ids]
        elif self.kind == "sglang" and request.return_logprob:
            tops = [ranked[: request.top_logprobs_num] for _ in ids]
        else:
            return {}
        top = [{"token_ids": [p[0] for p in t], "values": [p[1] for p in t]} for t in tops if t]
        scored = {"token_ids": ids, "token_logprobs": [-2] * len(ids), "top_logprobs": top}
        return {"output_logprobs": scored}
