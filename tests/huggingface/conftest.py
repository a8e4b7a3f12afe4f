# They hold no doctest, and importing them needs transformers.
collect_ignore = ["banking.py", "tiny.py"]
