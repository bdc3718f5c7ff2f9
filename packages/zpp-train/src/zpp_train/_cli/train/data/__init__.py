"""The data of `zpp train`, from a user's files to the loss of a batch.

`sources` finds the files, `rows` and `tables` read them, and `samples` checks each row.
`tokenizing` and `packing` fill the `cache`, from which a `corpus` draws its batches.
"""

from zpp_train._cli.train.data.corpus import Batch, Corpus, Window
from zpp_train._cli.train.data.loading import byte_corpus, token_corpus
from zpp_train._cli.train.data.loss import NextTokenLoss
from zpp_train._cli.train.data.patience import patiently
from zpp_train._cli.train.data.sources import find_source

__all__ = [
    "Batch",
    "Corpus",
    "NextTokenLoss",
    "Window",
    "byte_corpus",
    "find_source",
    "patiently",
    "token_corpus",
]
