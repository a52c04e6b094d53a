"""Reads a request's query or body into a model. What is unknown or repeated is refused, and errors name the field."""

from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import orjson
from fastapi import Request
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from kvfence.apis.content import Json
from kvfence.errors import BadRequestError, RequestError
from kvfence.policy.advice import advise_json, dotted

MAX_BODY_BYTES = 2**20
MAX_FORM_BYTES = 16 * 2**10

Model = TypeVar("Model", bound=BaseModel)


class AdminInput(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class NoQuery(AdminInput):
    pass


def validated(model: type[Model], data: object, unknown: str = "unknown_field") -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        field, advice = dotted(fault["loc"]) or None, advise_json(fault, model)
        code = unknown if fault["type"] == "extra_forbidden" else "invalid_value"
        raise invalid(field, advice, code) from None


def checked_value(field: str, kind: TypeAdapter[str], value: str) -> str:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        raise invalid(field, advise_json(error.errors()[0], NoQuery)) from None


def invalid(field: str | None, advice: str, code: str = "invalid_value") -> BadRequestError:
    subject = f"'{field}'" if field else "The request"
    return BadRequestError(code, f"{subject} {advice}" + ("" if advice.endswith("?") else "."), field)


def query_of(request: Request, model: type[Model]) -> Model:
    """For a route that takes no body. One would be meant to narrow the request, so it is not ignored."""
    if int(request.headers.get("content-length", 0)) > len("{}") or "transfer-encoding" in request.headers:
        raise BadRequestError("unknown_parameter", "This route takes no body. Put any parameter in the query.")
    return _parameters(request, model)


async def body_of(request: Request) -> Json:
    """For a route that takes no query. No body counts as an empty object."""
    _parameters(request, NoQuery)
    raw = await raw_body(request, MAX_BODY_BYTES)
    try:
        body = orjson.loads(raw.decode("utf-8-sig").strip() or "{}")
    except ValueError:
        raise BadRequestError("invalid_json", "The body is not valid JSON in UTF-8.") from None
    if not isinstance(body, dict):
        raise BadRequestError("invalid_json", "The body must be a JSON object.")
    return body


async def form_of(request: Request) -> dict[str, str]:
    try:
        return dict(parse_qsl((await raw_body(request, MAX_FORM_BYTES)).decode(), keep_blank_values=True))
    except ValueError:
        raise BadRequestError("invalid_form", "The form cannot be read.") from None


async def raw_body(request: Request, limit: int) -> bytearray:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limit:
            raise RequestError(413, "body_too_large", f"The body is larger than the limit of {limit} bytes.")
    return raw


def _parameters(request: Request, model: type[Model]) -> Model:
    given = request.query_params
    if request.scope["query_string"] and not given:
        raise BadRequestError("unknown_parameter", "The query names no parameter. Leave it out.")
    parameters = validated(model, dict(given), "unknown_parameter")
    if repeated := next((name for name in given if len(given.getlist(name)) > 1), None):
        raise invalid(repeated, "is given more than once")
    return parameters


def documented(query: type[BaseModel] = NoQuery, body: type[BaseModel] | None = None) -> dict[str, Any]:
    """Returns a route's `openapi_extra`."""
    fields = query.model_json_schema()["properties"]
    extra: Json = {"parameters": [{"name": name, "in": "query", "schema": _given(one)} for name, one in fields.items()]}
    if body:
        schema = body.model_json_schema()
        extra["requestBody"] = {"content": {"application/json": {"schema": _inlined(schema, schema.get("$defs", {}))}}}
    return extra


def _given(field: Json) -> Json:
    """A query has no null: an optional parameter is left out."""
    first: Json = field.get("anyOf", [field])[0]
    return first


def _inlined(schema: Any, definitions: Mapping[str, Json]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    target = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return {name: _inlined(value, definitions) for name, value in target.items() if name != "$defs"}
