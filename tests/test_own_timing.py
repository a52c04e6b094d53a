"""The benchmark of the gateway's own timing compares what it says it does. Nothing here is timed."""

import httpx

from benchmarks import own_timing


def test_auc_is_the_chance_that_a_sent_sentence_is_quicker():
    assert [own_timing.auc(sent, [2, 4]) for sent in ([1], [3], [5], [2, 4])] == [1, 0.5, 0, 0.5]


async def test_a_gateway_that_remembers_sentences_is_found_out(monkeypatch):
    seen = set()

    async def remembering(client, tenant, sentence):
        seconds = 1 if sentence in seen else 2
        seen.add(sentence)
        return seconds, False

    monkeypatch.setattr(own_timing, "timed", remembering)
    assert await own_timing.guess_times(None, own_timing.Sentences().ordinary, False, 20) == ([1] * 20, [2] * 20)


async def test_each_kind_of_sentence_reaches_its_count(gateway):
    sentences = own_timing.Sentences()
    async with httpx.AsyncClient(base_url=gateway.url) as client:
        for new_sentence, matches in ((sentences.ordinary, False), (sentences.matching, True), (sentences.long, False)):
            assert list(map(len, await own_timing.guess_times(client, new_sentence, matches, 3))) == [3, 3]
