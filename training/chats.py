"""What the demo model learns beyond the package's chats: its vocabulary, and conversations of several turns."""

from random import Random

from vllm_ironwood.demo.chats import (
    ACTIONS,
    ADJECTIVES,
    CREATURES,
    DETERMINERS,
    HABITS,
    NAMES,
    OPENERS,
    REPEAT,
    THINGS,
    Chat,
    Message,
    Writer,
    assistant,
    check_length,
    draw_facts,
    user,
)

# Each of these is one token, and any other text is spelt in bytes.
VOCABULARY = (
    *(". ", "system", "user", "assistant", "What", " does", "Repeat", "Noted", *NAMES, *OPENERS),
    *(f" {word}" for verb, values in HABITS.items() for word in (verb, f"{verb}s", *values)),
    *(f" {word}" for word in (*ADJECTIVES, *CREATURES, *ACTIONS, *THINGS, *DETERMINERS)),
)
NOTED = "Noted."  # the answer to a turn that only states facts
TURN_TOKENS = 10  # what the chat template adds to a question and its answer


def conversation(rng: Random, *, turns: int, turn_tokens: int) -> list[Chat]:
    """Each turn of one conversation, with the right answers so far as its history.

    The first turn states facts in about `turn_tokens`. Each later one states more, asks about any of them, or both,
    or has a short text repeated.
    """
    check_length("turns", turns)
    check_length("turn_tokens", turn_tokens)
    writer = Writer(rng, draw_facts(rng, people=10))
    history: list[Message] = []
    chats = []
    for _ in range(turns):
        kind = rng.choice(["tell", "ask", "tell and ask", "repeat"]) if writer.stated else "tell"
        sentences = writer.sentences(turn_tokens) if "tell" in kind else []
        if kind == "repeat":
            answer = " ".join(writer.sentences(rng.randint(1, 30), fact_fraction=0))
            request = REPEAT + answer
        elif "ask" in kind:
            fact = rng.choice(writer.stated)
            request = " ".join([*sentences, fact.question])
            answer = fact.statement
        else:
            request = " ".join(sentences)
            answer = NOTED
        chats.append(Chat([*history, user(request)], answer))
        history += [user(request), assistant(answer)]
    return chats
