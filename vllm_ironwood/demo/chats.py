"""Generated chats with one right answer: recall a fact, or repeat a text. The same `rng` gives the same chat."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

Message = dict[str, str]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


NAMES = _words("""
    Alice Amir Anna Ben Bruno Carla Chen Clara David Diego Elena Emma Farid Felix Grace Hana Hugo Ines Ivan Jack
    Julia Kofi Lena Leo Maya Mei Nina Noah Olga Omar Paul Priya Rosa Sam Sofia Tara Tom Vera Yuki Zoe
""")
HABITS = {
    "drink": _words("tea coffee milk water juice cider cocoa lemonade soda wine beer punch broth kefir tonic nectar"),
    "play": _words("chess tennis golf rugby hockey cricket poker darts piano violin flute drums cello harp banjo polo"),
    "grow": _words("roses tulips beans peas corn wheat rice melons grapes lemons figs plums onions leeks mint basil"),
    "wear": _words("red blue green yellow purple pink black white grey brown silk wool denim linen velvet tweed"),
    "keep": _words("cats dogs goats hens bees ducks geese pigs cows sheep ponies rabbits doves mice frogs snails"),
    "sell": _words("books maps hats shoes bread cheese soap toys stamps rugs tools bikes kites pens candles honey"),
}
ADJECTIVES = _words("""
    ancient bright broken busy calm careful cheerful clever clumsy cold curious damp dark dusty eager elegant
    faded famous fancy fierce foolish fragile friendly gentle giant gloomy golden graceful grand grumpy happy heavy
    hidden humble hungry jolly kind lazy little lively lonely lost loud lucky muddy narrow neat nervous noble odd
    old pale patient plain polite proud quick quiet rare rough round rusty shiny shy silent sleepy slow small strange
    tall tiny warm
""")
CREATURES = _words("""
    badger baker bear beaver captain clown cook crow dancer doctor dragon eagle farmer fox giraffe guard hare hunter
    judge king knight lion miller monkey nurse otter owl painter pilot pirate poet queen robot sailor singer tailor
    tiger turtle wizard wolf
""")
ACTIONS = _words("""
    admired borrowed bought brought built buried carried caught chose cleaned counted covered dragged drew dropped
    fetched filled fixed folded found grabbed guarded held hid kicked lifted locked measured mended moved noticed
    opened packed painted polished pulled pushed raised rolled saw shook stole threw touched turned washed weighed
    wrapped
""")
THINGS = _words("""
    anchor bag barrel basket bell bench blanket boat bottle bowl box broom bucket cart chair chest clock coat coin
    crown cup door fence flag gate hammer helmet jar kettle key ladder lamp letter mirror net pillow plate ribbon ring
    rope saddle shovel spoon statue table tent wagon wheel
""")
OPENERS = _words("The One That Every Another This")
DETERMINERS = _words("the one that every another this his her our my your their")

PIECE = re.compile(r"\. | ?[a-z]+|[A-Z][a-z]*|[\s\S]")  # one token of a generated chat
REPEAT = "Repeat this:\n"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # as the OpenAI API takes them; the last is the user's
    answer: str


@dataclass(frozen=True)
class Fact:
    name: str
    verb: str
    value: str

    @property
    def statement(self) -> str:
        return f"{self.name} {self.verb}s {self.value}."

    @property
    def question(self) -> str:
        return f"What does {self.name} {self.verb}?"


def recall(rng: Random, *, depth_tokens: int) -> Chat:
    """Facts among filler, then a question about the one that lies `depth_tokens` before it, give or take a sentence.

    Another fact is always about the same person, and another gives someone else a different answer.
    """
    check_length("depth_tokens", depth_tokens)
    fact, *others = draw_facts(rng, people=rng.randint(3, 10))
    same_name = next(other for other in others if other.name == fact.name)
    same_verb = next(other for other in others if other.verb == fact.verb)
    writer = Writer(rng, [other for other in others if other not in (same_name, same_verb)])
    before = writer.sentences(rng.randint(1, 60))
    after = [fact.statement]
    for rival in (same_name, same_verb):
        rng.choice([before, after] if depth_tokens > 16 else [before]).append(rival.statement)
    after += writer.sentences(depth_tokens - count_tokens(" ".join(after)))
    before = rng.sample(before, len(before))
    after = rng.sample(after[1:], len(after) - 1)
    return Chat([user(" ".join([*before, fact.statement, *after, fact.question]))], fact.statement)


def copying(rng: Random, *, tokens: int) -> Chat:
    """A request to repeat a text of `tokens`, give or take a sentence."""
    check_length("tokens", tokens)
    text = " ".join(Writer(rng).sentences(tokens))
    return Chat([user(REPEAT + text)], text)


def draw_facts(rng: Random, *, people: int) -> list[Fact]:
    """One fact for each person and verb, in a random order. No two people share an answer."""
    names = rng.sample(NAMES, people)
    facts = [
        Fact(name, verb, value)
        for verb, values in HABITS.items()
        for name, value in zip(names, rng.sample(values, people), strict=True)
    ]
    return rng.sample(facts, len(facts))


class Writer:
    """Writes filler, and states each of its facts at most once. It uses all the words of a kind before reusing one."""

    def __init__(self, rng: Random, facts: Sequence[Fact] = ()) -> None:
        self.stated: list[Fact] = []
        self._rng = rng
        self._unstated = list(facts)
        self._decks = [self._deal(words) for words in (NAMES, ADJECTIVES, CREATURES, ACTIONS, THINGS)]

    def sentences(self, tokens: int, *, fact_fraction: float = 0.25) -> list[str]:
        """The fewest sentences that hold `tokens`."""
        sentences = []
        while tokens > 0:
            if self._unstated and self._rng.random() < fact_fraction:
                self.stated.append(self._unstated.pop())
                sentences.append(self.stated[-1].statement)
            else:
                sentences.append(self._filler())
            tokens -= count_tokens(sentences[-1])
        return sentences

    def _filler(self) -> str:
        names, adjectives, creatures, actions, things = self._decks

        def described(nouns: Iterator[str]) -> str:
            return f"{next(adjectives)} {next(nouns)}" if self._rng.random() < 0.7 else next(nouns)

        subject = next(names) if self._rng.random() < 0.3 else f"{self._rng.choice(OPENERS)} {described(creatures)}"
        return f"{subject} {next(actions)} {self._rng.choice(DETERMINERS)} {described(things)}."

    def _deal(self, words: Sequence[str]) -> Iterator[str]:
        while True:
            yield from self._rng.sample(words, len(words))


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def count_tokens(text: str) -> int:
    """Exact for generated text, and too low for words outside the vocabulary."""
    return len(PIECE.findall(text))


def check_length(name: str, value: int) -> None:
    if value < 1:
        raise ValueError(f"Cannot write a chat with {name}={value}; use 1 or more.")
