"""Generates text with a small language model. Each step is one plan, whatever the length."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
question = " ".join(sys.argv[1:]) or "What is the capital of France?"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).eval()
model.forward = torch.compile(model.forward, backend="fuseplan")

chat = [{"role": "user", "content": question}]
text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
prompt = tokenizer(text, return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
print(answer)
