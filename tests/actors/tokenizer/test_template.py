import pytest
from transformers import AutoTokenizer

from greenroom.actors.tokenizer.chat.template import ChatTemplate
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.vocabulary import load_vocabulary
from support.checkpoints import CHAT_TEMPLATE

TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "trimming": "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}",
    "helpers": """
        {% if tools is not none %}tools{% endif %}
        {{ extra | tojson }} {{ extra | tojson(indent=2, sort_keys=true) }} {{ strftime_now("%%") }}
        {% set state = namespace(turns=0) %}
        {% for m in messages %}
            {% if m.role == "system" %}{% continue %}{% endif %}
            {% set state.turns = state.turns + 1 %}
            {{ state.turns }}{% generation %}{{ m.content }}{% endgeneration %}.
        {% endfor %}
    """,
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " <b>é & 世</b> {{ 1 }}\n"},
    {"role": "assistant", "content": "Be brief. \n"},
]
EXTRA = {"z": "<é>", "a": [1, None]}


@pytest.fixture(scope="module")
def oracle(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("opens", "continues"), [(True, False), (False, False), (False, True)])
def test_rendering_equals_transformers(tiny, oracle, name, opens, continues):
    variables = {"add_generation_prompt": opens, "extra": EXTRA}
    expected = oracle.apply_chat_template(
        MESSAGES, chat_template=TEMPLATES[name], tokenize=False, continue_final_message=continues, **variables
    )
    template = ChatTemplate(TEMPLATES[name], load_vocabulary(tiny).named_tokens)
    assert template.render(variables | {"messages": MESSAGES}, continues) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_templates_refusal_is_the_callers_mistake(source, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        ChatTemplate(source, {}).render({"messages": MESSAGES})
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_message_that_is_left_out_cannot_be_continued():
    with pytest.raises(RequestError, match="leaves out"):
        ChatTemplate("{{ messages[0].content }}", {}).render({"messages": MESSAGES}, True)


def test_a_syntax_error_names_its_line():
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate("fine\n{% for %}", {})
