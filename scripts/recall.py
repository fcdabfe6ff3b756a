"""Writes the data of the sweep `recall` to standard output.

python scripts/recall.py > recall.jsonl
lm sweep --config=recall --config.data.train=recall.jsonl --workdir=runs/recall
"""

import json
import random
import string

RECORDS, LENGTH = 6000, 31  # Pairs in a prompt and its response together.
LISTED = (2, 4, 8, 16)  # With long lists alone, attention takes far longer to begin to learn.


def main() -> None:
    rng = random.Random(0)
    for _ in range(RECORDS):
        keys = rng.sample(string.ascii_lowercase, rng.choice(LISTED))
        pairs = [key + rng.choice(string.ascii_uppercase) for key in keys]
        asked = rng.choices(pairs, k=LENGTH - len(pairs))
        print(json.dumps({"prompt": "".join(pairs), "response": "".join(asked)}))


if __name__ == "__main__":
    main()
