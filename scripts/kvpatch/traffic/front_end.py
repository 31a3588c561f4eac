"""vLLM's API server with no engine behind it: a request goes in, its prompt comes out.

The server's own set-up and handlers run, up to the call that would start generating.
"""

import asyncio
import json
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

from kvpatch.sim.capabilities import has_module, vllm
from kvpatch.sim.config import changed
from kvpatch.traffic import flags
from kvpatch.traffic.records import MAX_TOKENS, Request

# An endpoint -> its package, the class of its body, its handler and that one's method.
_ENDPOINTS = {
    "chat/completions": (
        "openai.chat_completion",
        "ChatCompletionRequest",
        "openai_serving_chat",
        "create_chat_completion",
    ),
    "completions": (
        "openai.completion",
        "CompletionRequest",
        "openai_serving_completion",
        "create_completion",
    ),
    "responses": (
        "openai.responses",
        "ResponsesRequest",
        "openai_serving_responses",
        "create_responses",
    ),
    "messages": (
        "anthropic",
        "AnthropicMessagesRequest",
        "anthropic_serving_messages",
        "create_messages",
    ),
}
_OF_DELIVERY = "stream", "stream_options", "background", "n", "use_beam_search"
"""Fields that change no prompt, but would keep a handler from its engine."""
_NAME = "model"
# Stands in where there is only a tokenizer. It asks for no rendering of its own.
_PLAIN_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": MAX_TOKENS,
    "vocab_size": MAX_TOKENS,
}


class Refusal(Exception):
    """The server would answer with this error."""


class _Reached(BaseException):
    """Carries a prompt past the handlers, which catch every Exception."""


def _generate(prompt: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(prompt)


def _problem(error: BaseException) -> dict[str, Any]:
    """pydantic wraps vLLM's own words in a report."""
    problems = getattr(error, "errors", None)
    return problems()[0] if callable(problems) else {"msg": str(error), "loc": ()}


def one_line(error: BaseException) -> str:
    text = _problem(error)["msg"].removeprefix("Value error, ")
    return " ".join(text.split())[:400] or repr(error)


def app_state() -> Any:
    """Return the module that sets up the server."""
    place = "entrypoints.launchers"
    if has_module(place) and has_module(f"{place}.api_server"):
        return vllm(f"{place}.api_server.app_state")
    return vllm("entrypoints.openai.api_server")


def make_config(args: Namespace, plain_in: str | None = None) -> Any:
    """Given an empty folder, an ordinary decoder there takes the model's place."""
    flags.inspect_classes_here()
    engine_args = vllm("engine.arg_utils").AsyncEngineArgs.from_cli_args(args)
    # Beside `bodies.without_media`, each of these keeps vLLM from opening a URL.
    engine_args.language_model_only = True
    engine_args.allowed_media_domains = ["media.invalid"]
    engine_args.allowed_local_media_path = ""
    engine_args.skip_tokenizer_init = False
    if plain_in:
        Path(plain_in, "config.json").write_text(json.dumps(_PLAIN_MODEL))
        vars(engine_args).update(
            model=plain_in, hf_config_path=None, hf_overrides={}, quantization=None
        )
    if args.reasoning_parser:
        args.structured_outputs_config.reasoning_parser = args.reasoning_parser
    model = engine_args.create_model_config()
    model.quantization = None  # It needs real kernels.
    # This may choose a parser for the model, which the server then reads from `args`.
    return vllm("config").VllmConfig(
        model_config=model, structured_outputs_config=args.structured_outputs_config
    )


class FrontEnd:
    def __init__(self, args: Namespace, config: Any) -> None:
        renderer = vllm("renderers").renderer_from_config(config)
        self.tokenizer = renderer.tokenizer
        self._model = model = config.model_config
        self._state = SimpleNamespace()
        self._loop = asyncio.new_event_loop()
        if args.tool_parser_plugin:
            parsers = vllm("tool_parsers").ToolParserManager
            parsers.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            parsers = vllm("reasoning").ReasoningParserManager
            parsers.import_reasoning_parser(args.reasoning_parser_plugin)
        # Nothing is loaded, logged or connected to. Tools need no parser to be sent.
        args = changed(
            args,
            served_model_name=[_NAME],
            lora_modules=None,
            tool_server=None,
            enable_log_requests=False,
            enable_auto_tool_choice=True,
        )
        engine = mock.Mock(
            vllm_config=config,
            model_config=model,
            renderer=renderer,
            errored=False,
            generate=_generate,
        )
        set_up = app_state().init_app_state
        self._loop.run_until_complete(set_up(engine, self._state, args, ("generate",)))
        self._responses = self._state.openai_serving_responses
        self._responses.enable_store = True

    def end_tokens(self) -> list[int]:
        """Return the ids that the server adds to every request's stop tokens."""
        configured = self._model.try_get_generation_config().get("eos_token_id")
        ids = configured if isinstance(configured, list) else [configured]
        return [n for n in (self.tokenizer.eos_token_id, *ids) if n is not None]

    def _body_class(self, api: str) -> Any:
        package, name, _, _ = _ENDPOINTS[api]
        return getattr(vllm(f"entrypoints.{package}.protocol"), name)

    def ignored(self, request: Request) -> set[str]:
        """Return the fields of a body that vLLM doesn't know."""
        return request.body.keys() - self._body_class(request.api).model_fields.keys()

    def knows(self, response: str) -> bool:
        return response in self._responses.response_store

    def remember(self, response: str, output: list[dict[str, Any]]) -> None:
        """Store the output of a request that was rendered under this name."""
        try:
            sent = self._body_class("responses").model_validate({"input": output})
        except Exception as error:
            raise ValueError(f"the response's `output`: {one_line(error)}") from None
        stored = SimpleNamespace(id=response, output=sent.input)
        self._responses.response_store[response] = stored

    def render(self, request: Request, response: str | None = None) -> list[int]:
        """`response` names its answer, if a later request may refer to that."""
        body = {k: v for k, v in request.body.items() if k not in _OF_DELIVERY}
        body["model"] = _NAME
        if request.api == "messages":
            body.setdefault("max_tokens", 1)
        elif request.api == "responses":
            body |= {"store": bool(response), "request_id": response or "none"}
        return self._loop.run_until_complete(self._render(request.api, body))

    async def _render(self, api: str, body: dict[str, Any]) -> list[int]:
        _, _, handler, method = _ENDPOINTS[api]
        try:
            # A copy, as a validator may edit what it is given.
            request = self._body_class(api).model_validate(json.loads(json.dumps(body)))
            answer = await getattr(getattr(self._state, handler), method)(request, None)
        except _Reached as reached:
            parts = vllm("renderers.inputs.preprocess").extract_prompt_components
            return list(parts(self._model, reached.args[0]).token_ids or ())
        except Exception as error:  # The server makes an error response of any.
            field = map(str, _problem(error)["loc"][:1])
            raise Refusal(": ".join([*field, one_line(error)])) from None
        raise Refusal(" ".join(answer.error.message.split())[:400])
