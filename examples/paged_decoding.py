"""Decoding with a paged cache. Each step writes its keys and values into their pages, in place, and
attends to all that a sequence has so far. One plan serves every length."""

import numpy as np

import fuseplan as fp

SEQUENCES, HEADS, KEY_HEADS, SIZE = 3, 8, 2, 64
PAGE, PAGES_OF_EACH = 16, 4


@fp.fuse
def decode(q, k, v, key_pages, value_pages, table, lengths):
    page, place = table[fp.arange(SEQUENCES), lengths // PAGE], lengths % PAGE
    key_pages = key_pages.at[page, :, place].set(k)
    value_pages = value_pages.at[page, :, place].set(v)
    y = fp.attention(q, key_pages, value_pages, kv_lengths=lengths + 1, page_table=table)
    return y, key_pages, value_pages


random = np.random.default_rng(0)
table = random.permutation(SEQUENCES * PAGES_OF_EACH).reshape(SEQUENCES, -1)
caches = [random.standard_normal((table.size, KEY_HEADS, PAGE, SIZE), "float32") for _ in "kv"]
lengths = np.array([5, 30, 17])  # of the prompts, which the caches already hold
y = np.empty((SEQUENCES, HEADS, 1, SIZE), "float32")

for _ in range(20):
    q = random.standard_normal(y.shape, "float32")
    k, v = random.standard_normal((2, SEQUENCES, KEY_HEADS, SIZE), "float32")
    decode(q, k, v, *caches, table, lengths, out=(y, *caches))
    lengths += 1
print("Lengths:", lengths, " first results:", y[:, 0, 0, 0])
