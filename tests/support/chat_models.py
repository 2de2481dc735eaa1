"""Small chat templates and tokenizers with the habits of each family, and a way to play answers to them."""

import json
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from greenroom.actors.tokenizer.encoder import Encoder, request_grammar
from greenroom.actors.tokenizer.stream import TextStream
from greenroom.gateway.openai.requests import ChatBody
from greenroom.gateway.openai.translate import chat_request
from greenroom.spec.checkpoint import GenerationDefaults, read_checkpoint
from greenroom.spec.options import ChatOptions
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import Output
from support.checkpoints import CHAT_TEMPLATE, EOS


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


class Family(NamedTuple):
    template: str
    calls: str  # how its models call `weather` and then `clock`
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # tokens that are not marked special


def _template(calls, listing="{% if tools %}Tools: {{ tools | tojson }}{% endif %}", answer=""):
    return (
        f"{listing}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        "{{ m.content.split('</think' ~ '>')[-1] if m.role == 'assistant' else m.content }}"
        f"{calls}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{answer}{{% endif %}}"
    )


def _each_call(text):
    return f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{text}{{% endfor %}}"


_WEATHER, _CLOCK = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "clock", "arguments": {}}'
_TAGGED = f"<tool_call>\n{_WEATHER}\n</tool_call>\n<tool_call>\n{_CLOCK}\n</tool_call>"
_TAGGED_CALLS = _each_call("<tool_call>{{ f | tojson }}</tool_call>")
_CHECK_IDS = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] | select | list %}"
    "{% if id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}#{{ id }}{% endfor %}"
)
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FIRST, _LAST = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DEEPSEEK_TOKENS = (_FIRST, _BEGIN, _SEP, _END, _LAST, "<｜User｜>")
_KIMI = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
FAMILIES = {
    "hermes": Family(_template(_TAGGED_CALLS), _TAGGED, added=("<tool_call>", "</tool_call>")),
    "generic": Family(CHAT_TEMPLATE, _TAGGED),
    "llama3_json": Family(
        _template(
            "{# <|start_header_id|> ipython #}"
            "{% if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('one call only') }}{% endif %}"
            + _each_call("{{ f | tojson }}")
        ),
        f"{_WEATHER}; {_CLOCK}".replace("arguments", "parameters"),
        special=("<|python_tag|>",),
    ),
    "mistral": Family(
        _template(_CHECK_IDS + _each_call("[TOOL_CALLS][{{ f | tojson }}]")),
        f"[TOOL_CALLS][{_WEATHER}, {_CLOCK}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral_args": Family(
        _template(_CHECK_IDS + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[ARGS]{}',
        special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "granite": Family(
        _template("{# <|start_of_role|> <|tool_call|> #}"),
        f"<|tool_call|>[{_WEATHER}, {_CLOCK}]",
        special=("<|tool_call|>",),
    ),
    "deepseek_v3": Family(
        _template(_each_call(f"{_SEP}{{{{ f.name + '```json' + f.arguments }}}}"), listing=""),
        f'{_FIRST}{_BEGIN}function{_SEP}weather\n```json\n{{"city": "Oslo"}}\n```{_END}\n'
        f"{_BEGIN}function{_SEP}clock\n```json\n{{}}\n```{_END}{_LAST}",
        added=_DEEPSEEK_TOKENS,
    ),
    "deepseek_v31": Family(
        _template(_each_call(f"{{{{ f.name + '{_SEP}' + f.arguments }}}}"), listing=""),
        f'{_FIRST}{_BEGIN}weather{_SEP}{{"city": "Oslo"}}{_END}{_BEGIN}clock{_SEP}{{}}{_END}{_LAST}',
        added=_DEEPSEEK_TOKENS,
    ),
    "kimi_k2": Family(
        _template(
            "{{ '<|tool_calls_section_begin|>' if m.tool_calls }}#{{ m.tool_call_id }}"
            + _each_call("#{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}")
        ),
        '{0}{1}functions.weather:3{2}{{"city": "Oslo"}}{3}{1}functions.clock:4{2}{{}}{3}{4}'.format(*_KIMI),
        added=_KIMI,
    ),
}
# `enable_thinking` true opens the reasoning in the prompt, false closes it, and otherwise the model chooses.
THINKER = Family(
    _template(
        _TAGGED_CALLS,
        answer="{% if enable_thinking is defined %}<think>"
        "{{ '\n' if enable_thinking else '</think>' }}{% endif %}",
    ),
    _TAGGED,
    added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
)


class ChatModel:
    """The tokenizer actor's parts, for the tiny model with a family's template and tokens."""

    def __init__(self, tiny, family, **options):
        self.tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
        self.tokenizer.add_special_tokens(list(family.special))
        self.tokenizer.add_tokens([AddedToken(text, special=False) for text in family.added])
        self.vocabulary = Vocabulary(self.tokenizer, {}, family.template)
        checkpoint = read_checkpoint(tiny)
        config = msgspec.structs.replace(checkpoint.config, vocab_size=self.tokenizer.get_vocab_size())
        checkpoint = msgspec.structs.replace(checkpoint, config=config)
        self._encoder = Encoder(self.vocabulary, checkpoint, ChatOptions(**options))
        self._for_grammars = LLTokenizer(self.vocabulary.to_json(), eos_token=EOS)

    def encode(self, **fields):
        body = msgspec.json.decode(
            json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields), type=ChatBody
        )
        request = chat_request(body, GenerationDefaults())
        return request, self._encoder.encode(request, 4096)[0]

    def prompt(self, **fields):
        return self.vocabulary.decode(self.encode(**fields)[1].token_ids)

    def grammar(self, **fields):
        request, encoded = self.encode(**fields)
        return request_grammar(request, [encoded])

    def matcher(self, **fields):
        matcher = LLMatcher(self._for_grammars, self.grammar(**fields).source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def allows(self, text, **fields):
        """Whether the masks let the model write this and then stop."""
        matcher = self.matcher(**fields)
        for token in self.ids(text):
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return bool(matcher.compute_logit_bias()[EOS])

    def deltas(self, groups, **fields):
        """For outputs with these tokens, the last of which reaches the length limit."""
        request, encoded = self.encode(**fields)
        stream, deltas, first = TextStream(self.vocabulary, {EOS}, "r", 0, encoded, request.text), [], 0
        for number, group in enumerate(groups, 1):
            deltas.append(
                stream.advance(Output(0, first, group, "length" if number == len(groups) else None))
            )
            first += len(group)
            if deltas[-1].finish_reason:
                break
        return deltas

    def parts(self, answer, **fields):
        """Of a text or its tokens, arriving one token at a time."""
        token_ids = self.ids(answer) if isinstance(answer, str) else answer
        return joined(self.deltas([[token] for token in token_ids] or [[]], **fields))


def joined(deltas):
    """The deltas' parts as (kind, text), with the pieces of each put together."""
    parts = []
    for part in (part for delta in deltas for part in delta.meaning()):
        assert part.text
        goes_on = parts and parts[-1][0] == part.kind != "call"
        parts.append((part.kind, (parts.pop()[1] if goes_on else "") + part.text))
    return parts
