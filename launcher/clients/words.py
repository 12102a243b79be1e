"""Seeded text for prompts."""

import random

# Common enough to be one token each in every usual vocabulary, so that a length in words is about one in tokens.
_WORDS = """air answer bank bed bird board boat box bridge brother building camp card chair church class cloud coast
color corner country cup dark doctor dog dream earth edge engine evening farm field fire fish floor food forest garden
glass gold grass green ground hair heart hill horse ice island king lake land letter light list machine map market
metal mile milk moon mountain music note ocean oil page paper park picture plant rain record ring river road rock salt
sand sea season ship sign sky snow song sound spring star station stone street summer sun table town train tree
valley village voice wall wave wheel wind window winter wood"""


def random_text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words))
