"""A small file of each kind that the docs name. The text and its labels come from a toy grammar."""

import json
import random

# English, and something like German.
NOUNS = {"king": "König", "man": "Mann", "woman": "Frau", "dog": "Hund", "cat": "Katze"}
VERBS = {"sees": "sieht", "finds": "findet", "wakes": "weckt", "hears": "hört"}
GOOD = {"great": "tolle", "kind": "nette"}
BAD = {"bad": "böse", "dull": "öde"}
GERMAN = {"the": "die", ".": "."} | NOUNS | VERBS | GOOD | BAD
TAGS = "DET", "ADJ", "NOUN", "VERB", "DET", "NOUN", "PUNCT"
HEADS, RELATIONS = (3, 3, 4, 0, 6, 4, 4), ("det", "amod", "nsubj", "root", "det", "obj", "punct")


def sentences(count, seed):
    rng, slots = random.Random(seed), (GOOD | BAD, NOUNS, VERBS, NOUNS)
    drawn = ([rng.choice(list(slot)) for slot in slots] for _ in range(count))
    return ["the {} {} {} the {} .".format(*words) for words in drawn]


def german(text):
    return " ".join(GERMAN[word] for word in text.split())


def label(text):
    return "positive" if text.split()[1] in GOOD else "negative"


def stars(text):
    return {"bad": 1, "dull": 2, "kind": 4, "great": 5}[text.split()[1]]


def preference(text):
    """The prompt is the sentence but for its adjective, and a good adjective is preferred."""
    _, adjective, *rest = text.split()
    good, bad = (sorted(words)[adjective < "e"] for words in (GOOD, BAD))
    return {"prompt": " ".join(rest), "chosen": f"the {good} dog", "rejected": f"the {bad} dog"}


def conllu(text):
    rows = enumerate(zip(text.split(), TAGS, HEADS, RELATIONS, strict=True), 1)
    return "".join("{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t_\n".format(n, *row) for n, row in rows)


def files(size):
    """Each file's lines, by its name. A training file has `size` sentences."""
    train, test = sentences(size, 0), sentences(8, 1)
    rng, words = random.Random(2), [word for word in GERMAN if word != "."]
    found = {
        **dict.fromkeys(("book.txt", "corpus.txt", "books/one/first.txt"), train),
        "valid.txt": sentences(8, 3),
        **dict.fromkeys(("another.txt", "notes.txt", "prompts.txt"), test),
        "stars.csv": ["text,label", *(f"{text},{stars(text)}" for text in train)],
        "tags.csv": ["text,labels", *(f"{t},{label(t)};{t.split()[2]}" for t in train)],
        "new.csv": ["text", *test],
        "pairs.tsv": [f"{german(text)}\t{text}" for text in train],
        "copies.tsv": [f"{text}\t{text}" for text in test],
        "pairs.csv": ["query,passage", *(f"{text},{text[4:]}" for text in train)],
        "scored.csv": [f"{text},{train[n]},{n % 5}" for n, text in enumerate(test * 4)],
        "responses.jsonl": [json.dumps({"prompt": t[4:14], "response": "."}) for t in train],
        "preferences.jsonl": [json.dumps(preference(text)) for text in train],
        "questions.jsonl": [
            json.dumps({"question": text[:-2], "choices": [".", "the"], "answer": 0})
            for text in test[:2]
        ],
        "qa.jsonl": [
            json.dumps({"question": f"who {t.split()[3]} ?", "context": t, "answer": t.split()[2]})
            for t in train
        ],
        "glove.txt": [" ".join([w, *(f"{rng.random():.2f}" for _ in range(100))]) for w in words],
    }
    for part, table, texts in ("train", "reviews.csv", train), ("test", "test.csv", test):
        found[table] = ["text,label", *(f"{text},{label(text)}" for text in texts)]
        found[f"{part}.en"], found[f"{part}.de"] = texts, list(map(german, texts))
        found[f"{part}.conllu"] = list(map(conllu, texts))
    return found


def write_files(folder, size, names=None):
    for name, lines in files(size).items():
        if names is None or name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
