"""Reading and searching a large vector store, by keywords, through the HTTP API.

    uv run python -m benchmarks.file_search --database URL [--chunks 100000] [--files 1000]

The text follows Zipf's law, and each chunk has words of its own that it repeats. A store that is
in the database from an earlier run is used again. "Best found" is how often the first result is as
good as the best that a full scan with the same scoring finds; it needs `--check`.
"""

import argparse
import asyncio
import random
import statistics
import time
from itertools import accumulate

from sqlalchemy import select

from benchmarks.audit import cpu_seconds
from orchestrator.core.access import Caller
from orchestrator.files.corpus import corpus_of
from orchestrator.files.keywords import KeywordSearch
from orchestrator.files.terms import Terms
from orchestrator.log.file_tables import file_chunks
from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.server import Served

VOCABULARY = 200_000
WORDS_IN_A_CHUNK = 200  # with the overlap, a chunk of the default size
QUESTIONS = 20


def word(rank):
    letters = ""
    while rank or not letters:
        rank, digit = divmod(rank, 64)
        letters += "bcdfghjklmpqtvwz"[digit // 4] + "aiou"[digit % 4]
    return letters + "x"


WORDS = [word(rank) for rank in range(VOCABULARY)]
ZIPF = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


def paragraph(chance):
    words = chance.choices(WORDS, cum_weights=ZIPF, k=WORDS_IN_A_CHUNK - 20)
    words += chance.choices(chance.sample(words, 8), k=20)
    chance.shuffle(words)
    return " ".join(words)


def fill(client, name, files, chunks_in_a_file):
    store = client.vector_stores.create(name=name)
    began = time.perf_counter()
    for number in range(files):
        chance = random.Random(number)
        text = " ".join(paragraph(chance) for _ in range(2 * chunks_in_a_file))
        data = text.encode()[: 1600 + (chunks_in_a_file - 1) * 1430]
        file = client.files.create(file=(f"{number}.txt", data), purpose="assistants")
        attributes = {"tenth": number % 10, "url": f"https://example.com/page/{number}"}
        client.vector_stores.files.create(store.id, file_id=file.id, attributes=attributes)
    while client.vector_stores.retrieve(store.id).status == "in_progress":
        time.sleep(0.5)
    print(f"Uploaded and read in {time.perf_counter() - began:.0f} s")
    return store


def kinds_of_question(chance):
    def among(first, last, count):
        return chance.sample(WORDS[first:last], count)

    return {
        "a question: 6 common words and 4 rarer": lambda: among(0, 20, 6) + among(100, 20_000, 4),
        "10 words drawn as the text is": lambda: chance.choices(WORDS, cum_weights=ZIPF, k=10),
        "40 such words": lambda: chance.choices(WORDS, cum_weights=ZIPF, k=40),
        "only the commonest words": lambda: among(0, 12, 6),
        "6 words, each in 5 to 20% of chunks": lambda: among(80, 350, 6),
        "one rare word": lambda: among(20_000, 100_000, 1),
    }


async def best_by_full_scan(services, store_id, question):
    database = services.reader.database
    store = await services.files.stores.get(store_id, Caller())
    corpus = await corpus_of(database, store, None)
    search = KeywordSearch(database, corpus, Terms(store.salt).of_question(question))
    await search.candidates()
    numbers = [row.number for row in await database.run(select(file_chunks.c.number))]
    best = 0
    for start in range(0, len(numbers), 2000):
        best = max(best, *(await search.scores(numbers[start : start + 2000])).values())
        await asyncio.sleep(0)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", required=True)
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--check", type=int, default=0, help="questions of each kind to check")
    options = parser.parse_args()
    with (
        ScriptedEngine() as engine,
        Served(engine=engine.url, chat_template=CHATML, database=options.database) as server,
    ):
        database = server.services.reader.database
        name = f"{options.chunks} chunks in {options.files} files"
        store = next(
            (each for each in server.client.vector_stores.list() if each.name == name), None
        )
        store = store or fill(server.client, name, options.files, options.chunks // options.files)
        row = server.call(server.services.files.stores.get(store.id, Caller()))
        corpus = server.call(corpus_of(database, row, None))
        print(f"{corpus.chunks:,} chunks of {corpus.mean_size:.0f} bytes")
        kinds = [(kind, make, None) for kind, make in kinds_of_question(random.Random(0)).items()]
        tenth = {"type": "gte", "key": "tenth", "value": 9}
        one = {"type": "eq", "key": "url", "value": f"https://example.com/page/{options.files - 1}"}
        for files, filters in (("a tenth of the files", tenth), ("one file", one)):
            kinds += [(f"{kind}, in {files}", make, filters) for kind, make, _ in kinds[:2]]
        for kind, make, filters in kinds:
            times = []
            checked = []
            cpu = 0
            answered = 0
            for number in range(QUESTIONS):
                body = {"query": " ".join(make()), "filters": filters}
                cpu -= server.call(cpu_seconds(database))
                began = time.perf_counter()
                reply = server.http.post(f"/v1/vector_stores/{store.id}/search", json=body)
                times.append((time.perf_counter() - began) * 1000)
                cpu += server.call(cpu_seconds(database))
                hits = reply.raise_for_status().json()["data"]
                answered += bool(hits)
                if hits and number < options.check and not filters:
                    best = server.call(best_by_full_scan(server.services, store.id, body["query"]))
                    checked.append(hits[0]["score"] >= best - 1e-9)
            assert answered
            median = statistics.median(times)
            quality = f", best found {sum(checked)} of {len(checked)}" if checked else ""
            clock = f"by the clock {median:.0f} ms, slowest {max(times):.0f}"
            print(f"{kind}: {cpu / QUESTIONS * 1000:.0f} ms of CPU, {clock}{quality}")


if __name__ == "__main__":
    main()
