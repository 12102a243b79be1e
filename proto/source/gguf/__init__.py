"""A model as llama.cpp saves it: one file, or numbered parts, with the config and the tokenizer in the header."""
