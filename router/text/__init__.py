"""Tokenizing, templates, detokenizing, stop strings and grammars."""
