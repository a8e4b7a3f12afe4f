"""Fit, answer only what is 97% right, ship, and a week later refresh and prune.

Run `python weekly_job.py train.csv` on banking77's file of that name. It needs
`pip install '.[huggingface]'`, and downloads MiniLM.
"""

import subprocess
import sys

import lightning as L
from intents import Intents, loader, read, tokenizer

from logifold import Harvest, Society
from logifold.deploy import export

L.seed_everything(0)
classes, rows = read(sys.argv[1])
society, model = Society("society", classes), Intents(len(classes))
trainer = L.Trainer(max_epochs=3, callbacks=[Harvest(society, "minilm", metric="accuracy")])
trainer.fit(model, loader(rows[:1500], shuffle=True), loader(rows[1500:2500]))
texts, build = [text for text, _ in rows[:8]], {"minilm": model}
export(society, texts, "exported", accuracy=0.97, tokenizer=tokenizer, build=build)

# Whoever serves it needs only the folder, NumPy, torch and tokenizers.
serve = "from runner import Committee; print(Committee()(['How do I activate my card?'])['names'])"
subprocess.run([sys.executable, "-c", serve], cwd="exported", check=True)

# A week later, people have labelled more rows.
society.revalidate(loader(rows[2500:3500]), build, join=True)
export(society, texts, "exported", accuracy=0.97, tokenizer=tokenizer, build=build)
print(society.prune())
