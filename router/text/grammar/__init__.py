"""Structured output: regular expressions, JSON schemas and Lark grammars."""
