"""Turns a request's prompts into tokens, and checks the request against the model."""

from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.control_tokens import without_seams
from greenroom.actors.tokenizer.chat.renderer import ChatRenderer
from greenroom.actors.tokenizer.encoder_inputs import encoder_input
from greenroom.actors.tokenizer.errors import too_long
from greenroom.actors.tokenizer.grammar.answer import Grammar, answer_grammar
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import RequestError
from greenroom.spec.options import ChatOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import ChatPrompt, Generate, PairPrompt, Prompt, TextPrompt, TokenPrompt

MAX_PROMPT_SCORES = 2**22  # over all of a request's answers, since the gateway holds them together
MAX_COUNTED_CHARACTERS = 2**21  # of a text that is only encoded, unless the context has room for more
MAX_GRAMMAR_BYTES = 32 << 20  # over all of a request's answers, since each is sent with its own copy
PLAIN = AnswerForm()


@dataclass(frozen=True)
class Encoded:
    token_ids: list[int]
    text: str | None  # if echoed
    sampling: SamplingParams
    max_tokens: int
    opens_text: bool  # the answer is a text of its own, and does not continue the prompt's
    second_segment: int | None = None
    form: AnswerForm = PLAIN
    fingerprint: bytes | None = None


class Encoder:
    def __init__(self, vocabulary: Vocabulary, checkpoint: Checkpoint, chat: ChatOptions) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = checkpoint.config.vocab_size
        source = chat.template or vocabulary.chat_template
        self._renderer = ChatRenderer(vocabulary, source, chat) if source else None
        self._generates = checkpoint.task == "generate"
        self.eos_token_ids = vocabulary.eos_ids(checkpoint) | (
            self._renderer.stop_ids if self._renderer else set()
        )

    def encode(self, request: Generate, max_model_len: int) -> list[Encoded]:
        if request.n == 0:
            return [self._encode_only(prompt, request, max_model_len) for prompt in request.prompts]
        if not self._generates:
            return [self._encode_input(prompt, request, max_model_len) for prompt in request.prompts]
        sampling = request.sampling
        self._check_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        self._check_ids(list(sampling.stop_token_ids), "stop_token_ids")
        stop_ids = {*sampling.stop_token_ids, *(() if request.ignore_eos else self.eos_token_ids)}
        if sampling.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("`stop_token_ids` leaves no token for `min_tokens`.", "stop_token_ids")
        sampling = replace(sampling, stop_token_ids=tuple(sorted(stop_ids)))
        prompts = [
            self._encode_prompt(prompt, request, sampling, max_model_len) for prompt in request.prompts
        ]
        if sampling.prompt_logprobs is not None:
            scores = (
                sum(len(prompt.token_ids) for prompt in prompts) * request.n * (1 + sampling.prompt_logprobs)
            )
            if scores > MAX_PROMPT_SCORES:
                message = (
                    f"`prompt_logprobs` asks for {scores} log-probabilities; the most is {MAX_PROMPT_SCORES}."
                )
                raise RequestError(message, "prompt_logprobs")
        return prompts

    def _encode_only(self, prompt: Prompt, request: Generate, limit: int) -> Encoded:
        field = _field(prompt)
        if isinstance(prompt, TokenPrompt):
            token_ids = prompt.token_ids
            self._check_ids(token_ids, field)
        else:
            text = self._source(prompt)
            most = max(MAX_COUNTED_CHARACTERS, limit * self._vocabulary.longest_token)
            if len(text) > most:
                raise RequestError(f"`{field}` has {len(text)} characters; the most is {most}.", field)
            token_ids = self._tokenize(prompt, text, request)
        echo = self._vocabulary.decode(token_ids) if request.text.echo else None
        return Encoded(token_ids, echo, request.sampling, 0, False)

    def _encode_input(self, prompt: Prompt, request: Generate, limit: int) -> Encoded:
        if isinstance(prompt, ChatPrompt):
            raise RequestError("This model is an encoder, and takes no `messages`.", "messages")
        token_ids, second_segment = encoder_input(self._vocabulary, prompt, request.text, limit)
        self._check_ids(token_ids, "prompt")
        return Encoded(token_ids, None, request.sampling, 0, False, second_segment)

    def _encode_prompt(
        self, prompt: Prompt, request: Generate, sampling: SamplingParams, limit: int
    ) -> Encoded:
        field, form = _field(prompt), PLAIN
        keep = _tokens_to_keep(request, limit)
        if isinstance(prompt, TokenPrompt):
            text, token_ids = None, prompt.token_ids
        else:
            source = self._source(prompt)
            text = without_seams(source)
            # Requests are encoded in turn, so no time goes to text that cannot fit.
            most_characters = limit * self._vocabulary.longest_token
            if keep is None and len(text) > most_characters:
                raise too_long(limit, f"`{field}` has {len(text)} characters", field)
            seams = len(source) - len(text)
            token_ids = self._tokenize(prompt, source[-2 * most_characters - seams :], request)
            if isinstance(prompt, ChatPrompt):
                form = self._chat().answer_form(prompt, source, request.constraint is not None)
        if keep is not None and len(token_ids) > keep:
            text, token_ids = None, token_ids[-keep:]
        if not token_ids:
            raise RequestError(f"`{field}` is empty.", field)
        self._check_ids(token_ids, field)
        if request.text.echo and text is None:
            text = self._vocabulary.decode(token_ids)
        max_tokens = _max_tokens(request, len(token_ids), limit, field)
        # A constraint counts the first token's leading space, so that must not be dropped.
        opens_text = (
            isinstance(prompt, ChatPrompt) and not prompt.continue_final_message and not form.constrained
        )
        return Encoded(
            token_ids, text if request.text.echo else None, sampling, max_tokens, opens_text, form=form
        )

    def _chat(self) -> ChatRenderer:
        if self._renderer is None:
            raise RequestError(
                "This model has no chat template for `messages`. "
                "Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        return self._renderer

    def _source(self, prompt: TextPrompt | PairPrompt | ChatPrompt) -> str:
        if isinstance(prompt, PairPrompt):
            raise RequestError("Only an encoder model takes a pair of texts as `prompt`.", "prompt")
        return prompt.text if isinstance(prompt, TextPrompt) else self._chat().render(prompt)

    def _tokenize(self, prompt: Prompt, source: str, request: Generate) -> list[int]:
        encode = (
            self._chat().control_tokens.encode if isinstance(prompt, ChatPrompt) else self._vocabulary.encode
        )
        return encode(source, request.text.add_special_tokens)

    def _check_ids(self, token_ids: list[int], field: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            outside = next(token for token in token_ids if not 0 <= token < self._vocab_size)
            raise RequestError(
                f"`{field}` has the token id {outside}, but ids run from 0 to {self._vocab_size - 1}.", field
            )


def request_grammar(request: Generate, prompts: list[Encoded]) -> Grammar | None:
    """The one that all of its answers obey. A chat is always its request's only prompt."""
    if request.n == 0 or not prompts:
        return None
    first = request.prompts[0]
    use = first.tools if isinstance(first, ChatPrompt) else None
    if (grammar := answer_grammar(prompts[0].form, use, request.constraint)) is None:
        return None
    if request.ignore_eos:
        message = f"`ignore_eos` cannot be used with `{grammar.fields[0]}`, whose grammar ends the answer."
        raise RequestError(message, "ignore_eos")
    size, answers = len(grammar.source.encode()), len(prompts) * request.n
    if size * answers > MAX_GRAMMAR_BYTES:
        raise grammar.blame(
            f"makes a grammar of {size} bytes for each of {answers} answers; "
            f"the most in all is {MAX_GRAMMAR_BYTES}."
        )
    return grammar


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"


def _tokens_to_keep(request: Generate, limit: int) -> int | None:
    """-1 asks for as many as leave room for the answer."""
    if request.text.truncate_prompt_tokens != -1:
        return request.text.truncate_prompt_tokens
    answer = max(1, request.sampling.min_tokens) if request.max_tokens is None else request.max_tokens
    return max(1, limit - answer)


def _max_tokens(request: Generate, prompt_tokens: int, limit: int, field: str) -> int:
    room, least = limit - prompt_tokens, request.sampling.min_tokens
    if room < (0 if request.max_tokens == 0 else 1):
        raise too_long(limit, f"`{field}` has {prompt_tokens} tokens", field)
    for name, asked in (("max_tokens", request.max_tokens or 0), ("min_tokens", least)):
        if asked > room:
            raise too_long(
                limit, f"`{field}` has {prompt_tokens} tokens and `{name}` asks for {asked} more", name
            )
    if request.max_tokens is not None:
        return request.max_tokens
    return max(least, min(room, request.default_max_tokens or room))
