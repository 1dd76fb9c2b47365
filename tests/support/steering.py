"""Random pipelines whose mix, batch size and filters change, and a plain model of what they give.

A sample is a list of tokens. Each token is a number that no other has, and says which document of
which corpus it is from, so a run is judged by counting them.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace

from helpers import through_json

import asyncpipe as ap
from asyncpipe.errors import PlacementError

CORPORA = "abcd"


def document(corpus, number):
    first = (1 + CORPORA.index(corpus)) * 100_000 + number * 100
    return list(range(first, first + 1 + number * 7 % 9))


def corpus_of(token):
    return CORPORA[token // 100_000 - 1]


def passes(modulus, tokens):
    return tokens[0] // 100 % modulus != 0


def unless_bad(tokens):
    if tokens[0] // 100 % 11 == 3:
        raise ValueError(tokens)
    return tokens


def halves(tokens):
    return [half for half in (tokens[:2], tokens[2:]) if half]


def unpadded(row):
    return [int(token) for token in row["input_ids"] if token]


# `k` is from 1 to 4. These keep each sample within one document, so that a filter can follow.
BY_DOCUMENT = {
    "filter": None,
    "map": lambda p, k, on: on.map(p, list),
    "skips": lambda p, k, on: on.map(p, unless_bad, on_error=str),
    "flat_map": lambda p, k, on: p.flat_map(halves),
    "shuffle": lambda p, k, on: p.shuffle(k * k),
    "repeat": lambda p, k, on: p.repeat(2),
    "unbatch": lambda p, k, on: p.batch(k).unbatch(),
    "bucket": lambda p, k, on: p.bucket(len, size=k, buffer=6).unbatch(),
    "prefetch": lambda p, k, on: p.prefetch(k),
    "shard": lambda p, k, on: p if "shard" in repr(p) else p.flat_map(lambda d: [d]).shard(),
    "concat": lambda p, k, on: ap.concat(p, p.map(list)),
}
PACKS = {
    "none": lambda p, k: p,
    "split": lambda p, k: p.pack(3 * k, pad=0).map(unpadded),
    "whole": lambda p, k: p.pack(9 + k, pad=0, overflow="raise").map(unpadded),
    "best fit": lambda p, k: p.pack(3 * k, pad=0, buffer=2 * k).map(unpadded),
}
BATCHES = {
    "batch": lambda p, size: p.batch(size),
    "bucket": lambda p, size: p.bucket(len, size=size, buffer=8),
    "shuffled batches": lambda p, size: p.batch(size).shuffle(3),
}


@dataclass(frozen=True)
class Recipe:
    """What stays the same through a run."""

    count: int
    sources: str  # "list", "shuffled", "stream" or "files".
    within: tuple  # The steps in each input of the mix.
    mixes: bool
    by_size: bool
    after: tuple
    pack: tuple
    shuffles_rows: bool
    batches: str


@dataclass(frozen=True)
class Settings:
    """What may change on a resume."""

    weights: tuple  # Pairs of a corpus and its weight.
    point: int | None  # Of a schedule, from which all have the same weight.
    moduli: tuple  # For each filter's place. With 0 there is none.
    size: int
    bad_files: tuple | None = None  # Of each corpus's five. With None, files are not filtered.

    @property
    def filters(self):
        return self.moduli, self.bad_files


def source(recipe, corpus, folder, bad_files):
    documents = [document(corpus, number) for number in range(recipe.count)]
    if recipe.sources == "files":
        paths = [folder / f"{corpus}-{recipe.count}-{n}.jsonl" for n in range(5)]
        for n, path in enumerate(paths):
            if not path.exists():
                path.write_text("".join(f"{each}\n" for each in documents[n::5]))
        files = ap.files(paths).shuffle()
        if bad_files is not None:
            files = files.filter(lambda file: int(file.url[-7]) not in bad_files)
        return files.read_jsonl(interleave=2)
    if recipe.sources == "stream":
        return ap.source(lambda: iter(documents), executor="inline")
    pipe = ap.source(documents)
    pipe = pipe.shuffle() if recipe.sources == "shuffled" else pipe
    # An indexed `concat` would become another kind of stage if a filter were added above it.
    return pipe.flat_map(lambda d: [d]) if "concat" in dict(recipe.within + recipe.after) else pipe


def build(recipe, settings, on, folder):
    def with_steps(pipe, steps, moduli):
        for (name, k), modulus in zip(steps, moduli, strict=False):
            if name != "filter":
                pipe = BY_DOCUMENT[name](pipe, k, on)
            elif modulus:
                pipe = on.filter(pipe, lambda tokens, modulus=modulus: passes(modulus, tokens))
        return pipe

    weights = dict(settings.weights)
    inputs = {
        name: with_steps(
            source(recipe, name, folder, settings.bad_files), recipe.within, settings.moduli
        )
        for name in weights
    }
    pipe = next(iter(inputs.values()))
    if recipe.mixes:
        schedule = settings.point and {settings.point: dict.fromkeys(weights, 1)}
        pipe = ap.mix(inputs, weights, schedule=schedule, size=len if recipe.by_size else None)
    pipe = with_steps(pipe, recipe.after, settings.moduli[len(recipe.within) :])
    pipe = PACKS[recipe.pack[0]](pipe, recipe.pack[1])
    return BATCHES[recipe.batches](pipe.shuffle(5) if recipe.shuffles_rows else pipe, settings.size)


def model(recipe, settings):
    """How often each token comes in a whole epoch with these settings."""
    samples = [document(name, n) for name, _ in settings.weights for n in range(recipe.count)]
    if recipe.sources == "files":
        samples = [each for each in samples if each[0] // 100 % 5 not in (settings.bad_files or ())]
    for (name, _), modulus in zip(recipe.within + recipe.after, settings.moduli, strict=False):
        if name == "filter" and modulus:
            samples = [each for each in samples if passes(modulus, each)]
        elif name == "skips":
            samples = [each for each in samples if each[0] // 100 % 11 != 3]
        elif name in ("repeat", "concat"):
            samples = samples * 2
    return Counter(token for each in samples for token in each)


def tokens_in(batches):
    return Counter(token for batch in batches for sample in batch for token in sample)


def run_ranks(pipe, states, steps, allow=(), **options):
    """Each rank's batches and its state after its `steps`. None is the rest of the epoch."""
    batches, after = [], []
    for rank, count in enumerate(steps):
        with pipe.loader(rank=rank, world_size=len(steps), seed=3, **options) as loader:
            if states is not None:
                loader.load_state_dict(states, allow=allow)
            has_ended = loader.epoch > 0
            batches.append([] if has_ended else list(itertools.islice(loader, count)))
            after.append(through_json(loader.state_dict()))
    return batches, after


