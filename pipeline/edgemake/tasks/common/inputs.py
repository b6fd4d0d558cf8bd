"""The stages that turn probes and a corpus into feeds, which the later stages read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgemake.engine.step import Job
from edgemake.tasks.common.codec import Codec, Feed
from edgemake.tasks.common.corpus import Corpus, read_pairs, read_sentences
from edgemake.tasks.common.probes import with_edges
from edgemake.tasks.common.protocol import ReadingTask
from edgemake.tokenizer.whole import FILE_NAME

_FEEDS, _CORPUS = "feeds.json", "corpus.json"


@dataclass(frozen=True)
class Encoding:
    task: ReadingTask
    longest: int
    prompts: Mapping[str, str]
    tokens: int = 0  # of the text


def _codec(job: Job[Encoding]) -> Codec:
    return Codec(job.files["tokenizer"][FILE_NAME], job.params.longest, job.params.prompts)


def _write(out: Path, feeds: Sequence[Feed]) -> None:
    (out / _FEEDS).write_text(json.dumps([feed.inputs for feed in feeds]))


def read_feeds(files: Mapping[str, Path]) -> list[Feed]:
    return [Feed(inputs) for inputs in json.loads(files[_FEEDS].read_text())]


def read_corpus(files: Mapping[str, Path]) -> Corpus:
    return Corpus(*json.loads(files[_CORPUS].read_text()))


def probes(job: Job[Encoding]) -> dict[str, Any]:
    _write(job.out, with_edges(job.params.task.probes(_codec(job)), job.params.longest))
    return {}


def samples(job: Job[Encoding]) -> dict[str, Any]:
    codec, (text,) = _codec(job), job.files["text"].values()
    pairs = [pair for path in job.files.get("pairs", {}).values() for pair in read_pairs(path)]
    corpus = Corpus(read_sentences(text, codec, job.params.tokens), pairs)
    _write(job.out, feeds := job.params.task.samples(codec, corpus))
    (job.out / _CORPUS).write_text(json.dumps([corpus.sentences, corpus.pairs]))
    return {
        "scored_tokens": sum(len(codec.feed(each).tokens) for each in corpus.sentences),
        "sentences": len(corpus.sentences),
        "cut_texts": sum(feed.cut for feed in feeds),
        **({"examples": len(pairs)} if pairs else {}),
    }
