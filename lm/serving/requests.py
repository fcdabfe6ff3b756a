"""The bodies of OpenAI's requests. A field that lm does not honour is refused by name."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from lm.inference import Decoding

MOST_STOPS, LONGEST_STOP, MOST_TOP, MOST_INPUTS = 16, 256, 20, 2048

Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Refusal(Exception):
    """It becomes an error in OpenAI's form."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class _Strict(pydantic.BaseModel, extra="forbid", strict=True):
    # Values that ask for nothing, mostly of fields that lm does not have.
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v not in (None, *cls.NEUTRAL.get(k, ()))}


class Body(_Strict):
    model: str
    user: str = ""  # It changes no reply.

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.") from None
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            # Of a union's complaints, the one about the kind of value that was given.
            first = min(error.errors(), key=lambda each: each["type"].endswith("_type"))
        param, last = next(map(str, first["loc"]), None), first["loc"][-1:]
        if first["type"] == "extra_forbidden":
            name = last[0] if last == (param,) else f"{last[0]} in {param}"
            message = f"This server cannot honour {name}. Leave it out."
            raise Refusal(400, message, param, "unsupported_parameter")
        raise Refusal(400, f"{param or 'The body'}: {first['msg']}.", param)


class StreamOptions(_Strict):
    NEUTRAL: ClassVar = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Sampling(Body):
    NEUTRAL: ClassVar = {"top_k": (-1,), "min_p": (0,), "repetition_penalty": (1,)}  # As in vLLM.
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0)  # Not OpenAI's, but many servers have it.
    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def decoding(self, max_tokens: int) -> Decoding:
        seed = secrets.randbits(63) if self.seed is None else self.seed % 2**64
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        shaping = self.temperature, self.top_k, max(self.top_p, 1e-30)
        return Decoding(max_tokens, *shaping, seed, stop=stop)


class CompletionBody(Sampling):
    NEUTRAL: ClassVar = Sampling.NEUTRAL | {"best_of": (1,), "suffix": ("",)}
    prompt: str | list[str] | list[int] | list[list[int]] = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    NEUTRAL: ClassVar = {"tool_calls": ([],), "annotations": ([],), "type": ("text", "message")}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str = ""  # For a template that shows it.

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        said = {"role": self.role.replace("developer", "system"), "content": "".join(parts)}
        return said | ({"name": self.name} if self.name else {})


class ChatBody(Sampling):
    NEUTRAL: ClassVar = Sampling.NEUTRAL | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "service_tier": ("auto", "default"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP)
    metadata: dict[str, str] = {}  # These three change no reply.
    prompt_cache_key: str = ""
    safety_identifier: str = ""


class EmbeddingBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _not_ids(cls, given: Any) -> Any:
        """Clients make their ids with OpenAI's tokenizer, so they mean other text here."""
        if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
            message = (
                "Give input as texts, not as ids of tokens. In LangChain, set "
                "check_embedding_ctx_length=False."
            )
            raise Refusal(400, message, "input")
        return given
