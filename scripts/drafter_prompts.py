#!/usr/bin/env python3
"""Has a chat model write varied user turns, as data for `greenroom train-drafter`.

.venv/bin/python scripts/drafter_prompts.py MODEL --output prompts.jsonl [--count N] [--mix FILE:FIELD:N]
"""

import argparse
import gzip
import json
import random
import re
import sys
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.tokenizer.chat.renderer import ChatRenderer
from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.cli.train_drafter.engine import BATCH, generate
from greenroom.spec.options import ChatOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.vocabulary import load_vocabulary
from greenroom.transport.messages import ChatPrompt, Submit
from greenroom.workers.startup import start_runner

MOST_TOKENS = 36
# The model continues an opening. In one, {} is a subject of the same kind.
KINDS = {
    "writing": (
        "Write a short story about {}|Write a blog post about {}|Write a poem about {}|Write an email about"
        "|Write a letter to|Write an essay on|Describe {} in|Write a product description for"
        "|Rewrite this sentence:|Give me an outline for an article on {}|Write a speech about {}"
        "|Suggest a title for|Write a review of|Write a dialogue between|Write a diary entry about {}",
        "a lighthouse|a road trip|friendship|a lost dog|the sea|a new job|city life|a wedding|winter"
        "|a robot|a garden|an old house|a festival|cooking|a mountain village|a detective|music|growing up"
        "|a storm",
    ),
    "role play": (
        "You are {}.|Pretend to be {}.|Act as {} and|Imagine that you are {}.|Speak as {} would.",
        "a pirate|a gardener|a historian|a travel guide|a chef|a famous inventor|a wizard|a career coach"
        "|a sailor|an astronaut|a lawyer|a Roman soldier|a shopkeeper|a journalist|a cat|a referee",
    ),
    "reasoning": (
        "Here is a riddle:|Solve this logic puzzle: {}|{} wants to|If all|Suppose that {}|{} is older than"
        "|Think step by step.|Is this argument valid?|What would happen if|There are five",
        "Anna|Tom|Maria|Ben|Priya|a farmer|my neighbour|Chen",
    ),
    "maths": (
        "Solve for x:|What is the probability that|Find the {} of|Calculate the {} of|A shop sells"
        "|Prove that|A train travels|Let f(x) =|How many|A rectangle has|Simplify|In a class of"
        "|What is the {} when",
        "area|sum|derivative|remainder|average|volume|value|perimeter|total cost|slope",
    ),
    "code": (
        "Write a {} function that|Write a {} program to|Implement a|How do I use {} to"
        "|Write a function to find|Fix the bug in this {} code:|Explain the algorithm for|In {}, how can I"
        "|Write a {} class that",
        "Python|Python|Python|Python|JavaScript|C++|Java|SQL|HTML|Bash",
    ),
    "extraction": (
        'Extract the names from this {} as JSON: "|Summarize this {}: "'
        '|Classify the sentiment of this {}: "|List the main facts in this {}: "'
        '|Turn this {} into a table: "|Read the {} and answer the question. "',
        "text|review|news report|paragraph|email|sales report",
    ),
    "science": (
        "Explain how {}|What is the role of {}|How does {}|Describe the process of|Why do|Design a"
        "|What is the difference between {} and|What are the main challenges of {}|I am studying {}.",
        "gravity|DNA|machine learning|climate change|electricity|the immune system|a chemical reaction"
        "|evolution|quantum physics|renewable energy|the internet|the brain|plate tectonics|light|a cell"
        "|an engine|a star",
    ),
    "humanities": (
        "Discuss the influence of {} on|What were the causes of|Compare {} and|How did {}|Who was"
        "|What are the arguments for and against|Explain {} to|What can we learn from {}|Tell me about {}",
        "the Roman Empire|inflation|democracy|the Renaissance|free will|world trade|the Cold War|Buddhism"
        "|ethics|modern art|social media|human rights|the novel|taxation|ancient China|cinema|the law"
        "|language|war",
    ),
    "advice": (
        "How can I|What are some|Give me five tips for {}|I need help with {}.|Can you"
        "|What is the best way to|I'm planning|List|What|Why|Create a plan for {}|Please",
        "saving money|a job interview|sleeping better|a holiday|a small business|exercise|studying|dinner",
    ),
}


def opening(chance: random.Random) -> str:
    forms, subjects = chance.choice(list(KINDS.values()))
    text = chance.choice(forms.split("|")).format(chance.choice(subjects.split("|")))
    return text[0].upper() + text[1:]


def written(arguments: argparse.Namespace) -> list[str]:
    checkpoint = find_checkpoint(arguments.model, arguments.revision, arguments.backend)
    vocabulary, chance = load_vocabulary(Path(checkpoint.path)), random.Random(arguments.seed)
    if not vocabulary.chat_template:
        sys.exit(f"{arguments.model} has no chat template, so it cannot write a user's turn.")
    renderer = ChatRenderer(vocabulary, vocabulary.chat_template, ChatOptions())
    stops = tuple(vocabulary.eos_ids(checkpoint))
    openings, submits = [opening(chance) for _ in range(arguments.count)], []
    for index, text in enumerate(openings):
        variables = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
        tokens = renderer.control_tokens.encode(renderer.render(ChatPrompt(variables, True)), False)
        sampling = SamplingParams(seed=chance.getrandbits(62), min_p=0.02, stop_token_ids=stops)
        submits.append(Submit(index, tokens, sampling, MOST_TOKENS))
    longest = max(len(submit.token_ids) for submit in submits) + MOST_TOKENS
    runner, cache = start_runner(checkpoint, replace(worker_options(arguments), max_model_len=longest), BATCH)
    prompts = []
    for index, tokens in sorted(generate(runner.run, cache, BATCH, submits)):
        text = openings[index] + vocabulary.decode([token for token in tokens if token not in stops])
        whole_sentences = None if tokens[-1] in stops else re.match(r".{30,}[.?!](?=\s)", text, re.DOTALL)
        prompts.append((whole_sentences[0] if whole_sentences else text).strip())
    return prompts


def mixed_in(source: str, chance: random.Random) -> list[str]:
    name, field, count = source.rsplit(":", 2)
    with (gzip.open if name.endswith(".gz") else open)(name, "rt", encoding="utf-8") as lines:
        return chance.sample([json.loads(line)[field] for line in lines], int(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_model_argument(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--count", type=integer(1), default=2000, help="turns for the model to write")
    parser.add_argument("--seed", type=integer(0), default=0)
    parser.add_argument(
        "--mix", action="append", default=[], metavar="FILE:FIELD:N", help="add N lines of a JSONL file"
    )
    add_loading_arguments(parser)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    prompts = [prompt for source in arguments.mix for prompt in mixed_in(source, chance)] + written(arguments)
    distinct = list({re.sub(r"\W+", " ", prompt.lower()): prompt for prompt in prompts}.values())
    chance.shuffle(distinct)
    arguments.output.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in distinct))
    print(f"Wrote {len(distinct)} prompts to {arguments.output}")


if __name__ == "__main__":
    main()
