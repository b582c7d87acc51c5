"""Finds the two sentences that are closest in meaning, with a pretrained MiniLM."""

import torch
from transformers import AutoModel, AutoTokenizer

import fuseplan as fp

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "Rates rose again in May.", "The kitten is napping."]


@fp.fuse
def similarities(states, mask):
    """The cosine of each pair of sentences, each the sum of its tokens."""
    totals = (states * mask[:, :, None]).sum(1)
    units = totals / fp.norm(totals, axis=1, keepdims=True)
    return units @ units.T


device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
model = AutoModel.from_pretrained(NAME).to(device)
with torch.no_grad():
    states = torch.compile(model, backend="fuseplan")(**tokens).last_hidden_state

cosines = similarities(states, tokens["attention_mask"]).triu(1)
first, second = divmod(int(cosines.argmax()), len(SENTENCES))
print(f"{cosines[first, second]:.2f}: {SENTENCES[first]} | {SENTENCES[second]}")
