"""The tokens that an embedding or reranking model reads. Truncation keeps a text's start."""

from greenroom.actors.tokenizer.errors import too_long
from greenroom.spec.errors import RequestError
from greenroom.spec.vocabulary import Vocabulary
from greenroom.transport.messages import PairPrompt, TextOptions, TextPrompt, TokenPrompt

# WordPiece drops spaces and reads a long word as one unknown token, so its vocabulary gives no bound.
_MOST_CHARACTERS_A_TOKEN = 128


def encoder_input(
    vocabulary: Vocabulary, prompt: TextPrompt | TokenPrompt | PairPrompt, options: TextOptions, limit: int
) -> tuple[list[int], int | None]:
    """The tokens, and where those of type 1 begin."""
    keep = limit if options.truncate_prompt_tokens == -1 else options.truncate_prompt_tokens
    if isinstance(prompt, TokenPrompt):
        token_ids, second_segment = _cut_tokens(vocabulary, prompt.token_ids, keep), None
    else:
        texts = [prompt.text] if isinstance(prompt, TextPrompt) else [prompt.first, prompt.second]
        most = limit * _MOST_CHARACTERS_A_TOKEN
        if keep is None and (characters := sum(map(len, texts))) > most:
            raise too_long(limit, f"`prompt` has {characters} characters", "prompt")
        bodies = [vocabulary.encode(text[:most], False) for text in texts]
        token_ids, second_segment = _frame(vocabulary, bodies, options.add_special_tokens, keep)
    if not token_ids:
        raise RequestError("`prompt` is empty.", "prompt")
    if len(token_ids) > limit:
        raise too_long(limit, f"`prompt` has {len(token_ids)} tokens", "prompt")
    return token_ids, second_segment


def _cut_tokens(vocabulary: Vocabulary, token_ids: list[int], keep: int | None) -> list[int]:
    if keep is None or len(token_ids) <= keep:
        return token_ids
    closing = token_ids[-1:] if token_ids[-1] in vocabulary.special_ids and keep > 1 else []
    return token_ids[: keep - len(closing)] + closing


def _frame(
    vocabulary: Vocabulary, bodies: list[list[int]], add_special_tokens: bool, keep: int | None
) -> tuple[list[int], int | None]:
    frame = vocabulary.frame(len(bodies), add_special_tokens)
    if keep is not None:
        special = sum(entry.token_id is not None for entry in frame)
        if keep < special:
            message = f"`truncate_prompt_tokens` must leave room for {special} special tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        bodies = _cut_longest_first(bodies, keep - special)
    token_ids: list[int] = []
    second_segment, remaining = None, iter(bodies)
    for entry in frame:
        added = next(remaining) if entry.token_id is None else [entry.token_id]
        if added and entry.token_type == 1 and second_segment is None:
            second_segment = len(token_ids)
        token_ids += added
    return token_ids, second_segment


def _cut_longest_first(bodies: list[list[int]], room: int) -> list[list[int]]:
    """The shorter of two keeps up to half of the room, and the longer has the rest."""
    if len(bodies) == 1:
        return [bodies[0][:room]]
    first, second = bodies
    shorter = min(len(first), len(second), room // 2)
    first_share = shorter if len(first) <= len(second) else room - shorter
    return [first[:first_share], second[: room - first_share]]
