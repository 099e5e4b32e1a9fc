"""A gateway's side of ext_proc, with Envoy's own definitions of the messages. A test plays the worker too."""

import json
import queue

import grpc
from envoy.config.core.v3.base_pb2 import HeaderMap, HeaderValue, Metadata
from envoy.service.ext_proc.v3 import external_processor_pb2 as wire
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from harness import free_port

DESTINATION = "x-gateway-destination-endpoint"
FULL_DUPLEX = wire.ProtocolConfiguration(request_body_mode=4, response_body_mode=4)
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'


def head(headers, ends):
    values = [HeaderValue(key=name, raw_value=str(value).encode("latin-1")) for name, value in headers.items()]
    return wire.HttpHeaders(headers=HeaderMap(headers=values), end_of_stream=ends)


def metadata(space, key, value):
    made = Metadata()
    if value is not None:
        made.filter_metadata[space].update({key: value})
    return made


def set_headers(mutation):
    assert all(option.append_action == option.OVERWRITE_IF_EXISTS_OR_ADD for option in mutation.set_headers)
    return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}


class Call:
    """One HTTP request. After pick(), it has either a `refusal`, or `endpoints`, `headers`, `removed` and `body`."""

    def __init__(self, channel):
        self.outbox = queue.SimpleQueue()
        self.answers = ExternalProcessorStub(channel).Process(iter(self.outbox.get, None), timeout=120)
        self.refusal = self.endpoints = None

    def send(self, **part):
        self.outbox.put(wire.ProcessingRequest(**part))

    def ask(self, body, path="/v1/completions", headers=None, subset=None, modes=FULL_DUPLEX, ends=True):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.has_body = body is not None
        start = {":method": "POST" if self.has_body else "GET", ":path": path, "content-type": "application/json"}
        hint = metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset", subset)
        self.send(
            request_headers=head(start | (headers or {}), body is None), metadata_context=hint, protocol_config=modes
        )
        for at in range(0, len(body or b""), 1 << 20):
            self.send(request_body=wire.HttpBody(body=body[at : at + (1 << 20)]))
        if self.has_body and ends:
            self.send(request_body=wire.HttpBody(end_of_stream=True))
        return self

    def pick(self):
        first = next(self.answers)
        if first.HasField("immediate_response"):
            self.refusal = first.immediate_response
            self.status, self.headers = self.refusal.status.code, set_headers(self.refusal.headers)
            return self
        mutation = first.request_headers.response.header_mutation
        self.status, self.headers, self.removed = None, set_headers(mutation), set(mutation.remove_headers)
        assert first.dynamic_metadata["envoy.lb"][DESTINATION] == self.headers[DESTINATION]
        self.endpoints = self.headers[DESTINATION].split(",")
        pieces = []
        for answer in self.answers if self.has_body else ():
            self.has_trailers = answer.HasField("request_trailers")
            piece = answer.request_body.response.body_mutation.streamed_response
            pieces.append(piece.body)
            if piece.end_of_stream or self.has_trailers:
                break
        self.body = b"".join(pieces)
        return self

    def begin_reply(self, status=200, served=None, content_type="text/event-stream", ends=False):
        """Returns the headers that the picker adds."""
        self.send(
            response_headers=head({":status": status, "content-type": content_type}, ends),
            metadata_context=metadata("envoy.lb", f"{DESTINATION}-served", served),
        )
        answer = next(self.answers)
        assert answer.HasField("response_headers")
        return set_headers(answer.response_headers.response.header_mutation)

    def relay(self, piece=TOKEN, last=False):
        self.send(response_body=wire.HttpBody(body=piece, end_of_stream=last))
        back = next(self.answers).response_body.response.body_mutation.streamed_response
        assert (back.body, back.end_of_stream) == (piece, last)

    def reply(self, piece=TOKEN, **options):
        headers = self.begin_reply(**options)
        self.relay(piece, last=True)
        self.end()
        return headers

    def end(self):
        """Stops sending, and checks that the picker ends the call well."""
        self.outbox.put(None)
        assert list(self.answers) == []

    def hang_up(self):
        self.answers.cancel()
        self.outbox.put(None)


class Gateway:
    """Starts a router with a picker, and connects to that."""

    def __init__(self, stage, *flags, authority=None, client=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.router = stage.serve("--picker-listen", self.address, *flags, tls=authority and authority.client(client))
        self.channel = self.connect(authority, client)
        self.calls = []
        grpc.channel_ready_future(self.channel).result(60)

    def connect(self, authority=None, client=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        if not authority:
            return grpc.insecure_channel(self.address, options)
        identity = [client.key.read_bytes(), client.cert.read_bytes()] if client else []
        credentials = grpc.ssl_channel_credentials(authority.cert.read_bytes(), *identity)
        return grpc.secure_channel(self.address, credentials, options)

    def call(self):
        self.calls.append(Call(self.channel))
        return self.calls[-1]

    def pick(self, body, **options):
        return self.call().ask(body, **options).pick()

    def health(self, service, channel=None):
        check = (channel or self.channel).unary_unary("/grpc.health.v1.Health/Check")
        return check(bytes([0x0A, len(service)]) + service.encode(), timeout=30)

    def close(self):
        for call in self.calls:
            call.hang_up()
        self.channel.close()