def positions(states):
    """Without the shares' summaries of their inputs, which look-ahead may find sooner or later."""
    texts = (re.sub(r'\{("(own )?\d[^}]*)?\}', "", (state["shares"] or "")[9:]) for state in states)
    return [(state["cursor"], text) for state, text in zip(states, texts, strict=True)]


def words_for(earlier, now):
    """Only those that the change needs. An input that comes back must fit its earlier filters."""
    before = earlier[-1]
    returns = dict(now.weights).keys() - dict(before.weights).keys()
    refilters = any(each.filters != now.filters for each in earlier[0 if returns else -1 :])
    mix = (before.weights, before.point) != (now.weights, now.point)
    changed = {"mix": mix, "batch": before.size != now.size, "filter": refilters}
    return [word for word, is_changed in changed.items() if is_changed]


def check_run(recipe, phases, on, folder, **options):
    """`phases` are pairs of settings and each rank's steps. The last runs to the epoch's end.

    Returns the reason if a change is refused.
    """
    if not recipe.mixes:
        phases = [(replace(s, weights=(("a", 1),), point=None), steps) for s, steps in phases]
    given, states, earlier, every = Counter(), None, [phases[0][0]], []
    for number, (settings, steps) in enumerate(phases, 1):
        if states and all(state["epoch"] for state in states):
            break
        pipe, allow = build(recipe, settings, on, folder), words_for(earlier, settings)
        steps = [None] * len(steps) if number == len(phases) else steps
        try:
            batches, after = run_ranks(pipe, states, steps, allow, **options)
        except PlacementError:  # The shard() lies below a skip and a batch.
            return None
        except ap.StateError as error:
            if "can't be made exactly" in str(error):
                return str(error)
            raise
        every.append(model(recipe, settings))
        new = tokens_in(itertools.chain(*batches))
        assert new.keys() <= every[-1].keys(), "a sample came that these settings leave out"
        given += new

        # A state from within this phase resumes exactly, with no `allow`.
        halfway = [len(each) // 2 for each in batches]
        first, middle = run_ranks(pipe, states, halfway, allow, **options)
        more = [n if n is None else n - half for n, half in zip(steps, halfway, strict=True)]
        rest, again = run_ranks(pipe, middle, more, **options)
        assert [a + b for a, b in zip(first, rest, strict=True)] == batches
        # With these, a state may hold more or fewer notes that no resume needs.
        if not {"skips", "shard"} & dict(recipe.within + recipe.after).keys():
            assert positions(again) == positions(after)
        states, earlier = after, [*earlier, settings]

    times = max(max(each.values(), default=0) for each in every)
    assert not (twice := [token for token, count in given.items() if count > times]), twice
    # All is due that the last settings give, unless a filter had turned it down before.
    in_last = {corpus_of(token) for token in every[-1]}
    due = every[-1]
    for settings, _ in phases[: len(every)]:
        due &= model(recipe, replace(settings, weights=tuple((name, 1) for name in in_last)))
    if {"repeat", "concat"} & dict(recipe.after).keys():  # An input misses the laps without it.
        stays = set.intersection(*(set(dict(each.weights)) for each in earlier))
        due = Counter({token: n if corpus_of(token) in stays else 1 for token, n in due.items()})
    assert not due - given, "samples were lost"
    return None
