"""/tokenize, /detokenize and /tokenizer_info, in vLLM's form. The first two are requests for no answer."""

import secrets
from functools import partial
from typing import Any

from aiohttp import web
from msgspec.structs import asdict, replace

from greenroom.gateway.bodies import Body, Int32
from greenroom.gateway.errors import renamed
from greenroom.gateway.openai.requests import ChatBody, Messages, Tools
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Service, write_whole
from greenroom.spec.errors import RequestError
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Generate, Prompt, TextOptions, TextPrompt, TokenPrompt

_CHAT_FIELDS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Int32]
    model: str | None = None


def token_routes(service: Service) -> list[Route]:
    return [
        Route("POST", "/tokenize", partial(_tokenize, service), "The tokens of a text or chat", TokenizeBody),
        Route("POST", "/detokenize", partial(_detokenize, service), "The text of tokens", DetokenizeBody),
        Route("GET", "/tokenizer_info", partial(_describe, service), "Special tokens and chat template"),
    ]


def _encode_only(prompt: Prompt, text: TextOptions) -> Generate:
    return Generate(f"tokens-{secrets.token_hex(16)}", [prompt], 0, SamplingParams(), text, None, None)


async def _tokenize(service: Service, call: Call) -> web.StreamResponse:
    body: TokenizeBody = call.body
    model = service.model(body.model)
    chat = {name: value for name, value in asdict(body).items() if name in _CHAT_FIELDS and value is not None}
    prompt: Prompt
    if body.messages is not None and body.prompt is None:
        [prompt] = chat_request(ChatBody(messages=body.messages, **chat), model.defaults).prompts
    elif body.prompt is None or body.messages is not None:
        raise RequestError("Give either `prompt` or `messages`.", "prompt")
    elif unused := next(iter(chat), None):
        raise RequestError(f"`{unused}` needs `messages`.", unused)
    else:
        prompt = TextPrompt(body.prompt)
    text = TextOptions(body.messages is None, return_token_ids=True, return_token_strs=body.return_token_strs)
    if body.add_special_tokens is not None:
        text = replace(text, add_special_tokens=body.add_special_tokens)
    exchange, _ = await service.collect(call, model, _encode_only(prompt, text))
    [encoded] = exchange.prompts
    return await write_whole(
        call,
        {
            "count": encoded.num_tokens,
            "max_model_len": model.max_model_len,
            "tokens": encoded.token_ids,
            "token_strs": encoded.token_strs,
        },
    )


async def _detokenize(service: Service, call: Call) -> web.StreamResponse:
    body: DetokenizeBody = call.body
    request = _encode_only(TokenPrompt(body.tokens), TextOptions(echo=True))
    model = service.model(body.model)
    try:
        exchange, _ = await service.collect(call, model, request)
    except RequestError as error:
        raise renamed(error, {"prompt": "tokens"}) from None
    return await write_whole(call, {"prompt": exchange.prompts[0].text})


async def _describe(service: Service, call: Call) -> web.Response:
    model = service.model(call.http.query.get("model"))
    if model.is_virtual:
        raise RequestError(f"The `model` {model.names[0]!r} is virtual, and has no one tokenizer.", "model")
    model.check_up()
    assert model.status is not None
    facts = {"chat_template": model.status.chat_template, "model_max_length": model.max_model_len}
    return json_response(facts | model.status.named_tokens)
