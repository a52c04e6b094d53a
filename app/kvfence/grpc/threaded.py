"""The server interceptor for threaded `grpc`."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from kvfence.errors import ConfigError, RequestError
from kvfence.grpc.call import Limit, RpcCall
from kvfence.grpc.current import CURRENT
from kvfence.grpc.limiter import STEP_SECONDS
from kvfence.grpc.service import Interceptor, Service, behaviour_of, with_behaviour


class TenantInterceptor(Interceptor, grpc.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        if any(method.cached for method in service.methods.values()):
            service.close()
            raise ConfigError(
                "Method(cached=True) needs grpc.aio. Use AsyncTenantInterceptor, or cache by cache_key()."
            )

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or self._service.is_exempt(handler_call_details.method):
            return handler
        return guarded(handler, RpcCall(self._service, handler_call_details, handler))

    def close(self) -> None:
        """Stops watching the policy, and flushes the audit log."""
        self._service.close()


def guarded(handler: Any, call: RpcCall) -> Any:
    behaviour = behaviour_of(handler)
    # The tenant is set only in this copy, so a thread's next call finds nothing of it.
    variables = contextvars.copy_context()

    def enter(request: Any, context: Any) -> Any:
        call.record_peer(context)
        try:
            variables.run(CURRENT.set, call.admit(call.snapshot.directory.identify_blocking(call.credential)))
        except RequestError as error:
            _abort(call, context, error)
        if handler.request_streaming:
            _await_limit(call, context, call.limit)
            return variables.run(behaviour, _checked(call, request, context, call.limit_message), context)
        return variables.run(behaviour, next(_checked(call, [request], context, call.limit)), context)

    def one_reply(request: Any, context: Any) -> Any:
        with _audited(call, context):
            return call.outgoing(enter(request, context))[0]

    def many_replies(request: Any, context: Any) -> Iterator[Any]:
        with _audited(call, context):
            replies = enter(request, context)
            try:
                while (reply := variables.run(next, replies, None)) is not None:
                    yield from call.outgoing(reply)
                yield from call.replies.rest()
            finally:
                variables.run(getattr(replies, "close", lambda: None))

    return with_behaviour(handler, many_replies if handler.response_streaming else one_reply)


def _checked(call: RpcCall, messages: Iterable[Any], context: Any, limit: Limit) -> Iterator[Any]:
    for number, message in enumerate(messages):
        try:
            call.check(message, is_first=number == 0)
        except RequestError as error:
            _abort(call, context, error)
        _await_limit(call, context, limit)
        call.salt(message)
        yield message


def _await_limit(call: RpcCall, context: Any, limit: Limit) -> None:
    try:
        if decision := limit():
            decision.result(2 * STEP_SECONDS)
    except RequestError as error:
        _abort(call, context, error)


def _abort(call: RpcCall, context: Any, error: RequestError) -> NoReturn:
    context.abort(*call.refusal(error, context))
    raise error  # For a plain function on `grpc.aio`, abort() returns.


@contextmanager
def _audited(call: RpcCall, context: Any) -> Iterator[None]:
    outcome = StatusCode.UNKNOWN
    try:
        yield
        outcome = StatusCode.OK
    except GeneratorExit:
        outcome = StatusCode.CANCELLED
        raise
    finally:
        is_active = getattr(context, "is_active", lambda: True)()
        call.end(context, outcome if is_active else StatusCode.CANCELLED)
