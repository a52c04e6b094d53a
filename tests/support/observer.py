"""Someone who sees only the sizes of a stream's events, and guesses whether each token is short or long."""

import re
import sys
import zlib
from collections import Counter
from statistics import median_low

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONGEST_SHORT, SHORTEST_LONG = 3, 6
NO_PADDING = {"stream_options": {"include_obfuscation": False}}


def unpadded(stream):
    """The stream as it would be with no padding."""
    return re.sub(rb',"obfuscation":"[A-Za-z]*"(?=}\n\n)', b"", stream)


def events_in(stream):
    return [event + b"\n\n" for event in stream.split(b"\n\n") if event]


def _gzip_sizes(events):
    gzip = zlib.compressobj(wbits=31)
    return [len(gzip.compress(event) + gzip.flush(zlib.Z_SYNC_FLUSH)) for event in events]


def _zstd_sizes(events):
    compressor = zstd.ZstdCompressor()
    return [len(compressor.compress(event, compressor.FLUSH_BLOCK)) for event in events]


CODINGS = {"identity": lambda events: list(map(len, events)), "gzip": _gzip_sizes, "zstd": _zstd_sizes}
"""The sizes of one stream's events, where a proxy flushes its compressor after each."""


def observed(events, texts, coding):
    """Returns each short or long token's size, less the usual size in its stream, and whether it is long."""
    sized = [(size, len(text.encode())) for size, text in zip(CODINGS[coding](events), texts, strict=True) if text]
    usual = median_low(size for size, _ in sized) if sized and coding == "identity" else 0
    return [
        (size - usual, length >= SHORTEST_LONG) for size, length in sized if not LONGEST_SHORT < length < SHORTEST_LONG
    ]


def accuracy(samples):
    """Trains on every other sample and tests on the rest. Both classes weigh the same, so chance is 0.5."""
    training, testing = samples[::2], samples[1::2]
    classifiers = [_by_threshold(training), *(_by_histogram(training, width) for width in (1, 8, 64))]
    return max(_balanced_accuracy(classifier, testing) for classifier in classifiers)


def _evidence(samples, width):
    """For each bin of sizes, its share of the long tokens less its share of the short ones."""
    totals, evidence = Counter(is_long for _, is_long in samples), Counter()
    for size, is_long in samples:
        evidence[size // width] += (1 if is_long else -1) / totals[is_long]
    return evidence


def _by_histogram(samples, width):
    evidence = _evidence(samples, width)
    return lambda size: evidence[size // width] > 0


def _by_threshold(samples):
    below, total = {}, 0
    for size, evidence in sorted(_evidence(samples, 1).items()):
        below[size] = total = total + evidence
    threshold = max(below, key=lambda size: abs(below[size]))
    return lambda size: (size <= threshold) == (below[threshold] > 0)


def _balanced_accuracy(classifier, samples):
    totals = Counter(is_long for _, is_long in samples)
    return sum(1 / totals[is_long] for size, is_long in samples if classifier(size) == is_long) / 2
