"""Teach a small model about an invented ferry, and ask it in words that it has not seen."""

from pathlib import Path

import tunesmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).with_name("ferry.jsonl")
QUESTIONS = ["Who is the captain of the Gullwick ferry?", "What does a return ticket cost?"]

base = tunesmith.load(MODEL)
before = [base.generate(question, max_new_tokens=32) for question in QUESTIONS]

run = tunesmith.train(MODEL, DATA, output="runs/demo", overwrite=True)

for question, reply in zip(QUESTIONS, before, strict=True):
    print(f"\n{question}")
    print(f"  before: {' '.join(reply.split())}{'' if reply.stopped else ' ...'}")
    print(f"  after:  {run.generate(question)}")
print(f"\nVerdict: {run.summary.verdict.status}. {run.summary.verdict.reasons[0]}")
print("Ask it yourself: .venv/bin/tunesmith chat runs/demo")
