"""Rows for language-model pre-training, from two corpora that are blended by tokens.

python pretraining.py "web/*.jsonl.zst" "books/*.parquet"     (needs "tokenizers<1")
"""

import sys
from typing import Any

from tokenizers import Tokenizer

import asyncpipe as ap

END_OF_TEXT = 50256
tokenizer = ap.per_worker(lambda: Tokenizer.from_pretrained("openai-community/gpt2"))


def tokenize(documents: list[dict[str, Any]]) -> list[list[int]]:
    encodings = tokenizer().encode_batch([document["text"] for document in documents])
    return [[*encoding.ids, END_OF_TEXT] for encoding in encodings]


def tokens(documents: ap.Pipeline[Any]) -> ap.Pipeline[list[int]]:
    return documents.shuffle(1000).map(tokenize, batch_size=64, executor="process").repeat()


if __name__ == "__main__":
    web = ap.files(sys.argv[1]).shuffle().read_jsonl()
    books = ap.files(sys.argv[2]).shuffle().read_parquet(columns=["text"])
    blend = ap.mix([tokens(web), tokens(books)], [0.75, 0.25], size=len)

    with blend.pack(1024).batch(8).collate().take(4).to_torch() as dataset:
        for batch in dataset:
            checkpoint = dataset.state_dict()  # Save this beside the model's.
            print(
                tuple(batch["input_ids"].shape),
                tokenizer().decode(batch["input_ids"][0, :8].tolist()),
            )
