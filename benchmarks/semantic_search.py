"""What a semantic lookup costs, by the size of the tenant's own index and of another's.

Run from the checkout: OPENBLAS_NUM_THREADS=1 python -m benchmarks.semantic_search
"""

import asyncio
import random
import statistics
import time

import numpy

from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.policy.models import CachePolicy, EmbedderPolicy, Policy
from kvfence.semantic.index import IndexRow
from kvfence.semantic.index_cache import IndexCache
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.semantic.meaning.judge import Judge
from kvfence.semantic.meaning.local import LocalEmbedder
from kvfence.semantic.meaning.weights import BUILT_IN, Weights
from kvfence.store.memory import MemoryStore

QUESTION = "How do I change the billing address on my account before the next invoice is sent?"
POLICY = Policy(cache_policy={"default": CachePolicy(max_entries=100_000)})


async def tenant_with(indexes, name, entries, dimensions):
    """Returns its lookup: finding the index, catching up with the store, and searching."""
    scope = Scope(Tenant(name, POLICY, Keyring("a secret for this benchmark alone")))
    feed = scope.entry_id(b"feed")
    index = await indexes.index_for(scope, b"", feed)
    vectors = numpy.random.default_rng(0).normal(size=(entries, dimensions)).astype("f4") / dimensions**0.5
    for number, vector in enumerate(vectors):
        index.add(IndexRow(str(number), QUESTION, time.time()), 1, vector)

    async def look_up():
        (await indexes.index_for(scope, b"", feed)).view().nearest(vectors[0], 1, DEFAULT_THRESHOLD)

    return look_up


async def medians(cases):
    """The cases take turns. Repeated alone, a small index stays in the processor's cache, and a large one cannot."""
    timings, order = {name: [] for name in cases}, random.Random(0)
    for _ in range(200):
        for name in order.sample(list(cases), len(cases)):
            started = time.perf_counter()
            await cases[name]()
            timings[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in timings.items()}


async def main():
    embedder = LocalEmbedder(EmbedderPolicy().model)
    entailment = EntailmentModel(EmbedderPolicy().entailment_model)
    judge = Judge(Weights.load(BUILT_IN, "The built-in weights"), entailment, embedder.identity)
    dimensions = len(embedder.embed(QUESTION))
    alone, crowded = IndexCache(MemoryStore(), time.time), IndexCache(MemoryStore(), time.time)

    async def embed():
        embedder.embed(QUESTION)

    def judging(word, replacement):
        other = QUESTION.replace(word, replacement)
        similarity = float(embedder.embed(QUESTION) @ embedder.embed(other))

        async def compare():
            judge.same_question(QUESTION, other, similarity)

        return compare

    cases = {
        "one embedding": embed,
        "a candidate, by its wording": judging("do I", "can I"),
        "a candidate, by the model": judging("change", "update"),
        "lookup in 10,000": await tenant_with(IndexCache(MemoryStore(), time.time), "a", 10_000, dimensions),
        "lookup in 50,000": await tenant_with(IndexCache(MemoryStore(), time.time), "a", 50_000, dimensions),
        "lookup in 100,000": await tenant_with(crowded, "a", 100_000, dimensions),
        "B's 1,000, A has none": await tenant_with(alone, "b", 1000, dimensions),
        "B's 1,000, A has 100,000": await tenant_with(crowded, "b", 1000, dimensions),
    }
    for name, seconds in (await medians(cases)).items():
        print(f"{name:28}{seconds * 1000:8.2f} ms")


if __name__ == "__main__":
    asyncio.run(main())
