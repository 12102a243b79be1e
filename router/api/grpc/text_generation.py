"""lockstep.v1.TextGeneration."""

from contextlib import closing

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.sampling import Sampling
from lockstep.router.api.grpc.gate import Context, message_bytes
from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.api.openai.prompt import prepare_chat
from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http.parsing import parse_json, validate
from lockstep.router.limits import MAX_MESSAGES
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import Grammar, Request, Token
from lockstep.router.requests.service import Service


class TextGeneration:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        prompt = request.prompt
        source = tuple(prompt.token_ids.ids) if prompt.HasField("token_ids") else await self._text(prompt)
        asked = _request(source, prompt.HasField("text"), request.parameters)
        [generation] = await self._service.start([asked], message_bytes(request, len(prompt.token_ids.ids)))
        with closing(generation):
            first = True
            async for outputs in generation:
                response = pb.GenerateResponse(
                    tokens=[_token(output.token) for output in outputs],
                    text="".join([output.text for output in outputs]),
                    prompt_tokens=map(_token, generation.transcript.prompt_tokens()) if first else None,
                    finish=_finish(generation) if outputs[-1].finish_reason else None,
                )
                first = False
                await context.write(response)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        if request.prompt.HasField("token_ids"):
            raise InvalidRequest("`prompt` must be `text` or `chat` to be tokenized")
        text = await self._text(request.prompt)
        response = pb.TokenizeResponse(text=text)
        for piece in await self._service.tokenize(text, add_special_tokens=request.prompt.HasField("text")):
            response.tokens.add(id=piece.id, start=piece.start, stop=piece.stop)
        return response

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        service, settings = self._service, self._service.settings
        return pb.InfoResponse(
            model_id=settings.model.model_id,
            model_sha=settings.model.sha,
            version=service.version,
            system_fingerprint=service.fingerprint,
            max_input_tokens=service.limits.max_input_tokens,
            max_total_tokens=service.limits.max_total_tokens,
            max_concurrent_requests=service.limits.max_concurrent_requests,
            max_stop_sequences=settings.max_stop_sequences,
            max_top_n_tokens=settings.max_top_n_tokens,
            num_replicas=settings.num_replicas,
            num_shards=settings.num_shards,
        )

    async def _text(self, prompt: pb.Prompt) -> str:
        if prompt.HasField("text"):
            return prompt.text
        if not prompt.HasField("chat"):
            raise InvalidRequest("`prompt` needs one of `text`, `chat` and `token_ids`")
        try:
            template_kwargs = parse_json(prompt.chat.template_kwargs_json.encode() or b"{}")
        except RequestError:
            template_kwargs = None
        if not isinstance(template_kwargs, dict):
            raise InvalidRequest("`template_kwargs_json` must be a JSON object of ordinary size and depth")
        # One too many is enough for the model to refuse.
        messages = [{"role": each.role, "content": each.content} for each in prompt.chat.messages[: MAX_MESSAGES + 1]]
        body = validate(ChatRequest, {"messages": messages, "chat_template_kwargs": template_kwargs})
        return (await prepare_chat(self._service, body)).text


def _request(prompt: str | tuple[int, ...], add_special_tokens: bool, given: pb.Parameters) -> Request:
    sampling = Sampling(
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p if given.HasField("top_p") else 1.0,
        typical_p=given.typical_p if given.HasField("typical_p") else 1.0,
        repetition_penalty=given.repetition_penalty if given.HasField("repetition_penalty") else 1.0,
        count_penalty=given.frequency_penalty,
        presence_penalty=given.presence_penalty,
        logit_bias=tuple(sorted(given.logit_bias.items())),
        top_n=given.top_n_tokens,
        raw_logprobs=True,
    )
    grammar = given.WhichOneof("grammar")
    return Request(
        prompt=prompt,
        add_special_tokens=add_special_tokens,
        truncate=given.truncate if given.HasField("truncate") else None,
        max_new_tokens=given.max_new_tokens if given.HasField("max_new_tokens") else None,
        sampling=sampling,
        seed=given.seed if given.HasField("seed") else None,
        stop=tuple(given.stop),
        keep_stop_text=False,
        ignore_eos=given.ignore_eos,
        grammar=Grammar(grammar, getattr(given, grammar)) if grammar else None,
        prompt_logprobs=given.prompt_logprobs,
    )


def _token(token: Token) -> pb.Token:
    top = map(_token, token.top) if token.top else None
    return pb.Token(id=token.id, text=token.text, logprob=token.logprob, special=token.special, top=top)


def _finish(generation: Generation) -> pb.Finish:
    return pb.Finish(
        reason=f"FINISH_REASON_{generation.finish_reason}".upper(),
        prompt_tokens=len(generation.prompt_ids),
        generated_tokens=generation.generated_tokens,
        cached_tokens=generation.cached_tokens,
        seed=generation.seed,
    )
